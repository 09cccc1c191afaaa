"""Exact NVFP4 matrix-vector products at the speed of GPU memory."""

from . import gpumode
from ._arrays.device_array import DeviceArray, empty, to_device
from ._checkpoint import load, save
from ._driver import CudaError
from ._ops.combine import concatenate, stack
from ._ops.gemv import gated_gemv, gemv
from ._ops.linear import Linear
from ._ops.quantize import quantize
from ._ops.tensor import FP8Tensor, Tensor

__all__ = [
    "CudaError",
    "DeviceArray",
    "FP8Tensor",
    "Linear",
    "Tensor",
    "concatenate",
    "empty",
    "gated_gemv",
    "gemv",
    "gpumode",
    "load",
    "quantize",
    "save",
    "stack",
    "to_device",
]
