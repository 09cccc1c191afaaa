"""A sum over experts in two launches: a product that keeps each slot apart, then ptx/products/sum_slots.cu."""

from dataclasses import replace
from typing import NamedTuple

from .._core.chips import MAX_GRID_SIDE, Chip
from .._core.formats import FLOAT32
from .._core.sizes import ceil_div
from .kernels import Direct
from .launch import Plan
from .problem import Problem, Strided

_THREADS, _ROWS_EACH = 128, 4


class TwoLaunches(NamedTuple):
    products: Problem  # whose `out` is the scratch memory
    sums: Problem  # whose `x` is the same memory
    plan_of_sums: Plan
    scratch_bytes: int


def needs_two_launches(problem: Problem, chip: Chip, kernel: str | None) -> bool:
    """Only `direct` can sum over slots itself, since only there does one thread block have all of a token's."""
    goes_to_direct = kernel == Direct.kernel or (kernel is None and not problem.is_worth_sharing)
    return problem.weighted and not (goes_to_direct and Direct.refusal(problem, chip) is None)


def in_two_launches(problem: Problem) -> TwoLaunches:
    quads = ceil_div(problem.rows, _ROWS_EACH)
    pitch = quads * _ROWS_EACH * FLOAT32.itemsize
    scratch = Strided(problem.inner * pitch, pitch, FLOAT32.itemsize, FLOAT32, misalignment=0)
    products = replace(problem, operands=problem.operands._replace(expert_weights=None, residual=None, out=scratch))
    sums = replace(problem, operands=problem.operands._replace(x=scratch))
    grid = ceil_div(quads, _THREADS), min(problem.outer, MAX_GRID_SIDE), 1
    return TwoLaunches(products, sums, Plan("sum_slots", "sum_slots", grid, (_THREADS, 1)), problem.batch_size * pitch)
