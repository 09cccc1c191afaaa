"""Quantises a layer a piece at a time, so that memory depends on neither the model's size nor the layer's."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays.device_array import to_device
from .._core.formats import BLOCK_COLUMNS, FLOAT32, UINT8, NDArray, global_scale_for
from .._core.sizes import runs
from .._ops.quantize import quantize
from .._ops.tensor import Tensor
from .read import largest_magnitude
from .selection import Job
from .writer import HostLayer

_PIECE_VALUES = 1 << 23


def _pieces(job: Job) -> Iterator[tuple[Any, NDArray]]:
    """Yields the layer in pieces of whole rows, each after the index that selects it in the layer."""
    step = max(1, _PIECE_VALUES // job.shape[-1])
    if job.transposed:
        experts, rows, columns = job.shape
        for expert in range(experts):
            matrix = job.tensor.read(range(expert * columns, (expert + 1) * columns)).T[job.rows.start : job.rows.stop]
            for piece in runs(rows, step):
                yield (expert, piece), np.ascontiguousarray(matrix[piece])
    else:
        for piece in runs(len(job.rows), step):
            yield piece, job.tensor.read(job.rows[piece])


def _largest(job: Job) -> np.float32:
    largest = np.float32(0)
    for _, piece in _pieces(job):
        magnitude = largest_magnitude(piece)
        if not np.isfinite(magnitude):
            raise ValueError(f"values to quantise must be finite, and {job.tensor.name} has {magnitude}")
        largest = max(largest, magnitude)
    return largest


def shared_scale(group: list[Job], *, search: bool) -> float:
    return float(global_scale_for(max(map(_largest, group)), search=search))


class Loss:
    """Accumulates the error of quantising a layer, a piece at a time."""

    def __init__(self) -> None:
        self._change = self._size = 0.0

    def add(self, wanted: NDArray, got: Tensor) -> None:
        wanted, values = wanted.astype(FLOAT32), got.dequantize()
        difference = values if got.device == "cpu" else values.numpy()
        difference -= wanted
        self._change += _squares(difference, got.global_scale)
        self._size += _squares(wanted, got.global_scale)

    @property
    def relative(self) -> float:
        """Returns the norm of the error divided by the norm of the weights."""
        return math.sqrt(self._change / self._size) if self._size else 0.0


def encode(
    job: Job,
    global_scale: float,
    device: str,
    *,
    search: bool,
    moments: NDArray | None = None,
    loss: Loss | None = None,
) -> HostLayer:
    """Quantises a job's rows. A stack may have moments for each expert."""
    *leading, columns = job.shape

    def empty(width: int) -> NDArray:
        if job.transposed:  # Use the layout in which it will be stored, so that it need not be copied.
            return np.empty((leading[0], width, leading[1]), UINT8).swapaxes(1, 2)
        return np.empty((*leading, width), UINT8)

    codes, scales = empty(columns // 2), empty(columns // BLOCK_COLUMNS)
    for index, piece in _pieces(job):
        own = moments[index[0]] if moments is not None and moments.ndim == 4 else moments
        values = piece if device == "cpu" else to_device(piece, device)
        w = quantize(values, global_scale=global_scale, search=search, moments=own)
        on_host = w.to("cpu")
        codes[index], scales[index] = on_host.codes, on_host.scales
        if loss:
            loss.add(piece, w)
    return HostLayer(codes, scales, global_scale)


def _squares(values: NDArray, unit: float) -> float:
    """Returns the sum of squares of `values / unit`, where `unit` keeps it within float32. It overwrites `values`."""
    values /= np.float32(unit)
    return float(np.einsum("ij,ij->i", values, values).sum(dtype=np.float64))
