"""Records each request for the log and the metrics, without any of a prompt's or an answer's text."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError, plain_word
from .events import Usage
from .metrics import Metrics

CLIENT_LEFT = 499  # This is nginx's status for a client that disconnected.
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_log = logging.getLogger("nvfp4.requests")


class Record:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._start = metrics, time.perf_counter()
        self._first_token: float | None = None
        self.status, self.usage, self.notes = 0, Usage(), list[str]()

    def fail(self, error: ApiError) -> None:
        self.status = error.status
        self.notes.insert(0, error.reason)

    def add_prompt(self, prompt: int, cached: int) -> None:
        self.usage = self.usage._replace(prompt=self.usage.prompt + prompt, cached=self.usage.cached + cached)
        self._metrics.prompt_tokens.inc(prompt)
        self._metrics.cached_tokens.inc(cached)

    def add_tokens(self, count: int, last_time: float | None, now: float) -> None:
        """Counts new tokens of an answer, which last had tokens at `last_time`, or never if that is None.

        Tokens that arrive together share the wait equally.
        """
        self.usage = self.usage._replace(generated=self.usage.generated + count)
        self._metrics.generated_tokens.inc(count)
        if last_time is None:
            self._first_token = self._first_token or now
            self._metrics.first_token.observe(now - self._start)
            count, last_time = count - 1, now
        for _ in range(count):
            self._metrics.between_tokens.observe((now - last_time) / count)

    def end_answer(self, *, accepted_drafts: int, unused: int) -> None:
        self.usage = self.usage._replace(generated=self.usage.generated - unused)
        self._metrics.accepted_drafts.inc(accepted_drafts)

    def line(self) -> str:
        parts = []
        if self.usage.prompt:
            parts.append(f"read {self.usage.prompt}, cached {self.usage.cached}, wrote {self.usage.generated}")
        if self._first_token is not None:
            parts.append(f"first token {self._first_token - self._start:.3f} s")
        parts.append(f"total {time.perf_counter() - self._start:.3f} s")
        return "; ".join([", ".join(parts), *(ascii(each)[1:-1] for each in self.notes)])


def record_of(scope: Scope) -> Record:
    return scope["nvfp4.record"]


class Recorder:
    """Gives each request a Record, and logs and counts it when the request ends."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["nvfp4.record"] = Record(self._metrics)

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = record.status or message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            # A route's own pattern is used, since a path may hold the id of a stored response, which is a secret.
            route = getattr(scope.get("route"), "path", None)
            method = scope["method"] if scope["method"] in _METHODS else "OTHER"
            status = record.status or CLIENT_LEFT
            self._metrics.requests.labels(route or "other", status).inc()
            _log.info("%s %s %d: %s", method, route or plain_word(scope["path"]), status, record.line())
