"""Keeps memory from being freed under a kernel of ours. cuMemFree only "may" wait for one.

Waiting for the whole GPU would spoil any graph capture, and the garbage collector can strike during one. So a free
waits for each stream that nvfp4 has chosen to launch on. A stream that the caller gives is the caller's to wait for.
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
    """Of one GPU. It takes no lock, since a free can interrupt anything, itself included."""

    def __init__(self, device: Device) -> None:
        self.permanent_streams = {LEGACY_STREAM}  # which are never destroyed, so noting a launch on one costs nothing
        self._device = device
        self._last_launches: dict[tuple[int, int], Event] = {}  # the last launch on each other stream, from each thread
        self._deferred_frees: list[int] = []

    def has_event(self, stream: int) -> bool:
        return (stream, threading.get_ident()) in self._last_launches

    def record_launch(self, stream: int) -> None:
        """Notes a launch on a stream that may be gone by the time of a free. An event outlives it."""
        if not self._device.is_current():
            with self._device.current():
                return self.record_launch(stream)
        if _is_captured(stream):  # then nothing has been launched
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
        """With the GPU current. A stream cannot be waited for during its capture, so then a later call frees them."""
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
    """The legacy stream gives an error while a stream that it waits for is being captured."""
    status, capture = driver.cuStreamIsCapturing(stream)
    return status == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or (not status and bool(capture))


in_use = functools.cache(InUse)
