"""Joins tensors into one. Each part keeps its own global scale."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from .._core.blocked import in_row_order, padded_shape
from .._core.formats import BLOCK_COLUMNS, NDArray, Shape
from .._core.packed import Packed, check_shape
from .._core.view import View, contiguous_strides
from .._runtime.transfer import allocate_codes, allocate_scales, copy_into, copy_to, download, upload
from .tensor import PackedTensor, owning, require_weights

T = TypeVar("T", bound=PackedTensor)


def concatenate(parts: Iterable[T], /) -> T:
    """Copies matrices `[..., M_i, K]` into one of `[..., sum(M_i), K]`, as when fusing q, k and v."""
    packed = _read_parts(parts)
    if any(len(part.shape) < 2 for part in packed) or len({(p.shape[:-2], p.shape[-1]) for p in packed}) > 1:
        raise ValueError(
            f"parts must be matrices that differ only in their rows, got shapes {[p.shape for p in packed]}"
        )
    ends = np.cumsum([part.shape[-2] for part in packed]).tolist()
    regions = [np.s_[..., end - part.shape[-2] : end, :] for part, end in zip(packed, ends, strict=True)]
    *matrices, _, columns = packed[0].shape
    return _assemble((*matrices, ends[-1], columns), packed, regions)


def stack(parts: Iterable[T], /) -> T:
    """Copies tensors of one shape into one with a new first axis, as when gathering experts."""
    packed = _read_parts(parts)
    if len({part.shape for part in packed}) > 1:
        raise ValueError(f"parts must have one shape, got {sorted({part.shape for part in packed})}")
    return _assemble((len(packed), *packed[0].shape), packed, [np.s_[at, ..., :] for at in range(len(packed))])


def with_row_major_scales(w: T) -> T:
    """Returns a copy of `w` with row-major scales if its scales are blocked, and otherwise `w` itself."""
    return concatenate([w]) if w._packed.blocked else w


def _read_parts(parts: Iterable[PackedTensor]) -> list[Packed]:
    tensors = list(parts)
    if not tensors:
        raise ValueError("there must be at least one part, got none")
    for tensor in tensors:
        require_weights("each of the parts", tensor)
    if len({tensor._format for tensor in tensors}) > 1:
        raise TypeError("parts must have one format, got both nvfp4.Tensor and FP8Tensor")
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise ValueError(f"parts must be on one device, got {sorted(devices)}")
    return [tensor._packed for tensor in tensors]


def _assemble(shape: Shape, parts: list[Packed], regions: list[Any]) -> Any:
    """Returns a new tensor of `shape`, with each part copied to the region that the matching index selects."""
    check_shape(shape)
    device = parts[0].device
    codes = allocate_codes(shape, parts[0].format, device)
    scales = allocate_scales(shape, device) if parts[0].scales else None
    global_scales = np.empty(shape[:-1], np.float32)
    for part, region in zip(parts, regions, strict=True):
        copy_into(codes[region], part.codes)
        if scales:
            copy_into(scales[region], row_major_scales(part))
        scale = part.global_scale
        global_scales[region[:-1]] = download(scale) if isinstance(scale, View) else scale

    distinct = _without_repeats(global_scales)
    global_scale = distinct.item() if distinct.size == 1 else upload(distinct, device).frozen()
    return owning(Packed(codes.frozen(), scales and scales.frozen(), global_scale, blocked=False))


def _without_repeats(values: NDArray) -> NDArray:
    """Cuts each axis along which the values do not change to length 1."""
    if not values.size:
        return np.ones((), np.float32)
    for axis in range(values.ndim):
        first = values.take([0], axis)
        if (values == first).all():
            values = first
    return values


def row_major_scales(part: Packed) -> View:
    """Returns the tensor's block scales as `[..., M, K/16]`, which takes a copy if they are blocked."""
    assert part.scales is not None
    if not part.blocked:
        return part.scales
    shape = padded_shape(part.scales.shape)
    rows = copy_to(in_row_order(part.scales), part.device).restride(shape, contiguous_strides(shape, 1))
    real_rows = slice(part.shape[-2]) if len(part.shape) > 1 else 0
    return rows[..., real_rows, : part.shape[-1] // BLOCK_COLUMNS]
