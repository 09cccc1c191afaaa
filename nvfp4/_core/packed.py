"""The arrays behind an NVFP4 or FP8 tensor: checking them, and cutting views of them."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from .blocked import SCALE_TILE_BYTES, SCALE_TILE_COLUMNS, SCALE_TILE_ROWS, tiles_shape
from .formats import BLOCK_COLUMNS, E4M3, FLOAT32, FP8, NVFP4, UINT8, Format, Shape, require_dtype
from .sizes import ceil_div
from .view import Layout, View, contiguous_strides, device_name, normalize_index

_LONGEST_AXIS = 2**30  # kernels count rows and columns in 32 bits, with room to step past the end


@dataclass(frozen=True, eq=False)
class PackedLayout:
    """Everything about a `Packed` except its addresses. It is interned, as `Layout` is."""

    codes: Layout
    scales: Layout | None
    global_scale: Layout | None
    blocked: bool

    @property
    def format(self) -> Format:
        return FP8 if self.scales is None else NVFP4

    @functools.cached_property
    def shape(self) -> Shape:
        return self.format.shape_of(self.codes.shape)

    @property
    def device(self) -> int | None:
        return self.codes.device


intern_packed_layout = functools.lru_cache(maxsize=4096)(PackedLayout)


class Packed:
    """The views that make up an NVFP4 or FP8 tensor, whose shapes and devices have been checked against each other.

    codes         uint8 [..., M, K/2], or for FP8 [..., M, K]
    scales        uint8 [..., M, K/16], or if blocked [..., row tiles, column tiles, 512]. FP8 has none
    global_scale  a number, or float32 that broadcasts to [..., M]
    """

    __slots__ = ("blocked", "codes", "device", "global_scale", "layout", "scales", "shape", "views")

    def __init__(self, codes: View, scales: View | None, global_scale: View | float, blocked: bool) -> None:
        self.codes, self.scales, self.global_scale, self.blocked = codes, scales, global_scale, blocked
        self.views = tuple(part for part in (codes, scales, global_scale) if isinstance(part, View))
        array_layout = global_scale.layout if isinstance(global_scale, View) else None
        self.layout = intern_packed_layout(codes.layout, scales.layout if scales else None, array_layout, blocked)
        self.shape, self.device = self.layout.shape, codes.device

    @property
    def format(self) -> Format:
        return self.layout.format

    @property
    def addresses(self) -> tuple[int, int, int | float]:
        """The addresses of the codes, scales (0 for FP8) and global scale, or the global scale's value if a number."""
        scales, scale = self.scales, self.global_scale
        return self.codes.pointer, scales.pointer if scales else 0, scale.pointer if isinstance(scale, View) else scale

    def __getitem__(self, key: Any) -> "Packed":
        index = normalize_index(key, self.shape)
        *leading, columns = index
        if not isinstance(columns, range):
            raise ValueError(f"a view keeps its columns as the last axis and cuts them with a slice, got {key!r}")
        cuts = [item for item in index if isinstance(item, range)]
        if any(cut.step != 1 for cut in cuts) or not columns or not (all(cuts) or 0 in self.shape):
            raise ValueError(f"a view's slices must have step 1 and not be empty, got {key!r} for shape {self.shape}")

        blocks = _cut("columns", columns, self.shape[-1], BLOCK_COLUMNS)
        codes = self.codes.select([*leading, range(*map(self.format.code_bytes, (columns.start, columns.stop)))])
        scales = self.scales and self.scales.select(
            self._tiles(leading, columns) if self.blocked else [*leading, blocks]
        )
        scale = self.global_scale
        if isinstance(scale, View):
            scale = scale.broadcast_to("global_scale", self.shape[:-1]).select(leading).unbroadcast()
        return Packed(codes, scales, scale, self.blocked)

    def _tiles(self, leading: list[int | range | None], columns: range) -> list[int | range | None]:
        """Translates an index into the values to one into the tiles of blocked scales."""
        column_tiles = _cut("columns with blocked scales", columns, self.shape[-1], SCALE_TILE_COLUMNS)
        if len(self.shape) == 1:  # a vector is one row, and its index can only add new axes before that
            return [*leading[:-1], range(1), column_tiles]
        *matrices, rows = leading
        if not isinstance(rows, range):
            raise ValueError(
                "with blocked scales, a view keeps its rows next to its columns and cuts them with a slice"
            )
        row_tiles = _cut("rows with blocked scales", rows, self.shape[-2], SCALE_TILE_ROWS)
        return [*matrices, row_tiles, column_tiles]


def _cut(name: str, cut: range, size: int, unit: int) -> range:
    """Converts a range of values to a range of whole units. It must end on a unit's boundary, or at `size`."""
    if cut.start % unit or (cut.stop % unit and cut.stop != size):
        raise ValueError(f"{name} must be cut at multiples of {unit}, got {cut.start}:{cut.stop}")
    return range(cut.start // unit, ceil_div(cut.stop, unit))


def check_shape(shape: Shape) -> None:
    if not shape or shape[-1] % BLOCK_COLUMNS:
        raise ValueError(f"K, the last axis, must be a multiple of 16, got shape {shape} (in values)")
    if shape[-1] == 0 or max(shape) > _LONGEST_AXIS:
        raise ValueError(f"K must be positive, and no axis longer than 2^30, got shape {shape} (in values)")


def check_global_scale(scale: View | float, shape: Shape, device: int | None) -> None:
    if isinstance(scale, View):
        require_dtype("global_scale", scale.dtype, (FLOAT32,))
        scale.broadcast_to("global_scale", shape[:-1])
        _require_device("global_scale", scale, device)


def _require_device(name: str, view: View, device: int | None) -> None:
    if view.device != device:
        raise ValueError(
            f"a tensor's arrays must be on one device, got {name} on {device_name(view.device)} "
            f"and its values on {device_name(device)}"
        )


def _require_adjacent_bytes(name: str, view: View) -> None:
    if not view.layout.is_contiguous(from_axis=len(view.shape) - 1):
        raise ValueError(f"{name} must be contiguous along a row, got strides {view.strides}")


def wrap_fp8(codes: View, global_scale: View | float) -> Packed:
    """Checks the views of a caller's FP8 arrays, and returns them as a `Packed`."""
    require_dtype("codes", codes.dtype, (UINT8, E4M3))
    check_shape(codes.shape)
    _require_adjacent_bytes("codes", codes)
    check_global_scale(global_scale, codes.shape, codes.device)
    return Packed(codes.restride(codes.shape, codes.strides, dtype=UINT8), None, global_scale, blocked=False)


def wrap_nvfp4(codes: View, scales: View, global_scale: View | float, scale_layout: str) -> Packed:
    """Checks the views of a caller's NVFP4 arrays, and returns them as a `Packed`."""
    if scale_layout not in ("rows", "blocked"):
        raise ValueError(f'scale_layout must be "rows" or "blocked", got {scale_layout!r}')
    if codes.dtype != UINT8:
        raise TypeError(f"codes must be uint8 or a framework's FP4 packed two to a byte, got {codes.dtype}")
    require_dtype("scales", scales.dtype, (UINT8, E4M3))
    shape = NVFP4.shape_of(codes.shape)
    check_shape(shape)
    _require_adjacent_bytes("codes", codes)
    _require_device("scales", scales, codes.device)
    check_global_scale(global_scale, shape, codes.device)

    if scale_layout == "blocked":
        return Packed(codes, _as_tiles(scales, shape), global_scale, blocked=True)
    wanted = (*shape[:-1], shape[-1] // BLOCK_COLUMNS)
    if scales.shape != wanted:
        raise ValueError(
            f"scales must have shape {wanted}, one for each 16 values of {shape}, got {scales.shape}; "
            'for the 128×4 layout, pass scale_layout="blocked"'
        )
    _require_adjacent_bytes("scales", scales)
    return Packed(codes, scales.restride(wanted, scales.strides, dtype=UINT8), global_scale, blocked=False)


def _as_tiles(scales: View, shape: Shape) -> View:
    """Returns a caller's blocked scales, of whatever shape, as [..., row tiles, column tiles, 512]."""
    matrices = shape[:-2]
    rows = shape[-2] if len(shape) > 1 else 1
    tiles = tiles_shape(rows, shape[-1])
    wanted = (*matrices, *tiles)
    if scales.nbytes != math.prod(wanted):
        raise ValueError(
            f"blocked scales for shape {shape} must have {math.prod(wanted)} bytes, with each matrix padded to "
            f"whole 128×4 tiles, got {scales.nbytes} (shape {scales.shape})"
        )
    if scales.layout.is_contiguous():
        return scales.restride(wanted, contiguous_strides(wanted, 1), dtype=UINT8)
    if scales.shape[: len(matrices)] == matrices and scales.layout.is_contiguous(from_axis=len(matrices)):
        return scales.restride(wanted, (*scales.strides[: len(matrices)], *contiguous_strides(tiles, 1)), dtype=UINT8)
    # A tensor that was sliced by columns exports its scales like this, with a gap after each row of tiles.
    if scales.shape == wanted and scales.strides[-2:] == (SCALE_TILE_BYTES, 1) and scales.strides[-3] > 0:
        return scales.restride(wanted, scales.strides, dtype=UINT8)
    raise ValueError(
        f"each matrix's blocked scales must be contiguous, got shape {scales.shape}, strides {scales.strides}"
    )
