"""Chooses how many drafts an answer asks for in each step: the number that should give the most tokens a second.

Two things shape the choice:

- It never looks at the clock, but only at the answer's tokens and at estimated costs. The number of drafts changes the
  rounding errors in the logits, so a lone answer with a seed would not be repeatable if it depended on timing.
- It is made a few steps ahead, and never taken back. The GPU can then have those steps queued before the host has seen
  the results of the present one.
"""

import collections
import itertools
from collections.abc import Callable
from typing import NamedTuple

from .._program import MOST_DRAFTS
from .source import DraftSource

# Unless the user fixes the number of drafts, a step with drafts has at most this many tokens, over all its answers.
MOST_TOKENS_BY_DEFAULT = 8

_FEWEST_STEPS_AHEAD, _MOST_STEPS_AHEAD, _MOST_STEPS_AHEAD_WITH_DRAFTS = 2, 8, 4
_WORTH_A_CHANGE = 1.04  # Another count must be this much faster, since a change empties the GPU's queue.
_LOWEST_USEFUL_RATE = 0.05


class Drafting(NamedTuple):
    """How a model's answers draft.

    fixed: the number of drafts in every step, or None to choose it as the answer goes.
    cost: given a number of drafts and a position, estimates the time of that step over that of one without drafts.
    """

    fixed: int | None
    source: DraftSource
    cost: Callable[[int, int], float]


class DraftPlan:
    """The numbers of drafts that one answer asks for in its next few steps.

    A step has the average of its answers' numbers, or fewer if it lacks the room.
    """

    def __init__(self, drafting: Drafting) -> None:
        self._drafting, self._acceptance = drafting, drafting.source.new_acceptance()
        self._planned = collections.deque[int]()  # It has a count for each of the next steps, in order.
        self._best = 0  # This count was the best after the last step.
        self._streak = 0  # It had also been the best after this many steps before that one.

    @property
    def count(self) -> int:
        """The number of drafts for the next step. Before anything is planned, it is 0."""
        if self._drafting.fixed is not None:
            return self._drafting.fixed
        return self._planned[0] if self._planned else 0

    @property
    def steps_committed(self) -> int | None:
        """How many of the next steps are already planned with `count` drafts, or None if the count is fixed."""
        if self._drafting.fixed is not None:
            return None
        return len(list(itertools.takewhile(lambda count: count == self.count, self._planned)))

    def observe(self, ids: list[int], drafts: int, new_tokens: int) -> None:
        """Moves on by one step, which had `drafts` drafts and added the last `new_tokens` of `ids`.

        The count that is now best joins the end of the plan. The longer it has been the best, the further the plan
        reaches, which lets the GPU queue more steps but delays the next change.
        """
        if self._drafting.fixed is not None:
            return
        if self._planned:
            self._planned.popleft()
        best = self._fastest_count(self._acceptance.observe(ids, drafts, new_tokens), len(ids))
        # After a long context, drafts may pay only at a higher rate than was guessed. The rate must then be measured.
        if best == 0 and self._acceptance.needs_evidence and self._fastest_count(1, len(ids)):
            best = 1
        self._streak = self._streak + 1 if best == self._best else 0
        self._best = best
        most_ahead = _MOST_STEPS_AHEAD_WITH_DRAFTS if best else _MOST_STEPS_AHEAD
        ahead = min(_FEWEST_STEPS_AHEAD + self._streak // 2, most_ahead)
        while len(self._planned) < ahead:
            self._planned.append(best)

    def _fastest_count(self, acceptance_rate: float, position: int) -> int:
        def speed(count: int) -> float:
            # A step always gives one token, and gives its nth draft if the first n are all right.
            expected_tokens = sum(acceptance_rate**n for n in range(count + 1))
            bonus = _WORTH_A_CHANGE if count == self._best else 1
            return expected_tokens / self._drafting.cost(count, position) * bonus

        return max(range(MOST_DRAFTS + 1), key=speed) if acceptance_rate > _LOWEST_USEFUL_RATE else 0
