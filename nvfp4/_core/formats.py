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
BLOCK_BYTES = 8  # bytes of NVFP4 codes in one such block

LARGEST_CODE, LARGEST_SCALE, SMALLEST_SCALE = np.float32(6), np.float32(448), np.float32(2**-9)
# An all-zero matrix gets this global scale, so that quantising it does not divide by zero.
SMALLEST_GLOBAL_SCALE = np.finfo(np.float32).smallest_normal

INT8: DType = np.dtype(np.int8)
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
    """How weights are stored. The methods that take a count of `values` need it to be a multiple of 16."""

    name: str
    code_bits: int
    has_scales: bool  # whether each block of 16 values has an e4m3 scale

    def code_bytes(self, values: int) -> int:
        return values * self.code_bits // 8

    def scale_bytes(self, values: int) -> int:
        return values // BLOCK_COLUMNS if self.has_scales else 0

    def nbytes(self, values: int) -> int:
        return self.code_bytes(values) + self.scale_bytes(values)

    def shape_of(self, codes: Shape) -> Shape:
        """Returns a tensor's shape in values, given the shape of its codes in bytes."""
        return (*codes[:-1], codes[-1] * 8 // self.code_bits) if codes else ()


NVFP4, FP8 = Format("nvfp4", 4, has_scales=True), Format("fp8", 8, has_scales=False)
FORMATS = {each.name: each for each in (NVFP4, FP8)}


def global_scale_for(largest: Any, *, search: bool = False) -> Any:
    """Returns the float32 global scale at which the magnitude `largest` takes the largest code and block scale.

    For a search it is twice that, which leaves room to try larger block scales.
    """
    return np.maximum(largest / (LARGEST_CODE * LARGEST_SCALE / (2 if search else 1)), SMALLEST_GLOBAL_SCALE)


def require_dtype(name: str, dtype: DType, allowed: tuple[DType, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, allowed))}, got {dtype}")


def any_dtype(dtype: Any) -> DType:
    """Converts a `dtype` argument, as numpy or any framework spells it, to a numpy dtype."""
    return _from_torch(dtype) if type(dtype).__module__ == "torch" else np.dtype(dtype)


@functools.cache
def _from_torch(dtype: Any) -> DType:
    return np.dtype(str(dtype).removeprefix("torch."))


def float_dtype(dtype: Any) -> DType:
    """Converts a result's `dtype` argument to a numpy dtype, which must be float16, bfloat16 or float32."""
    try:
        resolved = any_dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype must be float16, bfloat16 or float32, got {dtype!r}") from None
    require_dtype("the result", resolved, FLOATS)
    return resolved
