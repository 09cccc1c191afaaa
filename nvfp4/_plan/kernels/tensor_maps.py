"""What the kernels that fetch by TMA share."""

from ..._core.chips import Chip
from ..._core.formats import Shape
from ..._core.sizes import round_up
from ..launch import TensorMap
from ..problem import Problem, Strided


def refusal(problem: Problem, chip: Chip) -> str | None:
    if not chip.has_tma:
        return f"it needs sm_90 or later, and this is {chip.target}"
    for codes in (w.codes for w in problem.weights):
        if not runs_forwards(codes, problem.rows, problem.format.code_bytes(problem.columns)):
            return f"codes must run forwards in distinct rows, got strides {codes.outer, codes.inner, codes.step}"
    return None


def runs_forwards(part: Strided, rows: int, row_bytes: int) -> bool:
    return min(part.outer, part.inner) >= 0 and (rows == 1 or part.step >= row_bytes)


def of(problem: Problem, part: Strided, axes: tuple[tuple[int, int], ...], box: Shape, chip: Chip) -> TensorMap:
    """`axes` are the sizes and strides within one matrix, innermost first. The call's inner and outer axes follow."""
    row_bytes = axes[0][0]
    others = *axes[1:], (problem.inner, part.inner), (problem.experts or problem.outer, part.outer)
    shape, strides = [row_bytes], []
    reach = round_up(row_bytes, 16)
    for size, stride in others:
        # A broadcast axis gets length 1, and a stride as if it held all of the axes before it.
        shape.append(size if stride else 1)
        strides.append(stride or reach)
        reach = max(reach, shape[-1] * strides[-1])
    return TensorMap.of(tuple(shape), tuple(strides), (*box, 1, 1), chip)
