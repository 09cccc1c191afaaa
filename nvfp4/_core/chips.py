"""What the planner needs to know about a GPU."""

import functools
from dataclasses import dataclass

from .sizes import round_up

MAX_GRID_SIDE = 65535  # CUDA's limit on a grid's y and z dimensions
_REGISTERS_PER_SCHEDULER, _SCHEDULERS = 16384, 4
RESERVED_SHARED_BYTES = 1024  # the shared memory that the driver reserves in each thread block
_TARGETS = {
    (8, 0): "sm_80",
    (8, 6): "sm_80",
    (8, 7): "sm_87",  # Jetson Orin; NVIDIA promises that sm_80 runs on later 8.x only for desktop GPUs
    (8, 9): "sm_89",
    (9, 0): "sm_90a",
    (10, 0): "sm_100a",
    (10, 3): "sm_103a",
}


def target_for(capability: tuple[int, int]) -> str | None:
    """Returns the target whose cubins run on this compute capability, or None if none is built for it."""
    return "sm_120f" if capability[0] == 12 else _TARGETS.get(capability)


@dataclass(frozen=True)
class Chip:
    target: str
    sm_count: int
    shared_bytes: int  # the shared memory of one SM
    memory_speed: float  # nominal bandwidth in bytes per nanosecond, which is GB/s

    @functools.cached_property
    def _number(self) -> int:
        return int(self.target.removeprefix("sm_").rstrip("af"))

    @property
    def has_tma(self) -> bool:
        """Whether the chip has TMA. The same chips, Hopper and later, can overlap launches."""
        return self._number >= 90

    @property
    def has_warpgroup_mma(self) -> bool:
        return self._number == 90

    @property
    def is_blackwell(self) -> bool:
        return self._number >= 100

    def shared_bytes_each(self, ctas_per_sm: int) -> int:
        """Returns the most shared memory that a thread block may use if `ctas_per_sm` of them are to fit on an SM."""
        return self.shared_bytes // ctas_per_sm - RESERVED_SHARED_BYTES


def warps_per_sm(registers: int) -> int:
    """Returns how many warps fit in an SM's register file, if each thread uses this many registers."""
    return _SCHEDULERS * (_REGISTERS_PER_SCHEDULER // (32 * round_up(registers, 8)))
