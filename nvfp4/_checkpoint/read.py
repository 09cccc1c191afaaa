"""Reads a stored layer's values, and checks them."""

import math

import numpy as np

from .._core.formats import BLOCK_COLUMNS, TILE_BLOCKS, TILE_BYTES, TILE_ROWS, NDArray, Shape, ceil_div
from .._ops.tensor import Tensor
from .producers import StoredLayer
from .shard import StoredTensor

_SCAN_BYTES = 1 << 18  # of scales at a time, so that extra memory does not grow with the layer
_TRANSPOSE_ROWS = 128  # few enough for their cache lines to stay in a core's cache


def read_weight(layer: StoredLayer) -> Tensor:
    codes, scales, blocked = layer.codes.map(), layer.scales.map(), layer.arrangement == "blocked"
    if layer.arrangement == "transposed":
        codes, scales = _transpose(codes), _transpose(scales)
    elif blocked and len(layer.shape) == 3 and layer.shape[1] % TILE_ROWS:  # its experts share tiles
        scales, blocked = _unblock(scales, layer.shape), False
    _refuse_nan(layer, scales, blocked)

    global_scale: NDArray | float = 1.0
    if layer.global_scale:
        factors = _read_factors(layer, layer.global_scale)
        global_scale = factors.item() if factors.size == 1 else factors.reshape(-1, 1)
    return Tensor(codes, scales, global_scale, scale_layout="blocked" if blocked else "rows")


def read_input_scale(layer: StoredLayer) -> float | None:
    return _read_factors(layer, layer.input_scale).item() if layer.input_scale else None


def _read_factors(layer: StoredLayer, tensor: StoredTensor) -> NDArray:
    """Global scales, as float32 that multiplies."""
    stored = tensor.map().astype(np.float32).ravel()
    with np.errstate(all="ignore"):
        factors = 1 / stored if layer.producer.divides else stored
    usable = np.isfinite(stored) & np.isfinite(factors)
    if not usable.all():
        rule = "finite, with a finite reciprocal" if layer.producer.divides else "finite"
        raise ValueError(f"layer {layer.name} needs {tensor.name} to be {rule}, got {stored[~usable][0]}")
    return _frozen(factors)


def _frozen(array: NDArray) -> NDArray:
    array.flags.writeable = False
    return array


def _transpose(stack: NDArray) -> NDArray:
    experts, rows, columns = stack.shape
    result = np.empty((experts, columns, rows), np.uint8)
    for expert in range(experts):
        for row in range(0, rows, _TRANSPOSE_ROWS):
            result[expert, :, row : row + _TRANSPOSE_ROWS] = stack[expert, row : row + _TRANSPOSE_ROWS].T
    return _frozen(result)


def _unblock(scales: NDArray, shape: Shape) -> NDArray:
    blocks = shape[-1] // BLOCK_COLUMNS
    across = ceil_div(blocks, TILE_BLOCKS)
    padded = scales.reshape(-1, across, 32, 4, TILE_BLOCKS).swapaxes(1, 3).reshape(-1, across * TILE_BLOCKS)
    return _frozen(padded[: math.prod(shape[:-1]), :blocks].reshape(*shape[:-1], blocks))


def _refuse_nan(layer: StoredLayer, scales: NDArray, blocked: bool) -> None:
    row_count, block_count = math.prod(layer.shape[:-1]), layer.shape[-1] // BLOCK_COLUMNS
    flat = scales.reshape(-1)
    for start in range(0, flat.size, _SCAN_BYTES):
        offsets = start + np.flatnonzero(flat[start : start + _SCAN_BYTES] & 0x7F == 0x7F)
        rows, blocks = _place_in_tiles(offsets, block_count) if blocked else np.divmod(offsets, block_count)
        real = np.flatnonzero((rows < row_count) & (blocks < block_count))  # padding may hold anything
        if real.size:
            expert, row = divmod(rows[real[0]], layer.shape[-2])
            where = f"expert {expert}, row {row}" if len(layer.shape) == 3 else f"row {row}"
            raise ValueError(
                f"layer {layer.name} has a NaN scale at {where}, block {blocks[real[0]]} (in {layer.scales.shard.path})"
            )


def _place_in_tiles(offsets: NDArray, block_count: int) -> tuple[NDArray, NDArray]:
    """The row and block that each byte of a blocked buffer is the scale of."""
    tiles, within = np.divmod(offsets, TILE_BYTES)
    down, across = np.divmod(tiles, ceil_div(block_count, TILE_BLOCKS))
    return down * TILE_ROWS + within // 16 + within % 16 // 4 * 32, across * TILE_BLOCKS + within % 4
