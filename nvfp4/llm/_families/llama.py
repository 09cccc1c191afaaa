"""Llama and Mistral."""

from .._program import Program
from .blocks import Blocks

# A wrapper's config may leave out any size that equals the default, which is the original 7B model's.
_SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_DEFAULTS = _SIZES | {"intermediate_size": 11008, "max_position_embeddings": 2048}
MISTRAL_DEFAULTS = _SIZES | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "num_key_value_heads": 8,
}


def llama(blocks: Blocks) -> Program:
    config = blocks.config
    if "sliding_window" in config:  # transformers applies it only when it has a cache, so there is no one right result.
        raise config.refusal("sliding_window", " in a Llama")
    windows, bias, mlp_bias = blocks.windows(False), config.flag("attention_bias"), config.flag("mlp_bias")
    return blocks.decoder(
        lambda at: blocks.attention(at, windows[at], qkv_bias=bias, o_bias=bias),
        lambda at: blocks.mlp(at, bias=mlp_bias),
    )


def mistral(blocks: Blocks) -> Program:
    windows = blocks.windows("sliding_window" in blocks.config)
    return blocks.decoder(lambda at: blocks.attention(at, windows[at]), blocks.mlp)
