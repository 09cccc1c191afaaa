"""Our random weights as layers of Humming, another library of quantised kernels, with its default settings."""

import numpy as np
import torch
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config


def humming_layer(sample, experts=None):
    """The scales' signs are moved into the codes, since Humming assumes positive scales."""
    shape = (experts, sample.shape[-2], -1) if experts else (sample.shape[-2], -1)
    codes = sample.codes ^ np.repeat((sample.scales >> 7) * np.uint8(0x88), 8, axis=-1)
    config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = HummingLayer(*sample.shape[-2:], config, num_experts=experts, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors(
        {
            "weight": torch.from_numpy(codes).reshape(shape),
            "weight_scale": torch.from_numpy(sample.scales & 0x7F).view(torch.float8_e4m3fn).reshape(shape),
            "weight_scale_2": torch.full((experts or 1,), sample.global_scale, dtype=torch.float32),
        }
    )
    layer.transform()
    return layer


def experts_product(layer, x, ids, out):
    """Returns a call that multiplies by the chosen experts. The ids are sorted here, so that is not timed."""
    tuning = get_heuristics_config(layer.humming_config, ids.numel(), gemm_type="indexed")
    *_, order, experts, padded = generate_moe_tensors(ids, layer.num_experts, "indexed", tuning["block_shape"][0])
    options = {"top_k": ids.numel() // len(x), "compute_config": {"gemm_type": "indexed"}, "tuning_config": tuning}
    return lambda: layer(x, out, sorted_ids=order, expert_ids=experts, num_tokens_padded=padded, **options)
