"""Who may call: those with the key, if there is one, and on loopback no web page."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError


def is_loopback(host: str | None) -> bool:
    """A name is never looked up, since whoever owns it can point it here."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local = app, key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope), scope["path"])
        await (error.response() if error else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        if self._is_local:
            if (port := _loopback_port(f"http://{headers.get('host', '')}")) is None:
                return ApiError(403, "the Host header must be localhost or a loopback address")
            if "origin" in headers and _loopback_port(headers["origin"]) != port:
                return ApiError(403, "the Origin header is a web page's, and no web page may use this server")
        if self._key and path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._key.encode())):
                return ApiError(401, "the Authorization header must be Bearer and the API key", code="invalid_api_key")
        return None


def _loopback_port(url: str) -> int | None:
    try:
        parts = urlsplit(url)
        return parts.port or 80 if parts.scheme == "http" and is_loopback(parts.hostname) else None
    except ValueError:
        return None
