"""The caller's side of a request."""

import asyncio
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Self

from .._text.writer import Token
from .loop import Engine
from .requests import End, Request


class Results:
    """An iterator over a request's results. Dropping it closes the request."""

    def __init__(self, request: Request, engine: Engine, owner: object) -> None:
        self._request, self._engine = request, engine
        self._owner = owner  # The engine stops when its model is collected, so this keeps the model alive.
        self.finish_reason: str | None = None
        engine.submit(request, self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.finish_reason:
            raise StopIteration
        self._request.has_been_asked_for = True
        self._engine.wake(self._request)
        result = self._request.results.get()
        if isinstance(result, End | BaseException):
            self._request.results.put(result)  # Any other thread that is waiting must see the end too.
            self.finish_reason = self.finish_reason or (result.reason if isinstance(result, End) else "closed")
        if isinstance(result, Exception):
            raise result
        if isinstance(result, BaseException):  # A panic would get past the caller's `except Exception`.
            raise RuntimeError(f"the answer failed with {result!r}") from result
        if self.finish_reason:
            raise StopIteration
        return result

    def close(self) -> None:
        """Ends the request, and drops the results that have not been consumed. Any thread may call this."""
        if not self.finish_reason:
            self._request.end(End("closed"))
            self._engine.wake(self._request)
            self.finish_reason = "closed"


class Answer(Results, Iterator[Token]):
    """An iterator over the tokens of one answer.

    finish_reason: None until it ends, and then "stop", "length" or "closed".
    steps: the forward passes that gave the tokens consumed so far.
    """

    __module__ = "nvfp4.llm"
    _tokens = 0  # This many have been consumed.

    def __next__(self) -> Token:
        token: Token = super().__next__()
        self._tokens += 1
        return token

    async def read(self) -> list[Token]:
        """Waits for a token, and returns all that have come, or none at the end. Only one asyncio task may call it."""
        request = self._request
        while request.results.empty() and not self.finish_reason:
            request.has_been_asked_for = True
            has_come = asyncio.Event()
            request.waiters.append(functools.partial(asyncio.get_running_loop().call_soon_threadsafe, has_come.set))
            self._engine.wake(request)
            if request.results.empty():
                await has_come.wait()
        # The last result may be an error, which must not take the tokens before it along.
        count = request.results.qsize()
        if request.is_finished:
            count -= 1
        return list(itertools.islice(self, max(count, 1)))

    @property
    def steps(self) -> int:
        return self._request.steps_for(self._tokens)

    @property
    def prompt_tokens(self) -> int:
        return self._request.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache. It is known once a token has come."""
        return self._request.cached_tokens or 0
