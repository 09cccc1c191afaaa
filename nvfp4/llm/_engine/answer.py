"""The caller's side of a request."""

import asyncio
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Self

from .._text.writer import Token
from .loop import Scheduler
from .requests import End, Request


class Results:
    """An iterator over a request's results. Dropping it closes the request."""

    def __init__(self, request: Request, scheduler: Scheduler, owner: object) -> None:
        self._request, self._scheduler = request, scheduler
        self._owner = owner  # whose end would stop the scheduler
        self.finish_reason: str | None = None
        scheduler.submit(request, self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.finish_reason:
            raise StopIteration
        self._request.is_being_read = True
        self._scheduler.wake(self._request)
        result = self._request.results.get()
        if isinstance(result, End | BaseException):
            self._request.results.put(result)  # for any other thread that is waiting
            self.finish_reason = self.finish_reason or (result.reason if isinstance(result, End) else "closed")
        if isinstance(result, Exception):
            raise result
        if isinstance(result, BaseException):  # such as a panic, which would pass the reader's `except Exception`
            raise RuntimeError(f"the answer failed with {result!r}") from result
        if self.finish_reason:
            raise StopIteration
        return result

    def close(self) -> None:
        """Ends it, and drops what has not been read. Any thread may call this, at any time."""
        if not self.finish_reason:
            self._request.end(End("closed"))
            self._scheduler.wake(self._request)
            self.finish_reason = "closed"


class Answer(Results, Iterator[Token]):
    """An iterator over the tokens of one answer.

    finish_reason: None until it ends, and then "stop", "length" or "closed".
    steps: the forward passes that gave the tokens read so far.
    """

    __module__ = "nvfp4.llm"
    _tokens = 0  # that have been read

    def __next__(self) -> Token:
        token: Token = super().__next__()
        self._tokens += 1
        return token

    async def read(self) -> list[Token]:
        """For one asyncio task: waits for a token, and gives all that have come. It is empty at the end."""
        request = self._request
        while request.results.empty() and not self.finish_reason:
            has_come, request.is_being_read = asyncio.Event(), True
            request.waiters.append(functools.partial(asyncio.get_running_loop().call_soon_threadsafe, has_come.set))
            self._scheduler.wake(request)
            if request.results.empty():
                await has_come.wait()
        # The last result may be an error, which must not take the tokens before it along.
        return list(itertools.islice(self, max(request.results.qsize() - request.is_over, 1)))

    @property
    def steps(self) -> int:
        return self._request.steps_for(self._tokens)

    @property
    def prompt_tokens(self) -> int:
        return self._request.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        """Of the prompt, those that were not read again. It is known once a token has come."""
        return self._request.cached_tokens or 0
