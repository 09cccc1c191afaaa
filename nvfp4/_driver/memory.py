"""GPU memory, and copies of contiguous bytes."""

import functools

from cuda.bindings import driver

from .device import Device
from .in_use import in_use
from .status import CudaError, call
from .streams import LEGACY_STREAM, on_collection


class Allocation:
    """Freed when collected. Our running kernels finish first."""

    def __init__(self, device: Device, nbytes: int) -> None:
        with device.current():
            in_use(device).free()  # whatever a capture held up
            try:
                self.pointer = int(call(driver.cuMemAlloc, max(nbytes, 1)))
            except CudaError as error:
                raise CudaError(f"could not allocate {nbytes:,} bytes on cuda:{device.ordinal}: {error}") from None
        on_collection(self, device, functools.partial(in_use(device).free, self.pointer))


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
