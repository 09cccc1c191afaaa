"""Times work on a GPU, and the plain read that it is compared with. Times are in microseconds."""

import ctypes
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ... import _driver
from ..._core.formats import UINT8
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._plan.launch import Plan
from ..._runtime import launches
from ..._runtime.cubins import chip_of
from ..._runtime.launches import Enqueue
from ..._runtime.transfer import allocate

_READ_THREADS, _READ_PIECES_EACH = 256, 4  # These must match ptx/utilities/read.cu.


@dataclass(frozen=True)
class Timing:
    """The time of a product, and that of a plain read of its `nbytes` of weights, measured in the same way."""

    us: float
    read_us: float
    nbytes: int

    @property
    def ratio(self) -> float:
        return self.us / self.read_us

    @property
    def gb_per_s(self) -> float:
        return self.nbytes / self.us / 1000

    def as_json(self) -> dict[str, float]:
        return {"us": self.us, "gb_per_s": self.gb_per_s, "read_us": self.read_us, "ratio": self.ratio}


class Timer:
    def __init__(self, device: _driver.Device) -> None:
        self.device = device
        self._stream = _driver.Stream(device)
        self.stream = self._stream.handle
        self.cold_bytes = 12 * device.l2_bytes  # Reading this many other bytes evicts any weights from L2.
        self._scratch = allocate((self.cold_bytes,), UINT8, device.ordinal)

    def copies_for(self, nbytes: int) -> int:
        """Returns how many copies of some weights to rotate through, so that each has left L2 when its turn comes."""
        return min(max(2, ceil_div(self.cold_bytes, nbytes)), 1024)

    def chain(self, calls: Sequence[Enqueue], *, laps: int = 4, samples: int = 9) -> float:
        """Returns the median time per call of a CUDA graph that runs the calls one after another, `laps` times over."""
        calls[0](self.stream)  # This loads the kernel, which cannot be done during a capture.
        graph = _driver.Graph(self.device, self.stream, lambda: [call(self.stream) for call in [*calls] * laps])
        # The untimed replay keeps the GPU busy while the host enqueues the timed one.
        return self._median([(graph.replay, graph.replay)] * samples) / (laps * len(calls))

    def lone(self, calls: Sequence[Enqueue], *, samples: int = 25) -> float:
        """Returns the median time between two events around one call, after L2 has been filled with dirty lines."""

        def dirty_l2() -> None:
            for word in 1, 2:  # Two fills give the host time to enqueue the call long before it can start.
                _driver.fill_words(self.device, self._scratch.pointer, word, self.cold_bytes // 4, self.stream)

        return self._median([(dirty_l2, lambda at=at: calls[at % len(calls)](self.stream)) for at in range(samples)])

    def _median(self, runs: Sequence[tuple[Callable[[], object], Callable[[], object]]]) -> float:
        """Runs each pair of functions, and returns the median GPU time of the work that the second enqueues."""
        times = []
        for before, work in runs:
            before()
            start = _driver.Event(self.device, self.stream, timed=True)
            work()
            times.append(_driver.Event(self.device, self.stream, timed=True).microseconds_since(start))
        return statistics.median(times)

    def reads(self, copies: View, nbytes: int, *, overlap: bool) -> list[list[Enqueue]]:
        """Returns two lists of launches, each with a plain read of the first `nbytes` of every row of `copies`.

        In the first, the grid is large enough to cover the bytes. In the second, it has at most 8 thread blocks for
        each SM, which loop. Callers time both and take the faster.
        """
        assert nbytes <= copies.shape[1], "the read would run past its copy"
        pointers = [copies[row].pointer for row in range(copies.shape[0])]
        pieces = nbytes // 16
        flat = ceil_div(pieces, _READ_THREADS * _READ_PIECES_EACH)
        overlap = overlap and chip_of(self.device).has_tma
        one_wave = min(flat, 8 * self.device.sm_count)

        def read(pointer: int, ctas: int) -> Enqueue:
            plan = Plan("read", "plain_read", (ctas, 1, 1), (_READ_THREADS, 1))
            arguments = ctypes.c_uint64(pointer), ctypes.c_int64(pieces), ctypes.c_uint64(self._scratch.pointer)
            return launches.bind(self.device, plan, *arguments, overlap=overlap)

        return [[read(pointer, ctas) for pointer in pointers] for ctas in (flat, one_wave)]
