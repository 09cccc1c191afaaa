"""Queues steps on a GPU ahead of the host, and waits for their results. The GPU must be current for every call."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ... import _driver
from .._runner import Segment, no_chore, one_step
from .inputs import InputWriter
from .memory import Memory
from .params import MAX_QUEUED_STEPS, MAX_SEQUENCES, BatchToken, StepInputs
from .resident import ResidentKernel
from .spare import Step

_FEWEST_QUEUED = 2
_CALM_STEPS = 256  # After this many steps in which the GPU's queue never ran empty, one step fewer is queued.


class Parts(NamedTuple):
    """A decode step that the host has work in, cut where the GPU has to wait for that."""

    drafting: Step | None
    model: Step
    after_rows: list[Step]  # If there are tables of n-grams, these follow, and `model` ends before the first.
    sampler: Step | None  # If there are masks, this is apart from the model.


class StepQueue:
    """`is_busy` is set while a copy, or the end of a step, may still be running."""

    def __init__(self, memory: Memory, inputs: InputWriter, resident: ResidentKernel | None) -> None:
        self._inputs, self._resident = inputs, resident
        # With tables of n-grams, the GPU is idle in every step until the host has woken.
        self._queue = _driver.WorkQueue(memory.device, MAX_QUEUED_STEPS, spins=bool(inputs.tables))
        self.stream, self.is_busy = self._queue.stream, False
        self._ahead = _FEWEST_QUEUED  # This many steps are kept queued.
        self._calm_steps = 0  # That has been enough for this many steps.
        # A step's tokens get their drafts on the GPU, and are copied back for its masks and its n-grams.
        self._tokens = memory.step + StepInputs.tokens.offset
        self._drafted = _driver.pinned(memory.device, BatchToken * MAX_SEQUENCES)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.is_busy = True
        self._queue.copy(target, source, nbytes)

    def repeat(
        self,
        parts: list[Step],
        step_limit: Callable[[], int] = one_step,
        end: Step | None = None,
        chore: Callable[[], bool] = no_chore,
    ) -> Iterator[int]:
        """Uploads the inputs, runs and repeats a step, and yields the number of each repeat once its parts have ended.

        `end` is a last part that is not waited for. `chore` is as for `Runner.run`.
        """
        queue, queued = self._queue, 0
        with self._uploaded():
            for done in itertools.count():
                steps = max(step_limit(), 1)
                while queued < min(steps, done + self._ahead):
                    for part in parts:
                        self._start(part)
                    queue.mark()
                    if end:
                        self.is_busy = True
                        self._start(end)
                    queued += 1
                if done == queued:
                    return
                while chore() and not queue.has_reached(0):
                    pass
                self._wait_for_results()
                if queued < steps:
                    self._adapt()
                yield done

    def run_with_masks(self, parts: list[Step], batch: list[Segment]) -> Iterator[int]:
        """Runs a step of prefill once. Its last part has the sampler, whose masks are made while the others run."""
        *model, head = parts
        with self._uploaded():
            for part in model:
                self._start(part)
            self._inputs.write_masks(batch, self._drafted, 0)
            self._start(head)
            self._queue.mark()
            self._wait_for_results()
            yield 0

    def repeat_with_the_host(
        self, parts: Parts, step_limit: Callable[[], int], batch: list[Segment], drafts: int
    ) -> Iterator[int]:
        """Does as `repeat` does, for a step that needs masks or the rows of n-grams from the host.

        Both depend on the step before and on this one's drafts. The rows are read during the model's first blocks, and
        the masks are made during the rest:

            GPU    ... sampler | drafting | first | the rest of the model ...............| sampler | drafting ...
            host                          | rows  | the last step's results | masks | starts the next ...
        """
        queue, started, tables = self._queue, 0, self._inputs.tables

        def start() -> int:
            """Starts all of a step that needs nothing from the host."""
            if parts.drafting:
                self._start(parts.drafting)
            if parts.drafting or tables:
                queue.copy(ctypes.addressof(self._drafted), self._tokens, ctypes.sizeof(self._drafted))
                queue.mark()
            self._start(parts.model)
            return started + 1

        def go_on_with_rows() -> None:
            if tables:
                queue.wait_for_oldest()
                for table in tables:
                    queue.upload(*table.write_decode(self._drafted, drafts + 1))
                for part in parts.after_rows:
                    self._start(part)

        for table in tables:
            table.start_decode(batch)
        with self._uploaded():
            for done in itertools.count():
                if started == done:
                    if done >= max(step_limit(), 1):
                        return
                    started = start()
                    go_on_with_rows()
                if parts.sampler:
                    if parts.drafting and not tables:
                        queue.wait_for_oldest()
                    self._inputs.write_masks(batch, self._drafted, drafts)
                    self._start(parts.sampler)
                queue.mark()
                if goes_on := started < step_limit():
                    started = start()
                self._wait_for_results()
                if goes_on:
                    go_on_with_rows()
                yield done

    @contextmanager
    def _uploaded(self) -> Iterator[None]:
        """Uploads the inputs for the steps that are run inside it."""
        try:
            for target, source, nbytes in self._inputs.uploads:
                self._queue.upload(target, source, nbytes)
            yield
        except BaseException:  # The queued steps must end before their inputs and pages are used again.
            self._queue.forget_marks()
            raise

    def _wait_for_results(self) -> None:
        self._queue.wait_for_oldest()
        if self._resident:
            self._resident.check(self.stream)

    def _start(self, part: Step) -> None:
        if isinstance(part, _driver.KernelGraph):
            self._queue.replay(part)
        else:
            part(self.stream)

    def _adapt(self) -> None:
        """Adjusts how many steps are queued.

        They delay a new request, so there are only enough to cover the waits for the GIL.
        """
        self._calm_steps += 1
        if self._queue.has_reached(self._queue.marks - 1):
            self._ahead, self._calm_steps = min(2 * self._ahead, MAX_QUEUED_STEPS), 0
        elif self._calm_steps > _CALM_STEPS:
            self._ahead, self._calm_steps = max(self._ahead - 1, _FEWEST_QUEUED), 0
