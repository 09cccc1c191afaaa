"""Sorts tensors into layers by their names.

A module's layer has tensors `P.weight`, `P.weight_scale`, `P._weight_qdata`, `P.bias`. An expert stack is a parameter
of its module, and has `P.up`, `P.up_weight_scale`, `P._up_qdata`, `P.up_bias`. Both get the first spelling's parts.
"""

import re
from collections import defaultdict

from .shard import StoredTensor

Parts = dict[str, StoredTensor]

_OF_MODULE = re.compile(r"q?weight|_?weight_.+")
_OF_PARAMETER = re.compile(r"_(.+?)_(?:qdata|(?:act_)?per_tensor_scale)|(.+)_(?:weight_scale|weight_scale_2|blocks)")


def group_by_layer(tensors: dict[str, StoredTensor]) -> dict[str, Parts]:
    """A layer gets every tensor under its name, so that none that would change its result goes unseen."""
    prefixes = _find_prefixes(tensors)
    layers: dict[str, Parts] = defaultdict(dict)
    for name, tensor in tensors.items():
        cuts = [0, *(separator.end() for separator in re.finditer(r"[._]", name))]
        owners = [(*prefixes[name[:cut]], name[cut:]) for cut in cuts if name[:cut] in prefixes]
        for layer, spelling, rest in owners:
            layers[layer][spelling + rest] = tensor
        if f"{name}_" in prefixes or (not owners and len(tensor.shape) == 3 and "expert" in name):
            layers[name]["weight"] = tensor
    return {name: layers[name] for name in sorted(layers, key=_counting_order) if not _is_vector(layers[name])}


def _find_prefixes(tensors: dict[str, StoredTensor]) -> dict[str, tuple[str, str]]:
    """How the names of a layer's tensors begin -> the layer, and how its parts then begin."""
    prefixes = {}
    for name in tensors:
        module, dot, leaf = name.rpartition(".")
        if _OF_MODULE.fullmatch(leaf):
            prefixes[module + dot] = module, ""
        elif match := _OF_PARAMETER.fullmatch(leaf):
            parameter = match[1] or match[2]
            layer = module + dot + parameter
            prefixes[f"{layer}_"] = layer, ""
            prefixes[f"{module}{dot}_{parameter}_"] = layer, "_weight_"
    return prefixes


def _is_vector(parts: Parts) -> bool:
    """A norm has a weight too."""
    return "weight" in parts and len(parts["weight"].shape) < 2 and "weight_scale" not in parts


def _counting_order(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
