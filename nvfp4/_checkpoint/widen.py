"""Presents an FP8 layer's weights as a dense tensor, for callers that cannot keep them in FP8."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from .._core.formats import FLOAT32, UINT8, NDArray
from .._core.sizes import ceil_div, runs
from .._cpu.rows import E4M3_VALUES
from .describe import StoredLayer
from .headers import DTYPES
from .read import read_factors
from .shard import StoredTensor

_PIECE_VALUES = 1 << 20  # This many values are held in float32 at a time.


@dataclass(frozen=True)
class Widened(StoredTensor):
    """Has the name, shape and offset of an FP8 layer's codes, but reads as dequantised values in `dtype`."""

    layer: StoredLayer

    @staticmethod
    def of(layer: StoredLayer, dtype: str) -> "Widened":
        codes = layer.codes
        return Widened(codes.shard, codes.name, dtype, codes.shape, codes.offset, codes.nbytes, layer)

    @functools.cached_property
    def _scales(self) -> NDArray:
        """Returns the scales, indexed by [matrix, block of rows, block of columns]."""
        assert self.layer.span
        grid = tuple(map(ceil_div, self.shape[-2:], self.layer.span))
        return np.broadcast_to(read_factors(self.layer).reshape(-1, *grid), (math.prod(self.shape[:-2]), *grid))

    def map(self) -> NDArray:
        return self.read()

    @np.errstate(all="ignore")
    def read(self, rows: range | None = None) -> NDArray:
        assert self.layer.span
        height, width = self.shape[-2:]
        span_rows, span_columns = self.layer.span
        wanted = range(self.size // width) if rows is None else rows
        values = np.empty((len(wanted), width), DTYPES[self.dtype])
        for place in runs(len(wanted), max(1, _PIECE_VALUES // width)):
            piece = wanted[place]
            matrix, row = np.divmod(np.arange(piece.start, piece.stop), height)
            scales = self._scales[matrix, row // span_rows].repeat(span_columns, axis=1)[:, :width]
            codes = E4M3_VALUES.take(self.layer.codes.read(piece).view(UINT8))
            values[place] = np.multiply(codes, scales, dtype=FLOAT32)
        return values.reshape(self.shape) if rows is None else values
