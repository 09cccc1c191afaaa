"""Matches a checkpoint's layers to a model's modules. Their names may differ by wrappers such as "model."."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from .._checkpoint.names import SHARD

# This maps each part of a module to the checkpoint's name for it. The part is "" for a whole layer, a name such as
# "7.gate" or "gate_up" for experts, and a number such as "7" for a shard of an embedding.
Parts = dict[str, str]

_OF_EXPERTS = re.compile(r"(.*\.)?(?:experts|switch_mlp)\.(\d+\.)?(?:(gate|up|gate_up|down)(?:_proj|_stack)?|w([123]))")
_NUMBERED = {"1": "gate", "2": "down", "3": "up"}
_WRAPPERS = re.compile(r"^((base_|language_|text_)?model\.|transformer\.)+")


def match(modules: Iterable[str], renamed: Mapping[str, str]) -> dict[str, Parts]:
    """Returns the parts of each module that has a match. `renamed` maps each stored name to the name to match by."""
    stored: dict[str, Parts] = defaultdict(dict)
    for original, name in renamed.items():
        stored[name][""] = original
        if found := _OF_EXPERTS.fullmatch(name):
            stored[f"{found[1] or ''}experts"][(found[2] or "") + (found[3] or _NUMBERED[found[4]])] = original
        elif shard := SHARD.fullmatch(name):
            stored[shard[1]][shard[2]] = original

    names = list(modules)
    pairs: dict[str, str] = {}
    # Names are compared whole first, and then by ever shorter endings.
    for key in str, _unwrapped, _from_its_block:
        ours = _unique(names, key)
        theirs = _unique(stored, key)
        taken = set(pairs.values())
        for shared in ours.keys() & theirs.keys():
            if theirs[shared] not in taken and _one_ends_the_other(ours[shared], theirs[shared]):
                pairs.setdefault(ours[shared], theirs[shared])
    return {name: stored[pairs[name]] for name in names if name in pairs}


def _unique(names: Iterable[str], key: Callable[[str], str]) -> dict[str, str]:
    """Maps each key that only one of the names has to that name."""
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return {shared: group[0] for shared, group in groups.items() if len(group) == 1}


def _unwrapped(name: str) -> str:
    """Strips wrapper prefixes from a name, and replaces Mixtral's own word for a block's MLP."""
    return _WRAPPERS.sub("", name).replace(".block_sparse_moe.", ".mlp.")


def _from_its_block(name: str) -> str:
    """Returns a name from its block on, such as "layers.3.mlp.up_proj", or its last part if it is in no block."""
    return re.search(r"[^.]+\.\d+\..*|[^.]*$", _unwrapped(name))[0]  # type: ignore[index]


def _one_ends_the_other(*names: str) -> bool:
    """Returns whether one name is a suffix of the other, so that an encoder's layer cannot match a decoder's."""
    shorter, longer = sorted((f".{_unwrapped(name)}" for name in names), key=len)
    return longer.endswith(shorter)
