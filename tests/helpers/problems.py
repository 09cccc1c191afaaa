"""Chips and problems to plan for, with no memory behind them."""

import numpy as np

from nvfp4._core.chips import Chip
from nvfp4._core.operands import Operands
from nvfp4._core.packed import PackedLayout
from nvfp4._core.view import Layout, contiguous_strides
from nvfp4._plan.problem import describe

KB = 1024
CHIPS = {
    "B200": Chip("sm_100a", 148, 228 * KB, 8000),
    "B300": Chip("sm_103a", 160, 228 * KB, 8000),
    "RTX 5090": Chip("sm_120f", 170, 100 * KB, 1792),
    "GB10": Chip("sm_120f", 48, 100 * KB, 273),
    "H200": Chip("sm_90a", 132, 228 * KB, 4814),
    "H100": Chip("sm_90a", 132, 228 * KB, 3352),
    "RTX 4090": Chip("sm_89", 128, 100 * KB, 1008),
    "Orin": Chip("sm_87", 16, 164 * KB, 205),
    "A100": Chip("sm_80", 108, 164 * KB, 2039),
    "RTX 3060": Chip("sm_80", 28, 100 * KB, 360),
}


def layout(shape, dtype="uint8", alignment=32):
    """Rows start on multiples of `alignment`, and unless that is 32, the first on no more."""
    dtype = np.dtype(dtype)
    alignment = max(alignment, dtype.itemsize)
    pitch = shape[-1] * dtype.itemsize + -shape[-1] * dtype.itemsize % alignment
    return Layout(shape, (*contiguous_strides(shape[:-1], pitch), dtype.itemsize), dtype, 0, alignment % 32)


def packed(shape, alignment=32, blocked=False, format="nvfp4"):
    if format == "fp8":
        return PackedLayout(layout(shape, alignment=alignment), None, None, False)
    *leading, rows, columns = shape
    scales = (*leading, -(-rows // 128), -(-columns // 64), 512) if blocked else (*leading, rows, columns // 16)
    return PackedLayout(
        layout((*leading, rows, columns // 2), alignment=alignment), layout(scales, alignment=alignment), None, blocked
    )


def problem(rows, columns, matrices=1, vectors=1, x_type="bfloat16", gated=False, experts=False, **placement):
    """`experts` may be "weighted". With them there are `matrices` tokens, of `vectors` slots each."""
    w = packed((matrices, rows, columns) if experts else (matrices, 1, rows, columns), **placement)
    x_shape = matrices, vectors, columns
    x = packed(x_shape) if x_type == "nvfp4" else layout(x_shape, x_type)
    ids = layout(x_shape[:2], "int32") if experts else None
    factors = layout(x_shape[:2], "float32") if experts == "weighted" else None
    out = layout((matrices, rows) if factors else (matrices, vectors, rows), "float32")
    return describe(Operands(w, x, w if gated and not factors else None, experts=ids, expert_weights=factors, out=out))
