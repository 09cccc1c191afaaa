"""Checks that a model fits on a GPU, before any of it is uploaded."""

import math
from collections.abc import Iterable

from ... import _driver
from ..._core.formats import FLOAT32, FP8
from .._weights import Weight
from .spare import SPARE_BYTES
from .stacks import stack_sizes


class DoesNotFit(ValueError):
    """The model needs more than the GPU's free memory. None of it has been uploaded."""


def check_fit(
    device: _driver.Device,
    matrices: list[Weight],
    vectors: list[Weight],
    working: Iterable[int],
    *,
    pinned_bytes: int,
    loading_bytes: int,
) -> int:
    """Returns the bytes that the model will leave free, or raises `DoesNotFit` if it needs more than there are.

    `working` has the size of each allocation that is made after the weights. `loading_bytes` are needed only during the
    load, and are freed before those. The spare memory has no other use during a load, so it holds the pieces that are
    being quantised or padded.
    """
    sizes = [*stack_sizes(matrices), *(_global_scale_bytes(w) for w in matrices), *(w.nbytes for w in vectors)]
    needed = _total(sizes) + max(_total(working), loading_bytes) + SPARE_BYTES
    if device.is_integrated:  # Pinned memory then comes out of the GPU's.
        needed += pinned_bytes + _driver.KEPT_STAGING_BYTES
    weights, free = sum(w.nbytes for w in (*matrices, *vectors)), _driver.free_bytes(device)
    if needed > free:
        raise DoesNotFit(
            f"the model needs {needed / 1e9:,.2f} GB and cuda:{device.ordinal} has {free / 1e9:,.2f} GB free: "
            f"{weights / 1e9:,.2f} for weights and {(needed - weights) / 1e9:,.2f} to work in"
        )
    return free - needed


def _total(sizes: Iterable[int]) -> int:
    return sum(_driver.footprint(size) for size in sizes if size)


def _global_scale_bytes(w: Weight) -> int:
    """Returns the most bytes of a weight's global scales: one for each row, or for each expert in an NVFP4 stack."""
    if not w.is_packed:
        return 0
    return FLOAT32.itemsize * (math.prod(w.shape[:-1]) if w.format is FP8 else w.shape[0])
