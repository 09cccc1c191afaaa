"""Chooses a kernel and its configuration from the shape."""

from .._formats import BLOCK_COLUMNS, ceil_div
from . import direct, ring
from .chips import Chip, warps_per_sm
from .direct import DirectConfig
from .problem import Problem
from .ring import RingConfig

Config = DirectConfig | RingConfig


def choose(problem: Problem, chip: Chip, kernel: str | None, overlap: bool) -> Config:
    if kernel is None:
        usable = [name for name in ("tma", "cp_async") if ring.refusal(name, problem, chip) is None]
        kernel = usable[0] if usable and ring.vectors_per_pass(problem) > 1 else "direct"
    if kernel == "direct":
        blocks = direct.widest_load(problem, chip)
        return DirectConfig(blocks, 16, 2, 16, 0)
    if reason := ring.refusal(kernel, problem, chip):
        raise ValueError(f"kernel {kernel!r} cannot serve this call: {reason}")
    return RingConfig(kernel, 2, 2, 2, 3)
