"""Divides the memory that is left after loading between the KV cache and what the driver takes later.

The driver takes memory for each graph and for each kernel's code, when those are first needed. That comes out of
`SPARE_BYTES`, so a prompt that fitted when the model was loaded still fits once it has been used.
"""

import collections
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ... import _driver
from ..._runtime.launches import Enqueue
from ..._runtime.switches import is_on

SPARE_BYTES = 256 << 20
_LEAST_SPARE_BYTES = 32 << 20  # which pages always leave, for the code of all kernels and for one more graph
_GRAPH_BYTES = SPARE_BYTES - 2 * _LEAST_SPARE_BYTES  # for all the graphs that are kept
_LEAST_NODE_BYTES = 8 << 10

Step = _driver.KernelGraph | Enqueue


class PageMemory:
    """Allocates pages. It must be made before the first graph is."""

    def __init__(self, device: _driver.Device, page_bytes: int) -> None:
        self._device, self._page_bytes = device, page_bytes
        self._live, self._most_pages = weakref.WeakSet[_driver.Allocation](), 0
        self.room()

    def room(self) -> int:
        """Returns how many more pages fit. As many as ever fitted still do, unless another program has their memory."""
        free, live = _driver.free_bytes(self._device), len(self._live)
        self._most_pages = max(self._most_pages, live + (free - SPARE_BYTES) // self._page_bytes)
        return max(0, min(self._most_pages - live, (free - _LEAST_SPARE_BYTES) // self._page_bytes))

    def new_page(self) -> _driver.Allocation:
        self._live.add(page := _driver.Allocation(self._device, self._page_bytes))
        return page


class _Kept(NamedTuple):
    step: Step
    nbytes: int


class Steps:
    """Keeps the graph for each size of step, and gives up those used longest ago to stay within the spare memory."""

    def __init__(self, device: _driver.Device) -> None:
        self._device, self._uses_graphs = device, not is_on("NVFP4_NO_GRAPHS")
        self.kept = collections.OrderedDict[Hashable, _Kept]()

    def get(self, key: Hashable, build: Callable[[], Enqueue]) -> Step:
        """No step may be running, since a graph may be destroyed."""
        if key in self.kept:
            self.kept.move_to_end(key)
            return self.kept[key].step
        try:
            self.kept[key] = self._make(build)
        except _driver.OutOfGpuMemory:  # Another program has taken some of the spare memory.
            self.kept.clear()
            self.kept[key] = self._make(build)
        while len(self.kept) > 1 and sum(each.nbytes for each in self.kept.values()) > _GRAPH_BYTES:
            self.kept.popitem(last=False)
        return self.kept[key].step

    def _make(self, build: Callable[[], Enqueue]) -> _Kept:
        enqueue = build()
        if not self._uses_graphs:
            return _Kept(enqueue, 0)
        free = _driver.free_bytes(self._device)
        graph = _driver.KernelGraph(self._device, enqueue)
        # The driver does not say what a graph takes, and the free memory does not always show it.
        return _Kept(graph, max(free - _driver.free_bytes(self._device), graph.nodes * _LEAST_NODE_BYTES))
