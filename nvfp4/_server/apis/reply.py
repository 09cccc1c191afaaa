"""What the responses of every API share."""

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

MOST_RUNNING = 32  # of one request's answers at a time, which is half of a step

Choice = AsyncIterator[list[Json]]  # the events of one answer, in the API's own shapes


class Reply(ABC):
    """The response to one request. It is always made as a stream of events, and a whole response is their fold."""

    body_type: ClassVar[type[Body]]
    names_its_events: ClassVar[bool] = True  # whether each has a type, or else the stream ends with [DONE]

    def __init__(self, served: Served, body: Any, record: Record) -> None:
        self.served, self.body, self.record, self.answers = served, body, record, Answers(served, record)
        self.unfinished: int = body.answers
        self.ended: set[int] = set()  # the answers whose last events have been made
        self._openers: list[Callable[[], Choice]] = []
        self._opened: dict[int, Choice] = {}

    @abstractmethod
    def prepare(self) -> list[Callable[[], Choice]]:
        """Encodes the prompts, and gives a function for each answer that opens it."""

    @abstractmethod
    def heartbeat(self) -> list[Json]:
        """Gives events that add nothing to the response, for a stream that has been silent."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]:
        """Gives the last events of a stream that has failed."""

    @abstractmethod
    def whole(self, events: list[Json]) -> Json:
        """Folds all the events into a whole response."""

    def end(self) -> list[Json]:
        """Gives the events that follow those of the answers."""
        return []

    def start(self) -> None:
        """Opens the answers that run first. It needs a thread, and a ValueError is the request's fault."""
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
    """It cannot be guessed, since it is all that guards a stored response."""
    return prefix + secrets.token_hex(16)
