"""What callers ask of the scheduler, and how its results reach them.

The scheduler's thread writes a request's results to a queue. The caller's thread reads that and sets two flags, and
takes no lock, so it can be interrupted anywhere.
"""

import queue
import weakref
from typing import Any, NamedTuple

from ._grammar import Constraint
from ._options import Options
from ._pages import Page
from ._runner import Runner, Sequence
from ._sampling import Choice
from ._stream import TokenWriter

_READ_AHEAD = 32  # results that a reader may fall behind by, before its request no longer calls for steps


class End(NamedTuple):
    reason: str


class Request(Sequence):
    reuses_cache = True
    reader: weakref.ref[object]

    def __init__(self, ids: list[int], options: Options) -> None:
        super().__init__(ids, options)
        self.results = queue.SimpleQueue[Any]()  # and at last an End, or an exception
        self.is_being_read = self.is_over = False
        self.cached_tokens: int | None = None  # as it first started

        self.pages: list[Page] = []
        self.state: list[Page] = []
        self.page_names: list[bytes] = []
        self.position = 0  # before which its pages hold every token

    @property
    def is_wanted(self) -> bool:
        return self.is_being_read and self.results.qsize() < _READ_AHEAD

    def end(self, last: End | BaseException) -> None:
        self.is_over = True
        self.results.put(last)


class Generation(Request):
    """Its results are Tokens."""

    def __init__(
        self, ids: list[int], options: Options, max_tokens: int, writer: TokenWriter, constraint: Constraint | None
    ) -> None:
        super().__init__(ids, options)
        self.tokens_left, self._writer, self._constraint = max_tokens, writer, constraint
        self.mask = constraint.mask if constraint else None

    def accept(self, choice: Choice) -> None:
        if choice.id < 0:
            self._writer.finish(self.results.put)
            return self.end(not_numbers(len(self.ids) - 1))
        has_stopped = choice.id in self.options.stop_ids
        if not has_stopped:
            self.ids.append(choice.id)
            self.tokens_left -= 1
            self._writer.write(choice, self.results.put)
            if self._constraint:
                self._constraint.advance(choice.id)
                has_stopped = self._constraint.is_complete
        if has_stopped or self._writer.has_stopped or not self.tokens_left:
            self._writer.finish(self.results.put)
            self.end(End("stop" if has_stopped or self._writer.has_stopped else "length"))


class Evaluation(Request):
    """Its results are the logits of each chunk, or with `next_ids` the logprobs of those."""

    reuses_cache = False

    def __init__(self, ids: list[int], next_ids: list[int] | None = None) -> None:
        super().__init__(ids, Options())
        self._next_ids, self._reported = next_ids, 0

    def report(self, runner: Runner) -> None:
        """After a chunk has been read, unless it is being read again."""
        start, stop = self._reported, self.position
        if stop > start:
            self._reported = stop
            ids = self._next_ids
            self.results.put(runner.logits(stop - start) if ids is None else runner.score(ids[start:stop]))
        if stop == len(self.ids):
            self.end(End("length"))


def not_numbers(position: int) -> ValueError:
    return ValueError(f"the logits at position {position} are NaN or infinite: a weight is, or the model overflowed")
