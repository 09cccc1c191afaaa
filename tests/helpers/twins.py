"""Random transformers Llamas in NVFP4, each with a dense twin. Importing this needs both libraries."""

import copy

import torch
import transformers

import nvfp4.torch

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
}


def make_twins(sizes, layers, dtype, device):
    """A swapped model, and a dense one that holds its dequantised weights."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=layers, initializer_range=sizes["hidden_size"] ** -0.5, **sizes)
    with torch.device(device):
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    swapped = copy.deepcopy(dense, {id(shared): shared for shared in dense.parameters()})
    for name in nvfp4.torch.swap_linears(swapped, skip="lm_head"):
        swapped.get_submodule(name).weight.dequantize(out=dense.get_submodule(name).weight)
    return swapped, dense
