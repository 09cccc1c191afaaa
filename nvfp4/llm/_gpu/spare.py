"""Divides the memory that is left after loading between the KV cache and what the driver takes later.

The driver takes memory for each graph and for each kernel's code, when those are first needed. That comes out of
`SPARE_BYTES`, so a prompt that fitted when the model was loaded still fits once it has been used.
"""

import collections
import ctypes
import weakref
from collections.abc import Callable, Hashable

from ... import _driver
from ..._runtime.launches import Enqueue
from ..._runtime.switches import is_on

SPARE_BYTES = 256 << 20
_LEAST_SPARE_BYTES = 32 << 20  # Pages always leave this much free, for the code of all kernels and for one more graph.
_NODE_BYTES = 8 << 10  # A graph takes 3 KB for each node on an H100. Other chips may need more.
_MOST_NODES = (SPARE_BYTES - 2 * _LEAST_SPARE_BYTES) // _NODE_BYTES

Step = _driver.KernelGraph | Enqueue


class PageMemory:
    """Allocates the KV cache's pages. It must be created before the first graph is."""

    def __init__(self, device: _driver.Device, page_bytes: int) -> None:
        self._device, self._page_bytes = device, page_bytes
        self._live, self._most_pages = weakref.WeakSet[_driver.Allocation](), 0
        self.room()

    def room(self) -> int:
        """Returns how many more pages fit.

        Memory that the driver has taken since loading does not lower the total, but another program's memory can.
        """
        free, live = _driver.free_bytes(self._device), len(self._live)
        self._most_pages = max(self._most_pages, live + (free - SPARE_BYTES) // self._page_bytes)
        return max(0, min(self._most_pages - live, (free - _LEAST_SPARE_BYTES) // self._page_bytes))

    def new_page(self) -> _driver.Allocation:
        self._live.add(page := _driver.Allocation(self._device, self._page_bytes))
        return page


class HostPage:
    """A page of pinned memory, which the GPU copies to and from in order with its steps."""

    def __init__(self, device: _driver.Device, nbytes: int) -> None:
        try:
            self._memory = _driver.pinned(device, ctypes.c_uint8 * nbytes)
        except _driver.GpuFault:
            raise
        except _driver.CudaError as error:  # Systems differ in the error that they give at their limit.
            raise _driver.OutOfGpuMemory(f"could not pin {nbytes:,} bytes of the host's memory: {error}") from None
        self.pointer = ctypes.addressof(self._memory)


class Steps:
    """Caches a graph for each size of step, and evicts the least recently used to stay within the spare memory.

    The driver keeps the memory of a graph that is destroyed, and uses it for later ones. The graph might still be
    running on `stream`, so that is waited for first.
    """

    def __init__(self, device: _driver.Device, stream: int) -> None:
        self._device, self._stream = device, stream
        self._uses_graphs = not is_on("NVFP4_NO_GRAPHS")
        self.kept = collections.OrderedDict[Hashable, Step]()

    def get(self, key: Hashable, build: Callable[[], Enqueue]) -> Step:
        """Returns the step for `key`, building it if need be."""
        if key in self.kept:
            self.kept.move_to_end(key)
            return self.kept[key]
        try:
            self.kept[key] = self._make(build)
        except _driver.OutOfGpuMemory:  # Another program has taken some of the spare memory.
            _driver.synchronize(self._device, self._stream)
            self.kept.clear()
            self.kept[key] = self._make(build)
        while len(self.kept) > 1 and sum(map(_nodes, self.kept.values())) > _MOST_NODES:
            _driver.synchronize(self._device, self._stream)
            self.kept.popitem(last=False)
        return self.kept[key]

    def _make(self, build: Callable[[], Enqueue]) -> Step:
        return _driver.KernelGraph(self._device, build()) if self._uses_graphs else build()


def _nodes(step: Step) -> int:
    return step.nodes if isinstance(step, _driver.KernelGraph) else 0
