"""Chooses which of a model's layers the decoder quantises as it loads them."""

from .._core.formats import FP8, NVFP4
from .dense import is_in_mtp_head, is_in_tower
from .fp8 import has_block_scales
from .layers import Layers
from .selection import Job, select
from .widen import Widened


def is_quantised_on_load(layers: Layers) -> bool:
    """Returns whether the model is in 16 bits, or mostly in FP8 with block scales, which would be widened to 16 bits.

    In any other mix of formats, the model's author chose which layers to keep more precise. An MTP head, a tower or
    a table of n-grams does not count, since it may be stored differently from the rest of the model.
    """
    block_scaled_values = other_fp8_values = 0
    for name, layer in (layers._stored | layers._to_widen).items():
        if is_in_mtp_head(name, layers.config) or is_in_tower(name, layers.config) or "ngram_embedding" in name:
            continue
        if layer.producer.format is NVFP4:
            return False
        if has_block_scales(layer):
            block_scaled_values += layer.codes.size
        else:
            other_fp8_values += layer.codes.size
    return block_scaled_values >= other_fp8_values


def groups_to_quantise(layers: Layers) -> list[list[Job]]:
    """Returns the layers that `nvfp4 quantize` would choose, in groups that share a global scale."""
    in_fp8 = [layer for layer in layers._stored.values() if layer.producer.format is FP8]
    tensors = layers._dense_tensors("F32") | {layer.codes.name: Widened.of(layer, "F32") for layer in in_fp8}
    return select(tensors, layers.config, skip=[]).groups
