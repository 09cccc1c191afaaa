"""Runs a step on a GPU: a prompt in chunks of launches, and then each token as a replay of one graph."""

import ctypes
import math
import time
from collections.abc import Generator, Iterator

import numpy as np

from ... import _driver
from ..._core.formats import FLOAT32, NDArray, ceil_div
from ..._core.view import View
from ..._runtime.launches import Enqueue, in_turn
from ..._runtime.switches import is_on, log
from ..._runtime.transfer import copy_into, copy_to
from .._options import Options
from .._program import Step
from .._sampling import Choice
from . import trial
from .launches import Launcher
from .memory import MOST_PADDING, Memory
from .params import CHUNK_TOKENS, State
from .phases import Unsuitable, plan_resident
from .resident import Resident

_STEPS_AHEAD = 4  # of the one that Python waits for, so that the GPU never waits for Python
_TRIAL_PROMPTS = 2, 40, 150, 300, 500  # most of which have attention in several splits


class GpuRunner:
    """`way` says how a token runs, and why. `is_resident` chooses that, as far as the model and the chip allow."""

    def __init__(
        self, step: Step, device: _driver.Device, context: int | None, is_resident: bool | None = None
    ) -> None:
        self._step, self._device = step, device
        self._memory = Memory(step, device, context)
        self.context = self._memory.context
        self._stream = _driver.Stream(device)
        self._bodies: dict[int, Enqueue] = {}  # by the number of tokens
        self._events = [_driver.Event(device, self._stream.handle) for _ in range(_STEPS_AHEAD + 1)]

        resident, reason = self._choose(is_resident)
        self._capture(resident)
        self.way = f"{'one resident kernel' if resident else 'launches'}, since {reason}"
        log(f"a token on cuda:{device.ordinal} runs by {self.way}")

    def _choose(self, is_resident: bool | None) -> tuple[Resident | None, str]:
        if is_resident is False or (is_resident is None and is_on("NVFP4_LAUNCHES")):
            return None, "NVFP4_LAUNCHES is set" if is_resident is None else "they were asked for"
        try:
            plan = plan_resident(self._step, self._memory.chip)
        except Unsuitable as reason:
            return None, str(reason)
        resident = Resident(self._step, self._memory, plan)
        if is_resident or trial.is_proven(self._memory.chip):
            return (
                resident,
                "it was asked for" if is_resident else "it suits the model and has been run on this kind of chip",
            )
        verdict = trial.verdict(self._device, plan, lambda wanted: self._sample(resident if wanted else None))
        return resident if verdict.is_resident else None, verdict.reason

    def _capture(self, resident: Resident | None) -> None:
        step, stream = self._step, self._stream.handle
        one = Launcher(step.architecture, self._memory, tokens=1)
        if resident:
            token = in_turn([one.run(step.body[:1]), resident.bind(), one.run(step.head), one.sample(step.logits)])
        else:
            token = in_turn([one.run(step.body + step.head), one.sample(step.logits)])
        self._resident = resident
        self._graph = _driver.Graph(self._device, stream, lambda: token(stream), minds_other_threads=False)

    def _sample(self, resident: Resident | None) -> trial.Sample:
        self._capture(resident)
        logits, seconds, width = [], math.inf, self._step.logits.width
        ids, greedy = (
            np.random.default_rng(0).integers(width, size=min(self.context, max(_TRIAL_PROMPTS))).tolist(),
            Options(),
        )
        for length in _TRIAL_PROMPTS:
            list(self.generate(ids[:length], 0, 1, greedy))
            logits.append(copy_to(self._memory.buffers[self._step.logits], None).as_numpy()[0, 0, :width])
        for _ in range(3):
            times = [time.perf_counter() for _ in self.generate(ids[:128], 0, 4 * _STEPS_AHEAD, greedy)]
            seconds = min(seconds, times[-1] - times[0])
        return trial.Sample(np.stack(logits), seconds)

    def logits(self, ids: list[int]) -> NDArray:
        step, result = self._step, np.empty((len(ids), self._step.logits.width), FLOAT32)
        logits = self._memory.new_buffer(step.logits, _padded(min(len(ids), CHUNK_TOKENS)))
        for chunk, tokens in self._read_chunks(ids, 0):
            Launcher(step.architecture, self._memory, tokens, {step.logits: logits}).run(step.head)(self._stream.handle)
            padded = np.empty((chunk.stop - chunk.start, *logits.shape[1:]), FLOAT32)
            copy_into(View.of_numpy(padded), logits[: len(padded)])
            result[chunk] = padded[:, 0, : step.logits.width]
        return result

    def generate(self, ids: list[int], cached: int, count: int, options: Options) -> Generator[Choice, None, None]:
        """`count` tokens after `ids`, of which the first `cached` are in the cache already."""
        first, queued, events = len(ids) - 1, 0, self._events
        try:
            list(self._read_chunks(ids[:first], cached))
            self._upload(State(first, options.top_k, options.temperature, options.top_p, options.seed, (ids[-1],)))
            for at in range(count):
                with self._device.current():
                    while queued < min(at + len(events), count):
                        self._graph.replay()
                        events[queued % len(events)].record(self._stream.handle)
                        queued += 1
                events[at % len(events)].wait()
                if self._resident:
                    self._resident.check(self._stream.handle)
                choice = self._memory.choices[first + at]
                yield Choice(choice.id, choice.logprob)
        finally:  # steps are still queued, and the memory may be freed next
            with self._device.current(), _driver.relaxed_capture():
                _driver.synchronize(self._device, self._stream.handle)

    def _read_chunks(self, ids: list[int], cached: int) -> Iterator[tuple[slice, int]]:
        """Enqueues the body for each chunk, and gives it with the number of tokens that it was padded to."""
        for start in range(cached, len(ids), CHUNK_TOKENS):
            chunk = ids[start : start + CHUNK_TOKENS]
            tokens = _padded(len(chunk))
            if tokens not in self._bodies:
                self._bodies[tokens] = Launcher(self._step.architecture, self._memory, tokens).run(self._step.body)
            self._upload(State(position=start, ids=(*chunk, *chunk[-1:] * (tokens - len(chunk)))))
            with self._device.current():
                self._bodies[tokens](self._stream.handle)
            yield slice(start, start + len(chunk)), tokens

    def _upload(self, state: State) -> None:
        target, stream = self._memory.state, self._stream.handle
        _driver.enqueue_upload(self._device, target.pointer, ctypes.addressof(state), target.nbytes, stream, state)


def _padded(tokens: int) -> int:
    """Planning takes longer than the extra tokens do, so there are few sizes of chunk."""
    return next((size for size in (16, 32) if tokens <= size), MOST_PADDING * ceil_div(tokens, MOST_PADDING))
