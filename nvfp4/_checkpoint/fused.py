"""Finds the sets of layers that serving engines fuse.

vLLM and SGLang join q, k and v into one matrix, and keep one of their global scales without rescaling the rest. So the
parts of such a matrix must share a global scale, and be quantised all or none. A block's experts run in one kernel, so
they too are quantised all or none, though each has scales of its own.

A set also has one format, since one kernel runs it. FP8 parts may differ in their scales, which engines do respect.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .._core.formats import NDArray
from .producers import Scheme

_MATRICES = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("to_q", "to_k", "to_v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("c_fc_0", "c_fc_1"),
)
_FIRST_PART = {leaf: parts[0] for parts in _MATRICES for leaf in parts}
_OF_EXPERTS = re.compile(r"((?:.*\.)?(?:experts|switch_mlp))\.(?:\d+\.[^.]+|\w+_proj|w[123])")


def fused_matrix(name: str) -> str:
    """Returns a key that is equal for layers that must share a global scale."""
    module, dot, leaf = name.rpartition(".")
    return module + dot + _FIRST_PART.get(leaf, leaf)


def fused_set(name: str) -> str:
    """Returns a key that is equal for layers that must be quantised all or none."""
    return experts[1] if (experts := _OF_EXPERTS.fullmatch(name)) else fused_matrix(name)


def grouped(names: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return list(groups.values())


def refuse_unfusable(schemes: Mapping[str, Scheme], global_scales: Mapping[str, NDArray], dense: Iterable[str]) -> None:
    """Raises if layers that serving engines fuse are not stored alike.

    `schemes` has the quantised layers, `global_scales` has those in NVFP4, and `dense` names the unquantised ones.
    """
    left = {fused_set(name): name for name in dense}
    for name in schemes:
        if other := left.get(fused_set(name)):
            raise ValueError(
                f"{name} is quantised and {other} is not, but serving engines fuse them; quantise all of such a set "
                "or none of it, as `nvfp4 quantize` and nvfp4.torch.swap_linears do"
            )
    for first, *others in grouped(schemes, fused_set):
        if other := next((name for name in others if str(schemes[name]) != str(schemes[first])), None):
            raise ValueError(
                f"{first} is {schemes[first]} and {other} is {schemes[other]}, but serving engines fuse them and run "
                "them with one kernel; store all of such a set in the same way"
            )
    for names in grouped(global_scales, fused_matrix):
        scales = np.broadcast_arrays(*(global_scales[name] for name in names))
        if any((scale != scales[0]).any() for scale in scales):
            raise ValueError(
                f"{' and '.join(names)} have different global scales, but serving engines fuse them and keep only "
                "one. `nvfp4 quantize` and nvfp4.torch.swap_linears give them the same. To do that yourself, quantise "
                "each again with nvfp4.quantize(weights, global_scale=the largest of theirs)"
            )
