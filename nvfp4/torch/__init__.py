"""NVFP4 layers for torch models. This is the only part of the package that imports torch."""

from ._experts import Experts, _Stack  # noqa: F401 (pickles name it)
from ._linear import Linear
from ._swap import swap_linears

__all__ = ["Experts", "Linear", "swap_linears"]
