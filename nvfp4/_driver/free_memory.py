"""How much of a GPU's memory is free for this process."""

import functools
import platform
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import driver

from .._core.sizes import round_up
from .device import Device
from .in_use import in_use
from .status import OutOfGpuMemory, call, failure
from .streams import relaxed_capture

_ALLOCATION_UNIT = 2 << 20  # The driver rounds a large allocation up to this, and small ones share such a unit.
_MEMINFO, _LEAST_SYSTEM_BYTES = Path("/proc/meminfo"), 1 << 30
_PROBE_BYTES = 16 << 20


def free_bytes(device: Device) -> int:
    """On an integrated GPU, it leaves the system a sixteenth of all memory, and at least 1 GiB."""
    with device.current(), relaxed_capture():
        in_use(device).free()
        return ledger(device).free_bytes()


def footprint(nbytes: int) -> int:
    """Returns the most free memory that allocations of this size take, for each of them."""
    return round_up(nbytes, _ALLOCATION_UNIT) if nbytes > _ALLOCATION_UNIT // 2 else 1 << (nbytes - 1).bit_length()


class _Reading(NamedTuple):
    reported: int
    free: int
    allocated: int  # by this package so far
    freed: int


class Ledger:
    """Adds up what this package allocates and frees, for a driver that does not report freed memory as free.

    Under WSL2 the driver's figure can stay at its lowest for good, though the memory can be allocated again. The GPU
    must be current for every call. There is no lock, since a free can interrupt anything.
    """

    def __init__(self, device: Device) -> None:
        self._device, self.allocated, self.freed = device, 0, 0
        reported = _reported(device)
        self._last = _Reading(reported, free=reported, allocated=0, freed=0)

    def free_bytes(self) -> int:
        try:
            hides_frees = self._hides_frees
        except OutOfGpuMemory:  # With so little memory, it makes no difference.
            hides_frees = False
        return self._read() if hides_frees else _reported(self._device)

    def note_failed_allocation(self, nbytes: int) -> None:
        """An allocation that fails shows that less than its size is free, whatever the sums say."""
        free = min(self._read(), max(nbytes - 1, 0))
        self._last = self._last._replace(free=free)

    def _read(self) -> int:
        last, reported, allocated, freed = self._last, _reported(self._device), self.allocated, self.freed
        # If the driver's figure fell by more than was allocated here, something else has taken the rest.
        taken = max(allocated - last.allocated, last.reported - reported)
        free = max(reported, last.free - taken + freed - last.freed)
        self._last = _Reading(reported, free, allocated, freed)
        return free

    @functools.cached_property
    def _hides_frees(self) -> bool:
        pointer = call(driver.cuMemAlloc, _PROBE_BYTES)
        self.allocated += _PROBE_BYTES
        before = _reported(self._device)
        call(driver.cuMemFree, pointer)
        self.freed += _PROBE_BYTES
        return _reported(self._device) == before


ledger = functools.cache(Ledger)


def _reported(device: Device) -> int:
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
