"""Products with dense weights: ptx/decoder/dense.cu."""

import math
from typing import Any

from ...._core.formats import FLOAT32
from ...._core.operands import Operands
from ...._core.sizes import ceil_div
from ...._core.view import View
from ...._runtime.params import ACTIVATION_NUMBERS, TYPE_NUMBERS, Strided
from ..._program import Linear
from .. import params
from ..params import DENSE_COLUMNS, DENSE_ROWS
from .kernel_call import KernelCall, StepShape


def product(
    linear: Linear, operands: Operands[Any, Any], step: StepShape, *, may_run_beside: bool = False
) -> KernelCall:
    w, x, _, _, ids, topk_weights, _, out = operands
    assert out is not None
    *_, rows, pitch = w.shape
    slots = linear.experts.width if linear.experts else linear.groups
    p = params.DenseParams(
        w=Strided(w.pointer, w.strides[0], 0, w.strides[-2]),
        x=_by_token_and_slot(x),
        out=_by_token_and_slot(out[:, None] if topk_weights else out),
        experts=_by_token_and_slot(ids),
        topk_weights=_by_token_and_slot(topk_weights),
        bias=step.memory.address(linear.bias),
        activation=ACTIVATION_NUMBERS[linear.activation or "none"],
        out_type=TYPE_NUMBERS[out.dtype.name],
        rows=rows,
        pitch=pitch,
        tokens=step.tokens,
        summed_slots=slots if topk_weights else 1,
        adds=linear.adds,
    )
    each_pass = ceil_div(rows, DENSE_ROWS), 1 if topk_weights else slots
    # A small layer takes as long as one warp's steps, so it gets more warps and more thread blocks. Whole spans
    # keep to one way, since their bits must not depend on how many there are.
    ctas = ceil_div(step.tokens, 1 if ids else 8) * math.prod(each_pass)
    is_small = ctas < 2 * step.chip.sm_count and not step.span_tokens
    vectors = 8 if ids or is_small or step.tokens <= 8 else 32
    grid = ceil_div(step.tokens, 1 if ids else vectors), *each_pass
    warps = min(ceil_div(pitch, DENSE_COLUMNS), 16 if is_small else 4)
    symbol = f"dense_{'beside' if may_run_beside and is_small else vectors}_{w.dtype}_{x.dtype}"
    return KernelCall("dense", symbol, grid, warps, p, warps * vectors * DENSE_ROWS * FLOAT32.itemsize)


def _by_token_and_slot(view: View | None) -> Strided:
    if view is None:
        return Strided()
    return Strided(view.pointer, view.strides[0], view.strides[1] if view.shape[1] > 1 else 0, view.dtype.itemsize)
