"""Decides who may talk to the server, before a request's body is read."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from homespun.serving.refusals import RefusalError, require_size
from homespun.settings import ServeSettings


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class Guard:
    """Checks the Host and the Origin, and then, behind the CORS headers so that a page can read the answer, the key."""

    def __init__(self, app: ASGIApp, settings: ServeSettings, keyless: set[str]) -> None:
        self._app, self._settings, self._keyless = app, settings, keyless
        self._names = {name.lower() for name in (*settings.allow_host, settings.host)}
        self._origins = [origin.lower().rstrip("/") for origin in settings.allow_origin]
        self._cors = CORSMiddleware(
            self._admit, self._origins, ["GET", "POST", "PUT"], allow_headers=["*"], allow_private_network=True
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            self._check_sender(Headers(scope=scope))
        except RefusalError as refusal:
            return await refusal.response(scope["path"])(scope, receive, send)
        return await self._cors(scope, receive, send)

    def _check_sender(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        # A page can point a name of its own at this machine, but not an address.
        if not (is_loopback(name) or name in self._names or (_address(name) and not is_loopback(self._settings.host))):
            raise RefusalError(403, "forbidden", f"The host {name!r:.100} is not allowed. See --allow-host.")
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & set(self._origins):
            raise RefusalError(403, "forbidden", f"The origin {origin!r:.100} is not allowed. See --allow-origin.")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, key = Headers(scope=scope), self._settings.api_key
        kind, _, given = headers.get("authorization", "").partition(" ")
        has_key = not key or (kind.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode()))
        try:
            if not has_key and not (scope["method"] == "GET" and scope["path"] in self._keyless):
                raise RefusalError(401, "unauthorized", "Send the server's API key as 'Authorization: Bearer KEY'.")
            require_size(int(headers.get("content-length", 0)))
        except RefusalError as refusal:
            return await refusal.response(scope["path"])(scope, receive, send)
        return await self._app({**scope, "has_key": has_key}, receive, send)
