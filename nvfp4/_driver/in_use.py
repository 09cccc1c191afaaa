"""Keeps memory from being freed while one of our kernels uses it. cuMemFree does not promise to wait for them.

Waiting for the whole GPU would invalidate any graph capture, and the garbage collector can run during one. So a free
waits only for each stream that nvfp4 has chosen to launch on. If the caller gives a stream, the caller must wait for
it.
"""

import functools
import threading
from contextlib import suppress

from cuda.bindings import driver

from .device import Device
from .status import call
from .streams import LEGACY_STREAM, Event, relaxed_capture

_MOST_EVENTS = 64


class InUse:
    """Tracks the streams of one GPU that a free must wait for.

    It takes no lock, since the garbage collector can run a free at any point, even inside another free.
    """

    def __init__(self, device: Device) -> None:
        # These streams are never destroyed, so a free can wait for them directly, and a launch needs no event.
        self.permanent_streams = {LEGACY_STREAM}
        self._device = device
        # For every other stream, an event after the last launch from each thread. The key is (stream, thread).
        self._last_launches: dict[tuple[int, int], Event] = {}
        self._deferred_frees: list[int] = []

    def has_event(self, stream: int) -> bool:
        return (stream, threading.get_ident()) in self._last_launches

    def record_launch(self, stream: int) -> None:
        """Records an event after a launch. A free can wait for that even if the stream has been destroyed by then."""
        if not self._device.is_current():
            with self._device.current():
                return self.record_launch(stream)
        if _is_captured(stream):  # a launch that was only captured is not running
            return
        key = stream, threading.get_ident()
        if event := self._last_launches.get(key):
            event.record(stream)
            return
        self._last_launches[key] = Event(self._device, stream)
        for old, event in list(self._last_launches.items())[:-_MOST_EVENTS]:
            with relaxed_capture():
                event.wait()
            self._last_launches.pop(old, None)

    def free(self, *pointers: int) -> None:
        """Waits for our launches, then frees `pointers` and any whose free was deferred. The GPU must be current.

        A stream cannot be waited for while it is being captured. The frees are then deferred to a later call.
        """
        waiting = list(pointers)
        with suppress(IndexError):
            while True:
                waiting.append(self._deferred_frees.pop())
        if not waiting:
            return
        for stream in list(self.permanent_streams):
            if _is_captured(stream):
                self._deferred_frees += waiting
                return
            call(driver.cuStreamSynchronize, stream)
        for event in list(self._last_launches.values()):
            event.wait()
        for pointer in waiting:
            call(driver.cuMemFree, pointer)


def _is_captured(stream: int) -> bool:
    """Returns whether `stream` is involved in a graph capture.

    The legacy stream is if any stream that it synchronises with is being captured, which the driver reports as an
    error.
    """
    status, capture = driver.cuStreamIsCapturing(stream)
    return status == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or (not status and bool(capture))


in_use = functools.cache(InUse)
