"""Each feature of the models, and each way of storing one, against transformers in float32."""

import json
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.cli import main
from nvfp4._tools.random_models.configs import small_config
from nvfp4._tools.random_models.model import random_program
from nvfp4._tools.reference.decoder import decoder_mismatch
from nvfp4._tools.reference.products import Sample
from nvfp4.llm import Model
from nvfp4.llm._cpu.operations import Interpreter

from tests.helpers import checkpoint_files as files
from tests.helpers.models import (
    MOE,
    Toy,
    assert_logits,
    assert_runs_as,
    dequantized,
    random_ids,
    relative_errors,
    transformers_logits,
)

ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 32.0, **ORIGINAL}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}


def heads(queries, keys, size):
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size, "hidden_size": 16 * queries}


FEATURES = {
    "plain": {},
    "no grouping, heads of 16": heads(6, 6, 16),
    "groups of 3, heads of 48": heads(6, 2, 48),
    "groups of 7, heads of 80": heads(7, 1, 80),
    "groups of 19, heads of 128": heads(19, 1, 128),
    "heads of 176": heads(4, 2, 176),
    "heads of 256": heads(4, 1, 256),
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied": {"tie_word_embeddings": True},
    "a large epsilon": {"rms_norm_eps": 0.05},
    "a width that cannot be quantised": {"hidden_size": 100, "intermediate_size": 72},
    "mistral": {"model_type": "mistral", "sliding_window": 21},
    "mistral with no window": {"model_type": "mistral", "sliding_window": None},
    "qwen2, whose window is off": {"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0},
    "qwen2 with a window in one block": {"model_type": "qwen2", **WINDOW, "max_window_layers": 1},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "tie_word_embeddings": True, "pad_token_id": 0},
    "smollm3 with YaRN in its second block": {
        "model_type": "smollm3",
        "no_rope_layers": [0, 1],
        "rope_scaling": YARN | {"rope_theta": 500.0},
        "tie_word_embeddings": False,
        "pad_token_id": 0,
    },
    "qwen3": {"model_type": "qwen3", "attention_bias": True},
    "layer types": {"model_type": "qwen3", **WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "experts": MOE,
    "experts, normalised, with a window": MOE | WINDOW | {"norm_topk_prob": True},
    "many experts": MOE | {"num_experts": 70, "num_experts_per_tok": 8, "moe_intermediate_size": 64},
    # Only the last block has experts, so a token whose one choice is tipped by rounding spoils no later token.
    "one expert for each token": MOE | {"num_experts_per_tok": 1, "mlp_only_layers": [0]},
    "dense blocks among expert ones": MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "theta, as in 4": {"rope_theta": 500.0, "rope_scaling": None},
    "theta, as in 5": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "linear, as in 4": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3, as in 4": {"rope_theta": 500.0, "rope_scaling": LLAMA3},
    "llama3, as in 5": {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
    "yarn, as in 4": {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 32.0, **ORIGINAL}},
    "yarn with its ramp": {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}},
    "yarn with a gain": {"rope_parameters": YARN | {"attention_factor": 0.8}},
    "yarn with mscale": {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 1.5}},
    "yarn with keys that change nothing": {"rope_scaling": YARN | {"attn_factor": 0.87, "finetuned": True}},
    "linear with a key of yarn's": {"rope_scaling": {"type": "linear", "factor": 3.0, "attention_factor": 0.5}},
    "dual chunks, which change nothing": {"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 64}},
    "float16 layers among the others": {
        "quantised": r"(q|v|up)_proj\.weight",
        "dtype": np.float16,
        "attention_bias": True,
    },
    "float32 layers": {"quantised": r"0\.self_attn.o_proj", "dtype": np.float32},
    "16-bit experts": MOE | {"quantised": r"self_attn\.\w+_proj"},
    "some 16-bit experts": MOE | {"quantised": r"[0-3]\.\w+_proj"},
    "everything in NVFP4": MOE | {"quantised": r"(proj|gate|head|tokens)\.weight"},
    "a tied head in NVFP4": {"quantised": r"(proj|tokens)\.weight", "tie_word_embeddings": True},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature(feature, decoder_device, tmp_path):
    toy = Toy(**FEATURES[feature])
    assert_runs_as(Model(toy.save(tmp_path), device=decoder_device), toy.logits, random_ids(140))


def logits_with_ties_tipped(folder, ids, is_tipped):
    """Returns the CPU's logits, where the marked tokens take their third expert for their second if the two are tied.

    A GPU's roundings move the gap between two of the fixture's router logits by 0.004, as an RMS.
    """
    route = Interpreter._route

    def tipped(self, op, logits):
        (segment,) = self._batch
        for token in np.flatnonzero(is_tipped[segment.start : segment.stop]):
            row = logits[token, 0]
            second, third = np.argsort(-row)[1:3]
            if row[second] - row[third] < 0.01:
                row[[second, third]] = row[[third, second]]
        return route(self, op, logits)

    with mock.patch.object(Interpreter, "_route", tipped):
        return Model(folder, device="cpu").logits(ids)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_models_from_llm_compressor(fixtures, name, decoder_device):
    """A tie that tips in the first block moves all later tokens, so the reference then follows the GPU's choice."""
    folder = fixtures / "models" / name
    expected, model = np.load(folder / "logits.npz"), Model(folder, device=decoder_device)
    ids, wanted = expected["tokens"], expected["logits"]
    is_far = relative_errors(model.logits(ids), wanted) > 0.15
    if decoder_device != "cpu" and is_far.any():
        wanted = logits_with_ties_tipped(folder, ids, is_far)
    assert_logits(model, ids, wanted)


@pytest.mark.parametrize("config", ["config.json", "config.resaved.json"])
@pytest.mark.parametrize("name", ["gemma4-moe", "nemotron-h"])
def test_models_from_modelopt(fixtures, name, config, device, tmp_path):
    source = fixtures / "models" / name
    for each in source.iterdir():
        (tmp_path / each.name).symlink_to(source / config if each.name == "config.json" else each)
    expected = np.load(source / "logits.npz")
    errors = relative_errors(Model(tmp_path, device=device).logits(expected["tokens"]), expected["logits"])
    assert errors.max() <= 1e-4 if device == "cpu" else (np.percentile(errors, (50, 90)) <= (0.03, 0.06)).all()


@pytest.mark.parametrize("window", [None, 430])
def test_prompts_and_answers_that_cross_chunks_and_splits(decoder_device, tmp_path, window):
    toy = Toy(model_type="mistral", sliding_window=window, max_position_embeddings=8192)
    model = Model(toy.save(tmp_path), device=decoder_device)
    for length in (1, 2, 17, 18, 34, 66, 370, 500, 513, 514, 1100, 4500)[: None if decoder_device == "cuda" else 7]:
        assert_runs_as(model, toy.logits, random_ids(length), count=30)


@pytest.mark.parametrize("producer", ["compressed-tensors", "torchao", "torchao-blocked", "mlx"])
def test_a_producer(producer, decoder_device, tmp_path):
    toy = Toy(**MOE, attention_bias=True)
    if producer == "mlx":  # which has no global scale
        for name, w in toy.values.items():
            if isinstance(w, Sample):
                w = nvfp4.quantize(w.values().astype(np.float32), global_scale=1)
                toy.values[name] = Sample(w.codes, w.scales)
    assert_runs_as(Model(toy.save(tmp_path, producer), device=decoder_device), toy.logits, random_ids(40))


@pytest.mark.parametrize("layout", ["switch_mlp", "gate_up_proj"])
def test_experts_that_are_stored_as_stacks(layout, decoder_device, tmp_path):
    toy, tensors, metadata = Toy(**MOE), {}, {}
    for name, w in toy.values.items():
        if ".experts." in name:
            toy.values[name] = replace(w, global_scale=2.0**-13)
        else:
            tensors |= files.modelopt(name.removesuffix(".weight"), w) if isinstance(w, Sample) else {name: w}

    def stack(mlp, *names):
        rows = [[toy.values[f"{mlp}.experts.{at}.{name}_proj.weight"] for name in names] for at in range(6)]
        parts = (
            np.stack([np.concatenate([getattr(w, part) for w in row]) for row in rows]) for part in ("codes", "scales")
        )
        return Sample(*parts, 2.0**-13)

    for mlp in "model.layers.0.mlp", "model.layers.1.mlp":
        if layout == "switch_mlp":
            for name in "gate", "up", "down":
                tensors |= files.modelopt(f"{mlp}.switch_mlp.{name}_proj", stack(mlp, name))
            continue
        for names in ("gate", "up"), ("down",):
            parts, marks = files.torchao(f"{mlp}.experts.{'_'.join(names)}_proj", stack(mlp, *names))
            tensors, metadata = tensors | parts, metadata | marks
    assert_runs_as(Model(toy.write(tmp_path, tensors, metadata), device=decoder_device), toy.logits, random_ids(40))


def test_scales_for_activations_and_the_cache_change_nothing(tmp_path):
    toy, ids = Toy(), random_ids(9)
    plain = Model(toy.save(tmp_path / "plain"), device="cpu").logits(ids)
    for name in "k_proj.k_scale", "v_scale", "q_proj.input_scale", "k_bmm_quantizer._amax", "rotary_emb.inv_freq":
        toy.values[f"model.layers.1.self_attn.{name}"] = np.float32([0.25])
    np.testing.assert_array_equal(Model(toy.save(tmp_path / "scaled"), device="cpu").logits(ids), plain)


@pytest.mark.parametrize("config", [{"tie_word_embeddings": True}, MOE], ids=["dense", "experts"])
def test_a_16_bit_model_is_quantised_as_the_command_does_it(config, decoder_device, tmp_path):
    source, ids = Toy(quantised="nothing", **config).save(tmp_path / "source"), random_ids(20)
    assert main(["quantize", str(source), str(tmp_path / "target"), "--method", "least-squares"]) == 0
    wanted = Model(tmp_path / "target", device=decoder_device).logits(ids)
    assert np.isfinite(wanted).all()
    np.testing.assert_array_equal(Model(source, device=decoder_device).logits(ids), wanted)


@pytest.mark.parametrize("config", [{"tie_word_embeddings": True}, MOE], ids=["dense", "experts"])
def test_a_16_bit_model_can_run_as_it_is(config, device, tmp_path):
    toy = Toy(quantised="nothing", **config)
    assert_runs_as(Model(toy.save(tmp_path), device=device, quantize=False), toy.logits, random_ids(20))
    with pytest.raises(ValueError, match="quantize must be True or False, got 'no'"):
        Model(tmp_path, quantize="no")


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(12))
@pytest.mark.parametrize("is_resident", [False, True])
def test_random_models_agree_with_the_cpu(number, is_resident):
    config = small_config(np.random.default_rng(number), number)
    dense = "router" if is_resident else ("router", "some", "all")[number // 4]
    assert decoder_mismatch(random_program(config, dense), 450, is_resident) is None


def test_smollm_matches_its_dequantised_twin(smollm, decoder_device):
    pytest.importorskip("transformers")
    dense, model = dequantized(nvfp4.load(smollm)), Model(smollm, device=decoder_device)
    config = {
        key: value
        for key, value in json.loads((smollm / "config.json").read_text()).items()
        if not re.search("quant|dtype", key)
    }
    prompt = [504, 3575, 282, 260, 1798, 314, 260, 3995, 2240, 281, 260, 905, 30, 657, 314, 253, 1379] * 3
    assert_runs_as(model, lambda ids: transformers_logits(config, dense, ids), prompt, count=12)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("group", ["Gemma 4", "Mamba-2"])
def test_random_models_of_the_families_that_run_by_launches(group, number):
    config = small_config(np.random.default_rng(number), number, group)
    program = random_program(config, ("attention", "some", "all")[number % 3], wants_mtp=True)
    assert decoder_mismatch(program, 600, drafts=number, kv_bits=8 if number == 4 else 16) is None
