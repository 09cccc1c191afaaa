"""Configs of published models at full size, and of small models with random sizes."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

Config = dict[str, Any]


def _config(family: str, blocks: int, width: int, heads: int, kv_heads: int, vocabulary: int, **more: Any) -> Config:
    sizes = {"num_hidden_layers": blocks, "hidden_size": width, "num_attention_heads": heads, "vocab_size": vocabulary}
    return {"model_type": family, **sizes, "num_key_value_heads": kv_heads, "head_dim": 128, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_6: Config = {"head_dim": 256, "max_position_embeddings": 262144}
_GEMMA4: Config = {
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30,
    "tie_word_embeddings": True,
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_LIGHTNING = {
    "max_position_embeddings": 262144,
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
_QWEN4 = {
    "head_dim": 256,
    "max_position_embeddings": 1048576,
    "partial_rotary_factor": 0.25,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 256,
    "indexer_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 10_000_000,
    "eos_token_id": 248044,
}
CONFIGS = {
    "Llama-3.1-8B": _config("llama", 32, 4096, 32, 8, 128256, intermediate_size=14336, max_position_embeddings=131072),
    "Qwen2.5-14B": _config("qwen2", 48, 5120, 40, 8, 152064, intermediate_size=13824),
    "Qwen3-30B-A3B": _config("qwen3_moe", 48, 2048, 32, 4, 151936, **_EXPERTS),
    "Qwen3.6-27B": _config(
        "qwen3_5_text", 64, 5120, 24, 4, 248320, **_QWEN3_6, intermediate_size=17408, linear_num_value_heads=48
    ),
    # Its other sizes are the defaults of its family.
    "Qwen3.6-35B-A3B": _config("qwen3_5_moe_text", 40, 2048, 16, 2, 248320, **_QWEN3_6),
    "Qwen4-35B-A3B": _config("qwen4_moe_text", 40, 2048, 16, 2, 248320, **_QWEN4),
    "Gemma-4-31B": _config(
        "gemma4_text", 60, 5376, 32, 16, 262144, **_GEMMA4, intermediate_size=21504, num_global_key_value_heads=4
    ),
    "Gemma-4-26B-A4B": _config(
        "gemma4_text",
        30,
        2816,
        16,
        8,
        262144,
        **_GEMMA4,
        **_GEMMA4_EXPERTS,
        intermediate_size=2112,
        num_global_key_value_heads=2,
    ),
    "Nemotron-3.5-Lightning": _config("nemotron_h", 52, 2688, 32, 2, 131072, **_LIGHTNING),
}


def with_few_blocks(config: Config) -> Config:
    """Returns the config with two or three blocks, which are of each kind that it has, and a small table."""
    kinds = {"full_attention_interval": 2, "hybrid_override_pattern": "M*E"}
    return config | kinds | {"num_hidden_layers": 2, "ngram_vocab_size_base": 1000}


def model_name(text: str) -> str:
    """Returns the key of `CONFIGS` that matches the text in any case. It is a `type` for argparse."""
    for name in CONFIGS:
        if name.lower() == text.lower():
            return name
    raise argparse.ArgumentTypeError(f"must be {' or '.join(CONFIGS)}, got {text!r}")


# Each group has the families that `nvfp4 check` tries together.
FAMILY_GROUPS = {
    "attention": ("qwen3_moe", "llama", "mistral", "qwen2"),
    "DeltaNet": ("qwen3_5_moe_text", "qwen3_5_text"),
    "Gemma 4": ("gemma4_text",),
    "Mamba-2": ("nemotron_h",),
    "Qwen4": ("qwen4_moe_text", "qwen4_text"),
}


def small_config(rng: np.random.Generator, number: int, group: str = "attention") -> Config:
    """Returns the config of a model of a few blocks with random, awkward sizes.

    Any four consecutive `number`s cover each family of the group, and the head sizes of every attention kernel.
    """

    def pick(*values: Any) -> Any:
        return values[rng.integers(len(values))]

    family = FAMILY_GROUPS[group][number % len(FAMILY_GROUPS[group])]
    head_sizes = ((16, 48, 64), (80, 128), (144, 256))[number % 3]
    kv_heads = pick(1, 2, 3)
    own = _own_settings(group, number, pick)
    config = _config(
        family,
        blocks=2,
        width=pick(96, 144, 256),
        heads=kv_heads * pick(1, 2, 5, 11),
        kv_heads=kv_heads,
        vocabulary=pick(101, 1000, 5003),
        head_dim=pick(*head_sizes),
        intermediate_size=pick(80, 256),
        sliding_window=pick(5, 100, 400) if family in ("mistral", "qwen2", "gemma4_text") else None,
        use_sliding_window=family == "qwen2",
        max_window_layers=1,
        attention_bias=pick(False, True),
        num_experts=pick(4, 37),
        num_experts_per_tok=pick(3, 4),
        moe_intermediate_size=pick(48, 128),
    )
    return config | own


def _own_settings(group: str, number: int, pick: Callable[..., Any]) -> Config:
    """Returns the settings that only this group's families have."""
    match group:
        case "DeltaNet":
            return {
                "full_attention_interval": 2,
                "linear_num_key_heads": (key_heads := pick(1, 2)),
                "linear_num_value_heads": key_heads * pick(1, 2, 3),
                "linear_key_head_dim": pick(24, 128),
                "linear_value_head_dim": pick(48, 128),
                "shared_expert_intermediate_size": pick(48, 128),
            }
        case "Qwen4":
            return _own_settings("DeltaNet", number, pick) | {
                "partial_rotary_factor": 0.25,
                "output_gate_type": pick("sigmoid", "silu"),
                "hc_count": pick(3, 4),
                "hc_lowrank": pick(20, 64, 320),
                "indexer_n_heads": pick(1, 4, 9),
                "indexer_head_dim": (128, 64, 144)[number % 3],
                "indexer_compress_ratio": (group_positions := pick(3, 4)),
                "indexer_budget": group_positions * pick(33, 64),
                "ple_layer_ids": [] if number % 2 else [1],
                "ngram_vocab_size_base": 50,
                "eos_token_id": 7,
            }
        case "Gemma 4":
            return {
                "global_head_dim": (512, 288)[number % 2],
                "attention_k_eq_v": number % 3 < 2,
                "num_global_key_value_heads": 1,
                "hidden_size_per_layer_input": 0,
                "final_logit_softcapping": 3,
                "tie_word_embeddings": True,
                "enable_moe_block": number % 2 == 0,
                "top_k_experts": 3,
            }
        case "Mamba-2":
            return {
                "hybrid_override_pattern": pick("M*E", "M-*E"),
                "attention_bias": False,
                "n_groups": (groups := pick(1, 2)),
                "mamba_num_heads": groups * pick(1, 3, 8),
                "mamba_head_dim": (64, 80, 16)[number % 3],
                "ssm_state_size": pick(24, 128),
                "n_routed_experts": pick(4, 37),
                "moe_shared_expert_intermediate_size": pick(48, 256),
                "moe_latent_size": (None, 64)[number % 2],
                "routed_scaling_factor": 2.5,
            }
    return {}
