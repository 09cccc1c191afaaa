"""A stream that is fed without giving up the GIL.

The bindings release it for every call, and beside a busy thread it then takes 5 ms to get it back, which is longer than
a step of a model. Only a wait does that here.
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
    def check(status: int, *_: Any) -> bool:
        if status and status != _NOT_READY:
            raise failure(getattr(driver, name), driver.CUresult(status))
        return not status

    function: Any = ctypes.PYFUNCTYPE(c_int, *kinds)(address_of(name))
    function.errcheck = check
    return function


class WorkQueue:
    """Up to `most_marks` points in the stream can be awaited, oldest first. The GPU must be current for every call."""

    def __init__(self, device: Device, most_marks: int) -> None:
        self._stream = Stream(device)
        self.stream = self._stream.handle
        self._events = collections.deque(Event(device, self.stream) for _ in range(most_marks))
        self.marks = 0  # that have not been awaited

    def upload(self, target: int, source: int, nbytes: int) -> None:
        """From pinned memory, which must not change until a later mark has been awaited."""
        _holding_the_gil("cuMemcpyHtoDAsync", *_COPY)(target, source, nbytes, self.stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Within the GPU."""
        _holding_the_gil("cuMemcpyDtoDAsync", *_COPY)(target, source, nbytes, self.stream)

    def replay(self, graph: KernelGraph) -> None:
        _holding_the_gil("cuGraphLaunch", c_void_p, c_void_p)(graph.handle, self.stream)

    def mark(self) -> None:
        _holding_the_gil("cuEventRecord", c_void_p, c_void_p)(self._events[self.marks].handle, self.stream)
        self.marks += 1

    def has_reached(self, mark: int) -> bool:
        return bool(_holding_the_gil("cuEventQuery", c_void_p)(self._events[mark].handle))

    def wait_for_oldest(self) -> None:
        try:
            if not self.has_reached(0):
                self._events[0].wait_while_current()
        finally:
            self._events.rotate(-1)
            self.marks -= 1

    def forget_marks(self) -> None:
        """Waits for all of them. It follows a failure, whose error says more than this wait's would."""
        driver.cuStreamSynchronize(self.stream)
        self.marks = 0
