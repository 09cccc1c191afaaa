"""Decides who may call: those with the key if there is one, and otherwise any local program but no web page."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .record import record_of


def is_loopback(host: str | None) -> bool:
    """Returns whether a host is a loopback one. Names are never resolved, since a name's owner can point it here."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def guarded(app: ASGIApp, key: str | None) -> ASGIApp:
    """Adds access control to an app. A browser never sends a key by itself, so with a key CORS allows every origin."""
    if not key:
        return _Guard(app, None)
    return CORSMiddleware(
        _Guard(app, key), allow_origins=["*"], allow_methods=["*"], allow_headers=["*"], allow_private_network=True
    )


class _Guard:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        error = _refuse_without(self._key, headers, path) if self._key else _refuse_web_page(headers)
        if error:
            record_of(scope).fail(error)
        await (error.response(path) if error else self._app)(scope, receive, send)


def _refuse_without(key: str, headers: Headers, path: str) -> ApiError | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    if path == "/health" or any(secrets.compare_digest(each.encode("latin-1"), key.encode()) for each in given):
        return None
    return ApiError(401, "the API key must come after Bearer in Authorization, or in x-api-key", code="invalid_api_key")


def _refuse_web_page(headers: Headers) -> ApiError | None:
    if (port := _loopback_port(f"http://{headers.get('host', '')}")) is None:
        return ApiError(403, "the Host header must be localhost or a loopback address, unless the server has a key")
    if "origin" in headers and _loopback_port(headers["origin"]) != port:
        return ApiError(403, "the Origin header is a web page's, and no web page may use a server that has no key")
    return None


def _loopback_port(url: str) -> int | None:
    try:
        parts = urlsplit(url)
        return (parts.port or 80) if parts.scheme == "http" and is_loopback(parts.hostname) else None
    except ValueError:
        return None
