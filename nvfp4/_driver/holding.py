"""Keeps objects alive for as long as the GPU may use their memory."""

import ctypes
import functools
import queue
import threading
from contextlib import suppress

from cuda.bindings import driver

from .device import Device
from .status import CudaError, call
from .streams import Event, relaxed_capture

_LIBC = ctypes.CDLL(None)
_SEMAPHORE = ctypes.c_uint64 * 4  # sem_t
_held_by_graphs: list[tuple[object, object]] = []  # each with the semaphore that its graph's end posts


def hold_until(device: Device, done: Event, held: object) -> None:
    _pending(device).put((done, held))


def hold_with_graph(stream: int, held: object) -> None:
    """Until a later call finds that the graph which `stream` is capturing, and every copy of it, has been destroyed.

    The driver tells of that on a thread of its own, which must not wait for the GIL. So it only posts a semaphore.
    """
    for entry in list(_held_by_graphs):
        if _LIBC.sem_trywait(entry[0]) == 0:
            _held_by_graphs.remove(entry)
    ended = _SEMAPHORE()
    _LIBC.sem_init(ended, 0, 0)
    _held_by_graphs.append((ended, held))
    post = driver.CUhostFn(ctypes.cast(_LIBC.sem_post, ctypes.c_void_p).value)
    no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    token = call(driver.cuUserObjectCreate, ctypes.addressof(ended), post, 1, no_sync)
    _, _, _, graph, *_ = driver.cuStreamGetCaptureInfo(stream)
    call(driver.cuGraphRetainUserObject, graph, token, 1, driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)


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
