"""The planners of the GEMV kernels. To add a kernel, subclass `Config` and add it to DESIGNS and KERNELS."""

from ..._core.chips import Chip
from .direct import Direct
from .gemm import Gemm
from .grouped import Grouped
from .interface import Config
from .persistent import Persistent
from .ring import CpAsync, Tma

__all__ = ["DESIGNS", "KERNELS", "Config", "Direct", "kernels_for"]

# Every design, by the name of its cubin. Unless a kernel is forced, a call goes to the first design here that is meant
# for it and does not refuse it, or else to Direct.
DESIGNS: dict[str, type[Config]] = {
    design.cubin: design for design in (Persistent, Grouped, Direct, Gemm, Tma, CpAsync)
}

# The names that users can force with `kernel=`. Where designs share a name, as Persistent and Tma do, this holds the
# one that accepts the most calls.
KERNELS: dict[str, type[Config]] = {design.kernel: design for design in (Direct, Tma, CpAsync, Gemm)}


def kernels_for(chip: Chip) -> tuple[str, ...]:
    return tuple(name for name, design in KERNELS.items() if design.runs_on(chip))
