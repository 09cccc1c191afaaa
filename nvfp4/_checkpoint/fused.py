"""The sets of layers that serving engines fuse.

vLLM and SGLang join q, k and v into one matrix, and keep one of their global scales without rescaling the rest. So the
parts of such a matrix must share a global scale, and be quantised all or none. A block's experts run in one kernel, so
they too are quantised all or none, though each has scales of its own.
"""

import re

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
    """A key that is equal for layers that must share a global scale."""
    module, dot, leaf = name.rpartition(".")
    return module + dot + _FIRST_PART.get(leaf, leaf)


def fused_set(name: str) -> str:
    """A key that is equal for layers that must be quantised all or none."""
    return experts[1] if (experts := _OF_EXPERTS.fullmatch(name)) else fused_matrix(name)
