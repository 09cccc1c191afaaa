"""Nemotron-H: each feature against transformers in float32, each spelling of its config, and what is refused."""

import json

import numpy as np
import pytest

from nvfp4.llm import Model
from nvfp4.llm._families import check_config

from tests.helpers.families import NEMOTRON_H, Twin
from tests.helpers.models import assert_runs_as, random_ids

PUBLISHED_HEADS = {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 2, "head_dim": 128}
LATENT = {"moe_latent_size": 32, "n_routed_experts": 40, "num_experts_per_tok": 22}
FEATURES = {
    "every kind of block": {},
    "the published heads": PUBLISHED_HEADS | {"num_attention_heads": 16, "num_key_value_heads": 1},
    "heads of 80": {"mamba_num_heads": 3, "mamba_head_dim": 80, "n_groups": 3},
    "odd heads in one group": {"mamba_num_heads": 4, "mamba_head_dim": 7, "ssm_state_size": 20, "n_groups": 1},
    "a convolution of 7 with no bias": {"conv_kernel": 7, "use_conv_bias": False, "num_experts_per_tok": 6},
    "no attention": {"hybrid_override_pattern": "M-MM"},
    "no Mamba": {"hybrid_override_pattern": "*-"},
    "latent experts": LATENT,
    "latent experts in 16 bits, with biases": LATENT | {"mlp_bias": True, "skip": ["*up_proj", "*down_proj", "*fc?_*"]},
    "weights that are not normalised": {"norm_topk_prob": False, "routed_scaling_factor": 0.7},
    "biases, a tied head and a large epsilon": {
        "use_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "layer_norm_epsilon": 0.05,
    },
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature(feature, device, tmp_path):
    twin = Twin(tmp_path, **NEMOTRON_H | FEATURES[feature])
    assert_runs_as(Model(twin.folder, device=device), twin.logits, random_ids(140))


def test_short_prompts_and_ones_that_cross_pages(device, tmp_path):
    twin = Twin(tmp_path, **NEMOTRON_H | {"hybrid_override_pattern": "M*M"})
    model = Model(twin.folder, device=device)
    size = model._runner.page_tokens
    for length in 1, 2, 3, 4, 17, size - 5, size, size + 1, 2 * size + 3:
        assert_runs_as(model, twin.logits, random_ids(length), count=12)


def test_a_long_context_with_heads_that_forget_slowly(device, tmp_path):
    twin = Twin(tmp_path, **NEMOTRON_H | PUBLISHED_HEADS | {"hybrid_override_pattern": "M*"})
    assert_runs_as(Model(twin.folder, device=device), twin.logits, random_ids(8192), count=100)


@pytest.mark.parametrize(
    "spelling",
    [
        {"hybrid_override_pattern": "ME*-M", "num_hidden_layers": 5},
        {"layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"]},
        {"layer_types": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"]},
        {"hybrid_override_pattern": "ME*-M", "mamba_n_groups": 2, "n_groups": 8, "mamba_d_conv": 4, "conv_kernel": 2},
        {"hybrid_override_pattern": "ME*-M", "time_step_limit": [0.0, float("inf")], "rope_theta": 5},
    ],
    ids=["a pattern", "older kinds", "layer_types", "older names", "settings that change nothing"],
)
def test_a_spelling_of_the_config(spelling, tmp_path):
    folder, ids = Twin(tmp_path, **NEMOTRON_H).folder, random_ids(9)
    wanted, config = Model(folder, device="cpu").logits(ids), json.loads((folder / "config.json").read_text())
    del config["layers_block_type"]
    (folder / "config.json").write_text(json.dumps(config | spelling))
    np.testing.assert_array_equal(Model(folder, device="cpu").logits(ids), wanted)


def test_the_published_config_is_accepted(fixtures):
    config = json.loads((fixtures / "configs" / "Nemotron-3-Nano-30B-A3B.transcribed.json").read_text())
    assert check_config(config) == 131072


@pytest.mark.parametrize(
    "changes",
    [
        {"hybrid_override_pattern": "MXM"},
        {"layers_block_type": ["mamba", "sliding_attention"]},
        {"mlp_hidden_act": "silu"},
        {"mamba_hidden_act": "relu"},
        {"time_step_limit": [0.001, 100]},
        {"ssm_state_size": 256},
        {"n_groups": 4},
        {"n_group": 2},
        {"n_shared_experts": 2},
        {"sliding_window": 64},
        {"attention_bias": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_that_is_not_run_is_refused_by_name(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        check_config(NEMOTRON_H | changes)
