"""Reduces the layouts of a call's operands to a `Problem`: the sizes, strides and alignments that a kernel sees."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from .._core.blocked import SCALE_ROW_STEP, SCALE_TILE_BYTES
from .._core.checks import check_aligned, check_out
from .._core.formats import UINT8, DType, Format, Shape
from .._core.operands import ROLES, Layouts, Operands, Role
from .._core.packed import PackedLayout
from .._core.view import WIDEST_LOAD, Layout, broadcast_strides
from .axes import collapse, collapse_tokens
from .shapes import product_shape, result_shape

# Stands in for an array that does not exist, such as the block scales of FP8 weights.
_NO_SCALES = Layout((), (), UINT8, None, misalignment=0)


@dataclass(frozen=True)
class Strided:
    """An array's strides in bytes, along the outer and inner batch axes and then (`step`) from row to row."""

    outer: int
    inner: int
    step: int
    dtype: DType
    misalignment: int  # the array's address modulo WIDEST_LOAD

    @property
    def start_alignment(self) -> int:
        """The alignment in bytes that the start of every matrix or vector in the batch is sure to have."""
        return math.gcd(WIDEST_LOAD, self.misalignment, self.outer, self.inner)

    @property
    def alignment(self) -> int:
        """The alignment in bytes that the start of every row is sure to have."""
        return math.gcd(self.start_alignment, self.step)


@dataclass(frozen=True)
class Matrix:
    """The strides of a quantised operand, which is the weights or an NVFP4 x."""

    codes: Strided
    scales: Strided  # FP8 has no block scales, so its strides are all 0
    tile_step: int  # with blocked scales, the bytes from one tile of 128 rows to the next below; otherwise 0
    global_scale: Strided | None  # None if the global scale is a number, and not an array

    @property
    def scale_alignment(self) -> int:
        """The alignment in bytes that the start of every row's scales is sure to have."""
        return math.gcd(self.scales.start_alignment, self.tile_step, 4) if self.tile_step else self.scales.alignment


@dataclass(frozen=True, eq=False)
class Problem:
    """A batch of `outer × inner` matrix-vector products, each with a matrix of `rows × columns`.

    It holds no addresses, so one problem serves every call whose operands have the same layouts.
    """

    format: Format
    rows: int
    columns: int
    outer: int
    inner: int
    shared: bool  # whether every vector along the inner axis is multiplied by the same weights
    experts: int  # how many experts the weights hold along their outer axis, or 0 if the call has no expert ids
    slots: int  # how many experts each token chooses (the k of top-k), or 1 if the call has no expert ids
    operands: Operands[Matrix, Strided]  # for a dense x, `step` goes from one column to the next
    # If x has blocked scales, how many of their rows one step along the outer and the inner axis advances.
    x_row: tuple[int, int]
    device: int | None
    activation: str | None

    @functools.cached_property
    def weights(self) -> tuple[Matrix, ...]:
        return self.operands.weights

    @property
    def x(self) -> Matrix | Strided:
        return self.operands.x

    @property
    def batch_size(self) -> int:
        return self.outer * self.inner

    @property
    def gated(self) -> bool:
        return len(self.weights) == 2

    @functools.cached_property
    def weight_bytes(self) -> int:
        """The most bytes of codes and scales that the call may read, counting a shared matrix once."""
        matrices = min(self.experts, self.batch_size) if self.experts else self.batch_size // self.sharing_vectors
        return matrices * len(self.weights) * self.rows * self.format.nbytes(self.columns)

    @property
    def weighted(self) -> bool:
        """Whether the products along the inner axis are multiplied by expert weights and summed."""
        return self.operands.expert_weights is not None

    @property
    def sharing_vectors(self) -> int:
        """How many vectors could share one pass over a matrix.

        With expert ids that is the number of tokens, since a token is not expected to choose the same expert twice.
        """
        if self.experts:
            return self.batch_size // self.slots
        return self.inner if self.shared else 1

    @property
    def is_worth_sharing(self) -> bool:
        """Whether vectors should share passes over the weights, rather than each reading them separately.

        With experts, that means grouping the ids, which has a cost. On an H100 it pays once there are about as many ids
        as experts, or enough ids to hide the cost.
        """
        return self.sharing_vectors > 1 and self.batch_size >= min(self.experts, 128)

    @property
    def blocked(self) -> bool:
        """Whether the weights or x have their scales in the blocked layout."""
        return any(isinstance(operand, Matrix) and operand.tile_step for operand in (*self.weights, self.x))

    @functools.cached_property
    def x_type(self) -> str:
        return "nvfp4" if isinstance(self.x, Matrix) else self.x.dtype.name

    @property
    def x_terms(self) -> int:
        """How many 16-bit terms each value of x is split into for the tensor cores."""
        return 2 if self.x_type == "float32" else 1

    @property
    def types(self) -> str:
        """The weights' format and the type of x as kernel names spell them, such as "nvfp4_float16"."""
        return f"{self.format.name}_{self.x_type}"


class _SplitLayout(NamedTuple):
    """An array's layout, split into its batch axes (`shape`, `strides`) and its stride along the next axis."""

    layout: Layout
    shape: Shape
    strides: Shape
    step: int

    def along(self, batch_shape: Shape) -> Shape:
        """Returns its strides when it is broadcast to `batch_shape`."""
        return broadcast_strides("an operand", self.shape, self.strides, batch_shape)


def _split(layout: Layout, trailing: int) -> _SplitLayout:
    """Treats all but the last `trailing` axes as batch axes."""
    leading = max(len(layout.shape) - trailing, 0)
    has_step = leading < len(layout.shape) and layout.shape[leading] > 1
    step = layout.strides[leading] if has_step else 0
    return _SplitLayout(layout, layout.shape[:leading], layout.strides[:leading], step)


def _split_weights(w: PackedLayout) -> list[_SplitLayout]:
    """Splits the weights' codes, their scales and, if it is an array, their global scale."""
    stored = w.scales or _NO_SCALES
    scales = _split(stored, 3)._replace(step=SCALE_ROW_STEP) if w.blocked else _split(stored, 2)
    parts = [_split(w.codes, 2), scales]
    if w.global_scale:
        parts.append(_split(w.global_scale, 1))
    return parts


def _split_vectors(x: PackedLayout) -> list[_SplitLayout]:
    """Splits an NVFP4 x's codes, its scales and, if it is an array, its global scale."""
    assert x.scales is not None
    if not x.blocked:
        scales = _split(x.scales, 1)._replace(step=0)
    elif len(x.shape) == 1:
        scales = _SplitLayout(x.scales, (), (), 0)
    else:
        # The rows of x are a batch axis, but no one stride leads from row to row of blocked scales. So that axis gets
        # stride 0 here, and the kernel finds the row from the index that `_blocked_rows` describes.
        matrices = x.shape[:-2]
        scales = _SplitLayout(x.scales, (*matrices, 1), (*x.scales.strides[: len(matrices)], 0), 0)
    parts = [_split(x.codes, 1)._replace(step=0), scales]
    if x.global_scale:
        parts.append(_split(x.global_scale, 0))
    return parts


def _blocked_rows(x: PackedLayout | Layout) -> _SplitLayout:
    """Describes each vector's row index in x's blocked scales as an array with stride 1 along the rows.

    The index can then be collapsed with the real operands. If x has no blocked scales, the result has no axes.
    """
    if isinstance(x, PackedLayout) and x.blocked and len(x.shape) > 1:
        return _SplitLayout(_NO_SCALES, (x.shape[-2],), (1,), 0)
    return _SplitLayout(_NO_SCALES, (), (), 0)


def _parts(role: Role, layout: PackedLayout | Layout, weighted: bool) -> list[_SplitLayout]:
    """Splits each of the arrays that make up one operand."""
    if isinstance(layout, Layout):
        part = _split(layout, role.own_axes)
        # The result has no axis for a token's slots, which are summed, so it gets one with stride 0.
        if weighted and role.like_result:
            part = part._replace(shape=(*part.shape, 1), strides=(*part.strides, 0))
        return [part]
    return _split_weights(layout) if role.weights else _split_vectors(layout)


def describe(operands: Layouts, activation: str | None = None) -> Problem:
    """Checks the operands' layouts, including that of `out`, and returns the problem that they pose.

    A gated product with no `activation` has SiLU.
    """
    w, x, routed = operands.w, operands.x, operands.experts is not None
    shape = result_shape(operands)
    assert operands.out is not None
    check_out(operands.out, shape, x.device)
    batch_shape, weighted = product_shape(operands)[:-1], operands.expert_weights is not None

    parts = {role: _parts(role, layout, weighted) for role, layout in zip(ROLES, operands, strict=True) if layout}
    # The selectors decide which matrix a vector meets: the ids, or else the weights' own codes and scales.
    if operands.experts:
        selectors = [_split(operands.experts, 0)]
    else:
        selectors = [part for role, own in parts.items() if role.weights for part in own[:2]]
    batched = [part for role, own in parts.items() if not (routed and role.by_expert) for part in own]
    others = [part.along(batch_shape) for part in (*batched, _blocked_rows(x))]
    if weighted:
        axes = collapse_tokens(batch_shape, others)
    else:
        axes = collapse(batch_shape, weights=[part.along(batch_shape) for part in selectors], others=others)

    def strided(role: Role, part: _SplitLayout) -> Strided:
        check_aligned(part.layout)
        if routed and role.by_expert:
            # The kernel indexes this operand's outer axis by expert id, and not by position in the batch.
            (outer,), inner = part.along(w.shape[:1]), 0
        else:
            outer, inner = axes.strides(part.along(batch_shape))
        return Strided(outer, inner, part.step, part.layout.dtype, part.layout.misalignment)

    def describe_operand(role: Role, layout: PackedLayout | Layout) -> Matrix | Strided:
        if isinstance(layout, Layout):
            return strided(role, *parts[role])
        codes, scales, *global_scale = (strided(role, part) for part in parts[role])
        tile_step = (layout.scales.strides[-3] or SCALE_TILE_BYTES) if layout.blocked and layout.scales else 0
        return Matrix(codes, scales, tile_step, global_scale[0] if global_scale else None)

    return Problem(
        format=w.format,
        rows=shape[-1],
        columns=x.shape[-1],
        outer=axes.outer,
        inner=axes.inner,
        shared=axes.shared and not routed,
        experts=w.shape[0] if routed else 0,
        slots=batch_shape[-1] if weighted or (routed and len(batch_shape) > 1) else 1,
        operands=Operands._make(
            layout and describe_operand(role, layout) for role, layout in zip(ROLES, operands, strict=True)
        ),
        x_row=axes.strides(_blocked_rows(x).along(batch_shape)),
        device=w.device,
        activation=activation or ("silu" if operands.up else None),
    )
