"""The families of models. Each reads its config.json as transformers does, and builds a program from shared blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._program import Program
from .._settings import Settings
from .._weights import Checkpoint
from . import llama, qwen
from .blocks import Blocks


class Family(NamedTuple):
    class_name: str  # in transformers
    defaults: dict[str, Any]  # the settings that it has when its config does not give them
    build: Callable[[Blocks], Program]


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.LLAMA_DEFAULTS, llama.llama),
    "mistral": Family("MistralForCausalLM", llama.MISTRAL_DEFAULTS, llama.mistral),
    "qwen2": Family("Qwen2ForCausalLM", qwen.QWEN2_DEFAULTS, qwen.qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.QWEN3_DEFAULTS, qwen.qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.QWEN3_MOE_DEFAULTS, qwen.qwen3_moe),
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


def build_program(values: dict[str, Any], open_checkpoint: Callable[[], Checkpoint]) -> Program:
    """Refuses whatever would give other logits than transformers'. It checks every tensor's shape, and reads none."""
    config = Settings(values, "config.json")
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise config.refusal("model_type", f"; it runs {', '.join(FAMILIES)}")
    config = Settings(family.defaults | values, config.source)
    if config.get("architectures", []) not in ([], [family.class_name]):
        raise config.refusal("architectures")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise config.refusal("hidden_act")
    for key, neutral in _NEUTRAL.items():
        if config.get(key, neutral) != neutral:
            raise config.refusal(key)
    return family.build(Blocks(config, open_checkpoint))
