"""Multimodal models whose text model, given no image, runs as it would alone."""

from typing import Any, NamedTuple

from .._settings import Settings


class Wrapper(NamedTuple):
    class_start: str  # Its class in transformers is this, followed by "ForConditionalGeneration".
    family: str  # This applies if its text_config names no family.
    is_tied: bool = False  # This is the default of tie_word_embeddings.


WRAPPERS = {
    "qwen3_5": Wrapper("Qwen3_5", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5Moe", "qwen3_5_moe_text"),
    "qwen4": Wrapper("Qwen4", "qwen4_text"),
    "qwen4_moe": Wrapper("Qwen4Moe", "qwen4_moe_text"),
    "qwen4_exp": Wrapper("Qwen4Exp", "qwen4_exp_text"),
    "gemma4": Wrapper("Gemma4", "gemma4_text", is_tied=True),
    "gemma4_unified": Wrapper("Gemma4Unified", "gemma4_unified_text", is_tied=True),
    "qwen3_vl": Wrapper("Qwen3VL", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoe", "qwen3_vl_moe_text"),
    "qwen2_vl": Wrapper("Qwen2VL", "qwen2_vl_text"),
    "qwen2_5_vl": Wrapper("Qwen2_5_VL", "qwen2_5_vl_text"),
    "mistral3": Wrapper("Mistral3", "mistral", is_tied=True),
    "llava": Wrapper("Llava", "llama"),
    "llava_next": Wrapper("LlavaNext", "llama"),
    "llava_onevision": Wrapper("LlavaOnevision", "qwen2"),
    "internvl": Wrapper("InternVL", "qwen2", is_tied=True),
    "idefics3": Wrapper("Idefics3", "llama"),
    "smolvlm": Wrapper("SmolVLM", "llama"),
}


def text_settings(values: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Returns the config of the text model, and what to call that config in errors."""
    outer = Settings(values, "config.json")
    if (wrapper := WRAPPERS.get(name := str(outer.get("model_type")))) is None:
        return values, outer.source
    # Some exports drop the vision tower and name the text-only class, but keep the wrapper's config.
    classes = [[f"{wrapper.class_start}{end}"] for end in ("ForConditionalGeneration", "ForCausalLM")]
    if outer.get("architectures", []) not in ([], *classes):
        raise outer.refusal("architectures")
    text, source = values, outer.source
    if "text_config" in outer:  # Qwen's first configs have the text's settings beside the wrapper's instead.
        text, source = outer["text_config"], f"text_config of {outer.source}"
    inner = Settings(text, source)
    family = inner.get("model_type", name)
    return text | {
        "model_type": wrapper.family if family == name else family,
        "architectures": None,
        "tie_word_embeddings": inner.flag("tie_word_embeddings") or outer.flag("tie_word_embeddings", wrapper.is_tied),
        "eos_token_id": inner.get("eos_token_id", outer.get("eos_token_id")),
    }, source
