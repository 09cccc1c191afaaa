"""Scratch memory that is allocated and freed in stream order."""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from cuda.bindings import driver

from .device import Device
from .holding import hold_with_graph
from .memory import Allocation, allocate_with
from .status import call
from .streams import Event, is_capturing, relaxed_capture

_KEPT_BYTES = 256 << 20  # kept between calls, since releasing memory and allocating it again is slow
_ALREADY_CURRENT = nullcontext()


def scratch(device: Device, nbytes: int, stream: int) -> AbstractContextManager[int]:
    """Returns a context manager that gives the address of `nbytes` of scratch memory.

    Only work that is enqueued on `stream` within the block may use it. That work may be captured in a graph.
    """
    if device.has_memory_pools:
        return _FromPool(device, nbytes, stream)
    if is_capturing(device, stream):
        return _for_graph(device, nbytes, stream)
    return _shared_buffer(device).borrow(nbytes, stream)


class _FromPool:
    """Borrows memory from the pool for the length of a `with` block.

    It is a class because `contextmanager` is slower, and an eager model borrows memory for every layer of a prompt.
    """

    __slots__ = ("_device", "_pointer", "_stream")

    def __init__(self, device: Device, nbytes: int, stream: int) -> None:
        self._device, self._stream = device, stream
        with _made_current(device):
            self._pointer = allocate_with(device, driver.cuMemAllocFromPoolAsync, nbytes, _pool(device), stream)

    def __enter__(self) -> int:
        return self._pointer

    def __exit__(self, *_: object) -> None:
        with _made_current(self._device):
            call(driver.cuMemFreeAsync, self._pointer, self._stream)


def _made_current(device: Device) -> AbstractContextManager[None]:
    return _ALREADY_CURRENT if device.is_current() else device.current()


@functools.cache
def _pool(device: Device) -> Any:
    """Creates a memory pool for nvfp4 alone, so that the default pool keeps the program's own settings."""
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.ordinal
    with relaxed_capture():
        pool = call(driver.cuMemPoolCreate, properties)
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(_KEPT_BYTES))
    return pool


@contextmanager
def _for_graph(device: Device, nbytes: int, stream: int) -> Iterator[int]:
    """Allocates memory that lives as long as the graph being captured, which may be replayed beside any other work."""
    with device.current(), relaxed_capture():
        memory = Allocation(device, nbytes)
        hold_with_graph(stream, memory)
    yield memory.pointer


class _SharedBuffer:
    """One buffer that replaces the pool on a GPU without pools. Each stream waits for the previous borrower's work."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock, self._nbytes = device, threading.Lock(), 0
        self._memory: Allocation | None = None
        self._last_use: Event | None = None

    @contextmanager
    def borrow(self, nbytes: int, stream: int) -> Iterator[int]:
        with self._lock, self._device.current(), relaxed_capture():
            if self._memory is None or nbytes > self._nbytes:
                self._release()
                self._memory, self._nbytes = Allocation(self._device, nbytes), nbytes
            elif self._last_use:
                self._last_use.make_stream_wait(stream)
            try:
                yield self._memory.pointer
            finally:
                self._last_use = Event(self._device, stream)
                if self._nbytes > _KEPT_BYTES:
                    self._release()

    def _release(self) -> None:
        if self._last_use:
            self._last_use.wait()
        self._memory = self._last_use = None


_shared_buffer = functools.cache(_SharedBuffer)
