"""Works out how much of a GPU's memory is free for this process."""

import functools
import platform
from typing import NamedTuple

from cuda.bindings import driver

from .._core.host_memory import available_on_the_host
from .._core.sizes import round_up
from .device import Device
from .in_use import in_use
from .status import OutOfGpuMemory, call, failure
from .streams import relaxed_capture

_ALLOCATION_UNIT = 2 << 20  # The driver rounds a large allocation up to this, and small ones share such a unit.
_LEAST_SYSTEM_BYTES = 1 << 30
_PROBE_BYTES = 16 << 20


def free_bytes(device: Device) -> int:
    """Returns how many bytes this process can still allocate on the GPU.

    On an integrated GPU, that leaves the system a sixteenth of all memory, and at least 1 GiB.
    """
    with device.current(), relaxed_capture():
        in_use(device).free()
        return ledger(device).free_bytes()


def footprint(nbytes: int) -> int:
    """Returns the most free memory that each allocation of `nbytes` uses up, after the driver's rounding."""
    return round_up(nbytes, _ALLOCATION_UNIT) if nbytes > _ALLOCATION_UNIT // 2 else 1 << (nbytes - 1).bit_length()


class _Reading(NamedTuple):
    reported: int  # the free bytes that the driver reported
    free: int  # the free bytes by the ledger's own estimate
    allocated: int  # the total bytes that this package had allocated by then
    freed: int  # the total bytes that it had freed by then


class Ledger:
    """Adds up what this package allocates and frees, for a driver that does not report freed memory as free.

    Under WSL2 the driver's figure can stay at its lowest value forever, though the memory can be allocated again. The
    GPU must be current for every call. There is no lock, since the garbage collector can run a free at any point.
    """

    def __init__(self, device: Device) -> None:
        self._device, self.allocated, self.freed = device, 0, 0
        reported = _reported(device)
        self._last = _Reading(reported, free=reported, allocated=0, freed=0)

    def free_bytes(self) -> int:
        try:
            hides_frees = self._hides_frees
        except OutOfGpuMemory:  # If even the probe does not fit, both figures are close to zero.
            hides_frees = False
        return self._read() if hides_frees else _reported(self._device)

    def note_failed_allocation(self, nbytes: int) -> None:
        """Lowers the estimate to below `nbytes`, since the failure shows that less is free, whatever the totals say."""
        free = min(self._read(), max(nbytes - 1, 0))
        self._last = self._last._replace(free=free)

    def _read(self) -> int:
        """Updates the estimate of free bytes with what has happened since the last reading, and returns it."""
        last, reported, allocated, freed = self._last, _reported(self._device), self.allocated, self.freed
        # If the driver's figure fell by more than was allocated here, something else has taken the rest.
        taken = max(allocated - last.allocated, last.reported - reported)
        free = max(reported, last.free - taken + freed - last.freed)
        self._last = _Reading(reported, free, allocated, freed)
        return free

    @functools.cached_property
    def _hides_frees(self) -> bool:
        """Whether the driver's figure fails to rise after a free, which one trial allocation finds out."""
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
        # The driver's figure would count the page cache as used.
        return max(0, available_on_the_host() - max(_LEAST_SYSTEM_BYTES, int(total) // 16))
    return int(free)
