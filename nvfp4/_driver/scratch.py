"""Memory that is taken and given back in a stream's order."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from .device import Device
from .memory import allocate_with
from .status import call
from .streams import relaxed_capture

_KEPT_SCRATCH_BYTES = 256 << 20  # giving memory back to the system, and taking it again, is slow


@functools.cache
def _scratch_pool(device: Device) -> Any:
    """Our own, so that the settings of the default pool stay the program's."""
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.ordinal
    with relaxed_capture():
        pool = call(driver.cuMemPoolCreate, properties)
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(driver.cuMemPoolSetAttribute, pool, threshold, driver.cuuint64_t(_KEPT_SCRATCH_BYTES))
    return pool


@contextmanager
def scratch(device: Device, nbytes: int, stream: int) -> Iterator[int]:
    """The address of memory for work that is put on `stream` meanwhile. Nothing waits, and it can be captured."""
    with device.current():
        pointer = allocate_with(device, driver.cuMemAllocFromPoolAsync, nbytes, _scratch_pool(device), stream)
        try:
            yield pointer
        finally:
            call(driver.cuMemFreeAsync, pointer, stream)
