"""Sends a reply's events as server-sent events, and keeps the stream from falling silent."""

import asyncio
import json
import time

from starlette.types import Send

from .apis.reply import Reply
from .errors import ApiError, Json

# This is in seconds. Agents give up on a silent stream and retry, and an SSE comment does not stop them.
LONGEST_SILENCE = 5.0
_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Stream:
    def __init__(self, reply: Reply, send: Send) -> None:
        self._reply, self._send = reply, send
        self.has_started, self._last_time = False, time.monotonic()

    async def start(self) -> None:
        """Sends the response's headers, once. Until then, a failure can still have its own HTTP status."""
        if not self.has_started:
            self.has_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    async def send(self, events: list[Json], *, is_last: bool = False) -> None:
        if self._reply.names_its_events:
            text = "".join(f"event: {each['type']}\ndata: {encode(each)}\n\n" for each in events)
        else:
            text = "".join(f"data: {encode(each)}\n\n" for each in events) + ("data: [DONE]\n\n" if is_last else "")
        self._last_time = time.monotonic()
        await self.start()
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    async def keep_alive(self) -> None:
        """Sends a heartbeat whenever the stream has been silent for too long, until it is cancelled."""
        while True:
            if (wait := self._last_time + LONGEST_SILENCE - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self.send(self._reply.heartbeat())

    async def fail(self, error: ApiError) -> None:
        await self.send(self._reply.failure(error), is_last=True)
