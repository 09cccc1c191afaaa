"""Checks of arrays that several operations share."""

import math
from collections.abc import Iterable

from .formats import FLOATS, Shape, require_dtype
from .view import Layout, View, device_name


def check_aligned(layout: Layout) -> None:
    """Raises if any element of a GPU array is not aligned to the size of its dtype."""
    steps = (stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size > 1)
    if layout.device is not None and math.gcd(layout.misalignment, *steps) % layout.dtype.itemsize:
        raise ValueError(f"a GPU array must be aligned to its dtype, got one of {layout.dtype} that is not")


def check_out(out: Layout, shape: Shape, device: int | None) -> None:
    require_dtype("out", out.dtype, FLOATS)
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}")
    if out.device != device:
        raise ValueError(
            f"out must be on the same device as the input, {device_name(device)}, got {device_name(out.device)}"
        )
    refuse_self_overlap(out)


def refuse_self_overlap(out: Layout) -> None:
    """Raises unless each axis of `out` steps past all the memory that the axes with smaller strides cover."""
    shape, reach = out.shape, out.dtype.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(out.strides, shape, strict=True)):
        if size > 1 and stride < reach and 0 not in shape:
            raise ValueError(f"out must not overlap itself, got shape {shape} with strides {out.strides} in bytes")
        reach += stride * (size - 1)


def refuse_overlap(out: View, inputs: Iterable[View]) -> None:
    """Raises if `out` shares memory with an input. The exact test is slow, so spans are compared first."""
    start, (low, high) = out.pointer, out.layout.span
    for view in inputs:
        view_low, view_high = view.layout.span
        if (
            view.pointer + view_low < start + high
            and start + low < view.pointer + view_high
            and out.shares_memory(view)
        ):
            raise ValueError(f"out must not overlap an input, but shares memory with one of shape {view.shape}")
