"""Checks and builds tensor maps, for the kernels that fetch weights by TMA."""

from ..._core.chips import Chip
from ..._core.formats import Shape
from ..._core.sizes import round_up
from ..launch import TensorMap
from ..problem import Problem, Strided


def refusal(problem: Problem, chip: Chip) -> str | None:
    """Returns the reason why TMA cannot fetch this problem's codes, or None if it can."""
    if not chip.has_tma:
        return f"it needs sm_90 or later, and this is {chip.target}"
    for codes in (w.codes for w in problem.weights):
        if not runs_forwards(codes, problem.rows, problem.format.code_bytes(problem.columns)):
            return f"codes must run forwards in distinct rows, got strides {codes.outer, codes.inner, codes.step}"
    return None


def runs_forwards(part: Strided, rows: int, row_bytes: int) -> bool:
    """Returns whether no batch stride is negative and each row lies after the previous one, as TMA needs."""
    return min(part.outer, part.inner) >= 0 and (rows == 1 or part.step >= row_bytes)


def of(problem: Problem, part: Strided, axes: tuple[tuple[int, int], ...], box: Shape, chip: Chip) -> TensorMap:
    """Returns the tensor map of `part`, which is the codes or the scales of the weights.

    `axes` are the (size, stride) pairs within one matrix, innermost first. The map has those, then the call's inner and
    outer axes.
    """
    row_bytes = axes[0][0]
    others = *axes[1:], (problem.inner, part.inner), (problem.experts or problem.outer, part.outer)
    shape, strides = [row_bytes], []
    reach = round_up(row_bytes, 16)
    for size, stride in others:
        # A broadcast axis has stride 0. In the map it gets length 1, and a stride that spans all earlier axes.
        shape.append(size if stride else 1)
        strides.append(stride or reach)
        reach = max(reach, shape[-1] * strides[-1])
    return TensorMap.of(tuple(shape), tuple(strides), (*box, 1, 1), chip)
