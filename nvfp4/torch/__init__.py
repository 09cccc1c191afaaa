"""NVFP4 layers for torch models. This is the only part of the package that imports torch."""

from ._linear import Linear
from ._swap import swap_linears

__all__ = ["Linear", "swap_linears"]
