"""What callers ask of the engine, and how the results reach them.

The engine's thread puts a request's results in a queue. The caller's side, its consumer, takes them out on another
thread. A consumer only uses that queue and sets two flags. It takes no lock, so Ctrl-C may interrupt it anywhere.
"""

import collections
import dataclasses
import enum
import math
import queue
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .._cache.manager import SequenceCache
from .._cache.resume import Ends
from .._drafts.plan import Drafting, DraftPlan
from .._options import Options
from .._runner import Runner, Sequence
from .._sampling import DRAFT_NOT_NUMBERS, Choice
from .._text.grammar import Constraint
from .._text.writer import TokenWriter

_MOST_UNCONSUMED = 32  # When this many results are in its queue, a request no longer calls for steps.
_BAD_DRAFT = "the MTP head's logits are NaN or infinite: one of its weights is. drafts=0 runs without it"


class Status(enum.Enum):
    WAITING = enum.auto()  # It has no pages: it is new, or has been preempted.
    RUNNING = enum.auto()  # It has pages. It takes part in a step if it is admitted to that.


class End(NamedTuple):
    reason: str


class Following(NamedTuple):
    """A waiting request lets `leader` prefill the first `tokens` that they share, and will then reuse them."""

    leader: "Request"
    tokens: int


class Request(Sequence):
    """A sequence with its results, and its place in the engine.

    results: its results in order, and at last an `End` or an exception.
    waiters: functions that wake asyncio tasks. Each is called once, at the next result.
    has_been_asked_for: whether its consumer has ever asked for a result.
    is_finished: whether it has ended or been closed. Any thread may set this, and the engine then releases its pages.
    cached_tokens: how many tokens came from the prefix cache when it was first admitted, or None until then.
    """

    reuses_cache = True
    consumer: weakref.ref[object]

    def __init__(self, ids: list[int], options: Options) -> None:
        super().__init__(ids, options)
        self.results = queue.SimpleQueue[Any]()
        self.waiters = collections.deque[Callable[[], object]]()
        self.has_been_asked_for = self.is_finished = False
        # Only the engine's thread writes these.
        self.status, self.cache = Status.WAITING, SequenceCache()
        self.cached_tokens: int | None = None
        self.following: Following | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether its consumer has asked for results and is keeping up. Steps run only while a request is awaited."""
        return self.has_been_asked_for and self.results.qsize() < _MOST_UNCONSUMED

    @property
    def pending_tokens(self) -> int:
        """How many of its tokens are still to go through the model. While an answer is decoding, it is 1."""
        return len(self.ids) - self.cache.position

    @property
    def ends(self) -> Ends:
        """The lengths of its prompt and of all its tokens, near which the cache keeps resume points."""
        return self.prompt_tokens, len(self.ids)

    def next_end(self) -> int:
        """Returns the position up to which it needs pages now."""
        return len(self.ids)

    def steps_for(self, tokens: int) -> int:
        """Returns how many forward passes gave its first `tokens` results."""
        return tokens

    def put(self, result: Any) -> None:
        self.results.put(result)
        while self.waiters:
            with suppress(IndexError, RuntimeError):  # Another thread took the waiter, or its event loop has closed.
                self.waiters.popleft()()

    def end(self, last: End | BaseException) -> None:
        self.is_finished = True
        self.put(last)


class Generation(Request):
    """A request for an answer to a prompt. Its results are `Token`s."""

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
        self.masks = constraint.masks if constraint else None
        self.can_draft = constraint is None or constraint.can_look_ahead
        self.plan = DraftPlan(drafting if self.can_draft else drafting._replace(fixed=0), ids)
        self._steps: list[int] = []  # For each token of the answer, this has the number of the step that gave it.

    @property
    def has_tokens(self) -> bool:
        return bool(self._steps)

    def next_end(self) -> int:
        drafts = self.plan.drafts.count if self.has_tokens else 0
        return max(min(len(self.ids) + drafts, self.limit), len(self.ids))

    def steps_for(self, tokens: int) -> int:
        return self._steps[tokens - 1] if tokens else 0

    def accept(self, choices: list[Choice]) -> None:
        """Adds the tokens that one step chose. Those after the end of the answer are dropped."""
        step = self.steps_for(len(self._steps)) + 1
        for choice in choices:
            if not self.is_finished:
                self._steps.append(step)
                self._accept(choice)

    def _accept(self, choice: Choice) -> None:
        if choice.id < 0:
            if self._constraint and self._constraint.failure:
                raise self._constraint.failure
            self._writer.finish(self.put)
            is_of_a_draft = choice.id == DRAFT_NOT_NUMBERS
            return self.end(ValueError(_BAD_DRAFT) if is_of_a_draft else not_numbers(len(self.ids) - 1))
        has_stopped = choice.id in self._stop_ids and (self._constraint is None or self._constraint.may_stop())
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
    """A request for the logits after each id. Each result is an array with the logits of one step, so up to a span."""

    reuses_cache = False

    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids, Options())
        self._reported = 0

    def report(self, runner: Runner) -> None:
        """Gives the results of the step that has just run, unless it was only repeated after a preemption."""
        start, stop = self._reported, self.cache.position
        if stop > start:
            self._reported = stop
            self._report(runner, start, stop)
        if stop == len(self.ids):
            self.end(End("length"))

    def _report(self, runner: Runner, start: int, stop: int) -> None:
        self.put(runner.logits(stop - start))


class Echo(Evaluation):
    """A request for the logprobs of given ids, as `Token`s. Nothing comes before the first, so its logprob is NaN."""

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
