"""Keeps objects alive for as long as the GPU may use their memory."""

import functools
import queue
import threading
from contextlib import suppress

from .device import Device
from .status import CudaError
from .streams import Event, relaxed_capture


def hold_until(device: Device, done: Event, held: object) -> None:
    _pending(device).put((done, held))


@functools.cache
def _pending(device: Device) -> "queue.SimpleQueue[tuple[Event, object]]":
    pending: queue.SimpleQueue[tuple[Event, object]] = queue.SimpleQueue()

    def release_next() -> None:
        done, held = pending.get()
        # The caller's next call reports a fault. A producer's deleter may free memory, which would spoil a capture.
        with suppress(CudaError), device.current(), relaxed_capture():
            done.wait()
            del held

    def release_all() -> None:
        while True:
            release_next()

    threading.Thread(target=release_all, name="nvfp4-release", daemon=True).start()
    return pending
