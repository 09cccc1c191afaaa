"""Queues steps on a GPU ahead of the host, and waits for their results. The GPU must be current for every call."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ... import _driver
from .._runner import Segment, no_chore, one_step
from .inputs import InputWriter
from .memory import Memory
from .params import MAX_QUEUED_STEPS, MAX_SEQUENCES, BatchToken, StepInputs
from .resident import ResidentKernel
from .spare import Step

_FEWEST_QUEUED = 2
_CALM_STEPS = 256  # After this many steps in which the GPU's queue never ran empty, one step fewer is queued.


class StepQueue:
    """`is_busy` is set while a copy, or the end of a step, may still be running."""

    def __init__(self, memory: Memory, inputs: InputWriter, resident: ResidentKernel | None) -> None:
        self._inputs, self._resident = inputs, resident
        self._queue = _driver.WorkQueue(memory.device, MAX_QUEUED_STEPS)
        self.stream, self.is_busy = self._queue.stream, False
        self._ahead = _FEWEST_QUEUED  # This many steps are kept queued.
        self._calm_steps = 0  # That has been enough for this many steps.
        # A step's tokens get their drafts on the GPU, and are copied back for its masks.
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

    def repeat_with_masks(
        self, drafting: Step | None, parts: list[Step], step_limit: Callable[[], int], batch: list[Segment], drafts: int
    ) -> Iterator[int]:
        """Does as `repeat` does, for a step whose last part has the sampler, and must wait for the host's masks.

        The masks depend on the step before and on this one's drafts. They are made while the other parts run:

            GPU    ... sampler | drafting | the model ...............| sampler | drafting | the model ...
            host               | tokens   | masks | starts the next                | tokens   | masks ...
        """
        queue, started, (*model, sampler) = self._queue, 0, parts

        def start_model() -> int:
            if drafting:
                self._start(drafting)
                queue.copy(ctypes.addressof(self._drafted), self._tokens, ctypes.sizeof(self._drafted))
                queue.mark()
            for part in model:
                self._start(part)
            return started + 1

        with self._uploaded():
            for done in itertools.count():
                if started == done:
                    if done >= max(step_limit(), 1):
                        return
                    started = start_model()
                if drafting:
                    queue.wait_for_oldest()
                self._inputs.write_masks(batch, self._drafted, drafts)
                self._start(sampler)
                queue.mark()
                if started < step_limit():
                    started = start_model()
                self._wait_for_results()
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
        self._queue.replay(part) if isinstance(part, _driver.KernelGraph) else part(self.stream)

    def _adapt(self) -> None:
        """Adjusts how many steps are queued.

        They delay a new request, so there are only enough to cover the waits for the GIL.
        """
        self._calm_steps += 1
        if self._queue.has_reached(self._queue.marks - 1):
            self._ahead, self._calm_steps = min(2 * self._ahead, MAX_QUEUED_STEPS), 0
        elif self._calm_steps > _CALM_STEPS:
            self._ahead, self._calm_steps = max(self._ahead - 1, _FEWEST_QUEUED), 0
