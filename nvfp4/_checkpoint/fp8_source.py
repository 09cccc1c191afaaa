"""Presents an FP8 model as a dense one, so that it can be quantised to NVFP4."""

from .._core.formats import FP8
from .describe import HARMLESS
from .folder import Contents
from .layers import Layers
from .names import KV_CACHE_SCALE, group_by_layer
from .records import read_records
from .selection import QUANTISED_ALREADY
from .shard import StoredTensor
from .widen import Widened


def widened_model(contents: Contents) -> dict[str, StoredTensor]:
    """Returns the model's tensors with each FP8 layer in float32, and without the scales calibrated for FP8."""
    layers = Layers(contents.folder, contents, read_records(contents, forgiving=False))
    tensors = layers._dense_tensors("F32")
    for layer in layers._stored.values():
        if layer.producer.format is not FP8:
            raise ValueError(QUANTISED_ALREADY)
        tensors[layer.codes.name] = Widened.of(layer, "F32")
        if layer.bias:
            tensors[layer.bias.name] = layer.bias

    calibrated = set(filter(KV_CACHE_SCALE.search, tensors))
    for name, parts in group_by_layer(contents.tensors).items():
        if name in layers or name in layers._to_widen:
            calibrated |= {parts[part].name for part in parts if HARMLESS.fullmatch(part) and "bias" not in part}
        elif any(tensor.is_fp8 for tensor in parts.values()):
            raise ValueError(f"the model is quantised already, and {name} cannot be read: {layers.skipped[name]}")
    return {name: tensor for name, tensor in tensors.items() if name not in calibrated}
