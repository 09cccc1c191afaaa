"""Tiny transformers models of any family, saved in 16 bits and quantised by the command."""

import shutil

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.cli import main

from tests.helpers.models import dequantized, stack_experts

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}


def quantized_with_twin(config, folder):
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
    with torch.no_grad():
        for name, weight in model.named_parameters():  # large enough for every layer to matter
            if weight.ndim > 1 or name.endswith("proj.bias"):
                weight.normal_(std=weight.shape[-1] ** -0.5)
    model.save_pretrained(folder / "dense")
    assert main(["quantize", str(folder / "dense"), str(folder / "nvfp4"), "--method", "least-squares"]) == 0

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
