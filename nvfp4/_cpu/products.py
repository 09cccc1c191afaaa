"""Matrix-vector products on the CPU."""

import math
from typing import Any

import numpy as np

from .._core.formats import NDArray, Shape
from .._core.operands import Views
from .._core.packed import Packed
from .._core.sizes import runs
from .._core.view import View
from .activations import ACTIVATIONS
from .rows import PIECE_COLUMNS, PIECE_VALUES, Reader, Rows, piece_rows

_PASS_VECTORS = 64  # the most vectors that share one decoding of a matrix


@np.errstate(all="ignore")
def gemv(operands: Views, activation: str | None) -> None:
    """Writes the product to `operands.out`, summing in float64. Vectors that use the same matrix decode it together."""
    x, bias, ids = operands.x, operands.bias, operands.experts
    readers = [Reader(w) for w in operands.weights]
    results = _Results(operands)
    *matrices, row_count, column_count = readers[0].shape
    batch_shape = results.batch_shape
    if ids is None:
        chosen = np.arange(math.prod(matrices)).reshape(matrices)
    else:
        chosen = ids.as_numpy()
        if chosen.max() >= matrices[-1]:
            raise IndexError(f"expert ids must be less than {matrices[-1]}, got {chosen.max()}")
    chosen = np.broadcast_to(chosen, batch_shape).ravel()
    vectors = _Vectors(x, batch_shape)
    bias_shape = (*batch_shape, row_count) if ids is None else readers[0].shape[:-1]
    biases = None if bias is None else np.broadcast_to(bias.as_numpy(), bias_shape)

    order = np.argsort(chosen, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(chosen[order])) + 1):
        if chosen[group[0]] < 0:
            results.add_missing_expert(np.unravel_index(group, batch_shape))
            continue
        matrix: Rows = np.unravel_index(chosen[group[0]], matrices)
        for members in runs(len(group), _PASS_VECTORS):
            batch_index: Rows = np.unravel_index(group[members], batch_shape)
            for rows in runs(row_count, PIECE_VALUES // _PASS_VECTORS):
                y, *up = (_multiply(w, matrix, rows, vectors, batch_index, column_count) for w in readers)
                if biases is not None:
                    y += biases[(*(batch_index if ids is None else matrix), rows)].astype(np.float64)
                y = ACTIVATIONS[activation](y)
                results.add(batch_index, rows, y * up[0] if up else y)
    results.finish()


class _Results:
    """Collects the products, applies any expert weights and residual, and writes each result once.

    `batch_shape` has a leading axis of length 1, as a `Reader` does, and with expert weights a last axis of slots.
    """

    def __init__(self, operands: Views) -> None:
        assert operands.out is not None
        self._out = operands.out.as_numpy()[None]
        self._residual = None if operands.residual is None else operands.residual.as_numpy()[None]
        self.batch_shape: Shape = self._out.shape[:-1]
        self._weights = None
        if operands.expert_weights is not None:
            slots = max(operands.expert_weights.shape[-1], operands.x.shape[-2])
            self.batch_shape = *self.batch_shape, slots
            self._weights = np.broadcast_to(operands.expert_weights.as_numpy(), self.batch_shape)
            self._sums = np.zeros(self._out.shape)

    def add(self, batch_index: Rows, rows: slice, products: NDArray) -> None:
        if self._weights is None:
            self._write((*batch_index, rows), products)
        else:
            weighted = self._weights[batch_index].astype(np.float64)[:, None] * products
            # `np.add.at` is needed because a token may choose the same expert twice.
            np.add.at(self._sums[..., rows], batch_index[:-1], weighted)

    def add_missing_expert(self, batch_index: Rows) -> None:
        """Handles products whose expert id is negative, which count as zero."""
        if self._weights is None:
            self._write(batch_index, 0.0)

    def finish(self) -> None:
        if self._weights is not None:
            self._write(..., self._sums)

    def _write(self, index: Any, values: NDArray | float) -> None:
        self._out[index] = values if self._residual is None else values + self._residual[index].astype(np.float64)


class _Vectors:
    """Reads the vectors of x, dense or quantised, in float64, by their index in the broadcast batch."""

    def __init__(self, x: Packed | View, batch_shape: Shape) -> None:
        self._x = Reader(x) if isinstance(x, Packed) else x.as_numpy()[None]
        own = self._x.shape[:-1]
        self._flat_indices = np.broadcast_to(np.arange(math.prod(own)).reshape(own), batch_shape)

    def read(self, batch_index: Rows, columns: slice) -> NDArray:
        rows: Rows = np.unravel_index(self._flat_indices[batch_index], self._x.shape[:-1])
        if isinstance(self._x, Reader):
            return self._x.unscaled(rows, columns) * self._x.global_scale[rows][:, None]
        return self._x[(*rows, columns)].astype(np.float64)


def _multiply(w: Reader, matrix: Rows, rows: slice, x: _Vectors, batch_index: Rows, column_count: int) -> NDArray:
    """Returns the products of some rows of one matrix with some vectors, as [vectors, rows]."""
    row_indices = np.arange(rows.start, rows.stop)
    sums = np.zeros((len(batch_index[0]), len(row_indices)))
    for columns in runs(column_count, PIECE_COLUMNS):
        vectors = x.read(batch_index, columns)
        for piece in runs(len(row_indices), piece_rows(column_count)):
            sums[:, piece] += vectors @ w.unscaled((*matrix, row_indices[piece]), columns).T
    sums *= w.global_scale[(*matrix, rows)]
    return sums
