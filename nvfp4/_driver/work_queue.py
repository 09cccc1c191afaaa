"""Enqueues work on a stream without releasing the GIL.

The bindings release the GIL for every call. If another thread is busy, getting it back takes 5 ms, which is longer than
a model's decode step. Here only a wait releases it.
"""

import collections
import ctypes
import functools
from ctypes import c_int, c_size_t, c_void_p
from typing import Any

from cuda.bindings import driver

from .device import Device
from .kernel_graph import KernelGraph
from .status import address_of, failure
from .streams import Event, Stream

_COPY = c_void_p, c_void_p, c_size_t, c_void_p  # the target, the source, the bytes and the stream
_NOT_READY = int(driver.CUresult.CUDA_ERROR_NOT_READY)


@functools.cache
def _holding_the_gil(name: str, *kinds: Any) -> Any:
    """Returns the driver's function `name`, with these argument types, wrapped so that it keeps the GIL.

    The wrapper returns True on success and False for CUDA_ERROR_NOT_READY, and raises for any other status.
    """

    def check(status: int, *_: Any) -> bool:
        if status and status != _NOT_READY:
            raise failure(getattr(driver, name), driver.CUresult(status))
        return not status

    function: Any = ctypes.PYFUNCTYPE(c_int, *kinds)(address_of(name))
    function.errcheck = check
    return function


class WorkQueue:
    """A stream with a queue of marks, which are events that the host waits for, oldest first.

    Up to `most_marks` may be outstanding, and `spins` is as for `Event`. The GPU must be current for every call.
    """

    def __init__(self, device: Device, most_marks: int, *, spins: bool = False) -> None:
        self._stream = Stream(device)
        self.stream = self._stream.handle
        self._events = collections.deque(Event(device, self.stream, spins=spins) for _ in range(most_marks))
        self.marks = 0  # how many marks have been recorded and not yet waited for

    def upload(self, target: int, source: int, nbytes: int) -> None:
        """Enqueues a copy from pinned memory, which must not change until a later mark has been waited for."""
        _holding_the_gil("cuMemcpyHtoDAsync", *_COPY)(target, source, nbytes, self.stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Enqueues a copy within the GPU's memory, or between that and pinned memory."""
        _holding_the_gil("cuMemcpyAsync", *_COPY)(target, source, nbytes, self.stream)

    def replay(self, graph: KernelGraph) -> None:
        _holding_the_gil("cuGraphLaunch", c_void_p, c_void_p)(graph.handle, self.stream)

    def mark(self) -> None:
        _holding_the_gil("cuEventRecord", c_void_p, c_void_p)(self._events[self.marks].handle, self.stream)
        self.marks += 1

    def has_reached(self, mark: int) -> bool:
        """Returns whether the GPU has passed an outstanding mark, where 0 is the oldest."""
        return bool(_holding_the_gil("cuEventQuery", c_void_p)(self._events[mark].handle))

    def wait_for_oldest(self) -> None:
        try:
            if not self.has_reached(0):
                self._events[0].wait_while_current()
        finally:
            self._events.rotate(-1)
            self.marks -= 1

    def forget_marks(self) -> None:
        """Waits for the stream and drops all marks, to recover from a failure.

        Any error from the wait is ignored, since the original one says more.
        """
        driver.cuStreamSynchronize(self.stream)
        self.marks = 0
