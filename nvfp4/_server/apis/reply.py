"""Defines what the responses of all APIs share."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar

from ..answers import Answers
from ..errors import ApiError, Json
from ..record import Record
from ..served import Served
from .bodies import Body

MOST_RUNNING = 32  # At most this many of one request's answers run at a time, which is half of a full batch.

Choice = AsyncIterator[list[Json]]  # This yields the events of one answer, in the API's own shapes.


class Reply(ABC):
    """Builds the response to one request as a stream of events. Without streaming, they are merged into one object."""

    body_type: ClassVar[type[Body]]
    # If set, each server-sent event is named by its type. If not, the stream ends with [DONE].
    names_its_events: ClassVar[bool] = True

    def __init__(self, served: Served, body: Any, record: Record) -> None:
        self.served, self.body, self.record, self.answers = served, body, record, Answers(served, record)
        self.unfinished: int = body.answers
        self.ended: set[int] = set()  # These are the indices of the answers whose last events have been made.
        self._openers: list[Callable[[], Choice]] = []
        self._opened: dict[int, Choice] = {}

    @abstractmethod
    def prepare(self) -> list[Callable[[], Choice]]:
        """Encodes the prompts, and returns one function for each answer. Calling it starts that answer."""

    @abstractmethod
    def heartbeat(self) -> list[Json]:
        """Returns events that add nothing to the response, for a stream that has been silent."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]:
        """Returns the last events of a stream that has failed."""

    @abstractmethod
    def whole(self, events: list[Json]) -> Json:
        """Merges all the events into the response to a request that is not streamed."""

    def end(self) -> list[Json]:
        """Returns the events that follow those of the answers."""
        return []

    def start(self) -> None:
        """Starts the answers that run first. Call it in a thread. A ValueError means that the request is bad."""
        self._openers = self.prepare()
        self._opened = {index: open() for index, open in enumerate(self._openers[:MOST_RUNNING])}

    async def choice(self, index: int) -> Choice:
        return self._opened.pop(index) if index in self._opened else await asyncio.to_thread(self._openers[index])

    def note_hosted_tools(self, kinds: list[str]) -> None:
        if kinds:
            self.record.notes.append(f"left out the hosted tools {', '.join(sorted(set(kinds))[:8])}")

    def close(self) -> None:
        self._openers, self._opened = [], {}
        self.answers.close()


def new_id(prefix: str) -> str:
    """Returns an unguessable id, since the id is all that protects a stored response."""
    return prefix + secrets.token_hex(16)
