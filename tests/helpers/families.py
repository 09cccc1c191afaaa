"""Tiny transformers models of any family, saved in 16 bits and quantised by the command."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.cli import main

from tests.helpers.models import Toy, dequantized, stack_experts

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
_SMALL = SIZES | {"vocab_size": 211, "head_dim": 32, "max_position_embeddings": 16384}
GEMMA4 = _SMALL | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 24,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 48}
NEMOTRON_H = _SMALL | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*-M",
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 2,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 80,
    "routed_scaling_factor": 2.5,
    "time_step_min": 1e-9,  # Some versions of transformers clamp to this, which is meant only for initialising.
}

QWEN4 = _SMALL | {
    "model_type": "qwen4_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {"rope_theta": 1000.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "output_gate_type": "sigmoid",
    "hc_lowrank": 24,
    "indexer_n_heads": 4,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
}
QWEN4_MOE = QWEN4 | {
    "model_type": "qwen4_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 32,
    "ple_layer_ids": [3],
    "ple_embed_dim": 96,
    "ngram_vocab_size_base": 23,
    "split_ngram_parts": 4,
    "eos_token_id": 210,
}


def _randomize_layers(name, weight):
    """They are large enough for every layer to matter."""
    if weight.ndim > 1 or name.endswith("proj.bias"):
        weight.normal_(std=weight.shape[-1] ** -0.5)


def _randomize_all(name, weight):
    """Attention is sharp, and recurrent heads forget within a few tokens or over thousands."""
    if name.endswith("dt_bias"):
        weight.copy_(weight.new_tensor(np.linspace(-8, 0, len(weight))))
    elif name.endswith("k_norm.weight"):  # Gemma does not scale its scores.
        weight.normal_(1.5, 0.3).div_(len(weight) ** 0.5)
    elif name.endswith("router.scale"):
        weight.normal_(1, 0.3).mul_(len(weight) ** 0.5)
    elif weight.ndim == 1:
        weight.normal_(0 if name.endswith("bias") else 1, 0.1 if "correction" in name else 0.3)
    else:
        weight.normal_(std=(1.5 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1) / weight.shape[-1] ** 0.5)


def _randomize_qwen4(name, weight):
    """Its norms add 1 to their weights, but for DeltaNet's."""
    if "norm" in name and "linear_attn" not in name:
        weight.normal_(0, 0.3)
    elif "ngram_embedding" in name:
        weight.normal_()
    else:
        _randomize_all(name, weight)


def saved(config, folder):
    """Returns the folder of a small model. `Toy` cannot write the families that have a `Twin`."""
    if config.get("model_type", "").startswith(("gemma4", "nemotron_h", "qwen4")):
        return Twin(folder, **config).folder
    return Toy(max_position_embeddings=65536, **config).save(folder)


class Twin:
    """A random model that transformers saved and the command quantised, but for the layers that `skip` matches."""

    def __init__(self, folder, skip=(), **settings):
        transformers = pytest.importorskip("transformers", minversion="5.17")
        if settings["model_type"] not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this transformers has no {settings['model_type']}")
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
        randomize = _randomize_qwen4 if config.model_type.startswith("qwen4") else _randomize_all
        self.folder, self._model = quantized_with_twin(config, folder, randomize, skip)
        self.dense_folder, self.vocabulary = folder / "dense", config.vocab_size

    def logits(self, ids):
        torch = pytest.importorskip("torch")

        def earliest_topk(scores, k, dim=-1):
            values, indices = scores.sort(dim=dim, descending=True, stable=True)
            return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))

        # Qwen4's index has many ties, which torch's topk breaks in no fixed way.
        with torch.no_grad(), mock.patch.object(torch.Tensor, "topk", earliest_topk):
            return self._model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def quantized_with_twin(config, folder, randomize=_randomize_layers, skip=()):
    """The checkpoint's folder, and the float32 model that transformers loads from the dequantised weights."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers", minversion="5")
    from safetensors.torch import save_file

    torch.manual_seed(0)
    auto = (
        transformers.AutoModelForImageTextToText
        if "vision_config" in config.sub_configs
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config, dtype=torch.float32)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            randomize(name, weight)
    model.save_pretrained(folder / "dense")
    skips = [f"--skip={pattern}" for pattern in skip]
    assert main(["quantize", str(folder / "dense"), str(folder / "nvfp4"), "--method", "least-squares", *skips]) == 0

    tensors = dequantized(nvfp4.load(folder / "nvfp4"))
    stacks = [name for name, values in nvfp4.load(folder / "dense").tensors.items() if values.ndim == 3]
    stack_experts(tensors, set(stacks) - tensors.keys())  # for which the command wrote a layer for each expert
    shutil.copytree(folder / "dense", folder / "twin")
    tensors = {name: torch.from_numpy(np.array(values, order="C")) for name, values in tensors.items()}
    save_file(tensors, folder / "twin" / "model.safetensors", {"format": "pt"})
    twin, info = auto.from_pretrained(folder / "twin", output_loading_info=True)
    assert not info["missing_keys"], info
    return folder / "nvfp4", twin


def assert_gives(model, ids, wanted):
    """For a model in float32."""
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        got = model(torch.tensor(np.array([ids]), device=model.device), use_cache=False).logits[0].cpu().numpy()
    assert got.shape == wanted.shape
    assert np.linalg.norm(got - wanted) <= 1e-3 * np.linalg.norm(wanted)
