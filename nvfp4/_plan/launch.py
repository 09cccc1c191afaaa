"""The result of planning."""

from dataclasses import dataclass

from .._core.formats import Shape


@dataclass(frozen=True)
class TensorMap:
    """Of a matrix's codes, in bytes, innermost axis first. The innermost stride is 1 and is left out."""

    shape: Shape
    strides: Shape
    box: Shape


@dataclass(frozen=True)
class Plan:
    kernel: str
    symbol: str
    grid: tuple[int, int, int]  # in all; more than one launch may be needed to cover it
    threads: tuple[int, int]
    shared_bytes: int
    shared_percent: int  # of an SM's most; the rest is L1
    fields: dict[str, int]  # of the kernel's parameters
    tensor_maps: tuple[TensorMap, ...] = ()
