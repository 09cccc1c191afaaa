"""Plans a weighted sum over experts as two launches.

A slot is one of the k experts that a token chose. The first launch writes each slot's product to scratch memory in
float32, and then ptx/products/sum_slots.cu adds up each token's slots.
"""

from dataclasses import replace
from typing import NamedTuple

from .._core.chips import MAX_GRID_SIDE, Chip
from .._core.formats import FLOAT32
from .._core.sizes import ceil_div
from .kernels import Direct
from .launch import Plan
from .problem import Problem, Strided

_THREADS, _ROWS_EACH = 128, 4  # sum_slots has this many threads in a block, and rows for each thread


class TwoLaunches(NamedTuple):
    products: Problem  # the first launch, whose `out` is the scratch memory
    sums: Problem  # the second launch, whose `x` is that same memory
    plan_of_sums: Plan
    scratch_bytes: int


def needs_two_launches(problem: Problem, chip: Chip, kernel: str | None) -> bool:
    """Returns whether the call sums over experts, and will not go to a kernel that can do so itself.

    Only `direct` can, since only there does one thread block have all of a token's slots.
    """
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
