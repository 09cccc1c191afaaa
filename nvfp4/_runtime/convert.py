"""Launches the kernels of ptx/utilities/convert.cu, which quantise and dequantise."""

import ctypes
import math
from typing import NamedTuple

from .. import _driver
from .._core.blocked import SCALE_TILE_BYTES
from .._core.checks import check_aligned
from .._core.chips import MAX_GRID_SIDE
from .._core.formats import BLOCK_COLUMNS, SMALLEST_GLOBAL_SCALE
from .._core.operands import Addresses, addresses_of
from .._core.packed import Packed
from .._core.sizes import ceil_div
from .._core.view import View
from .._plan.axes import collapse
from .._plan.launch import Plan
from . import params
from .copy import strided_copy
from .launches import Bind, Enqueue, in_turn, prepare

_THREADS = 256


class _Tiling(NamedTuple):
    """The rows and columns that each thread takes, and the most threads that stand side by side along a row."""

    rows: int
    columns: int
    widest: int


_BY_BLOCKS, _BY_OCTETS = _Tiling(1, BLOCK_COLUMNS, 32), _Tiling(4, 8, _THREADS)
_BY_ROWS = _Tiling(1, BLOCK_COLUMNS, 1)  # lanes go down the rows, so that a whole warp reads the same moments


def dequantize(packed: Packed, dense: View) -> Enqueue:
    return prepare_dequantize(packed, dense)(addresses_of((packed, dense)))


def prepare_dequantize(packed: Packed, dense: View) -> Bind:
    return _prepare(f"dequantize_{packed.format.name}", dense, packed, _BY_OCTETS)


def quantize(
    dense: View, packed: Packed, given_scale: View | float | None, search: bool, moments: View | None
) -> Enqueue:
    """Returns the work that quantises `dense` into `packed`.

    If the global scale of `packed` is an array, it is filled from `given_scale`, or else computed from the values.
    """
    assert dense.device is not None
    device = _driver.get_device(dense.device)
    scale = packed.global_scale
    addresses = addresses_of((packed, dense))
    symbol = "quantize_by_moments" if moments else "quantize_by_search" if search else "quantize"
    encode = _prepare(symbol, dense, packed, _BY_ROWS if moments else _BY_BLOCKS, moments)(addresses)

    def enqueue(stream: int) -> None:
        if isinstance(scale, View):
            if not scale.nbytes:
                return
            if isinstance(given_scale, View):
                strided_copy(device, scale, given_scale, stream)
            else:
                # The kernel raises each scale by an atomic maximum, so they start at the smallest allowed.
                smallest = int(SMALLEST_GLOBAL_SCALE.view("u4"))
                _driver.fill_words(device, scale.pointer, smallest, math.prod(scale.shape), stream)
                _prepare("find_searched_scale" if search else "find_global_scale", dense, packed)(addresses)(stream)
        encode(stream)

    return enqueue


def _prepare(
    symbol: str, dense: View, packed: Packed, tiling: _Tiling = _BY_BLOCKS, moments: View | None = None
) -> Bind:
    """Prepares a launch of the kernel `symbol` for arrays with these layouts, to be bound to their addresses."""
    assert dense.device is not None
    check_aligned(dense.layout)
    if 0 in dense.shape:
        return lambda _: in_turn([])
    if len(dense.shape) == 1:
        dense, packed = dense[None], packed[None]
    *matrices, rows, columns = dense.shape
    scale = packed.global_scale
    blocks = columns // BLOCK_COLUMNS
    row_axis = len(matrices)
    scale_rows = [scale.broadcast_to("global_scale", dense.shape[:-1])] if isinstance(scale, View) else []
    # FP8 has no scales and its kernel reads none, so the codes stand in for them.
    views = [dense, packed.codes, packed.scales or packed.codes, *scale_rows]
    axes = collapse(tuple(matrices), weights=[], others=[view.strides[:row_axis] for view in views])
    dense_field, codes, scales, *scale_field = (
        params.Strided(0, *axes.strides(view.strides), view.strides[row_axis]) for view in views
    )
    template = params.Convert(
        rows=rows,
        blocks=blocks,
        batches=(axes.outer, axes.inner),
        dense_type=params.TYPE_NUMBERS[dense.dtype.name],
        dense_column_step=dense.strides[-1],
        dense=dense_field,
        packed=(codes, scales, (scales.step or SCALE_TILE_BYTES) if packed.blocked else 0),
        scale=params.GlobalScale(*scale_field),
        moments=moments.pointer if moments else 0,
    )

    across, down = columns // tiling.columns, ceil_div(rows, tiling.rows)
    width = min(1 << (across - 1).bit_length(), tiling.widest)
    height = _THREADS // width
    grid = ceil_div(across, width), min(ceil_div(down, height), MAX_GRID_SIDE), min(math.prod(matrices), MAX_GRID_SIDE)
    plan = Plan("convert", symbol, grid, (width, height))
    prepared = prepare(_driver.get_device(dense.device), plan, (ctypes.sizeof(template),), False)

    def bind_addresses(addresses: Addresses) -> Enqueue:
        p = params.Convert.from_buffer_copy(template)
        (p.packed.codes.data, p.packed.scales.data, global_scale), (p.dense.data,) = addresses
        if scale_field:
            p.scale.rows.data = global_scale
        else:
            p.scale.number = global_scale
        return prepared.bind(bytes(p))

    return bind_addresses
