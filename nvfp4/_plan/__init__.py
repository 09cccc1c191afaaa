"""Pure planning: a problem and a chip give a kernel, a grid, shared memory and tensor maps."""

from .._core.chips import Chip

KERNELS = ("direct", "tma", "cp_async")


def kernels_for(chip: Chip) -> tuple[str, ...]:
    return tuple(name for name in KERNELS if name != "tma" or chip.has_tma)
