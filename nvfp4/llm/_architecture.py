"""A model's config.json, read as transformers reads it. Whatever would give other logits than there is refused."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .._checkpoint.dense import MTP_COUNTS
from ._rope import Rope, read_rope
from ._settings import Settings

NO_WINDOW = 2**30
LONGEST_CONTEXT = 2**29  # kernels count positions in 32 bits
_LARGEST_HEAD, _MOST_EXPERTS, _MOST_BLOCKS = 256, 1024, 1024
_MOST_POSITIONS = 2**63 - 1  # which some configs give for "no limit"

# Each family's class in transformers, and the settings that it has when its config does not give them.
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32}
_FAMILIES: dict[str, tuple[str, dict[str, int]]] = {
    "llama": ("Llama", {"max_position_embeddings": 2048}),
    "mistral": ("Mistral", {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}),
    "qwen2": ("Qwen2", _QWEN),
    "qwen3": ("Qwen3", _QWEN | {"head_dim": 128}),
    "qwen3_moe": ("Qwen3Moe", _QWEN | {"num_key_value_heads": 4}),
}
# Settings that models which borrow these families' names have added, with the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    "is_causal": True,
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"), 1),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_depth", "no_rope_layers"), None),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_chunk_size"), 0),
    **dict.fromkeys(("shared_expert_intermediate_size", "n_shared_experts"), 0),
    **dict.fromkeys(("alibi", "rope_interleaved", "use_bidirectional_attention"), False),
}


class Experts(NamedTuple):
    total: int
    chosen: int  # for each token
    width: int
    normalize: bool  # whether the chosen ones' shares add up to 1


class Block(NamedTuple):
    window: int  # how many positions a token sees, its own among them
    experts: Experts | None


@dataclass(frozen=True, eq=False)
class Architecture:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    blocks: tuple[Block, ...]
    mtp_blocks: int  # for multi-token prediction. A checkpoint may number them after `blocks`, and they are not run
    limit: int  # of the context
    epsilon: float
    rope: Rope
    biased: frozenset[str]  # such as "q_proj"
    has_head_norms: bool
    is_tied: bool


def read_architecture(values: dict[str, Any]) -> Architecture:
    config = Settings(values, "config.json")
    family = str(config.get("model_type"))
    if family not in _FAMILIES:
        raise config.refusal("model_type", f"; it runs {', '.join(_FAMILIES)}")
    class_name, defaults = _FAMILIES[family]
    config = Settings(defaults | values, config.source)
    if config.get("architectures", []) not in ([], [f"{class_name}ForCausalLM"]):
        raise config.refusal("architectures")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise config.refusal("hidden_act")
    for key, neutral in _NEUTRAL.items():
        if config.get(key, neutral) != neutral:
            raise config.refusal(key)

    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", width // heads)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f", since it does not divide num_attention_heads, {heads}")
    if head_size % 16 or head_size > _LARGEST_HEAD:
        raise ValueError(f"head_dim must be a multiple of 16 up to {_LARGEST_HEAD}, got {head_size}")
    count = config.count("num_hidden_layers", most=_MOST_BLOCKS)
    limit = config.count("max_position_embeddings", most=_MOST_POSITIONS)
    experts = [_experts(config, block) if family == "qwen3_moe" else None for block in range(count)]
    return Architecture(
        vocabulary=config.count("vocab_size"),
        width=width,
        mlp_width=0 if all(experts) else config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        blocks=tuple(map(Block, _windows(config, family, count), experts)),
        mtp_blocks=max(config.count(key, 0, least=0, most=_MOST_BLOCKS) for key in MTP_COUNTS),
        limit=min(limit, LONGEST_CONTEXT),
        epsilon=config.positive("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_size, limit),
        biased=frozenset(f"{name}_proj" for name in _biased(config, family)),
        has_head_norms=family.startswith("qwen3"),
        is_tied=config.flag("tie_word_embeddings"),
    )


def _biased(config: Settings, family: str) -> list[str]:
    if family == "qwen2":
        return ["q", "k", "v"]
    in_attention = ["q", "k", "v", "o"] if config.flag("attention_bias") and family != "mistral" else []
    return in_attention + (["gate", "up", "down"] if config.flag("mlp_bias") and family == "llama" else [])


def _windows(config: Settings, family: str, count: int) -> list[int]:
    has_window = "sliding_window" in config and (not family.startswith("qwen") or config.flag("use_sliding_window"))
    if has_window and family == "llama":  # which transformers applies only when it has a cache
        raise config.refusal("sliding_window", " in a Llama")
    window = min(config.count("sliding_window", most=_MOST_POSITIONS), NO_WINDOW) if has_window else NO_WINDOW
    if "layer_types" not in config:
        first = config.count("max_window_layers", least=0) if family in ("qwen2", "qwen3") else 0
        return [window if block >= first else NO_WINDOW for block in range(count)]

    known = {"sliding_attention": window} if has_window else {}
    if not (has_window and family == "qwen3_moe"):  # whose window is for every block
        known["full_attention"] = NO_WINDOW
    kinds = config["layer_types"]
    if not (isinstance(kinds, list) and len(kinds) == count and all(str(kind) in known for kind in kinds)):
        raise config.refusal("layer_types", f"; each of its {count} blocks may have {' or '.join(known)}")
    return [known[kind] for kind in kinds]


def _experts(config: Settings, block: int) -> Experts | None:
    total = config.count(
        "num_local_experts" if "num_local_experts" in config else "num_experts", None, 0, _MOST_EXPERTS
    )
    is_dense = block in config.indices("mlp_only_layers", _MOST_BLOCKS)
    if not total or is_dense or (block + 1) % config.count("decoder_sparse_step", 1):
        return None
    chosen = config.count("num_experts_per_tok")
    if chosen > total:
        raise ValueError(f"num_experts_per_tok must be at most the number of experts, got {chosen} of {total}")
    return Experts(total, chosen, config.count("moe_intermediate_size"), config.flag("norm_topk_prob"))
