"""The CPU path: numpy, a piece at a time, so that extra memory does not grow with the matrix."""

from .convert import dequantize, find_global_scale, quantize
from .products import gemv

__all__ = ["dequantize", "find_global_scale", "gemv", "quantize"]
