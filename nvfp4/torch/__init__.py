"""NVFP4 and FP8 layers for torch models. This is the only part of the package that imports torch.

_dispatch                  runs a kernel directly, or through an op that torch can trace and differentiate
_weight                    holds NVFP4 or FP8 values as a module's buffers
_linear, _experts          define the layers, each with its ops
_table                     defines an embedding that stays on the host
_matching, _replacing      match a checkpoint's layers to a model's modules, and build the modules' replacements
_swap, _pretrained         convert or load whole models
_widening                  dequantises the layers that a model needs dense
_transformers, _saving     hook into transformers, as it loads a model and as it saves one
"""

from .._core.extras import import_extra as _import_extra

_import_extra("torch", "nvfp4.torch")  # If torch is missing, this error says what to install.

from ._experts import Experts, _Stack  # noqa: F401 (pickles name it)
from ._linear import Linear
from ._pretrained import from_pretrained
from ._swap import swap_linears
from ._table import _Table  # noqa: F401 (pickles name it)

__all__ = ["Experts", "Linear", "from_pretrained", "swap_linears"]
