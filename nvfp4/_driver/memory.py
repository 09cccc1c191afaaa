"""Allocates GPU memory and pinned host memory, and copies contiguous bytes."""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver

from .device import Device
from .free_memory import footprint, ledger
from .holding import hold_until
from .in_use import in_use
from .status import CudaError, OutOfGpuMemory, call
from .streams import LEGACY_STREAM, Event, on_collection, release_with


def allocate_with(device: Device, function: Any, nbytes: int, *arguments: Any) -> int:
    """Calls one of the driver's allocation functions and returns the address. An error names the size and GPU."""
    try:
        return int(call(function, max(nbytes, 1), *arguments))
    except CudaError as error:
        raise type(error)(f"could not allocate {nbytes:,} bytes on cuda:{device.ordinal}: {error}") from None


class Allocation:
    """GPU memory that is freed when this object is collected, once our running kernels have finished."""

    def __init__(self, device: Device, nbytes: int) -> None:
        with device.current():
            in_use(device).free()  # carry out any frees that a capture deferred
            totals = ledger(device)
            try:
                self.pointer = allocate_with(device, driver.cuMemAlloc, nbytes)
            except OutOfGpuMemory:
                totals.note_failed_allocation(nbytes)
                raise
        taken = footprint(nbytes)
        totals.allocated += taken
        on_collection(self, device, functools.partial(_free, device, self.pointer, taken))


def _free(device: Device, pointer: int, taken: int) -> None:
    in_use(device).free(pointer)
    ledger(device).freed += taken


def pinned(device: Device, kind: Any) -> Any:
    """Allocates an instance of the ctypes type `kind` in pinned host memory. Kernels can use the same address."""
    with device.current():
        address = call(driver.cuMemHostAlloc, ctypes.sizeof(kind), driver.CU_MEMHOSTALLOC_DEVICEMAP)
    value = kind.from_address(int(address))
    release_with(value, device, driver.cuMemFreeHost, address)
    return value


def is_pinned(device: Device, address: int) -> bool:
    """Returns whether the host memory at `address` is pinned.

    Pageable memory has no memory type. cuPointerGetAttributes reports that as 0, while cuPointerGetAttribute would
    return an error, which memcheck reports.
    """
    attributes = [driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE]
    with device.current():
        return bool(call(driver.cuPointerGetAttributes, 1, attributes, address)[0])


def enqueue_upload(device: Device, target: int, source: int, nbytes: int, stream: int, owner: object) -> None:
    """Enqueues a copy from host memory, which must not be a mapped file.

    The driver may read `source` after this returns, so `owner` is kept alive until the copy is done.
    """
    with device.current():
        call(driver.cuMemcpyHtoDAsync, target, source, nbytes, stream)
        hold_until(device, Event(device, stream), owner)


def download(device: Device, target: int, source: int, nbytes: int) -> None:
    with device.current():
        call(driver.cuMemcpyDtoHAsync, target, source, nbytes, LEGACY_STREAM)
        call(driver.cuStreamSynchronize, LEGACY_STREAM)


def fill_words(device: Device, target: int, word: int, count: int, stream: int) -> None:
    with device.current():
        call(driver.cuMemsetD32Async, target, word, count, stream)
