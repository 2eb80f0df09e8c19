"""KoboldAI's interface, with KoboldCpp's additions to it."""

import json
import time
import weakref
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from starlette.concurrency import run_in_threadpool

from homespun.generation.continuation import Continuation
from homespun.generation.generate import begin
from homespun.loading.model import Model
from homespun.serving.catalog import Catalog
from homespun.serving.kobold_requests import DEFAULT_LENGTH, CountRequest, GenerateRequest, Keyed, Value
from homespun.serving.refusals import RefusalError, read_body
from homespun.serving.worker import Job, Worker, event_stream

Json = dict[str, Any]
_PREFIXES = ("/api/v1", "/api/latest")
# Clients choose what to send by these two, so they name the releases whose interface this is.
_API_VERSION, _CPP_VERSION = "1.2.5", "1.76"
# Clients read these before they ask their user for the key.
KEYLESS = {
    *(f"{prefix}/{name}" for prefix in _PREFIXES for name in ("model", "info/version")),
    *(f"{prefix}/config/{name}" for prefix in _PREFIXES for name in ("max_length", "max_context_length")),
    *(f"/api/extra/{name}" for name in ("version", "true_max_context_length", "preloadstory")),
}


class Kobold:
    def __init__(self, catalog: Catalog, worker: Worker, protected: bool) -> None:
        self._catalog, self._worker, self._protected = catalog, worker, protected
        self._soft_prompt = catalog.default if catalog.default in catalog.soft_prompts else ""
        self._owners: weakref.WeakKeyDictionary[Job, tuple[str, str]] = weakref.WeakKeyDictionary()
        self._started, self._count = time.monotonic(), 0
        self._last = {"last_process": 0.0, "last_eval": 0.0, "last_token_count": 0, "stop_reason": -1}

    def routes(self) -> APIRouter:
        router = APIRouter()
        for prefix in _PREFIXES:
            router.get(f"{prefix}/model")(self.model)
            router.get(f"{prefix}/info/version")(lambda: {"result": _API_VERSION})
            router.get(f"{prefix}/config/max_length")(lambda: {"value": DEFAULT_LENGTH})
            router.get(f"{prefix}/config/max_context_length")(self.context_length)
            router.get(f"{prefix}/config/soft_prompts_list")(self.soft_prompts)
            router.get(f"{prefix}/config/soft_prompt")(lambda: {"value": self._soft_prompt})
            router.put(f"{prefix}/config/soft_prompt")(self.choose_soft_prompt)
            router.post(f"{prefix}/generate")(self.generate)
        router.get("/api/extra/version")(self.version)
        router.get("/api/extra/true_max_context_length")(self.context_length)
        router.get("/api/extra/preloadstory")(lambda: {})
        router.get("/api/extra/perf")(self.performance)
        router.post("/api/extra/generate/stream")(self.stream)
        router.api_route("/api/extra/generate/check", methods=["GET", "POST"])(self.check)
        router.post("/api/extra/abort")(self.abort)
        router.post("/api/extra/tokencount")(self.count_tokens)
        return router

    async def model(self, request: Request) -> Json:
        return {"result": self._catalog.default if request.scope["has_key"] else "protected-model"}

    async def version(self) -> Json:
        absent = dict.fromkeys(("txt2img", "vision", "transcribe"), False)
        return {"result": "KoboldCpp", "version": _CPP_VERSION, "protected": self._protected} | absent

    async def context_length(self) -> Json:
        return {"value": self._catalog.find(None).module.context_length}

    async def soft_prompts(self) -> Json:
        return {"values": [{"value": name} for name in self._catalog.soft_prompts]}

    async def choose_soft_prompt(self, request: Request) -> Json:
        name = (await read_body(request, Value)).value
        self._with_soft_prompt(name, "value")
        self._soft_prompt = name
        return {}

    async def performance(self) -> Json:
        load, uptime = self._worker.load, time.monotonic() - self._started
        return self._last | {"total_gens": self._count, "queue": load, "idle": int(not load), "uptime": uptime}

    async def count_tokens(self, request: Request) -> Json:
        body = await read_body(request, CountRequest)
        ids = await run_in_threadpool(self._catalog.find(None).tokenizer.encode, body.prompt, body.special)
        return {"value": len(ids), "ids": ids}

    async def generate(self, request: Request) -> Json:
        body = await read_body(request, GenerateRequest)
        job = await self._begin(request, body, streams=False)
        await job.finish()
        self._note(job.answers[0])
        return {
            "results": [
                {
                    "text": body.tidy(answer.text + _kept_stop(answer, body)),
                    "finish_reason": _reason(answer),
                    "prompt_tokens": answer.prompt_tokens,
                    "completion_tokens": len(answer.token_ids),
                }
                for answer in job.answers
            ]
        }

    async def stream(self, request: Request) -> Response:
        body = (await read_body(request, GenerateRequest)).model_copy(update={"n": 1})
        return event_stream(self._events(await self._begin(request, body, streams=True), body))

    async def check(self, request: Request) -> Json:
        job = await self._own_job(request)
        return {"results": [{"text": job.answers[0].text if job else ""}]}

    async def abort(self, request: Request) -> Json:
        if job := await self._own_job(request):
            self._worker.withdraw(job)
        return dict.fromkeys(("success", "done"), json.dumps(bool(job)))

    def _with_soft_prompt(self, name: str, field: str) -> Model:
        catalog = self._catalog
        if name and name not in catalog.soft_prompts:
            raise RefusalError(422, "bad_input", f"There is no soft prompt {name!r:.100} for this model.", field)
        return catalog.find(name or (catalog.base if catalog.default in catalog.soft_prompts else None))

    async def _begin(self, request: Request, body: GenerateRequest, streams: bool) -> Job:
        model = self._with_soft_prompt(
            self._soft_prompt if body.soft_prompt is None else body.soft_prompt, "soft_prompt"
        )
        job = await self._worker.begin(
            request, body.n, lambda: begin(model, *body.prepare(model), draft=self._worker.draft), streams
        )
        self._owners[job] = _owner(request, body)
        return job

    async def _own_job(self, request: Request) -> Job | None:
        """The one under way from this address with this key. Of several, none, since it might be another client's."""
        owner = _owner(request, await read_body(request, Keyed))
        under_way = [job for job in self._owners if not all(answer.finish_reason for answer in job.answers)]
        found = [job for job in under_way if self._owners[job] == owner]
        return found[0] if len(found) == 1 else None

    async def _events(self, job: Job, body: GenerateRequest) -> AsyncIterator[str]:
        [answer], given = job.answers, 0
        try:
            async for [ended] in job.updates():
                pieces = answer.pieces[given:]
                given += len(pieces)
                if ended:
                    self._note(answer)
                    yield _event(
                        {"token": "".join(pieces) + _kept_stop(answer, body), "finish_reason": _reason(answer)}
                    )
                elif pieces:
                    yield _event({"token": "".join(pieces), "finish_reason": "null"})
        except RefusalError as refusal:
            yield _event({"token": "", "finish_reason": "error", "detail": {"msg": str(refusal), "type": refusal.code}})

    def _note(self, answer: Continuation) -> None:
        self._count, count = self._count + 1, len(answer.token_ids)
        reading, writing = answer.seconds
        self._last = {
            "last_process": 1000 * reading / answer.prompt_tokens,  # milliseconds for each token
            "last_eval": 1000 * writing / max(count, 1),
            "last_token_count": count,
            "stop_reason": 2 if answer.stop_string else int(answer.finish_reason == "stop"),
        }


def _owner(request: Request, body: Keyed) -> tuple[str, str]:
    return request.client.host if request.client else "", body.genkey


def _kept_stop(answer: Continuation, body: GenerateRequest) -> str:
    return "" if body.trim_stop else answer.stop_string or ""


def _reason(answer: Continuation) -> str:
    """To KoboldCpp, only an end token is a stop."""
    return "stop" if answer.finish_reason == "stop" and not answer.stop_string else "length"


def _event(content: Json) -> str:
    return f"event: message\ndata: {json.dumps(content)}\n\n"
