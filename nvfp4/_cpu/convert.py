"""Quantises and dequantises on the CPU."""

import numpy as np

from .._core.formats import (
    BLOCK_BYTES,
    BLOCK_COLUMNS,
    E4M3,
    LARGEST_CODE,
    LARGEST_SCALE,
    SMALLEST_SCALE,
    NDArray,
    global_scale_for,
)
from .._core.packed import Packed
from .._core.view import View
from .rows import E4M3_VALUES, MAGNITUDES, Reader, pieces
from .search import best_scales

_MIDPOINTS = (MAGNITUDES[:-1] + MAGNITUDES[1:]) / 2


@np.errstate(all="ignore")
def dequantize(packed: Packed, dense: View) -> None:
    reader, out = Reader(packed), dense.as_numpy()
    for rows, columns in pieces(reader.shape):
        steps = reader.scales(rows, columns) * reader.global_scale[rows][:, None, None]
        out[None][(*rows, columns)] = (reader.codes(rows, columns) * steps).reshape(len(steps), -1)


def quantize(dense: View, packed: Packed, given_scale: View | float | None, search: bool, moments: View | None) -> None:
    """Quantises `dense` into `packed`.

    If the global scale of `packed` is an array, it is filled from `given_scale`, or else computed from the values.
    """
    assert packed.scales is not None
    values = dense.as_numpy()
    scale = packed.global_scale.as_numpy() if isinstance(packed.global_scale, View) else packed.global_scale
    if isinstance(scale, np.ndarray):
        if isinstance(given_scale, View):
            scale[...] = given_scale.as_numpy()
        else:
            scale[...] = _find_global_scale(values, search).reshape(scale.shape)
    moments_array = moments.as_numpy() if moments else None
    _encode_blocks(values, scale, packed.codes.as_numpy(), packed.scales.as_numpy(), search, moments_array)


def _find_global_scale(dense: NDArray, search: bool) -> NDArray:
    """Returns a global scale for each matrix, shaped to broadcast over that matrix's rows."""
    dense = dense[None] if dense.ndim > 1 else dense[None, None]
    largest = np.zeros(dense.shape[:-2], np.float32)
    for rows, columns in pieces(dense.shape):
        np.fmax.at(largest, rows[:-1], np.abs(dense[(*rows, columns)].astype(np.float32)).max(axis=1))
    return global_scale_for(largest, search=search)[0, ..., None]


@np.errstate(all="ignore")
def _encode_blocks(
    dense: NDArray,
    global_scale: NDArray | float,
    codes: NDArray,
    scales: NDArray,
    search: bool,
    moments: NDArray | None,
) -> None:
    """Fills `codes` and `scales`.

    Without a search, every step is in float32 and in the order of ModelOpt's recipe, so that the bytes are the same.
    """
    global_scales = np.broadcast_to(np.float32(global_scale), dense.shape[:-1])[None]
    for rows, columns in pieces((1, *dense.shape)):
        blocks = dense[None][(*rows, columns)].astype(np.float32).reshape(len(rows[0]), -1, BLOCK_COLUMNS)
        largest = np.abs(blocks).max(axis=2)
        if not np.isfinite(largest).all():
            row, block, column = np.argwhere(~np.isfinite(blocks))[0]
            where = *(int(axis[row]) for axis in rows[1:]), int(columns.start + block * BLOCK_COLUMNS + column)
            raise ValueError(f"values to quantize must be finite, got {blocks[row, block, column]} at index {where}")

        row_global_scales = global_scales[rows][:, None]
        ideal = largest / (LARGEST_CODE * row_global_scales)
        scale_bytes = np.where(ideal == 0, 1, ideal.clip(SMALLEST_SCALE, LARGEST_SCALE)).astype(E4M3).view(np.uint8)
        first, end = columns.start // BLOCK_COLUMNS, columns.stop // BLOCK_COLUMNS
        if search:
            block_moments = None if moments is None else moments[first:end]
            scale_bytes = best_scales(blocks, row_global_scales, scale_bytes, block_moments)
        steps = E4M3_VALUES.take(scale_bytes) * row_global_scales
        nibbles = _encode(blocks / steps[..., None]).reshape(len(blocks), -1)

        scales[None][(*rows, slice(first, end))] = scale_bytes
        codes[None][(*rows, slice(first * BLOCK_BYTES, end * BLOCK_BYTES))] = nibbles[:, ::2] | nibbles[:, 1::2] << 4


def _encode(values: NDArray) -> NDArray:
    """Returns the 4-bit e2m1 code that is nearest to each value."""
    magnitudes = np.abs(values)
    codes: NDArray = (values < 0).view(np.uint8) << 3
    # A magnitude's code is the number of midpoints that it exceeds. A tie goes to the even code.
    for below, midpoint in enumerate(_MIDPOINTS):
        codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint
    return codes
