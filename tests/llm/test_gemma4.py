"""Gemma 4: each feature against transformers in float32, and what is refused."""

import json

import pytest

from nvfp4.llm import Model
from nvfp4.llm._families import check_config
from nvfp4.llm._program import ActivateAndMul, Linear

from tests.helpers.families import GEMMA4, GEMMA4_MOE, Twin
from tests.helpers.models import assert_runs_as, random_ids

LOCAL, GLOBAL = "sliding_attention", "full_attention"
PUBLISHED_HEADS = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8, "sliding_window": 1024}
FEATURES = {
    "dense": {},
    "unified": {"model_type": "gemma4_unified_text"},
    "experts": GEMMA4_MOE,
    "only the experts in NVFP4": GEMMA4_MOE | {"skip": ["*.mlp.*", "*.self_attn.*"]},
    "experts in 16 bits": GEMMA4_MOE | {"skip": ["*.experts.*"]},
    "the published heads": PUBLISHED_HEADS,
    "values of their own": {"attention_k_eq_v": False},
    "no cap, biases and a head of its own": {
        "final_logit_softcapping": None,
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "SiLU and a large epsilon": {"hidden_activation": "silu", "rms_norm_eps": 0.05},
    "the usual order of blocks": {"layer_types": None, "num_hidden_layers": 8},
    "other RoPE": {
        "rope_parameters": {
            LOCAL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
            GLOBAL: {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.7, "rope_theta": 500.0},
        }
    },
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature(feature, device, tmp_path):
    twin = Twin(tmp_path, **GEMMA4 | FEATURES[feature])
    assert_runs_as(Model(twin.folder, device=device), twin.logits, random_ids(140))


def test_gelu_is_in_the_products_epilogue(tmp_path):
    body = Model(Twin(tmp_path, **GEMMA4_MOE).folder, device="cpu")._runner._program.body
    assert [each.activation for each in body if isinstance(each, Linear) and each.up] == ["gelu_tanh"] * 6
    assert not any(isinstance(each, ActivateAndMul) for each in body)


def test_a_long_context_with_the_published_heads(device, tmp_path):
    sizes = {"num_hidden_layers": 2, "layer_types": [LOCAL, GLOBAL], "num_attention_heads": 2}
    twin = Twin(tmp_path, **GEMMA4 | PUBLISHED_HEADS | sizes)
    assert_runs_as(Model(twin.folder, device=device), twin.logits, random_ids(8192))


@pytest.mark.parametrize("size", ["12B", "26B-A4B", "31B"])
def test_the_published_configs_are_accepted(size, fixtures):
    assert check_config(json.loads((fixtures / "configs" / f"gemma-4-{size}.rebuilt.json").read_text())) == 262144


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"hidden_size_per_layer_input": None}, "hidden_size_per_layer_input"),
        ({"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "gelu"}, "hidden_activation"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_parameters": {"rope_theta": 1e4}}, LOCAL),
        ({"rope_parameters": {LOCAL: {"rope_theta": 9, "rope_type": "dynamic"}}}, "rope_type"),
        ({"per_layer_config": {"1": {"sliding_window": 9}}}, "sliding_window"),
        ({"per_layer_config": {"3": {"head_dim": 64}}}, "no such block"),
        ({"global_head_dim": 1024}, "up to 512"),
        ({"model_type": "gemma4_unified_text", "enable_moe_block": True}, "enable_moe_block"),
    ],
)
def test_a_setting_that_is_not_run_is_refused_by_name(changes, name):
    config = {key: value for key, value in (GEMMA4 | changes).items() if value is not None}
    with pytest.raises(ValueError, match=name):
        check_config(config)
