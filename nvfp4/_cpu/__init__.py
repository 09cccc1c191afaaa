"""The operations on the CPU, in numpy. They work a piece at a time, so temporaries do not grow with the matrix."""

from .convert import dequantize, quantize
from .products import gemv

__all__ = ["dequantize", "gemv", "quantize"]
