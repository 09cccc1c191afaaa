"""What a plan needs to know of a GPU."""

import functools
from dataclasses import dataclass

from .sizes import round_up

MAX_GRID_SIDE = 65535  # y and z
_REGISTERS_PER_SCHEDULER, _SCHEDULERS = 16384, 4
RESERVED_SHARED_BYTES = 1024  # the driver's, in each thread block
_TARGETS = {
    (8, 0): "sm_80",
    (8, 6): "sm_80",
    (8, 7): "sm_87",  # Jetson Orin. NVIDIA promises that sm_80 runs on later minors only for desktop GPUs
    (8, 9): "sm_89",
    (9, 0): "sm_90a",
    (10, 0): "sm_100a",
    (10, 3): "sm_103a",
}


def target_for(capability: tuple[int, int]) -> str | None:
    """The cubins that run on a compute capability."""
    return "sm_120f" if capability[0] == 12 else _TARGETS.get(capability)


@dataclass(frozen=True)
class Chip:
    target: str
    sm_count: int
    shared_bytes: int  # in each SM
    memory_speed: float  # nominal, in bytes a nanosecond

    @functools.cached_property
    def _number(self) -> int:
        return int(self.target.removeprefix("sm_").rstrip("af"))

    @property
    def has_tma(self) -> bool:
        """And with it, launches that overlap."""
        return self._number >= 90

    @property
    def has_warpgroup_mma(self) -> bool:
        return self._number == 90

    @property
    def is_blackwell(self) -> bool:
        return self._number >= 100

    def shared_bytes_each(self, ctas_per_sm: int) -> int:
        return self.shared_bytes // ctas_per_sm - RESERVED_SHARED_BYTES


def warps_per_sm(registers: int) -> int:
    """How many warps fit, when each thread has this many registers."""
    return _SCHEDULERS * (_REGISTERS_PER_SCHEDULER // (32 * round_up(registers, 8)))
