"""The descriptions of kernel launches that planning produces."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .._core.chips import Chip
from .._core.formats import Shape

_SMALL_MAP_BYTES = 128 * 1024


class TensorMap(NamedTuple):
    """The geometry of a TMA tensor map over a matrix's codes or scales.

    Elements are bytes, and the innermost axis comes first. Its stride is always 1, so `strides` leaves it out.
    """

    shape: Shape
    strides: Shape
    box: Shape  # the shape of the tile that one TMA copy fetches
    small: bool  # whether it needs the workaround for Blackwell's driver fault with maps under 128 KB
    offset: int = 0  # the bytes from the start of the codes or scales to that of the map

    @property
    def geometry(self) -> tuple[Shape, Shape, Shape, bool]:
        """What the driver encodes, beside the address."""
        return self.shape, self.strides, self.box, self.small

    @staticmethod
    def of(shape: Shape, strides: Shape, box: Shape, chip: Chip) -> "TensorMap":
        # The fault occurs only if the tensor also has gaps, but the workaround is harmless for a dense one.
        span = shape[0] + sum((size - 1) * stride for size, stride in zip(shape[1:], strides, strict=True))
        return TensorMap(shape, strides, box, small=chip.is_blackwell and span < _SMALL_MAP_BYTES)


@dataclass(frozen=True)
class Plan:
    """Which kernel to launch, and with what grid, thread block and shared memory."""

    cubin: str
    symbol: str
    grid: tuple[int, int, int]
    threads: tuple[int, int]
    cluster: int = 1  # thread blocks in a cluster, along the grid's x axis
    shared_bytes: int = 0
    # The percentage of an SM's maximum shared memory to carve out, with the rest left as L1. At -1 the driver chooses.
    shared_percent: int = -1
    cooperative: bool = False  # whether its thread blocks wait for each other, and so must all be resident


class Scratch(NamedTuple):
    """The scratch memory of a kernel that takes the `Gemm` parameter, and the launches that first fill it."""

    nbytes: int
    offsets: dict[str, int]  # where each of that parameter's pointers points, by name
    fields: dict[str, int]  # values for its other fields
    before: tuple[Plan, ...]


@dataclass(frozen=True, kw_only=True)
class GemvPlan(Plan):
    """The plan of a GEMV kernel. Its grid may exceed CUDA's limits, and is then split over several launches."""

    fields: dict[str, int] = field(hash=False)  # values for fields of the kernel's `Gemv` parameter, by name
    # Maps of the gate's codes and up's codes, then of their scales if the kernel fetches those by TMA. A call that is
    # not gated has its one matrix in both positions, or in the GEMM its even rows and its odd ones.
    tensor_maps: tuple[TensorMap, ...] = ()
    scratch: Scratch | None = field(default=None, hash=False)
