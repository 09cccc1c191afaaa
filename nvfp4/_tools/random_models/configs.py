"""Configs of published models at full size, and of small models with random sizes."""

import argparse
from typing import Any

import numpy as np

Config = dict[str, Any]


def _config(family: str, blocks: int, width: int, heads: int, kv_heads: int, vocabulary: int, **more: Any) -> Config:
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "num_attention_heads": heads, "vocab_size": vocabulary}
    return {"model_type": family, **sizes, "num_key_value_heads": kv_heads, "head_dim": 128, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_6: Config = {"head_dim": 256, "max_position_embeddings": 262144}
CONFIGS = {
    "Llama-3.1-8B": _config("llama", 32, 4096, 32, 8, 128256, intermediate_size=14336, max_position_embeddings=131072),
    "Qwen2.5-14B": _config("qwen2", 48, 5120, 40, 8, 152064, intermediate_size=13824),
    "Qwen3-30B-A3B": _config("qwen3_moe", 48, 2048, 32, 4, 151936, **_EXPERTS),
    "Qwen3.6-27B": _config(
        "qwen3_5_text", 64, 5120, 24, 4, 248320, **_QWEN3_6, intermediate_size=17408, linear_num_value_heads=48
    ),
    # Its other sizes are the defaults of its family.
    "Qwen3.6-35B-A3B": _config("qwen3_5_moe_text", 40, 2048, 16, 2, 248320, **_QWEN3_6),
}


def model_name(text: str) -> str:
    """Returns the key of `CONFIGS` that matches the text in any case. It is a `type` for argparse."""
    for name in CONFIGS:
        if name.lower() == text.lower():
            return name
    raise argparse.ArgumentTypeError(f"must be {' or '.join(CONFIGS)}, got {text!r}")


def small_config(rng: np.random.Generator, number: int, *, is_hybrid: bool = False) -> Config:
    """Returns the config of a model of two blocks with random, awkward sizes. A hybrid's first block is DeltaNet.

    Any four consecutive `number`s cover each family listed here, and the head sizes of every attention kernel.
    """

    def pick(*values: Any) -> Any:
        return values[rng.integers(len(values))]

    families = ("qwen3_5_moe_text", "qwen3_5_text") if is_hybrid else ("qwen3_moe", "llama", "mistral", "qwen2")
    family = families[number % len(families)]
    head_sizes = ((16, 48, 64), (80, 128), (144, 256))[number % 3]
    kv_heads, hybrid = pick(1, 2, 3), {}
    if is_hybrid:
        key_heads = pick(1, 2)
        hybrid = {
            "full_attention_interval": 2,
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": key_heads * pick(1, 2, 3),
            "linear_key_head_dim": pick(24, 128),
            "linear_value_head_dim": pick(48, 128),
            "shared_expert_intermediate_size": pick(48, 128),
        }
    return _config(
        family,
        blocks=2,
        width=pick(96, 144, 256),
        heads=kv_heads * pick(1, 2, 5, 11),
        kv_heads=kv_heads,
        vocabulary=pick(101, 1000, 5003),
        head_dim=pick(*head_sizes),
        intermediate_size=pick(80, 256),
        sliding_window=pick(5, 100, 400) if family in ("mistral", "qwen2") else None,
        use_sliding_window=family == "qwen2",
        max_window_layers=1,
        attention_bias=pick(False, True),
        num_experts=pick(4, 37),
        num_experts_per_tok=pick(3, 4),
        moe_intermediate_size=pick(48, 128),
        **hybrid,
    )
