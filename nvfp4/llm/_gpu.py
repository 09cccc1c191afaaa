"""Runs a step on a GPU: a prompt in chunks of launches, and then each token as a replay of one graph."""

import ctypes
from collections.abc import Generator, Iterator

import numpy as np

from .. import _driver
from .._core.formats import FLOAT32, NDArray, ceil_div
from .._core.view import View
from .._runtime.launches import Enqueue, in_turn
from .._runtime.transfer import copy_into
from ._launches import Launcher
from ._memory import MOST_PADDING, Memory
from ._options import Options
from ._params import CHUNK_TOKENS, State
from ._sampling import Choice
from ._step import Step

_STEPS_AHEAD = 4  # of the one that Python waits for, so that the GPU never waits for Python


class GpuRunner:
    def __init__(self, step: Step, device: _driver.Device, context: int | None) -> None:
        self._step, self._device = step, device
        self._memory = Memory(step, device, context)
        self.context = self._memory.context
        self._stream = _driver.Stream(device)
        self._bodies: dict[int, Enqueue] = {}  # by the number of tokens

        stream, one = self._stream.handle, Launcher(step.architecture, self._memory, tokens=1)
        token = in_turn([one.run(step.body + step.head), one.sample(step.logits)])
        self._graph = _driver.Graph(device, stream, lambda: token(stream), minds_other_threads=False)
        self._events = [_driver.Event(device, stream) for _ in range(_STEPS_AHEAD + 1)]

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
        _driver.upload(self._device, target.pointer, ctypes.addressof(state), target.nbytes, stream)


def _padded(tokens: int) -> int:
    """Planning takes longer than the extra tokens do, so there are few sizes of chunk."""
    return next((size for size in (16, 32) if tokens <= size), MOST_PADDING * ceil_div(tokens, MOST_PADDING))
