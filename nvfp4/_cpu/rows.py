"""Reads packed tensors a piece at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.blocked import SCALE_TILE_BLOCKS, in_row_order
from .._core.formats import BLOCK_COLUMNS, E4M3, FP8, NVFP4, NDArray, Shape
from .._core.packed import Packed
from .._core.sizes import ceil_div, runs
from .._core.view import View

PIECE_VALUES = 1 << 17  # a piece of this many values fits in a core's cache
PIECE_COLUMNS = 1 << 14  # the widest piece; it must be a multiple of 64, the width of a tile of blocked scales


MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_CODE_VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES])
_BYTE_VALUES = np.stack([np.tile(_CODE_VALUES, 16), np.repeat(_CODE_VALUES, 16)], axis=1)
E4M3_VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)
_VALUES_OF_A_BYTE = {NVFP4: _BYTE_VALUES, FP8: E4M3_VALUES}

Rows = tuple[Any, ...]  # selects rows, with an index array for each axis but the last


def piece_rows(columns: int) -> int:
    return PIECE_VALUES // min(columns, PIECE_COLUMNS)


def pieces(shape: Shape) -> Iterator[tuple[Rows, slice]]:
    """Yields the rows and columns of each piece of an array.

    The caller must have added a leading axis of length 1 to `shape`, so that even a single vector has rows.
    """
    for run in runs(math.prod(shape[:-1]), piece_rows(shape[-1])):
        rows = np.unravel_index(np.arange(run.start, run.stop), shape[:-1])
        for columns in runs(shape[-1], PIECE_COLUMNS):
            yield rows, columns


class Reader:
    """Decodes rows of a packed tensor. It adds a leading axis of length 1, which indices must include."""

    def __init__(self, packed: Packed) -> None:
        packed = packed[None]
        self.shape, self._blocked, self._format = packed.shape, packed.blocked, packed.format
        self._codes = packed.codes.as_numpy()
        scales = packed.scales
        self._scales = None if scales is None else (in_row_order(scales) if packed.blocked else scales).as_numpy()
        scale = packed.global_scale
        self.global_scale = np.broadcast_to(
            scale.as_numpy() if isinstance(scale, View) else np.float32(scale), self.shape[:-1]
        )

    def codes(self, rows: Rows, columns: slice) -> NDArray:
        """Returns the values of the codes, before any scale, as [rows, blocks, 16]."""
        codes = self._codes[(*rows, slice(*map(self._format.code_bytes, (columns.start, columns.stop))))]
        return _VALUES_OF_A_BYTE[self._format].take(codes, axis=0).reshape(len(codes), -1, BLOCK_COLUMNS)

    def scales(self, rows: Rows, columns: slice) -> NDArray:
        """Returns the values of the block scales as [rows, blocks, 1]. For FP8 they are all 1, as [rows, 1, 1]."""
        if self._scales is None:
            return np.ones((len(rows[-1]), 1, 1), np.float32)
        first, end = columns.start // BLOCK_COLUMNS, columns.stop // BLOCK_COLUMNS
        if self._blocked:
            *matrix, row = rows
            across = slice(first // SCALE_TILE_BLOCKS, ceil_div(end, SCALE_TILE_BLOCKS))
            padded = self._scales[(*matrix, *np.unravel_index(row, self._scales.shape[-5:-2]), across)]
            scales = padded.reshape(len(row), -1)[:, : end - first]
        else:
            scales = self._scales[(*rows, slice(first, end))]
        return E4M3_VALUES.take(scales)[..., None]

    def unscaled(self, rows: Rows, columns: slice) -> NDArray:
        """Returns codes times block scales, without the global scale, as float64 [rows, columns]. This is exact."""
        values = self.codes(rows, columns)
        values *= self.scales(rows, columns)
        return values.reshape(len(values), -1).astype(np.float64)
