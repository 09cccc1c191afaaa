"""Qwen2, Qwen3 and Qwen3-MoE, and the text models of Qwen's VL models."""

from .._program import Program
from .blocks import MAX_BLOCKS, Blocks, Half
from .experts import MAX_EXPERTS, Experts

QWEN2_DEFAULTS = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
}
QWEN3_DEFAULTS = QWEN2_DEFAULTS | {"head_dim": 128}
QWEN3_MOE_DEFAULTS = QWEN2_DEFAULTS | {"num_key_value_heads": 4}
QWEN2_VL_DEFAULTS = QWEN2_DEFAULTS | {
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "max_window_layers": 80,
    "num_key_value_heads": 8,
}
QWEN3_VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5, "num_key_value_heads": 32, "head_dim": 128}
QWEN3_VL_MOE_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5, "num_key_value_heads": 16}


def qwen2(blocks: Blocks) -> Program:
    windows = _later_windows(blocks)
    return blocks.decoder(lambda at: blocks.attention(at, windows[at], qkv_bias=True), blocks.mlp)


def qwen3(blocks: Blocks) -> Program:
    return blocks.decoder(_qwen3_attention(blocks, _later_windows(blocks)), blocks.mlp)


def qwen3_moe(blocks: Blocks) -> Program:
    windows = blocks.windows(_has_window(blocks), is_for_every_block=True)
    return _with_experts(blocks, windows, normalize=blocks.config.flag("norm_topk_prob"))


def qwen3_vl(blocks: Blocks) -> Program:
    return blocks.decoder(_qwen3_attention(blocks, blocks.windows(False)), blocks.mlp)


def qwen3_vl_moe(blocks: Blocks) -> Program:
    blocks.config.require({"norm_topk_prob": True})  # transformers ignores this setting and other engines do not.
    return _with_experts(blocks, blocks.windows(False), normalize=True)


def _with_experts(blocks: Blocks, windows: list[int], *, normalize: bool) -> Program:
    config = blocks.config
    total = config.count(
        "num_local_experts" if "num_local_experts" in config else "num_experts", least=0, most=MAX_EXPERTS
    )
    dense_blocks, step = config.indices("mlp_only_layers", MAX_BLOCKS), config.count("decoder_sparse_step", 1)
    mlps: list[Half] = [
        blocks.mlp
        if not total or at in dense_blocks or (at + 1) % step
        else Experts(blocks, total, normalize=normalize)
        for at in range(blocks.count)
    ]
    return blocks.decoder(_qwen3_attention(blocks, windows), lambda at: mlps[at](at))


def _has_window(blocks: Blocks) -> bool:
    return "sliding_window" in blocks.config and blocks.config.flag("use_sliding_window")


def _later_windows(blocks: Blocks) -> list[int]:
    first = 0 if "layer_types" in blocks.config else blocks.config.count("max_window_layers", least=0)
    return blocks.windows(_has_window(blocks), first)


def _qwen3_attention(blocks: Blocks, windows: list[int]) -> Half:
    bias = blocks.config.flag("attention_bias")
    return lambda at: blocks.attention(at, windows[at], qkv_bias=bias, o_bias=bias, has_qk_norms=True)
