"""Speculative decoding: how many tokens an answer drafts in each step.

A step with drafts rounds otherwise than one without, so the choice must not depend on the clock. It is made from the
answer's tokens alone, and some steps ahead, so that the GPU's queue need not wait for it.
"""

import collections
import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from .._program import MOST_DRAFTS

HISTORY_TOKENS, LONGEST_MATCH = 32768, 8  # for drafts from the text
MOST_TOKENS_BY_DEFAULT = 8  # in a step with drafts

_FEWEST_AHEAD, _MOST_AHEAD, _MOST_AHEAD_WITH_DRAFTS = 2, 8, 4
_WORTH_A_CHANGE = 1.04
_FIRST_REST, _LONGEST_REST = 64, 512  # steps, before an MTP head that was no use is tried again
_CHARACTERS = 0x110000


class Drafting(NamedTuple):
    """A model's way of drafting."""

    fixed: int | None  # the drafts in every step, or None to choose
    has_mtp: bool
    cost: Callable[[int, int], float]  # of a step with some drafts at a position, in plain steps


class Lookup:
    """Finds what followed the last few tokens before, as ptx/decoder/drafts.cu does.

    Each id is a character here, so that the search is a string's own.
    """

    def __init__(self) -> None:
        self._text, self._length = "", 0

    def distance(self, ids: list[int], length: int) -> int:
        """From the last of `ids[:length]` back to the end of its latest longest match. With none, it is 1."""
        new = ids[max(self._length, length - HISTORY_TOKENS) : length]
        text = self._text = (self._text + "".join([chr(each % _CHARACTERS) for each in new]))[-HISTORY_TOKENS:]
        self._length, end = length, len(text) - 1
        for count in range(1, min(LONGEST_MATCH, len(text)) + 1):
            if (start := text.rfind(text[-count:], 0, end)) < 0:
                break
            end = start + count
        return max(len(text) - end, 1)

    def drafts(self, ids: list[int], count: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(ids[-self.distance(ids, len(ids)) :]), count))


class _Acceptance(Protocol):
    """Estimates an answer's acceptance rate."""

    def observe(self, ids: list[int], drafts: int, kept: int) -> float:
        """After a step that gave the last `kept` ids: the chance that a draft is right, if those before it are."""


class _TextAcceptance:
    """It can tell for any token whether a draft would have been right, so it needs no trials."""

    def __init__(self) -> None:
        self._lookup, self._chance, self._judged, self._distance = Lookup(), 0.0, 1, 0

    def observe(self, ids: list[int], drafts: int, kept: int) -> float:
        for at in range(max(self._judged, len(ids) - LONGEST_MATCH), len(ids)):
            distance = self._distance or self._lookup.distance(ids, at)  # a match that goes on needs no search
            self._distance = distance if ids[at] == ids[at - distance] else 0
            self._chance += (bool(self._distance) - self._chance) / 6
        self._judged = len(ids)
        return self._chance


class _MtpAcceptance:
    """It knows only of drafts that were made, so after a rest without any it makes itself hopeful again."""

    def __init__(self) -> None:
        self._right, self._tried, self._rest, self._idle = 1.4, 2.0, _FIRST_REST, 0

    def observe(self, ids: list[int], drafts: int, kept: int) -> float:
        self._idle = 0 if drafts else self._idle + 1
        if drafts:
            self._right, self._tried = 0.95 * self._right + kept - 1, 0.95 * self._tried + min(kept, drafts)
            self._rest = _FIRST_REST if self._right > 8 else self._rest
        elif self._idle >= self._rest:
            self._right, self._tried, self._rest, self._idle = 0.6, 1.0, min(2 * self._rest, _LONGEST_REST), 0
        return self._right / self._tried


class DraftPlan:
    """The number of drafts in each of an answer's next steps."""

    def __init__(self, drafting: Drafting) -> None:
        self._drafting = drafting
        self._acceptance: _Acceptance = _MtpAcceptance() if drafting.has_mtp else _TextAcceptance()
        self._counts = collections.deque[int]()
        self._last = self._streak = 0  # the count that was planned last, and for how many steps

    @property
    def count(self) -> int:
        if self._drafting.fixed is not None:
            return self._drafting.fixed
        return self._counts[0] if self._counts else 0

    @property
    def steps(self) -> int | None:
        """That are sure to have that count, or None for all."""
        if self._drafting.fixed is not None:
            return None
        return sum(1 for _ in itertools.takewhile(self.count.__eq__, self._counts))

    def observe(self, ids: list[int], drafts: int, kept: int) -> None:
        """After each step that could have had drafts. The longer a count has lasted, the further ahead it plans."""
        if self._drafting.fixed is not None:
            return
        if self._counts:
            self._counts.popleft()
        count = self._best(self._acceptance.observe(ids, drafts, kept), len(ids))
        self._last, self._streak = count, self._streak + 1 if count == self._last else 0
        ahead = min(_FEWEST_AHEAD + self._streak // 2, _MOST_AHEAD_WITH_DRAFTS if count else _MOST_AHEAD)
        self._counts += [count] * (ahead - len(self._counts))

    def _best(self, chance: float, position: int) -> int:
        def speed(count: int) -> float:
            tokens = sum(chance**drafts for drafts in range(count + 1))
            return tokens / self._drafting.cost(count, position) * (_WORTH_A_CHANGE if count == self._last else 1)

        return max(range(MOST_DRAFTS + 1), key=speed) if chance > 0.05 else 0
