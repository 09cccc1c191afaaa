"""The GEMV kernels. A new one is a subclass of `Config`, and an entry in DESIGNS."""

from ..._core.chips import Chip
from .direct import Direct
from .interface import Config
from .persistent import Persistent
from .ring import CpAsync, Tma

__all__ = ["DESIGNS", "KERNELS", "Config", "Direct", "kernels_for"]

# By cubin. A call goes to the first that is meant for it and does not refuse it, or else to Direct.
DESIGNS: dict[str, type[Config]] = {design.cubin: design for design in (Persistent, Direct, Tma, CpAsync)}

# By the names that users force, each with its design that refuses least.
KERNELS: dict[str, type[Config]] = {design.kernel: design for design in (Direct, Tma, CpAsync)}


def kernels_for(chip: Chip) -> tuple[str, ...]:
    return tuple(name for name, design in KERNELS.items() if design.runs_on(chip))
