"""Chooses a kernel and its configuration: from the user's tuning where there is any, and otherwise by rule."""

from collections.abc import Iterator
from typing import NamedTuple

from .._core.chips import Chip
from .kernels import DESIGNS, KERNELS, Config, Direct, ring
from .problem import Problem


class Decision(NamedTuple):
    config: Config
    source: str  # "tuning" or "rules"


def key_of(problem: Problem, overlap: bool) -> str:
    """Returns the key under which tuning stores the best configuration for this problem.

    It names the matrix's shape, the number of vectors in all and in one pass, the type of x, and any features in use.
    """
    features = {
        "fp8": not problem.format.has_scales,
        "gated": problem.gated,
        "experts": problem.experts,
        "weighted": problem.weighted,
        "blocked": problem.blocked,
        "overlap": overlap,
    }
    sizes = f"{problem.rows}x{problem.columns} vectors={problem.batch_size}/{ring.vectors_per_pass(problem)}"
    return " ".join([sizes, problem.x_type, *(name for name, present in features.items() if present)])


def choose(problem: Problem, chip: Chip, kernel: str | None, overlap: bool, tuned: Config | None = None) -> Decision:
    """Returns `tuned` if it can run this call, and otherwise the configuration that the rules prefer.

    `kernel` is a name that the user has forced, or None. `overlap` says whether the launch may start before the
    previous kernel ends.
    """
    if tuned is not None and kernel in (None, tuned.kernel) and tuned.fits(problem, chip):
        return Decision(tuned, "tuning")
    return Decision(_design_for(problem, chip, kernel, overlap).default(problem, chip, overlap), "rules")


def _design_for(problem: Problem, chip: Chip, kernel: str | None, overlap: bool) -> type[Config]:
    """Returns the first design that is wanted for the call and can run it, or else `Direct`."""
    if kernel is None:
        wanted = (design for design in DESIGNS.values() if design.is_meant_for(problem, chip, overlap))
    elif reason := KERNELS[kernel].refusal(problem, chip):
        raise ValueError(f"kernel {kernel!r} cannot serve this call: {reason}")
    else:
        wanted = (design for design in DESIGNS.values() if design.kernel == kernel)
    return next((design for design in wanted if not design.refusal(problem, chip)), Direct)


def candidates(problem: Problem, chip: Chip) -> Iterator[Config]:
    """Yields every configuration of every kernel that is worth timing for this problem."""
    for design in DESIGNS.values():
        yield from design.candidates(problem, chip)
