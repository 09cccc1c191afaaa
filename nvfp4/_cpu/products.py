"""Products."""

import math
from typing import Any

import numpy as np

from .._core.formats import NDArray, Shape
from .._core.operands import Views
from .._core.packed import Packed
from .._core.sizes import runs
from .._core.view import View
from .rows import PIECE_COLUMNS, PIECE_VALUES, Reader, Rows, piece_rows

_PASS_VECTORS = 64


@np.errstate(all="ignore")
def gemv(operands: Views) -> None:
    """Sums in float64. Vectors that meet the same matrix share its decoding."""
    x, bias, ids = operands.x, operands.bias, operands.experts
    readers, results = [Reader(w) for w in operands.weights], _Results(operands)
    *matrices, row_count, column_count = readers[0].shape
    places = results.places
    if ids is None:
        chosen = np.arange(math.prod(matrices)).reshape(matrices)
    else:
        chosen = ids.as_numpy()
        if chosen.max() >= matrices[-1]:
            raise IndexError(f"expert ids must be less than {matrices[-1]}, got {chosen.max()}")
    chosen = np.broadcast_to(chosen, places).ravel()
    vectors = _Vectors(x, places)
    bias_shape = (*places, row_count) if ids is None else readers[0].shape[:-1]
    biases = None if bias is None else np.broadcast_to(bias.as_numpy(), bias_shape)

    order = np.argsort(chosen, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(chosen[order])) + 1):
        if chosen[group[0]] < 0:
            results.take_nothing(np.unravel_index(group, places))
            continue
        matrix: Rows = np.unravel_index(chosen[group[0]], matrices)
        for members in runs(len(group), _PASS_VECTORS):
            place: Rows = np.unravel_index(group[members], places)
            for rows in runs(row_count, PIECE_VALUES // _PASS_VECTORS):
                y, *up = (_multiply(w, matrix, rows, vectors, place, column_count) for w in readers)
                if up:
                    y = y / (1 + np.exp(-y)) * up[0]
                if biases is not None:
                    y += biases[(*(place if ids is None else matrix), rows)].astype(np.float64)
                results.take(place, rows, y)
    results.finish()


class _Results:
    """Takes the products, and writes each result once."""

    def __init__(self, operands: Views) -> None:
        assert operands.out is not None
        self._out = operands.out.as_numpy()[None]
        self._residual = None if operands.residual is None else operands.residual.as_numpy()[None]
        self.places: Shape = self._out.shape[:-1]
        self._weights = None
        if operands.expert_weights is not None:
            slots = max(operands.expert_weights.shape[-1], operands.x.shape[-2])
            self.places = *self.places, slots
            self._weights = np.broadcast_to(operands.expert_weights.as_numpy(), self.places)
            self._sums = np.zeros(self._out.shape)

    def take(self, place: Rows, rows: slice, products: NDArray) -> None:
        if self._weights is None:
            self._write((*place, rows), products)
        else:  # a token may choose an expert twice
            np.add.at(self._sums[..., rows], place[:-1], self._weights[place].astype(np.float64)[:, None] * products)

    def take_nothing(self, place: Rows) -> None:
        if self._weights is None:
            self._write(place, 0.0)

    def finish(self) -> None:
        if self._weights is not None:
            self._write(..., self._sums)

    def _write(self, index: Any, values: NDArray | float) -> None:
        self._out[index] = values if self._residual is None else values + self._residual[index].astype(np.float64)


class _Vectors:
    """x, dense or packed, indexed by the places of the result."""

    def __init__(self, x: Packed | View, places: Shape) -> None:
        self._x = Reader(x) if isinstance(x, Packed) else x.as_numpy()[None]
        own = self._x.shape[:-1]
        self._numbers = np.broadcast_to(np.arange(math.prod(own)).reshape(own), places)

    def read(self, place: Rows, columns: slice) -> NDArray:
        rows: Rows = np.unravel_index(self._numbers[place], self._x.shape[:-1])
        if isinstance(self._x, Reader):
            return self._x.unscaled(rows, columns) * self._x.global_scale[rows][:, None]
        return self._x[(*rows, columns)].astype(np.float64)


def _multiply(w: Reader, matrix: Rows, rows: slice, x: _Vectors, place: Rows, column_count: int) -> NDArray:
    """[vectors, rows] of one matrix's products."""
    numbers = np.arange(rows.start, rows.stop)
    sums = np.zeros((len(place[0]), len(numbers)))
    for columns in runs(column_count, PIECE_COLUMNS):
        vectors = x.read(place, columns)
        for piece in runs(len(numbers), piece_rows(column_count)):
            sums[:, piece] += vectors @ w.unscaled((*matrix, numbers[piece]), columns).T
    sums *= w.global_scale[(*matrix, rows)]
    return sums
