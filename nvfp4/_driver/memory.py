"""GPU memory, and copies of contiguous bytes."""

import ctypes
import functools
import platform
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from .device import Device
from .holding import hold_until
from .in_use import in_use
from .status import CudaError, call, failure
from .streams import LEGACY_STREAM, Event, on_collection, release_with

_MEMINFO, _LEAST_SYSTEM_BYTES = Path("/proc/meminfo"), 1 << 30


def allocate_with(device: Device, function: Any, nbytes: int, *arguments: Any) -> int:
    try:
        return int(call(function, max(nbytes, 1), *arguments))
    except CudaError as error:
        raise type(error)(f"could not allocate {nbytes:,} bytes on cuda:{device.ordinal}: {error}") from None


class Allocation:
    """Freed when collected. Our running kernels finish first."""

    def __init__(self, device: Device, nbytes: int) -> None:
        with device.current():
            in_use(device).free()  # whatever a capture held up
            self.pointer = allocate_with(device, driver.cuMemAlloc, nbytes)
        on_collection(self, device, functools.partial(in_use(device).free, self.pointer))


def free_bytes(device: Device) -> int:
    """On an integrated GPU, it leaves the system a sixteenth of all memory, and at least 1 GiB."""
    with device.current():
        in_use(device).free()
        status, free, total = driver.cuMemGetInfo()
    if status:
        raise failure(driver.cuMemGetInfo, status)
    # Under WSL, the GPU's memory comes from Windows and not from Linux.
    if device.is_integrated and "microsoft" not in platform.release().lower():
        return max(0, _available_on_the_host() - max(_LEAST_SYSTEM_BYTES, int(total) // 16))
    return int(free)


def _available_on_the_host() -> int:
    """Unlike the driver's figure, this counts the page cache, which the system gives up when asked."""
    fields = dict(line.split()[:2] for line in _MEMINFO.read_text().splitlines())
    return 1024 * int(fields["MemAvailable:"])


def pinned(device: Device, kind: Any) -> Any:
    """A value of a ctypes type in the host's memory, which kernels can write at the same address."""
    with device.current():
        address = call(driver.cuMemHostAlloc, ctypes.sizeof(kind), driver.CU_MEMHOSTALLOC_DEVICEMAP)
    value = kind.from_address(int(address))
    release_with(value, device, driver.cuMemFreeHost, address)
    return value


def is_pinned(device: Device, address: int) -> bool:
    """The driver knows nothing of pageable memory, and gives an error for it."""
    with device.current():
        return not driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)[0]


def enqueue_upload(device: Device, target: int, source: int, nbytes: int, stream: int, owner: object) -> None:
    """The driver may read even pageable memory after it returns, so `owner` is held until the copy has ended."""
    with device.current():
        call(driver.cuMemcpyHtoDAsync, target, source, nbytes, stream)
        hold_until(device, Event(device, stream), owner)


def upload(device: Device, target: int, source: int, nbytes: int) -> None:
    with device.current():
        call(driver.cuMemcpyHtoDAsync, target, source, nbytes, LEGACY_STREAM)
        call(driver.cuStreamSynchronize, LEGACY_STREAM)


def download(device: Device, target: int, source: int, nbytes: int) -> None:
    with device.current():
        call(driver.cuMemcpyDtoHAsync, target, source, nbytes, LEGACY_STREAM)
        call(driver.cuStreamSynchronize, LEGACY_STREAM)


def fill_words(device: Device, target: int, word: int, count: int, stream: int) -> None:
    with device.current():
        call(driver.cuMemsetD32Async, target, word, count, stream)
