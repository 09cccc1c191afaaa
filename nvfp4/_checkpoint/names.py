"""Sorts tensors into layers by their names.

A module's layer has tensors `P.weight`, `P.weight_scale`, `P._weight_qdata`, `P.bias`. An expert stack is a parameter
of its module, and has `P.up`, `P.up_weight_scale`, `P._up_qdata`, `P.up_bias`. Both get the first spelling's parts.
A table in shards, such as Qwen4's of n-grams, is a layer for each `P.shard_N.weight`. They share `P.weight_scale`.
Our own modules have `P.codes`, `P.scales` and `P.global_scale`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from .shard import StoredTensor

Parts = dict[str, StoredTensor]

_OF_MODULE = re.compile(r"q?weight|_?weight_.+")
_OF_PARAMETER = re.compile(
    r"_(.+?)_(?:qdata|(?:act_)?per_tensor_scale)|(.+?)_(?:weight_scale(?:_2|_inv)?|scale_inv|blocks)"
)
SHARD = re.compile(r"(.+)\.shard_(\d+)")  # of a table
OF_THE_CACHE = re.compile(r"(attn|attention|_proj)\.[kv]_scale$")  # for engines that quantise the KV cache


class Owners:
    """Which layers each of a checkpoint's tensors belongs to."""

    def __init__(self, names: Collection[str]) -> None:
        # How the names of a layer's tensors begin -> the layer, and how its parts then begin.
        self._prefixes: dict[str, tuple[str, str]] = {}
        for name in names:
            module, dot, leaf = name.rpartition(".")
            if _OF_MODULE.fullmatch(leaf) or (leaf == "codes" and f"{module}{dot}global_scale" in names):
                self._prefixes[module + dot] = module, ""
            elif match := _OF_PARAMETER.fullmatch(leaf):
                parameter = match[1] or match[2]
                layer = module + dot + parameter
                self._prefixes[f"{layer}_"] = layer, ""
                self._prefixes[f"{module}{dot}_{parameter}_"] = layer, "_weight_"

    def of(self, name: str) -> list[tuple[str, str]]:
        """Each layer whose name it is under, and its part there."""
        cuts = [0, *(separator.end() for separator in re.finditer(r"[._]", name))]
        found = [(*self._prefixes[name[:cut]], name[cut:]) for cut in cuts if name[:cut] in self._prefixes]
        stack = [(name, "weight")] if f"{name}_" in self._prefixes else []
        return [(layer, spelling + rest) for layer, spelling, rest in found] + stack


def group_by_layer(tensors: dict[str, StoredTensor]) -> dict[str, Parts]:
    """A layer gets every tensor under its name, so that none that would change its result goes unseen."""
    owners = Owners(tensors)
    layers: dict[str, Parts] = defaultdict(dict)
    for name, tensor in tensors.items():
        for layer, part in owners.of(name) or [(name, "weight")] * _looks_like_weights(tensor):
            layers[layer][part] = tensor
    _share_among_shards(layers)
    return {name: layers[name] for name in sorted(layers, key=counting_order) if not _is_vector(layers[name])}


def _share_among_shards(layers: dict[str, Parts]) -> None:
    """Gives each shard of a table the table's one scale, and whatever else the table has."""
    tables = set()
    for shard in filter(None, map(SHARD.fullmatch, layers)):
        shared = {part: tensor for part, tensor in layers.get(shard[1], {}).items() if not part.startswith("shard_")}
        if "weight_scale" in shared and shared["weight_scale"].size == 1 and not shared.keys() & layers[shard[0]]:
            layers[shard[0]] |= shared
            tables.add(shard[1])
    for name in tables:
        del layers[name]


def _looks_like_weights(tensor: StoredTensor) -> bool:
    """Under a name that we do not know. It is listed, so that its absence is explained."""
    packed = tensor.dtype in ("U8", "F4", "NVFP4") and len(tensor.shape) > 1
    return packed or (len(tensor.shape) == 3 and "expert" in tensor.name)


def _is_vector(parts: Parts) -> bool:
    """A norm has a weight too."""
    return "weight" in parts and len(parts["weight"].shape) < 2 and "weight_scale" not in parts


def is_transposed_stack(stack: StoredTensor, tensors: Mapping[str, StoredTensor]) -> bool | None:
    """Whether it is [E, K, M], if that can be told. Only a pair shows it: gate and up are twice as wide as down."""
    suffix = ".weight" if stack.name.endswith(".weight") else ""
    module = stack.name.removesuffix(suffix).rpartition(".")[0]
    names = [f"{module}.{leaf}{suffix}" for leaf in ("gate_up_proj", "down_proj")]
    gate_up, down = map(tensors.get, names)
    if not (gate_up and down and stack.name in names and len(gate_up.shape) == len(down.shape) == 3):
        return None
    _, rows, columns = down.shape
    return {(columns, 2 * rows): True, (2 * columns, rows): False}.get((gate_up.shape[1], gate_up.shape[2]))


def counting_order(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
