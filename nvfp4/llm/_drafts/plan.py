"""Chooses the drafts of each step: the number that should give the most tokens a second, and the ids that they may be.

Two things shape the choice for a lone answer:

- It never looks at the clock, but only at the answer's tokens and at estimated costs. The number of drafts changes the
  rounding errors in the logits, so an answer with a seed would not be repeatable if it depended on timing.
- It is made a few steps ahead, and never taken back. The GPU can then have those steps queued before the host has seen
  the results of the present one.

Answers that share their steps are not repeatable anyway. One choice is made for all of them, and takes effect at once.

Most of the time of an MTP head's draft goes to the logits. Tokenizers number their tokens roughly from the commonest,
so narrow drafts, which come from the first ids alone, are much cheaper and nearly as often right. In many languages the
usual ids are higher, so drafts are narrow only while the answer's own recent ids are low.
"""

import collections
import itertools
from collections.abc import Callable
from typing import NamedTuple

from .._runner import NO_DRAFTS, Drafts
from .source import DraftSource

_FEWEST_STEPS_AHEAD, _MOST_STEPS_AHEAD, _MOST_STEPS_AHEAD_WITH_DRAFTS = 2, 8, 4
_WORTH_A_CHANGE = 1.04  # Another count must be this much faster, since a change empties the GPU's queue.
_LOWEST_USEFUL_RATE = 0.05
# Drafts turn narrow when at most 2 of the last 64 ids are high, and wide again when at least 6 are.
_RECENT_IDS, _HIGH_IDS_TO_NARROW, _HIGH_IDS_TO_WIDEN = 64, 2, 6


class Drafting(NamedTuple):
    """How a model's answers draft.

    fixed: the number of drafts in every step, or None to choose it as the answer goes.
    costs: the runner's `costs`.
    narrow_ids: the runner's `narrow_ids`.
    """

    fixed: int | None
    source: DraftSource
    costs: Callable[[list[int], bool], list[float]]
    narrow_ids: int = 0


class DraftPlan:
    """The drafts that one answer asks for in its next few steps. `ids` is the answer's own list, which grows."""

    def __init__(self, drafting: Drafting, ids: list[int]) -> None:
        self._drafting, self._ids, self._acceptance = drafting, ids, drafting.source.new_acceptance()
        self._planned = collections.deque[Drafts]()  # It has an entry for each of the next steps, in order.
        self._best = Drafts(drafting.fixed or 0)  # These drafts were the best after the last step.
        self._streak = 0  # They had also been the best after this many steps before that one.
        self._has_low_ids = False
        self.may_change = drafting.fixed is None or (drafting.fixed > 0 and drafting.narrow_ids > 0)

    @property
    def drafts(self) -> Drafts:
        """The drafts for the next step."""
        return self._planned[0] if self._planned else self._best

    @property
    def steps_committed(self) -> int:
        """How many of the next steps are already planned with those drafts."""
        return len(list(itertools.takewhile(self.drafts.__eq__, self._planned)))

    def record(self, drafts: int, new_tokens: int) -> None:
        """Takes note of a step that had `drafts` drafts, and gave the answer `new_tokens`."""
        self._acceptance.record(drafts, new_tokens)

    def plan_alone(self) -> None:
        """Moves on by one step. The drafts that are now best join the end of the plan.

        The longer they have been the best, the further the plan reaches, which lets the GPU queue more steps but delays
        the next change.
        """
        if self._planned:
            self._planned.popleft()
        best = self._best_for([self])
        self._streak = self._streak + 1 if best == self._best else 0
        self._best = best
        most_ahead = _MOST_STEPS_AHEAD_WITH_DRAFTS if best.count else _MOST_STEPS_AHEAD
        ahead = min(_FEWEST_STEPS_AHEAD + self._streak // 2, most_ahead)
        while len(self._planned) < ahead:
            self._planned.append(best)

    @staticmethod
    def plan_together(plans: list["DraftPlan"]) -> None:
        """Replaces all that these answers had planned by the drafts that are now best for a step of them all."""
        best = plans[0]._best_for(plans)
        for plan in plans:
            plan._planned.clear()
            plan._best, plan._streak = best, 0

    def _best_for(self, plans: list["DraftPlan"]) -> Drafts:
        for each in plans:
            each._update_has_low_ids()
        count, is_narrow = self._drafting.fixed, all(each._has_low_ids for each in plans)
        if count is None:
            rates = [each._acceptance.rate(each._ids) for each in plans]
            needs_evidence = all(each._acceptance.needs_evidence for each in plans)
            if max(rates) <= _LOWEST_USEFUL_RATE and not needs_evidence:
                return NO_DRAFTS
            costs = self._drafting.costs([len(each._ids) for each in plans], is_narrow)
            count = self._fastest_count(rates, costs)
            # After a long context, drafts may pay only at a higher rate than was guessed. It must then be measured.
            if count == 0 and needs_evidence and self._fastest_count([1], costs):
                count = 1
        return Drafts(count, is_narrow) if count else NO_DRAFTS

    def _update_has_low_ids(self) -> None:
        """Decides whether narrow drafts suit this answer now."""
        if limit := self._drafting.narrow_ids:
            high = sum(map(limit.__le__, self._ids[-_RECENT_IDS:]))
            self._has_low_ids = high < _HIGH_IDS_TO_WIDEN if self._has_low_ids else high <= _HIGH_IDS_TO_NARROW

    def _fastest_count(self, rates: list[float], costs: list[float]) -> int:
        # A step always gives an answer one token, and gives its nth draft if the first n are all right.
        tokens = itertools.accumulate(sum(rate**n for rate in rates) for n in range(len(costs)))
        speeds = [each / cost for each, cost in zip(tokens, costs, strict=True)]
        if self._best.count < len(speeds):
            speeds[self._best.count] *= _WORTH_A_CHANGE
        return speeds.index(max(speeds))
