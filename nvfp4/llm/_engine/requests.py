"""What callers ask of the scheduler, and how its results reach them.

The scheduler's thread writes a request's results to a queue. The caller's thread reads that and sets two flags, and
takes no lock, so it can be interrupted anywhere.
"""

import collections
import dataclasses
import math
import queue
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .._cache.pool import Page
from .._drafts.plan import Drafting, DraftPlan
from .._options import Options
from .._runner import Runner, Sequence
from .._sampling import DRAFT_NOT_NUMBERS, Choice
from .._text.grammar import Constraint
from .._text.writer import TokenWriter

_READ_AHEAD = 32  # results that a reader may fall behind by, before its request no longer calls for steps
_BAD_DRAFT = "the MTP head's logits are NaN or infinite: one of its weights is. drafts=0 runs without it"


class End(NamedTuple):
    reason: str


class Request(Sequence):
    reuses_cache = True
    reader: weakref.ref[object]

    def __init__(self, ids: list[int], options: Options) -> None:
        super().__init__(ids, options)
        self.results = queue.SimpleQueue[Any]()  # and at last an End, or an exception
        self.waiters = collections.deque[Callable[[], object]]()  # each is called once, at the next result
        self.is_being_read = self.is_over = False
        self.cached_tokens: int | None = None  # as it first started

        self.pages: list[Page] = []
        self.state: list[Page] = []
        self.page_names: list[bytes] = []
        self.position = 0  # before which its pages hold every token

    @property
    def is_wanted(self) -> bool:
        return self.is_being_read and self.results.qsize() < _READ_AHEAD

    def steps_for(self, tokens: int) -> int:
        """The forward passes that gave its first tokens."""
        return tokens

    def put(self, result: Any) -> None:
        self.results.put(result)
        while self.waiters:
            with suppress(IndexError, RuntimeError):  # another thread took it, or its event loop has closed
                self.waiters.popleft()()

    def end(self, last: End | BaseException) -> None:
        self.is_over = True
        self.put(last)


class Generation(Request):
    """Its results are Tokens."""

    def __init__(
        self,
        ids: list[int],
        options: Options,
        max_tokens: int,
        writer: TokenWriter,
        constraint: Constraint | None,
        drafting: Drafting,
    ) -> None:
        # Under a grammar, a stop id counts only where the text may end, and the runner cannot tell where that is.
        super().__init__(ids, dataclasses.replace(options, stop_ids=frozenset()) if constraint else options)
        self._stop_ids = options.stop_ids
        self.tokens_left, self._writer, self._constraint = max_tokens, writer, constraint
        self.limit = len(ids) - 1 + max_tokens
        self.mask = constraint.mask if constraint else None
        self.plan = DraftPlan(drafting._replace(fixed=0) if constraint else drafting)
        self._steps: list[int] = []  # up to each token

    @property
    def has_tokens(self) -> bool:
        return bool(self._steps)

    def steps_for(self, tokens: int) -> int:
        return self._steps[tokens - 1] if tokens else 0

    def accept(self, choices: list[Choice]) -> None:
        """One step's."""
        step = self.steps_for(len(self._steps)) + 1
        for choice in choices:
            if not self.is_over:
                self._steps.append(step)
                self._accept(choice)

    def _accept(self, choice: Choice) -> None:
        if choice.id < 0:
            self._writer.finish(self.put)
            is_of_a_draft = choice.id == DRAFT_NOT_NUMBERS
            return self.end(ValueError(_BAD_DRAFT) if is_of_a_draft else not_numbers(len(self.ids) - 1))
        has_stopped = choice.id in self._stop_ids and (self._constraint is None or self._constraint.may_stop)
        if not has_stopped:
            self.ids.append(choice.id)
            self.tokens_left -= 1
            self._writer.write(choice, self.put)
            if self._constraint:
                self._constraint.advance(choice.id)
                has_stopped = self._constraint.is_complete
        if has_stopped or self._writer.has_stopped or not self.tokens_left:
            self._writer.finish(self.put)
            self.end(End("stop" if has_stopped or self._writer.has_stopped else "length"))


class Evaluation(Request):
    """Its results are the logits of each chunk."""

    reuses_cache = False

    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids, Options())
        self._reported = 0

    def report(self, runner: Runner) -> None:
        """After a chunk has been read, unless it is being read again."""
        start, stop = self._reported, self.position
        if stop > start:
            self._reported = stop
            self._report(runner, start, stop)
        if stop == len(self.ids):
            self.end(End("length"))

    def _report(self, runner: Runner, start: int, stop: int) -> None:
        self.put(runner.logits(stop - start))


class Echo(Evaluation):
    """Its results are its own ids as Tokens. Nothing comes before the first, so that has no logprob."""

    def __init__(self, ids: list[int], top_logprobs: int, writer: TokenWriter) -> None:
        super().__init__(ids[:-1])
        self._next_ids, self._top_logprobs, self._writer = ids[1:], top_logprobs, writer
        writer.write(Choice(ids[0], math.nan), self.put)
        if not self._next_ids:
            writer.finish(self.put)
            self.end(End("length"))

    def _report(self, runner: Runner, start: int, stop: int) -> None:
        for at, choice in enumerate(runner.score(self._next_ids[start:stop], self._top_logprobs)):
            if choice.id < 0:
                raise not_numbers(start + at)
            self._writer.write(choice, self.put)
        if stop == len(self.ids):
            self._writer.finish(self.put)


def not_numbers(position: int) -> ValueError:
    return ValueError(f"the logits at position {position} are NaN or infinite: a weight is, or the model overflowed")
