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
# Each entry is a semaphore, which is posted when a graph is destroyed, and the object held for that graph.
_held_by_graphs: list[tuple[object, object]] = []


def hold_until(device: Device, done: Event, held: object) -> None:
    """Keeps `held` alive until the event `done` has completed. A background thread then drops it."""
    _pending(device).put((done, held))


def hold_with_graph(stream: int, held: object) -> None:
    """Keeps `held` alive until the graph that `stream` is capturing, and every copy of it, has been destroyed.

    The driver reports that on a thread of its own, which must not wait for the GIL. So its callback only posts a
    semaphore, and a later call of this function drops the object.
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
    """Returns the queue of objects to drop after their events, and on first use starts the thread that serves it."""
    pending: queue.SimpleQueue[tuple[Event, object]] = queue.SimpleQueue()

    def release_next() -> None:
        done, held = pending.get()
        # A fault is ignored here, since the program's next call reports it. Capture is relaxed because a DLPack
        # producer's deleter may free memory, which would invalidate a capture on another thread.
        with suppress(CudaError), device.current(), relaxed_capture():
            done.wait()
            del held

    def release_all() -> None:
        while True:
            release_next()

    threading.Thread(target=release_all, name="nvfp4-release", daemon=True).start()
    return pending
