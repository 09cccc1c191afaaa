"""The formats of weights, and the dtypes that operands may have."""

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]
NDArray = np.ndarray[Any, DType]
Shape = tuple[int, ...]

BLOCK_COLUMNS = 16  # columns that share a scale
BLOCK_BYTES = 8  # their NVFP4 codes

LARGEST_CODE, LARGEST_SCALE, SMALLEST_SCALE = np.float32(6), np.float32(448), np.float32(2**-9)
SMALLEST_GLOBAL_SCALE = np.finfo(np.float32).smallest_normal  # so that zeros do not divide by zero

UINT8: DType = np.dtype(np.uint8)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

FLOATS = (FLOAT16, BFLOAT16, FLOAT32)


@dataclass(frozen=True)
class Format:
    """How a weight is stored. Sizes are for a number of values that is a multiple of 16."""

    name: str
    code_bits: int
    has_scales: bool  # an e4m3 byte for each block

    def code_bytes(self, values: int) -> int:
        return values * self.code_bits // 8

    def scale_bytes(self, values: int) -> int:
        return values // BLOCK_COLUMNS if self.has_scales else 0

    def nbytes(self, values: int) -> int:
        return self.code_bytes(values) + self.scale_bytes(values)

    def shape_of(self, codes: Shape) -> Shape:
        """In values, from that of the codes in bytes."""
        return (*codes[:-1], codes[-1] * 8 // self.code_bits) if codes else ()


NVFP4, FP8 = Format("nvfp4", 4, has_scales=True), Format("fp8", 8, has_scales=False)
FORMATS = {each.name: each for each in (NVFP4, FP8)}


def global_scale_for(largest: Any, *, search: bool = False) -> Any:
    """That which fits a largest magnitude, in float32. A search needs room for larger scales too."""
    return np.maximum(largest / (LARGEST_CODE * LARGEST_SCALE / (2 if search else 1)), SMALLEST_GLOBAL_SCALE)


def require_dtype(name: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, allowed))}, got {dtype}")


def any_dtype(dtype: Any) -> DType:
    """A `dtype` argument, spelled as numpy or any framework spells it."""
    return _from_torch(dtype) if type(dtype).__module__ == "torch" else np.dtype(dtype)


@functools.cache
def _from_torch(dtype: Any) -> DType:
    return np.dtype(str(dtype).removeprefix("torch."))


def float_dtype(dtype: Any) -> DType:
    try:
        resolved = any_dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype must be float16, bfloat16 or float32, got {dtype!r}") from None
    require_dtype("the result", resolved, FLOATS)
    return resolved
