"""The GEMV kernels. A new one is a subclass of `Config`, and an entry in KERNELS."""

from ..._core.chips import Chip
from .direct import Direct
from .interface import Config
from .ring import CpAsync, Tma

__all__ = ["KERNELS", "Config", "Direct", "kernels_for"]

# A call goes to the first that is meant for it and does not refuse it, or else to Direct, which refuses nothing.
KERNELS: dict[str, type[Config]] = {config.kernel: config for config in (Direct, Tma, CpAsync)}


def kernels_for(chip: Chip) -> tuple[str, ...]:
    return tuple(name for name, config in KERNELS.items() if config.runs_on(chip))
