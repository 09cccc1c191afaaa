"""Llama, Mistral and SmolLM3."""

from .._program import Program
from .._rope import no_rope
from .blocks import Blocks
from .heads import Heads

# A wrapper's config may leave out any size that equals the default, which is the original 7B model's.
_SIZES = {"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_DEFAULTS = _SIZES | {"intermediate_size": 11008, "max_position_embeddings": 2048}
MISTRAL_DEFAULTS = _SIZES | {
    "intermediate_size": 14336,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "num_key_value_heads": 8,
}
SMOLLM3_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def llama(blocks: Blocks) -> Program:
    if "sliding_window" in blocks.config:  # transformers applies it only with a cache, so there is no one right result.
        raise blocks.config.refusal("sliding_window", " in a Llama")
    return _llama(blocks, [blocks.usual_heads] * blocks.count)


def smollm3(blocks: Blocks) -> Program:
    """SmolLM3 is a Llama in which some blocks have no RoPE. Despite its name, `no_rope_layers` has 0 for those."""
    config, interval = blocks.config, blocks.config.count("no_rope_layer_interval", 4)
    if "sliding_window" in config and config.flag("use_sliding_window"):
        raise config.refusal("use_sliding_window")
    has_rope = config.get("no_rope_layers", [(at + 1) % interval > 0 for at in range(blocks.count)])
    if not (isinstance(has_rope, list) and len(has_rope) >= blocks.count and all(each in (0, 1) for each in has_rope)):
        raise config.invalid("no_rope_layers", f"a list with 0 or 1 for each of its {blocks.count} blocks", has_rope)
    without_rope = Heads(blocks.kv_heads, blocks.head_size, no_rope(blocks.head_size))
    return _llama(blocks, [blocks.usual_heads if each else without_rope for each in has_rope])


def _llama(blocks: Blocks, heads: list[Heads]) -> Program:
    config = blocks.config
    windows, bias, mlp_bias = blocks.windows(False), config.flag("attention_bias"), config.flag("mlp_bias")
    return blocks.decoder(
        lambda at: blocks.attention(at, windows[at], heads=heads[at], qkv_bias=bias, o_bias=bias),
        lambda at: blocks.mlp(at, bias=mlp_bias),
    )


def mistral(blocks: Blocks) -> Program:
    windows = blocks.windows("sliding_window" in blocks.config)
    return blocks.decoder(lambda at: blocks.attention(at, windows[at]), blocks.mlp)
