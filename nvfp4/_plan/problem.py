"""From the layouts of a call's operands to the problem that a kernel sees. Every shape rule is here."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._core.blocked import (
    SCALE_ROW_STEP,
    SCALE_TILE_BYTES,
)
from .._core.checks import check_out
from .._core.formats import FLOATS, INT32, INT64, DType, Shape, require_dtype
from .._core.packed import PackedLayout
from .._core.view import WIDEST_LOAD, Layout, broadcast_strides, device_name
from .axes import collapse


class Operands(NamedTuple):
    weights: tuple[PackedLayout, ...]  # one, or gate and up
    x: PackedLayout | Layout
    bias: Layout | None
    ids: Layout | None


@dataclass(frozen=True)
class Strided:
    """An operand's strides in bytes, along the two leading axes and then from row to row."""

    outer: int
    inner: int
    step: int
    dtype: DType
    misalignment: int

    @property
    def start_alignment(self) -> int:
        """Of the start of every matrix or vector."""
        return math.gcd(WIDEST_LOAD, self.misalignment, self.outer, self.inner)

    @property
    def alignment(self) -> int:
        """Of the start of every row."""
        return math.gcd(self.start_alignment, self.step)


@dataclass(frozen=True)
class Matrix:
    codes: Strided
    scales: Strided
    tile_step: int  # blocked scales: from one band of 128 rows to the next; otherwise 0
    global_scale: Strided | None

    @property
    def scale_alignment(self) -> int:
        """Of the start of every row's scales."""
        return math.gcd(self.scales.start_alignment, self.tile_step, 4) if self.tile_step else self.scales.alignment


@dataclass(frozen=True, eq=False)
class Problem:
    """`outer × inner` products of `rows × columns`."""

    rows: int
    columns: int
    outer: int
    inner: int
    shared: bool  # whether the whole inner axis meets the same weights
    experts: int  # how many there are to choose from, along the weights' outer axis; 0 without ids
    weights: tuple[Matrix, ...]
    x: Matrix | Strided  # if dense, `step` goes from column to column
    x_row: tuple[int, int]  # how far each axis moves along the rows of x's blocked scales
    bias: Strided | None
    ids: Strided | None
    out: Strided
    device: int | None

    @property
    def gated(self) -> bool:
        return len(self.weights) == 2

    @property
    def sharing_vectors(self) -> int:
        """How many could share a pass over the weights."""
        return self.inner if self.shared else 1

    @property
    def blocked(self) -> bool:
        """Whether any scales are."""
        return any(isinstance(operand, Matrix) and operand.tile_step for operand in (*self.weights, self.x))

    @property
    def x_type(self) -> str:
        return "nvfp4" if isinstance(self.x, Matrix) else self.x.dtype.name


def result_shape(operands: Operands) -> Shape:
    """Checks everything but `out`."""
    (w, *up), x, bias, ids = operands
    _check_devices(operands)
    if len(w.shape) < 2:
        raise ValueError(f"weights must have shape [..., M, K], got {w.shape}")
    if up and up[0].shape != w.shape:
        raise ValueError(f"gate and up must have the same shape, got {w.shape} and {up[0].shape}")
    if isinstance(x, Layout):
        require_dtype("x", x.dtype, FLOATS)
    if x.shape[-1:] != w.shape[-1:]:
        raise ValueError(
            f"x must have K = {w.shape[-1]} values in its last axis, like the weights, got shape {x.shape}"
        )
    if ids is not None:
        require_dtype("experts", ids.dtype, (INT32, INT64))
        if len(w.shape) != 3:
            raise ValueError(f"with experts, weights must have shape [E, M, K], got {w.shape}")
        if len(x.shape) != len(ids.shape) + 1:
            raise ValueError(
                "x must have exactly one more axis than experts, such as [T, 1, K] or [T, k, K] for ids of [T, k], "
                f"got x of shape {x.shape} and ids of shape {ids.shape}"
            )

    name, leading = ("the weights", w.shape[:-2]) if ids is None else ("experts", ids.shape)
    try:
        shape = *np.broadcast_shapes(leading, x.shape[:-1]), w.shape[-2]
    except ValueError:
        raise ValueError(f"the leading axes of {name} and x must broadcast, got {leading} and {x.shape[:-1]}") from None
    if bias is not None:
        require_dtype("bias", bias.dtype, FLOATS)
        broadcast_strides("bias", bias.shape, bias.strides, shape if ids is None else w.shape[:-1])
    return shape


def _check_devices(operands: Operands) -> None:
    (w, *up), x, bias, ids = operands
    # With GPU weights, a host x is copied in, and other host operands with it.
    for name, operand, allowed in (
        ("up", up[0] if up else None, {w.device}),
        ("x", x, {w.device, None}),
        ("bias", bias, {w.device, x.device}),
        ("experts", ids, {w.device, x.device}),
    ):
        if operand is not None and operand.device not in allowed:
            raise ValueError(
                f"operands must be on the same device, got {name} on {device_name(operand.device)} "
                f"and weights on {device_name(w.device)}"
            )


class _Part(NamedTuple):
    """An array's leading axes, and its stride along the axis after them."""

    layout: Layout
    shape: Shape
    strides: Shape
    step: int

    def along(self, places: Shape) -> Shape:
        return broadcast_strides("an operand", self.shape, self.strides, places)


def _split(layout: Layout, trailing: int) -> _Part:
    leading = max(len(layout.shape) - trailing, 0)
    has_step = leading < len(layout.shape) and layout.shape[leading] > 1
    return _Part(layout, layout.shape[:leading], layout.strides[:leading], layout.strides[leading] if has_step else 0)


def _split_weights(w: PackedLayout) -> list[_Part]:
    scales = _split(w.scales, 3)._replace(step=SCALE_ROW_STEP) if w.blocked else _split(w.scales, 2)
    return [_split(w.codes, 2), scales, *([_split(w.global_scale, 1)] if w.global_scale else [])]


def _split_vectors(x: PackedLayout) -> list[_Part]:
    scales = _split(x.scales, 1)
    if x.blocked:  # its rows are a leading axis of the call, which `_blocked_rows` follows
        matrices = x.shape[:-2]
        scales = _Part(x.scales, (*matrices, 1), (*x.scales.strides[: len(matrices)], 0), 0)
        scales = scales if len(x.shape) > 1 else scales._replace(shape=(), strides=())
    return [
        _split(x.codes, 1)._replace(step=0),
        scales._replace(step=0),
        *([_split(x.global_scale, 0)] if x.global_scale else []),
    ]


def _blocked_rows(x: PackedLayout | Layout) -> _Part:
    """The number of each vector's row among blocked scales, as if it were an address."""
    if isinstance(x, PackedLayout) and x.blocked:
        return _Part(x.scales, x.shape[-2:-1], (1,) * len(x.shape[-2:-1]), 0)
    return _Part(x.scales if isinstance(x, PackedLayout) else x, (), (), 0)


def describe(operands: Operands, out: Layout) -> Problem:
    weights, x, bias, ids = operands
    shape = result_shape(operands)
    check_out(out, shape, x.device)
    places = shape[:-1]

    weight_parts = [_split_weights(w) for w in weights]
    x_parts = _split_vectors(x) if isinstance(x, PackedLayout) else [_split(x, 1)]
    bias_part, ids_part = _split(bias, 1) if bias else None, _split(ids, 0) if ids else None
    # With ids, the weights and the bias go by expert, and not by the result's axes.
    chooser = [ids_part] if ids_part else [part for parts in weight_parts for part in parts[:2]]
    others = [] if ids else [*(part for parts in weight_parts for part in parts[2:]), *filter(None, [bias_part])]
    axes = collapse(
        places,
        weights=[part.along(places) for part in chooser],
        others=[part.along(places) for part in (*others, *x_parts, _blocked_rows(x), _split(out, 1))],
    )

    def strided(part: _Part, by_expert: bool = False) -> Strided:
        outer, inner = (*part.along(weights[0].shape[:1]), 0) if by_expert else axes.strides(part.along(places))
        result = Strided(outer, inner, part.step, part.layout.dtype, part.layout.misalignment)
        if part.layout.device is not None and result.alignment % result.dtype.itemsize:
            raise ValueError(f"a GPU array must be aligned to its dtype, got one of {result.dtype} that is not")
        return result

    def matrix(layout: PackedLayout, parts: list[_Part], by_expert: bool = False) -> Matrix:
        codes, scales, *global_scale = (strided(part, by_expert) for part in parts)
        tile_step = (layout.scales.strides[-3] or SCALE_TILE_BYTES) if layout.blocked else 0
        return Matrix(codes, scales, tile_step, global_scale[0] if global_scale else None)

    return Problem(
        rows=shape[-1],
        columns=x.shape[-1],
        outer=axes.outer,
        inner=axes.inner,
        shared=axes.shared and ids is None,
        experts=0 if ids is None else weights[0].shape[0],
        weights=tuple(matrix(w, parts, ids is not None) for w, parts in zip(weights, weight_parts, strict=True)),
        x=matrix(x, x_parts) if isinstance(x, PackedLayout) else strided(x_parts[0]),
        x_row=axes.strides(_blocked_rows(x).along(places)),
        bias=strided(bias_part, ids is not None) if bias_part else None,
        ids=strided(ids_part) if ids_part else None,
        out=strided(_split(out, 1)),
        device=weights[0].device,
    )
