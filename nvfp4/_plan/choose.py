"""Chooses a kernel and its configuration: from a measurement where there is one, and otherwise by rule."""

from collections.abc import Iterator
from typing import NamedTuple

from .._core.chips import Chip
from .kernels import KERNELS, Config, Direct, ring
from .problem import Problem
from .table import MEASURED


class Choice(NamedTuple):
    config: Config
    source: str  # "tuning", "table" or "rules"


def key_of(problem: Problem, overlap: bool) -> str:
    """What a measurement holds for: the shape, vectors in all and in a pass, x's type, and any features."""
    features = {
        "gated": problem.gated,
        "experts": problem.experts,
        "weighted": problem.weighted,
        "blocked": problem.blocked,
        "overlap": overlap,
    }
    sizes = f"{problem.rows}x{problem.columns} vectors={problem.places}/{ring.vectors_per_pass(problem)}"
    return " ".join([sizes, problem.x_type, *(name for name, present in features.items() if present)])


def choose(problem: Problem, chip: Chip, kernel: str | None, overlap: bool, tuned: Config | None = None) -> Choice:
    entry = MEASURED.get((chip.target, chip.sm_count), {}).get(key_of(problem, overlap))
    for config, source in (tuned, "tuning"), (entry, "table"):
        if config is not None and kernel in (None, config.kernel) and config.fits(problem, chip):
            return Choice(config, source)
    return choose_by_rule(problem, chip, kernel, overlap)


def choose_by_rule(problem: Problem, chip: Chip, kernel: str | None, overlap: bool) -> Choice:
    if kernel is None:
        willing = (each for each in KERNELS.values() if each.is_meant_for(problem) and not each.refusal(problem, chip))
        kernel = next(willing, Direct).kernel
    elif reason := KERNELS[kernel].refusal(problem, chip):
        raise ValueError(f"kernel {kernel!r} cannot serve this call: {reason}")
    return Choice(KERNELS[kernel].default(problem, chip, overlap), "rules")


def candidates(problem: Problem, chip: Chip) -> Iterator[Config]:
    """Everything that is worth timing."""
    for kernel in KERNELS.values():
        yield from kernel.candidates(problem, chip)
