"""The CPU path: numpy, a piece at a time, so that extra memory does not grow with the matrix."""

from .convert import dequantize, quantize
from .products import gemv

__all__ = ["dequantize", "gemv", "quantize"]
