"""Reads a stored layer's values, and checks them."""

import math
from collections.abc import Sequence

import numpy as np

from .._core.blocked import SCALE_TILE_ROWS, tiles_shape, unblock
from .._core.extras import import_extra
from .._core.formats import BLOCK_COLUMNS, FLOAT32, SMALLEST_GLOBAL_SCALE, UINT8, NDArray, Shape
from .._core.sizes import runs
from .._ops.combine import stack
from .._ops.tensor import FP8Tensor, PackedTensor, Tensor
from .describe import StoredLayer
from .headers import DTYPES
from .shard import StoredTensor, concatenated_bytes

_SCAN_BYTES = 1 << 18  # Scales are checked this many at a time, so that extra memory does not grow with the layer.
_SCAN_VALUES = 1 << 20  # A dense tensor is checked this many values at a time.
_TRANSPOSE_ROWS = 128  # Rows are transposed this many at a time, so that they stay in a core's cache.


def read_weight(layer: StoredLayer) -> PackedTensor:
    if layer.scales is None:
        return _read_fp8(layer)
    codes, scales = layer.codes.map().view(UINT8), layer.scales.map().view(UINT8)
    if layer.producer.unpack:
        codes, own_scales = layer.producer.unpack(codes)
        codes = _frozen(codes)
        scales = scales if own_scales is None else _frozen(own_scales)
    blocked = layer.arrangement == "blocked"
    if layer.arrangement == "transposed":
        codes, scales = _transpose(codes), _transpose(scales)
    elif blocked and len(layer.shape) == 3 and layer.shape[1] % SCALE_TILE_ROWS:  # Some tiles span two experts.
        scales, blocked = _unblock(scales, layer.shape), False
    refuse_nan(f"layer {layer.name}", layer.shape, scales, blocked, f" (in {layer.scales.shard.path})")

    global_scale: NDArray | float = 1.0
    if layer.global_scale:
        factors = read_factors(layer)
        global_scale = factors.item() if factors.size == 1 else factors.reshape(-1, *[1] * (len(layer.shape) - 2))
    return Tensor(codes, scales, global_scale, scale_layout="blocked" if blocked else "rows")


def read_stack(layers: Sequence[StoredLayer]) -> PackedTensor:
    """Reads matrices of one shape and format as a stack.

    A model can have tens of thousands, so those in the usual layout are copied and checked together.
    """
    first = layers[0]
    shape = len(layers), layers[0].shape[0], -1
    if all(_is_plain(each) and each.producer is first.producer for each in layers):
        codes, scales, stored = (
            concatenated_bytes([getattr(each, part) for each in layers]) for part in ("codes", "scales", "global_scale")
        )
        factors = _factors_of(first, stored.view(FLOAT32))
        # If a scale is NaN or infinite, the slow path below finds that layer and names it in its error.
        if np.isfinite(factors).all() and (scales & 0x7F).max() < 0x7F:
            return Tensor(codes.reshape(shape), scales.reshape(shape), factors[:, None])
    return stack(map(read_weight, layers))


def _is_plain(layer: StoredLayer) -> bool:
    has_one_scale = layer.global_scale and (layer.global_scale.dtype, layer.global_scale.size) == ("F32", 1)
    return bool(layer.scales and has_one_scale and layer.arrangement == "rows" and not layer.producer.unpack)


def _read_fp8(layer: StoredLayer) -> FP8Tensor:
    """Reads an FP8 layer, and collapses scales that are all equal into one.

    So a layer comes back as it was, even if `save` repeated its one scale for each row.
    """
    codes = layer.codes.map().view(UINT8)
    scales = read_factors(layer)
    if layer.arrangement == "transposed":
        codes = _transpose(codes)
    if (scales == scales[0]).all():
        return FP8Tensor(codes, scales[0].item())
    if len(layer.shape) == 3:
        scales = scales.reshape(-1, 1 if layer.span == layer.codes.shape[1:] else layer.shape[1])
    return FP8Tensor(codes, _frozen(scales[..., :1].copy()) if (scales == scales[..., :1]).all() else scales)


def read_factors(layer: StoredLayer) -> NDArray:
    """Returns a layer's global scales as a flat array of float32 multipliers. It raises if any is not finite."""
    assert layer.global_scale
    factors = _factors_of(layer, layer.global_scale.map())
    if not np.isfinite(factors).all():
        rule = "finite, with a finite reciprocal" if layer.producer.divides else "finite"
        got = layer.global_scale.map().ravel()[~np.isfinite(factors)][0]
        raise ValueError(f"layer {layer.name} needs {layer.global_scale.name} to be {rule}, got {got}")
    return factors


def read_input_scale(layer: StoredLayer) -> float | None:
    """Returns a layer's input scale, or None if it has none or it is unusable, as for an expert never calibrated."""
    scale: float = _factors_of(layer, layer.input_scale.map()).item() if layer.input_scale else math.nan
    return scale if scale >= SMALLEST_GLOBAL_SCALE else None


def read_array(tensor: StoredTensor) -> NDArray:
    """Returns a tensor as a read-only array. GGUF's own quantised types are decoded to float32."""
    if tensor.dtype in DTYPES or not tensor.shard.is_gguf:
        return tensor.map()
    gguf = import_extra("gguf", "a GGUF file")
    try:
        return _frozen(gguf.dequantize(tensor.map(), gguf.GGMLQuantizationType[tensor.dtype]))
    except NotImplementedError:
        raise ValueError(f"{tensor.name} is {tensor.dtype}, which the gguf package cannot decode") from None


def largest_magnitude(values: NDArray) -> np.float32:
    """Returns the largest absolute value, or NaN if there is any NaN.

    Magnitudes have the same order as their bits, which numpy compares far faster than 16-bit floats.
    """
    bits = values.view(f"u{values.itemsize}")
    return (bits & np.iinfo(bits.dtype).max // 2).max().view(values.dtype).astype(FLOAT32)


def require_finite(tensor: StoredTensor) -> None:
    """Raises if a dense tensor has a NaN or an infinity. It reads the tensor a piece at a time."""
    columns = tensor.shape[-1]
    for piece in runs(tensor.size // columns, max(1, _SCAN_VALUES // columns)):
        largest = largest_magnitude(tensor.read(range(piece.start, piece.stop)))
        if not np.isfinite(largest):
            raise ValueError(f"the values of {tensor.name} must be finite, got {largest}")


@np.errstate(all="ignore")
def _factors_of(layer: StoredLayer, values: NDArray) -> NDArray:
    """Converts stored global scales to float32 multipliers, with NaN where either of the two is not finite."""
    stored = values.astype(np.float32).ravel()
    factors = 1 / stored if layer.producer.divides else stored
    return _frozen(np.where(np.isfinite(stored) & np.isfinite(factors), factors, np.float32(np.nan)))


def _frozen(array: NDArray) -> NDArray:
    array.flags.writeable = False
    return array


def _transpose(stack: NDArray) -> NDArray:
    experts, rows, columns = stack.shape
    result = np.empty((experts, columns, rows), np.uint8)
    for expert in range(experts):
        for piece in runs(rows, _TRANSPOSE_ROWS):
            result[expert, :, piece] = stack[expert, piece].T
    return _frozen(result)


def _as_tiles(scales: NDArray, shape: Shape) -> NDArray:
    """Reshapes blocked scales into their tiles. A stack is blocked as one tall matrix."""
    return scales.reshape(tiles_shape(math.prod(shape[:-1]), shape[-1]))


def _unblock(scales: NDArray, shape: Shape) -> NDArray:
    rows, blocks = math.prod(shape[:-1]), shape[-1] // BLOCK_COLUMNS
    return _frozen(unblock(_as_tiles(scales, shape))[:rows, :blocks].reshape(*shape[:-1], blocks))


def refuse_nan(what: str, shape: Shape, scales: NDArray, blocked: bool, source: str = "") -> None:
    row_count, block_count = math.prod(shape[:-1]), shape[-1] // BLOCK_COLUMNS
    bands = _as_tiles(scales, shape) if blocked else scales.reshape(row_count, block_count)
    band_rows = SCALE_TILE_ROWS if blocked else 1
    for piece in runs(len(bands), max(1, _SCAN_BYTES // bands[0].size)):
        is_nan = (bands[piece] & 0x7F) == 0x7F
        first_row = piece.start * band_rows
        if blocked and is_nan.any():
            is_nan = unblock(is_nan)[: row_count - first_row, :block_count]  # The padding may hold anything.
        if is_nan.any():
            row, block = np.argwhere(is_nan)[0]
            expert, row = divmod(first_row + row, shape[-2])
            where = f"expert {expert}, row {row}" if len(shape) == 3 else f"row {row}"
            raise ValueError(f"{what} has a NaN scale at {where}, block {block}{source}")
