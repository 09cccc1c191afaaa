"""Groups tensors into layers by their names. Within a layer, each tensor is a "part", such as "weight_scale".

A module's layer has tensors such as `P.weight`, `P.weight_scale`, `P._weight_qdata` and `P.bias`. A stack of experts is
a parameter of its module, and has `P.up`, `P.up_weight_scale`, `P._up_qdata` and `P.up_bias`, which get the same part
names as a module's. A sharded embedding table, such as Qwen4's table of n-grams, is a layer for each
`P.shard_N.weight`, and those share `P.weight_scale`. The modules of nvfp4.torch have `P.codes`, `P.scales` and
`P.global_scale`.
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
SHARD = re.compile(r"(.+)\.shard_(\d+)")  # This matches a shard of an embedding table.
# These scales are for engines that quantise the KV cache.
KV_CACHE_SCALE = re.compile(r"(attn|attention|_proj)\.[kv]_scale$")


class Owners:
    """Finds the layers that each of a checkpoint's tensors belongs to."""

    def __init__(self, names: Collection[str]) -> None:
        # This maps a prefix of tensor names to their layer, and to what replaces the prefix in their part names.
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
        """Returns (layer, part) for each layer that the tensor `name` falls under."""
        cuts = [0, *(separator.end() for separator in re.finditer(r"[._]", name))]
        found = [(*self._prefixes[name[:cut]], name[cut:]) for cut in cuts if name[:cut] in self._prefixes]
        stack = [(name, "weight")] if f"{name}_" in self._prefixes else []
        return [(layer, spelling + rest) for layer, spelling, rest in found] + stack


def group_by_layer(tensors: dict[str, StoredTensor]) -> dict[str, Parts]:
    """Returns each layer's parts: every tensor under the layer's name, so none that affects its result is missed."""
    owners = Owners(tensors)
    layers: dict[str, Parts] = defaultdict(dict)
    for name, tensor in tensors.items():
        places = owners.of(name)
        if not places and _looks_like_weights(tensor):
            places = [(name, "weight")]
        for layer, part in places:
            layers[layer][part] = tensor
    _share_among_shards(layers)
    return {name: layers[name] for name in sorted(layers, key=natural_order) if not _is_vector(layers[name])}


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
    """Returns whether a tensor of an unknown name looks like weights, so should be listed as skipped with a reason."""
    packed = tensor.dtype in ("U8", "F4", "NVFP4") and len(tensor.shape) > 1
    return packed or (len(tensor.shape) == 3 and "expert" in tensor.name)


def _is_vector(parts: Parts) -> bool:
    """Returns whether the "layer" is only a vector, such as a norm's weight."""
    return "weight" in parts and len(parts["weight"].shape) < 2 and "weight_scale" not in parts


def is_transposed_stack(stack: StoredTensor, tensors: Mapping[str, StoredTensor]) -> bool | None:
    """Returns whether a stack of experts is stored as [E, K, M], or None if that cannot be told.

    It takes both gate_up_proj and down_proj to tell: the first has twice as many outputs as the second has inputs.
    """
    suffix = ".weight" if stack.name.endswith(".weight") else ""
    module = stack.name.removesuffix(suffix).rpartition(".")[0]
    names = [f"{module}.{leaf}{suffix}" for leaf in ("gate_up_proj", "down_proj")]
    gate_up, down = map(tensors.get, names)
    if not (gate_up and down and stack.name in names and len(gate_up.shape) == len(down.shape) == 3):
        return None
    _, rows, columns = down.shape
    return {(columns, 2 * rows): True, (2 * columns, rows): False}.get((gate_up.shape[1], gate_up.shape[2]))


def natural_order(name: str) -> str:
    """Returns a sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)
