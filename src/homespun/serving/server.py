"""Puts the interfaces together, and starts them."""

import os
import socket
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from homespun.callbacks import QUIET, Callbacks
from homespun.errors import HomespunError, SettingsError
from homespun.generation.drafting import open_draft
from homespun.generation.engine import Engine
from homespun.generation.generate import generate
from homespun.loading.model import Model, loaded
from homespun.serving import kobold, openai
from homespun.serving.catalog import Catalog
from homespun.serving.guard import Guard, is_loopback
from homespun.serving.refusals import RefusalError
from homespun.serving.worker import Worker
from homespun.settings import ServeSettings

MOST_CONNECTIONS = 1000
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, worker: Worker, callbacks: Callbacks) -> None:
        super().__init__(config)
        self._worker, self._callbacks = worker, callbacks

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.dismiss_all()
        await super().shutdown(sockets)

    async def on_tick(self, counter: int) -> bool:
        return self._callbacks.should_stop() or await super().on_tick(counter)


def serve(
    model: Model | str | Path, settings: ServeSettings | None = None, *, callbacks: Callbacks = QUIET, **options: Any
) -> None:
    """Until Ctrl-C, or until `callbacks.should_stop()`. `options` are those of `ServeSettings`."""
    settings = ServeSettings.of({"api_key": os.environ.get("HOMESPUN_API_KEY") or None}, settings, options)
    if not (settings.api_key or is_loopback(settings.host)):
        raise SettingsError(
            f"Other machines could reach --host {settings.host}. Give an --api-key, or HOMESPUN_API_KEY."
        )
    if settings.adapters and not settings.adapters.is_dir():
        raise SettingsError(f"--adapters {settings.adapters} is not a folder.")
    with _listen(settings) as listener:
        catalog, worker = _start(loaded(model, settings, callbacks), settings, callbacks)
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        callbacks.on_message(f"Serving at {address}, with OpenAI's interface at /v1 and KoboldAI's at /api.")
        config = uvicorn.Config(
            _app(catalog, worker, settings),
            log_level="warning",
            ws="none",
            proxy_headers=False,
            limit_concurrency=MOST_CONNECTIONS,
            timeout_graceful_shutdown=3,
        )
        _Server(config, worker, callbacks).run([listener])


def _start(model: Model, settings: ServeSettings, callbacks: Callbacks) -> tuple[Catalog, Worker]:
    catalog = Catalog(model, settings.adapters, callbacks)
    draft = open_draft(model, settings.draft, settings, callbacks)
    for served in catalog.models.values():  # kernels are compiled now, and not while a client waits
        generate(served, [0], max_tokens=1)
    return catalog, Worker(Engine.of(model), draft, settings.queue)


def _app(catalog: Catalog, worker: Worker, settings: ServeSettings) -> ASGIApp:
    app = FastAPI(openapi_url=None, lifespan=lambda _: worker.running())
    app.include_router(openai.routes(catalog, worker))
    app.include_router(kobold.Kobold(catalog, worker, protected=bool(settings.api_key)).routes())
    for path, (name, kind) in _PAGE.items():
        app.get(path)(_file(name, kind))
    for error in (RefusalError, HomespunError, HTTPException, Exception):
        app.add_exception_handler(error, _refuse)
    return Guard(app, settings, {*_PAGE, *kobold.KEYLESS})


def _listen(settings: ServeSettings) -> socket.socket:
    """Before the model loads, so that a port that is taken shows at once."""
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=MOST_CONNECTIONS)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SettingsError(
            f"Cannot listen on {settings.host} port {settings.port}: {reason}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token should not wait for the next
    return listener


def _file(name: str, kind: str) -> Callable[[], Response]:
    content = (resources.files(__package__) / "page" / name).read_bytes()
    return lambda: Response(content, headers=_PAGE_HEADERS, media_type=kind)


def _refuse(request: Request, error: Exception) -> Response:
    return RefusalError.of(error).response(request.scope["path"])
