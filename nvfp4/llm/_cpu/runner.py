"""Runs batches with numpy, one step at a time."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator

import numpy as np

from ..._core.formats import FLOAT32, NDArray
from .._drafts.source import source_for
from .._program import MOST_DRAFTS, AddMoments, Program, touched_values
from .._runner import NO_DRAFTS, Drafts, Segment, Sequence, no_chore, one_step
from .._sampling import DRAFT_NOT_NUMBERS, Choice, choose, score
from .drafts import Drafter, new_drafter
from .operations import Interpreter

_TOKEN_COST = 0.1  # Each further token adds this share to the time of a step.


class CpuRunner:
    way = "numpy"
    page_tokens = 128
    step_spans = 1
    max_sequences = 64
    narrow_ids = 0
    max_host_bytes = 0
    out_of_memory: type[Exception] = MemoryError

    def __init__(self, program: Program) -> None:
        self._program, self._interpreter = program, Interpreter(program, self.page_tokens)
        self.layout, self._source = self._interpreter.layout, source_for(program)
        self._costs = [_cost(program, drafts) for drafts in range(MOST_DRAFTS + 1)]

    def room(self) -> int:
        return sys.maxsize

    def new_page(self) -> NDArray:
        return np.empty(self.layout.page_bytes // FLOAT32.itemsize, FLOAT32)

    new_host_page = new_page

    def copy_page(self, target: NDArray, source: NDArray) -> None:
        target[:] = source

    def wait_until_idle(self) -> None:
        """Does nothing, since all work has ended by the time its call returns."""

    def run(
        self,
        batch: list[Segment],
        step_limit: Callable[[], int] = one_step,
        drafts: Drafts = NO_DRAFTS,
        chore: Callable[[], bool] = no_chore,
    ) -> Iterator[list[list[Choice]]]:
        drafters = [new_drafter(self._source, self._interpreter, self._program.logits) for _ in batch]
        for step in itertools.count():
            if step:
                if step >= step_limit():
                    return
                batch = list(map(_with_last_token, batch))
            if drafts.count:
                yield [
                    self._step_with_drafts(each, drafts.count, drafter)
                    for each, drafter in zip(batch, drafters, strict=True)
                ]
                continue
            # BLAS's bits depend on the size of a product, so a whole span has a pass of its own.
            is_span = batch[0].stop - batch[0].start >= self.page_tokens
            if is_span and len(batch) > 1:
                yield self._pass(batch[:1]) + self._pass(batch[1:])
            else:
                yield self._pass(batch)

    def costs(self, positions: list[int], is_narrow: bool) -> list[float]:
        # Without drafts the sequences share a pass, and with them each has its own.
        sequences = len(positions)
        with_drafts = self._costs[1 : self.max_sequences // sequences]
        return [1 + _TOKEN_COST * (sequences - 1), *(sequences * each for each in with_drafts)]

    def _pass(self, batch: list[Segment]) -> list[list[Choice]]:
        self._interpreter.forward(batch, self._program.step)
        ends = np.cumsum([each.stop - each.start for each in batch])
        sampled = {end - 1: each.sequence for end, each in zip(ends, batch, strict=True) if each.samples}
        rows = list(self._interpreter.head(list(sampled))) if sampled else []
        return [[next(_choices(row[None], each, []))] for row, each in zip(rows, sampled.values(), strict=True)]

    def _step_with_drafts(self, segment: Segment, most: int, drafter: Drafter) -> list[Choice]:
        sequence, start, interpreter = segment.sequence, segment.start, self._interpreter
        drafts = drafter(segment, min(most, sequence.limit - segment.stop))
        if drafts is None:
            return [Choice(DRAFT_NOT_NUMBERS, math.nan)]
        guess = Sequence(sequence.ids + drafts, sequence.options)
        interpreter.saved_states = {start + at: [] for at in range(len(drafts))}
        try:
            interpreter.forward([segment._replace(sequence=guess, stop=len(guess.ids))], self._program.step)
            choices, logits = list[Choice](), self.logits(len(drafts) + 1)
            for choice, draft in itertools.zip_longest(_choices(logits, sequence, drafts), drafts):
                choices.append(choice)
                if choice.id != draft or choice.id in sequence.options.stop_ids:
                    break
            # This rolls recurrent states back to the last accepted token. If that was the last draft, none was saved.
            for state, copy in interpreter.saved_states.get(start + len(choices) - 1, []):
                state[:] = copy
            return choices
        finally:
            interpreter.saved_states = {}

    def moments(self, op: AddMoments) -> NDArray:
        return self._interpreter.moments[op]

    def logits(self, tokens: int) -> NDArray:
        return self._interpreter.head(list(range(tokens)))

    def score(self, next_ids: list[int], top_logprobs: int) -> list[Choice]:
        return [score(row, each, top_logprobs) for row, each in zip(self.logits(len(next_ids)), next_ids, strict=True)]


def _with_last_token(segment: Segment) -> Segment:
    """Returns the segment for a sequence's next step, whose input is the token that the last step chose."""
    length = len(segment.sequence.ids)
    return segment._replace(start=length - 1, stop=length)


def _cost(program: Program, drafts: int) -> float:
    """Estimates a step with drafts over one without. Most of the time goes to widening the weights, once a step."""
    step, drafting = program.body + program.head, drafts * touched_values(source_for(program).operations)
    return (touched_values(step, drafts + 1) + drafting) / touched_values(step) + _TOKEN_COST * drafts


def _choices(logits: NDArray, sequence: Sequence, drafts: list[int]) -> Iterator[Choice]:
    """Yields the choice after a sequence's last token, and then that after each draft. Each has a row of `logits`."""
    masks = sequence.masks(drafts) if sequence.masks else [None] * len(logits)
    for count, (row, mask) in enumerate(zip(logits, masks, strict=True)):
        ids = sequence.ids + drafts[:count] if count else sequence.ids
        yield choose(row, sequence.options, ids, sequence.prompt_tokens, mask)
