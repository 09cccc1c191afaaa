"""Defines the server's errors, and writes them in each API's format."""

import re
from typing import Any

from starlette.responses import JSONResponse

Json = dict[str, Any]

ANTHROPIC_PATH = "/v1/messages"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
# A 429 closes the connection, so that a client that was turned away does not go on holding a file descriptor.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1", "Connection": "close"}}
_PLAIN_WORD = re.compile(r"[a-z0-9_./-]{1,60}")
_ID = re.compile(r"[0-9a-f]{16,}")


class ApiError(Exception):
    """An error for the client. If `message` quotes the request, give a `reason`, which is logged in its place."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None, reason: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code, self.reason = status, message, param, code, reason or message

    def for_openai(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> JSONResponse:
        body = self.for_anthropic() if path.startswith(ANTHROPIC_PATH) else self.for_openai()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def refusal(param: str, reason: str) -> ApiError:
    """Returns a 400 about a field. Both arguments are logged, so any client's text must go through `plain_word`."""
    return ApiError(400, f"{param} {reason}", param=param)


def plain_word(given: object) -> str:
    """Returns a client's string if it looks like the name of a field, type or route, and otherwise a placeholder.

    An id within it is hidden, since that is all that protects a stored response.
    """
    return _ID.sub("{id}", given) if isinstance(given, str) and _PLAIN_WORD.fullmatch(given) else "(not shown)"
