"""The result of planning."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .._core.chips import Chip
from .._core.formats import Shape

_SMALL_MAP_BYTES = 128 * 1024


class TensorMap(NamedTuple):
    """Of a matrix's codes or scales, in bytes, innermost axis first. The innermost stride is 1 and is left out."""

    shape: Shape
    strides: Shape
    box: Shape
    small: bool  # it needs the workaround for small maps on Blackwell

    @staticmethod
    def of(shape: Shape, strides: Shape, box: Shape, chip: Chip) -> "TensorMap":
        # The fault needs a tensor that is not dense too, but the workaround does no harm to one that is.
        span = shape[0] + sum((size - 1) * stride for size, stride in zip(shape[1:], strides, strict=True))
        return TensorMap(shape, strides, box, small=chip.is_blackwell and span < _SMALL_MAP_BYTES)


@dataclass(frozen=True)
class Plan:
    """Of a launch of any kernel."""

    cubin: str
    symbol: str
    grid: tuple[int, int, int]
    threads: tuple[int, int]
    cluster: int = 1  # thread blocks, along x
    shared_bytes: int = 0
    shared_percent: int = -1  # of an SM's most, the rest being L1; by default the driver chooses
    cooperative: bool = False  # whether its thread blocks wait for each other


@dataclass(frozen=True, kw_only=True)
class GemvPlan(Plan):
    """Its grid may take more than one launch to cover."""

    fields: dict[str, int] = field(hash=False)  # of the kernel's parameters
    tensor_maps: tuple[TensorMap, ...] = ()  # of gate's and up's codes, and then of their scales, if it takes those
