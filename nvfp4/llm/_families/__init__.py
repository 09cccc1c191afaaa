"""The families of models. Each reads its config.json as transformers does, and builds a program from shared blocks."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._core.formats import FLOAT32, NDArray, Shape
from .._program import Program
from .._settings import Settings
from .._weights import Checkpoint, Weight
from . import gemma4, llama, nemotron_h, qwen, qwen3_5, qwen4
from .blocks import Blocks
from .wrappers import WRAPPERS, text_settings


class Family(NamedTuple):
    class_name: str  # This is its class in transformers, or empty if it comes only inside a wrapper.
    defaults: dict[str, Any]  # These apply where its config leaves a setting out.
    build: Callable[[Blocks], Program]
    extras: tuple[str, ...] = ()  # It deals with these settings itself, and other families refuse them.


_MROPE = ("mrope_section",)
_OF_QWEN3_5 = *_MROPE, "partial_rotary_factor", "shared_expert_intermediate_size"
FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.LLAMA_DEFAULTS, llama.llama),
    "mistral": Family("MistralForCausalLM", llama.MISTRAL_DEFAULTS, llama.mistral),
    "qwen2": Family("Qwen2ForCausalLM", qwen.QWEN2_DEFAULTS, qwen.qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.QWEN3_DEFAULTS, qwen.qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.QWEN3_MOE_DEFAULTS, qwen.qwen3_moe),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5.DEFAULTS, qwen3_5.qwen3_5, _OF_QWEN3_5),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5.MOE_DEFAULTS, qwen3_5.qwen3_5_moe, _OF_QWEN3_5),
    "qwen4_text": Family("Qwen4ForCausalLM", qwen4.DEFAULTS, qwen4.qwen4, _OF_QWEN3_5),
    "qwen4_moe_text": Family("Qwen4MoeForCausalLM", qwen4.MOE_DEFAULTS, qwen4.qwen4_moe, _OF_QWEN3_5),
    "qwen4_exp_text": Family("Qwen4ExpForCausalLM", qwen4.EXP_DEFAULTS, qwen4.qwen4_moe, _OF_QWEN3_5),
    "smollm3": Family("SmolLM3ForCausalLM", llama.SMOLLM3_DEFAULTS, llama.smollm3, ("no_rope_layers",)),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.DEFAULTS, gemma4.gemma4, gemma4.EXTRAS),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM", gemma4.UNIFIED_DEFAULTS, gemma4.gemma4_unified, gemma4.EXTRAS
    ),
    "nemotron_h": Family("NemotronHForCausalLM", nemotron_h.DEFAULTS, nemotron_h.nemotron_h, nemotron_h.EXTRAS),
    # These come only in wrappers.
    "qwen2_vl_text": Family("", qwen.QWEN2_VL_DEFAULTS, qwen.qwen2, _MROPE),
    "qwen2_5_vl_text": Family("", qwen.QWEN2_VL_DEFAULTS, qwen.qwen2, _MROPE),
    "qwen3_vl_text": Family("", qwen.QWEN3_VL_DEFAULTS, qwen.qwen3_vl, _MROPE),
    "qwen3_vl_moe_text": Family("", qwen.QWEN3_VL_MOE_DEFAULTS, qwen.qwen3_vl_moe, _MROPE),
}

# Some models borrow these families' names, and add these settings. Only the value that changes nothing is accepted.
_NEUTRAL: dict[str, Any] = {
    "is_causal": True,
    "per_layer_config": {},
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb"), 1),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_depth", "no_rope_layers"), None),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "attention_chunk_size"), 0),
    **dict.fromkeys(("shared_expert_intermediate_size", "n_shared_experts"), 0),
    **dict.fromkeys(("alibi", "rope_interleaved", "use_bidirectional_attention"), False),
}


def build_program(
    values: dict[str, Any], open_checkpoint: Callable[[], Checkpoint], *, wants_mtp: bool = False
) -> Program:
    """Returns the forward pass for a config, or refuses one that would give other logits than transformers does.

    It checks every tensor's shape, and reads no weights.
    """
    text, source = text_settings(values)
    config = Settings(text, source)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        names = [name for name, each in FAMILIES.items() if each.class_name]
        raise config.refusal("model_type", f"; it runs {', '.join(names)}, and the text of {', '.join(WRAPPERS)}")
    config = Settings(family.defaults | text, source)
    if config.get("architectures", []) not in ([], [family.class_name]):
        raise config.refusal("architectures")
    if config.get("hidden_act", "silu") not in ("silu", "swish") and "hidden_act" not in family.extras:
        raise config.refusal("hidden_act")
    config.require({key: value for key, value in _NEUTRAL.items() if key not in family.extras})
    return family.build(Blocks(config, open_checkpoint, family.extras, wants_mtp=wants_mtp))


def check_config(values: dict[str, Any]) -> int:
    """Refuses whatever `build_program` would refuse with any tensors, and returns the size of the vocabulary."""
    return build_program(values, _AnyTensors).vocabulary


class _AnyTensors(Checkpoint):
    """Stands for weights that have not been downloaded. It has each tensor that is asked for, and no others."""

    def __init__(self) -> None:
        self._weights, self._others = {}, {}

    def __contains__(self, name: str) -> bool:
        return True

    def take(self, name: str, shape: Shape) -> Weight:
        return Weight(shape, FLOAT32, lambda: np.zeros(shape, FLOAT32))

    def integers(self, name: str, length: int) -> NDArray:
        return np.ones(length, np.int64)

    def table(self, name: str, rows: int, width: int) -> Callable[[NDArray], NDArray]:
        return lambda numbers: np.zeros((len(numbers), width), FLOAT32)

    def refuse_leftovers(self, modules: Iterable[str]) -> None:
        """Does nothing, since this checkpoint has only the tensors that were taken."""
