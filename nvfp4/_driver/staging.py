"""Uploads by way of pinned staging buffers, so that the driver never reads a mapped file.

Where the GPU can reach the host's pages itself, a copy straight from a mapped file is reported to run at 0.2 GB/s on
GB10, and to hang with 64 KiB pages and on GB300. An address does not show whether a file backs it, so all memory that
is not pinned is staged.
"""

import collections
import ctypes
import functools

from cuda.bindings import driver

from .._core.sizes import runs
from .device import Device
from .memory import is_pinned, pinned
from .status import call
from .streams import LEGACY_STREAM, Event, relaxed_capture

_PIECE_BYTES = 4 << 20
_KEPT_DOUBLE_BUFFERS = 8  # one for each of the threads that load a model
KEPT_STAGING_BYTES = _KEPT_DOUBLE_BUFFERS * 2 * _PIECE_BYTES


def upload(device: Device, target: int, source: int, nbytes: int) -> None:
    """Copies contiguous bytes from the host to a GPU, and waits until that is done."""
    with device.current():
        if is_pinned(device, source):
            call(driver.cuMemcpyHtoDAsync, target, source, nbytes, LEGACY_STREAM)
            call(driver.cuStreamSynchronize, LEGACY_STREAM)
            return
        idle = _idle_buffers(device)
        try:
            buffers = idle.pop()
        except IndexError:
            buffers = _DoubleBuffer(device)
        buffers.upload(target, source, nbytes)
        # After a failure or Ctrl-C the buffers are not reused, since the GPU may still be reading them.
        idle.append(buffers)


class _DoubleBuffer:
    """Two buffers of pinned memory. The host fills one while the GPU reads the other."""

    def __init__(self, device: Device) -> None:
        with relaxed_capture():
            self._buffers = pinned(device, ctypes.c_char * _PIECE_BYTES * 2)
        self._last_reads = [Event(device, LEGACY_STREAM) for _ in range(2)]

    def upload(self, target: int, source: int, nbytes: int) -> None:
        for number, piece in enumerate(runs(nbytes, _PIECE_BYTES)):
            buffer, last_read = ctypes.addressof(self._buffers[number % 2]), self._last_reads[number % 2]
            if number >= 2:
                last_read.wait_while_current()
            ctypes.memmove(buffer, source + piece.start, piece.stop - piece.start)
            call(driver.cuMemcpyHtoDAsync, target + piece.start, buffer, piece.stop - piece.start, LEGACY_STREAM)
            last_read.record(LEGACY_STREAM)
        call(driver.cuStreamSynchronize, LEGACY_STREAM)


@functools.cache
def _idle_buffers(device: Device) -> collections.deque[_DoubleBuffer]:
    """Returns this GPU's unused staging buffers, which are kept for later uploads because pinning is slow."""
    return collections.deque(maxlen=_KEPT_DOUBLE_BUFFERS)
