"""Failures, as the APIs give them."""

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
# A client that is turned away must not go on holding one of the process's files.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1", "Connection": "close"}}
_PLAIN_WORD = re.compile(r"[a-z0-9_./-]{1,60}")


class ApiError(Exception):
    """The client gets the message. The log gets the `reason`, which is needed if the message quotes the client."""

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
    """Both are our own words, or have been through `plain_word`."""
    return ApiError(400, f"{param} {reason}", param=param)


def plain_word(given: object) -> str:
    """A client's name for a field, a type or a route, if it looks like one. Any other text is not repeated."""
    return given if isinstance(given, str) and _PLAIN_WORD.fullmatch(given) else "(not shown)"
