"""Launches ptx/utilities/copy.cu, which copies between strided arrays on one GPU."""

import math

from .. import _driver
from .._core.sizes import ceil_div
from .._core.view import View
from .._plan.launch import Plan
from . import launches, params

_THREADS = 256


def strided_copy(device: _driver.Device, target: View, source: View, stream: int = _driver.LEGACY_STREAM) -> None:
    """Enqueues a copy between two views of one shape, neither of them empty."""
    # Each axis is (length, target's stride, source's stride), innermost first, starting with an element's own bytes.
    # Axes that are contiguous with each other in both views are merged.
    axes = [(source.dtype.itemsize, 1, 1)]
    for size, *strides in reversed(list(zip(source.shape, target.strides, source.strides, strict=True))):
        length, target_stride, source_stride = axes[-1]
        if strides == [length * target_stride, length * source_stride]:
            axes[-1] = length * size, target_stride, source_stride
        elif size > 1:
            axes.append((size, strides[0], strides[1]))
    if len(axes) > params.COPY_AXES:
        raise ValueError(f"a GPU array to copy may have {params.COPY_AXES - 1} strided axes, got shape {source.shape}")

    alignment = math.gcd(target.pointer, source.pointer, axes[0][0], *(step for axis in axes[1:] for step in axis[1:]))
    piece = next(size for size in (16, 4, 1) if alignment % size == 0)
    axes[0] = axes[0][0] // piece, piece, piece
    count = source.nbytes // piece
    arguments = params.Copy(target.pointer, source.pointer, count, piece, len(axes), *zip(*axes, strict=True))
    grid = min(ceil_div(count, _THREADS), 64 * device.sm_count), 1, 1
    launches.bind(device, Plan("copy", "strided_copy", grid, (_THREADS, 1)), arguments)(stream)
