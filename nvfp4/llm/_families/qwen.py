"""Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Callable, Iterable

from .._program import Operation, Program
from .blocks import MAX_BLOCKS, MAX_EXPERTS, Blocks

QWEN2_DEFAULTS = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
}
QWEN3_DEFAULTS = QWEN2_DEFAULTS | {"head_dim": 128}
QWEN3_MOE_DEFAULTS = QWEN2_DEFAULTS | {"num_key_value_heads": 4}


def qwen2(blocks: Blocks) -> Program:
    windows = _later_windows(blocks)
    return blocks.decoder(lambda at: blocks.attention(at, windows[at], qkv_bias=True), blocks.mlp)


def qwen3(blocks: Blocks) -> Program:
    return blocks.decoder(_qwen3_attention(blocks, _later_windows(blocks)), blocks.mlp)


def qwen3_moe(blocks: Blocks) -> Program:
    config = blocks.config
    total = config.count("num_local_experts" if "num_local_experts" in config else "num_experts", None, 0, MAX_EXPERTS)
    dense_blocks, step = config.indices("mlp_only_layers", MAX_BLOCKS), config.count("decoder_sparse_step", 1)
    mlps = [
        blocks.mlp if not total or at in dense_blocks or (at + 1) % step else blocks.experts(total)
        for at in range(blocks.count)
    ]
    windows = blocks.windows(_has_window(blocks), is_for_every_block=True)
    return blocks.decoder(_qwen3_attention(blocks, windows), lambda at: mlps[at](at))


def _has_window(blocks: Blocks) -> bool:
    return "sliding_window" in blocks.config and blocks.config.flag("use_sliding_window")


def _later_windows(blocks: Blocks) -> list[int]:
    first = 0 if "layer_types" in blocks.config else blocks.config.count("max_window_layers", least=0)
    return blocks.windows(_has_window(blocks), first)


def _qwen3_attention(blocks: Blocks, windows: list[int]) -> Callable[[int], Iterable[Operation]]:
    bias = blocks.config.flag("attention_bias")
    return lambda at: blocks.attention(at, windows[at], qkv_bias=bias, o_bias=bias, has_qk_norms=True)
