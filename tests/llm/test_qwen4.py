"""Qwen4: each feature against transformers in float32, the published mix of formats, and what is refused."""

import shutil

import numpy as np
import pytest

import nvfp4
from nvfp4.llm import Model
from nvfp4.llm._families import check_config

from tests.helpers.families import QWEN4, QWEN4_MOE, Twin
from tests.helpers.models import assert_runs_as, random_ids, relative_errors

PUBLISHED_HEADS = {
    "head_dim": 256,
    "num_attention_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "indexer_head_dim": 128,
    "hc_lowrank": 256,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}
FEATURES = {
    "dense": QWEN4,
    "experts and n-grams": QWEN4_MOE,
    "as its preview is named": QWEN4_MOE
    | {"model_type": "qwen4_exp_text", "indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "the published heads": QWEN4_MOE | PUBLISHED_HEADS,
    "the preview's heads": QWEN4 | PUBLISHED_HEADS | {"num_attention_heads": 24, "hc_lowrank": 320},
    "a large index": QWEN4 | {"indexer_n_heads": 16, "indexer_head_dim": 256},
    "groups of three": QWEN4 | {"indexer_compress_ratio": 3, "indexer_budget": 75},
    "groups of one": QWEN4 | {"indexer_compress_ratio": 1},
    "three streams of an odd rank": QWEN4_MOE | {"hc_count": 3, "hc_lowrank": 7},
    "eight streams": QWEN4 | {"hc_count": 8, "hidden_size": 144},
    "two tables of longer n-grams": QWEN4_MOE
    | {"ple_layer_ids": [1, 3], "ngram_size": 4, "heads_per_ngram": 2, "ple_conv_kernel_size": 2},
    "a frequent EOS, first of two": QWEN4_MOE | {"vocab_size": 9, "eos_token_id": [5, 2]},
    "a SiLU gate, biases and a large epsilon": QWEN4
    | {"output_gate_type": None, "attention_bias": True, "rms_norm_eps": 0.05},
    "a tied head, and weights that are not normalised": QWEN4_MOE
    | {"tie_word_embeddings": True, "norm_topk_prob": False},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature(feature, device, tmp_path):
    twin = Twin(tmp_path, **FEATURES[feature])
    assert_runs_as(Model(twin.folder, device=device), twin.logits, random_ids(140, twin.vocabulary))


@pytest.mark.parametrize(
    "sizes",
    [
        {"hc_count": 3, "hc_lowrank": 7, "hidden_size": 48},
        {"hc_count": 8, "hc_lowrank": 125, "hidden_size": 144},
        {"hc_count": 2, "hc_lowrank": 512, "hidden_size": 2064},
    ],
    ids=str,
)
def test_mixers_whose_sizes_end_inside_a_tile(sizes, device, tmp_path):
    twin = Twin(tmp_path, **QWEN4 | sizes)
    assert_runs_as(Model(twin.folder, device=device), twin.logits, random_ids(300))


def test_the_published_heads_past_the_published_budget(device, tmp_path):
    twin = Twin(tmp_path, **QWEN4_MOE | PUBLISHED_HEADS | {"indexer_budget": 2048, "num_attention_heads": 4})
    assert_runs_as(Model(twin.folder, device=device), twin.logits, random_ids(3100))


def test_short_prompts_and_ones_that_cross_pages(device, tmp_path):
    twin = Twin(tmp_path, **QWEN4_MOE | {"indexer_compress_ratio": 3, "indexer_budget": 96})
    model = Model(twin.folder, device=device)
    size = model._runner.page_tokens
    for length in 1, 2, 3, 10, size - 1, size + 1:
        assert_runs_as(model, twin.logits, random_ids(length))


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_red_hats_mix(fixtures, kv_bits, device):
    stored = np.load(fixtures / "models" / "qwen4-moe" / "logits.npz")
    model = Model(fixtures / "models" / "qwen4-moe", device=device, kv_bits=kv_bits)
    errors = relative_errors(model.logits(stored["tokens"]), stored["logits"])
    if (device, kv_bits) == ("cpu", 16):
        assert errors.max() <= 1e-4
    assert (np.percentile(errors, (50, 90)) <= (0.03, 0.06)).all()


@pytest.mark.parametrize("name", ["indexed_attention", "qwen_sparse_attention"])
def test_the_names_that_transformers_saves_for_sparse_attention(fixtures, name, tmp_path):
    folder = shutil.copytree(fixtures / "models" / "qwen4-moe", tmp_path / "model", copy_function=shutil.copyfile)
    config = (folder / "config.json").read_text()
    assert config.count('"full_attention"') == 2  # One is in the model's layer types, and one in its MTP head's.
    (folder / "config.json").write_text(config.replace('"full_attention"', f'"{name}"'))
    model, stored = Model(folder, device="cpu"), np.load(folder / "logits.npz")
    assert model._runner._program.mtp is not None
    assert relative_errors(model.logits(stored["tokens"]), stored["logits"]).max() <= 1e-4


def test_quantising_leaves_the_mixers_and_the_table(tmp_path):
    layers = nvfp4.load(Twin(tmp_path, **QWEN4_MOE).folder)
    assert not [name for name in layers if "hyper_connection" in name or "ngram" in name]
    assert "model.layers.2.ple.key_proj" in layers


@pytest.mark.parametrize(
    "change",
    [
        {"output_gate_type": "gelu"},
        {"hc_count": 1},
        {"hc_count": 9},
        {"hc_lowrank": 1024},
        {"hidden_size": 72},
        {"head_dim": 512},
        {"indexer_kv_heads": 2},
        {"indexer_budget": 66},
        {"indexer_head_dim": 24},
        {"indexer_head_dim": 512},
        {"layer_types": ["linear_attention", "sliding_attention", "linear_attention"]},
        {"ple_layer_ids": [0]},
        {"ple_layer_ids": [4]},
        {"ple_embed_dim": 100},
        {"ngram_size": 1},
        {"eos_token_id": None},
        {"mlp_only_layers": [0]},
    ],
    ids=str,
)
def test_a_setting_that_is_not_run_is_refused_by_name(change):
    assert check_config(QWEN4_MOE) == QWEN4_MOE["vocab_size"]
    with pytest.raises(ValueError, match=next(iter(change))):
        check_config(QWEN4_MOE | change)


def test_a_dense_model_with_a_table_is_refused():
    with pytest.raises(ValueError, match="ple_layer_ids"):
        check_config(QWEN4 | {"ple_layer_ids": [1]})
