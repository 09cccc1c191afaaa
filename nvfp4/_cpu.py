"""The CPU path: numpy, a piece at a time, so that extra memory does not grow with the matrix."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._arrays.view import View
from ._formats import (
    BLOCK_BYTES,
    BLOCK_COLUMNS,
    E4M3,
    LARGEST_CODE,
    LARGEST_SCALE,
    SMALLEST_GLOBAL_SCALE,
    SMALLEST_SCALE,
    TILE_BLOCKS,
    TILE_ROWS,
    NDArray,
    Shape,
    ceil_div,
)
from ._packed import Packed

_PIECE_VALUES = 1 << 17  # small enough for a core's cache
_PIECE_COLUMNS = 1 << 14  # a multiple of a scale tile's 64
_PASS_VECTORS = 64

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_MIDPOINTS = (_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2
_CODE_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_BYTE_VALUES = np.stack([np.tile(_CODE_VALUES, 16), np.repeat(_CODE_VALUES, 16)], axis=1)
_SCALE_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)

Rows = tuple[Any, ...]  # an index array for each axis but the last


def _runs(size: int, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, size)) for start in range(0, size, length))


def _piece_rows(columns: int) -> int:
    return _PIECE_VALUES // min(columns, _PIECE_COLUMNS)


def _pieces(shape: Shape) -> Iterator[tuple[Rows, slice]]:
    """Covers an array that has been given a leading axis of length 1, so that even a vector has rows."""
    for run in _runs(math.prod(shape[:-1]), _piece_rows(shape[-1])):
        rows = np.unravel_index(np.arange(run.start, run.stop), shape[:-1])
        for columns in _runs(shape[-1], _PIECE_COLUMNS):
            yield rows, columns


class _Reader:
    """Reads rows of a packed tensor, which it gives a leading axis of length 1."""

    def __init__(self, packed: Packed) -> None:
        packed = packed[None]
        self.shape, self._blocked = packed.shape, packed.blocked
        self._codes, self._scales = packed.codes.as_numpy(), packed.scales.as_numpy()
        scale = packed.global_scale
        self.global_scale = np.broadcast_to(
            scale.as_numpy() if isinstance(scale, View) else np.float32(scale), self.shape[:-1]
        )

    def codes(self, rows: Rows, columns: slice) -> NDArray:
        """Their values, as [rows, blocks, 16]."""
        codes = self._codes[(*rows, slice(columns.start // 2, columns.stop // 2))]
        return _BYTE_VALUES.take(codes, axis=0).reshape(len(codes), -1, BLOCK_COLUMNS)

    def scales(self, rows: Rows, columns: slice) -> NDArray:
        """Their values, as [rows, blocks, 1]."""
        first, end = columns.start // BLOCK_COLUMNS, columns.stop // BLOCK_COLUMNS
        if self._blocked:
            *matrix, row = rows
            tiles = self._scales.reshape(*self._scales.shape[:-1], 32, 4, TILE_BLOCKS)
            across = slice(first // TILE_BLOCKS, ceil_div(end, TILE_BLOCKS))
            padded = tiles[(*matrix, row // TILE_ROWS, across, row % 32, row % TILE_ROWS // 32)]
            scales = padded.reshape(len(row), -1)[:, : end - first]
        else:
            scales = self._scales[(*rows, slice(first, end))]
        return _SCALE_VALUES.take(scales)[..., None]

    def unscaled(self, rows: Rows, columns: slice) -> NDArray:
        """Codes times scales, which is exact, in float64."""
        values = self.codes(rows, columns)
        values *= self.scales(rows, columns)
        return values.reshape(len(values), -1).astype(np.float64)


@np.errstate(all="ignore")
def dequantize(packed: Packed, out: NDArray) -> None:
    reader = _Reader(packed)
    for rows, columns in _pieces(reader.shape):
        steps = reader.scales(rows, columns) * reader.global_scale[rows][:, None, None]
        out[None][(*rows, columns)] = (reader.codes(rows, columns) * steps).reshape(len(steps), -1)


def find_global_scale(dense: NDArray) -> NDArray:
    """One for each matrix, shaped to broadcast over its rows."""
    dense = dense[None] if dense.ndim > 1 else dense[None, None]
    largest = np.zeros(dense.shape[:-2], np.float32)
    for rows, columns in _pieces(dense.shape):
        np.fmax.at(largest, rows[:-1], np.abs(dense[(*rows, columns)].astype(np.float32)).max(axis=1))
    return np.maximum(largest / (LARGEST_CODE * LARGEST_SCALE), SMALLEST_GLOBAL_SCALE)[0, ..., None]


@np.errstate(all="ignore")
def quantize(dense: NDArray, global_scale: NDArray | float, codes: NDArray, scales: NDArray) -> None:
    """ModelOpt's recipe. Every step is in float32 and in its order, so the bytes are the same."""
    global_scales = np.broadcast_to(np.float32(global_scale), dense.shape[:-1])[None]
    for rows, columns in _pieces((1, *dense.shape)):
        blocks = dense[None][(*rows, columns)].astype(np.float32).reshape(len(rows[0]), -1, BLOCK_COLUMNS)
        largest = np.abs(blocks).max(axis=2)
        if not np.isfinite(largest).all():
            row, block, column = np.argwhere(~np.isfinite(blocks))[0]
            where = *(int(axis[row]) for axis in rows[1:]), int(columns.start + block * BLOCK_COLUMNS + column)
            raise ValueError(f"values to quantize must be finite, got {blocks[row, block, column]} at index {where}")

        outer = global_scales[rows][:, None]
        ideal = largest / (LARGEST_CODE * outer)
        scale_bytes = np.where(ideal == 0, 1, ideal.clip(SMALLEST_SCALE, LARGEST_SCALE)).astype(E4M3).view(np.uint8)
        nibbles = _encode(blocks / (_SCALE_VALUES.take(scale_bytes) * outer)[..., None]).reshape(len(blocks), -1)

        first, end = columns.start // BLOCK_COLUMNS, columns.stop // BLOCK_COLUMNS
        scales[None][(*rows, slice(first, end))] = scale_bytes
        codes[None][(*rows, slice(first * BLOCK_BYTES, end * BLOCK_BYTES))] = nibbles[:, ::2] | nibbles[:, 1::2] << 4


def _encode(values: NDArray) -> NDArray:
    magnitudes = np.abs(values)
    codes: NDArray = (values < 0).view(np.uint8) << 3
    for below, midpoint in enumerate(_MIDPOINTS):  # which belongs to its neighbour with the even code
        codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint
    return codes


@np.errstate(all="ignore")
def gemv(weights: list[Packed], x: Packed | View, bias: View | None, ids: View | None, out: View) -> None:
    """Sums in float64. Vectors that meet the same matrix share its decoding."""
    readers, results = [_Reader(w) for w in weights], out.as_numpy()[None]
    *matrices, row_count, column_count = readers[0].shape
    places = results.shape[:-1]
    if ids is None:
        chosen = np.arange(math.prod(matrices)).reshape(matrices)
    else:
        chosen = ids.as_numpy()
        if chosen.max() >= matrices[-1]:
            raise IndexError(f"expert ids must be less than {matrices[-1]}, got {chosen.max()}")
    chosen = np.broadcast_to(chosen, places).ravel()
    vectors = _Vectors(x, places)
    biases = (
        None
        if bias is None
        else np.broadcast_to(bias.as_numpy(), results.shape if ids is None else readers[0].shape[:-1])
    )

    order = np.argsort(chosen, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(chosen[order])) + 1):
        if chosen[group[0]] < 0:
            results[np.unravel_index(group, places)] = 0
            continue
        matrix: Rows = np.unravel_index(chosen[group[0]], matrices)
        for members in _runs(len(group), _PASS_VECTORS):
            place: Rows = np.unravel_index(group[members], places)
            for rows in _runs(row_count, _PIECE_VALUES // _PASS_VECTORS):
                y, *up = (_multiply(w, matrix, rows, vectors, place, column_count) for w in readers)
                if up:
                    y = y / (1 + np.exp(-y)) * up[0]
                if biases is not None:
                    y += biases[(*(place if ids is None else matrix), rows)].astype(np.float64)
                results[(*place, rows)] = y


class _Vectors:
    """x, dense or packed, indexed by the places of the result."""

    def __init__(self, x: Packed | View, places: Shape) -> None:
        self._x = _Reader(x) if isinstance(x, Packed) else x.as_numpy()[None]
        own = self._x.shape[:-1]
        self._numbers = np.broadcast_to(np.arange(math.prod(own)).reshape(own), places)

    def read(self, place: Rows, columns: slice) -> NDArray:
        rows: Rows = np.unravel_index(self._numbers[place], self._x.shape[:-1])
        if isinstance(self._x, _Reader):
            return self._x.unscaled(rows, columns) * self._x.global_scale[rows][:, None]
        return self._x[(*rows, columns)].astype(np.float64)


def _multiply(w: _Reader, matrix: Rows, rows: slice, x: _Vectors, place: Rows, column_count: int) -> NDArray:
    """[vectors, rows] of one matrix's products."""
    numbers = np.arange(rows.start, rows.stop)
    sums = np.zeros((len(place[0]), len(numbers)))
    for columns in _runs(column_count, _PIECE_COLUMNS):
        vectors = x.read(place, columns)
        for piece in _runs(len(numbers), _piece_rows(column_count)):
            sums[:, piece] += vectors @ w.unscaled((*matrix, numbers[piece]), columns).T
    sums *= w.global_scale[(*matrix, rows)]
    return sums
