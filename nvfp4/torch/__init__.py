"""NVFP4 and FP8 layers for torch models. This is the only part of the package that imports torch.

_dispatch                  how a call reaches its kernel: at once, or as an op that torch can trace and differentiate
_weight                    a module that holds NVFP4 or FP8 values as buffers
_linear, _experts          the layers, each with its ops
_table                     an embedding that stays on the host
_matching, _replacing      which of a checkpoint's layers are a module's, and the module that is made of them
_swap, _pretrained         whole models
_widening                  layers that a model needs dense
_transformers, _saving     what reaches into transformers, as it loads a model and as it saves one
"""

from .._core.extras import import_extra as _import_extra

_import_extra("torch", "nvfp4.torch")  # whose error says what to install

from ._experts import Experts, _Stack  # noqa: F401 (pickles name it)
from ._linear import Linear
from ._pretrained import from_pretrained
from ._swap import swap_linears
from ._table import _Table  # noqa: F401 (pickles name it)

__all__ = ["Experts", "Linear", "from_pretrained", "swap_linears"]
