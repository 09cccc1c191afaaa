"""Bad models and bad input, and what a model does after them."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from nvfp4 import _driver
from nvfp4.llm import Model

from tests.helpers.checkpoint_files import E4M3
from tests.helpers.models import BASE, MOE, ROTATION, Toy, random_ids

SIZES = [*(key for key in BASE if key != "model_type"), "rms_norm_eps"]


@pytest.fixture
def model(decoder_device, tmp_path):
    return Model(Toy().save(tmp_path), device=decoder_device, context=50)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"model_type": "gemma2"}, "model_type to 'gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "type to 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type to 'longrope'"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"rope_parameters": {"full_attention": {"rope_type": "default"}}}, "full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor to 0.5"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor to 0.5"),
        ({"rope_scaling": {"type": "linear"}}, "factor in rope_scaling of config.json must be a positive number"),
        ({"rope_scaling": "yarn"}, "must be a JSON object"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping to 30"),
        ({"residual_multiplier": 0.2}, "residual_multiplier to 0.2"),
        ({"is_causal": False}, "is_causal to False"),
        ({"sliding_window": 5}, "sliding_window to 5"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"head_dim": 24}, "multiple of 16 up to 512, got 24"),
        ({"head_dim": 528}, "multiple of 16 up to 512, got 528"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"hidden_size": "96"}, "hidden_size in config.json must be an integer of at least 1, got '96'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers in config.json must be at most 1,024, got 1000000000"),
        *(({key: 10**400}, f"{key} in config.json must be") for key in SIZES),
        *((MOE | {key: 10**9}, f"{key} in config.json must be at most") for key in MOE if key != "model_type"),
        (MOE | {"mlp_only_layers": "0"}, "mlp_only_layers in config.json must be an integer from 0"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings in config.json must be true or false, got 'false'"),
        ({"rope_theta": 1, "rope_scaling": {"type": "yarn", "factor": 2}}, "rope_theta in"),
        (MOE | {"num_experts_per_tok": 7}, "got 7 of 6"),
        ({"intermediate_size": 176}, "layers.0.mlp.gate_proj must have shape (176, 96) by config.json, got (160, 96)"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm"),
        ({"attention_bias": True}, "lacks model.layers.0.self_attn.q_proj.bias"),
        ({"quantization_config": {"hadamard": True}}, "q_proj of"),
    ],
    ids=lambda each: str(each)[:60],
)
def test_a_config_is_refused_by_name(setting, message, tmp_path, unread):
    toy = Toy()
    toy.config |= setting
    with pytest.raises(ValueError, match=re.escape(message)):
        Model(toy.save(tmp_path))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("lm_head.weight", None, "lacks lm_head, which its config.json gives the shape (211, 96)"),
        ("model.norm.weight", np.ones(95, np.float32), "must have shape (96,) by config.json, got (95,)"),
        ("model.norm.weight", np.ones(96, np.int32), "cannot be used: it is I32"),
        ("model.layers.1.mlp.up_proj.weight", np.ones((160, 96), E4M3), "cannot be used: its weights are FP8"),
        ("model.layers.1.mlp.up_proj.bias", np.ones(160, np.float32), "has model.layers.1.mlp.up_proj.bias"),
        ("model.layers.1.self_attn.q_norm.weight", np.ones(32, np.float32), "has model.layers.1.self_attn.q_norm"),
        ("lm_head.bias", np.ones(211, np.float32), "has lm_head.bias"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_tensor_is_refused_by_name(name, values, message, tmp_path, unread):
    toy = Toy()
    toy.values = {key: each for key, each in (toy.values | {name: values}).items() if each is not None}
    with pytest.raises(ValueError, match=re.escape(message)):
        Model(toy.save(tmp_path))


@pytest.mark.parametrize(("part", "message"), [("scales", "has a NaN scale"), ("global_scale", "needs")])
def test_an_expert_with_a_scale_that_is_not_a_number_is_named(part, message, tmp_path):
    toy, name = Toy(**MOE), "model.layers.1.mlp.experts.4.up_proj"
    w = toy.values[f"{name}.weight"]
    toy.values[f"{name}.weight"] = replace(w, **{part: w.scales | 0x7F if part == "scales" else np.nan})
    with pytest.raises(ValueError, match=f"layer {name} {message}"):
        Model(toy.save(tmp_path), device="cpu")


@pytest.mark.parametrize("quantised", [r"_proj\.weight", "nothing"])
def test_blocks_beyond_the_configs_are_refused_unless_they_are_declared_for_mtp(quantised, tmp_path):
    toy = Toy(quantised, num_hidden_layers=4)
    for blocks, mtp_blocks in (1, None), (3, 0), (2, 1):
        toy.config |= {"num_hidden_layers": blocks, "num_nextn_predict_layers": mtp_blocks}
        with pytest.raises(ValueError, match=rf"has model\.layers\.[1-3].* num_hidden_layers .* is {blocks}"):
            Model(toy.save(tmp_path))
    toy.config["num_hidden_layers"] = 3
    logits = Model(toy.save(tmp_path), device="cpu").logits([1, 2])
    toy.values = {name: each for name, each in toy.values.items() if ".layers.3." not in name}
    np.testing.assert_array_equal(Model(toy.save(tmp_path / "without"), device="cpu").logits([1, 2]), logits)


@pytest.mark.parametrize("quantised", ["nothing", r"mlp\..*_proj"])
def test_a_dense_layer_that_needs_a_rotation_is_refused(quantised, tmp_path, unread):
    toy = Toy(quantised)
    toy.config |= ROTATION
    with pytest.raises(ValueError, match=r"1\.self_attn\.o_proj of .* cannot be used: it needs the transform u"):
        Model(toy.save(tmp_path))


def test_a_path_a_device_or_a_context_that_will_not_do(tmp_path):
    with pytest.raises(ValueError, match=r"no config\.json"):
        Model(tmp_path)
    with pytest.raises(FileNotFoundError, match="a folder or a name"):
        Model(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="device must be"):
        Model(tmp_path, device="gpu")
    with pytest.raises(ValueError, match="context must be an integer from 1"):
        Model(tmp_path, context=0)


def test_a_name_with_no_hub_package_asks_for_the_whole_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match=r"pip install tokenizers jinja2 huggingface-hub llguidance$"):
        Model("some/name", device="cpu")


def test_the_default_device(tmp_path, monkeypatch):
    folder = Toy().save(tmp_path)
    assert Model(folder).device == ("cuda:0" if _driver.has_gpu() else "cpu")

    def too_old():
        raise nvfp4.CudaError("the NVIDIA driver is too old")

    monkeypatch.setattr(_driver, "has_gpu", lambda: True)
    monkeypatch.setattr(_driver, "current_ordinal", too_old)
    with pytest.raises(nvfp4.CudaError, match="too old"):
        Model(folder)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        ([1, 211], {}, "vocabulary of 211, got 211 at index 1"),
        ([-1], {}, "got -1 at index 0"),
        ([1.0], {}, "got 1.0"),
        (np.ones((1, 2), int), {}, "got [1, 1]"),
        ([1] * 51, {}, "has 51 tokens, and the context holds 50"),
        ("text", {}, "no tokenizer.json"),
        ([{"role": "user", "content": "text"}], {}, "no chat template"),
        ([1], {"temperature": -1}, "temperature must be a number from 0, got -1"),
        ([1], {"temperature": float("nan")}, "got nan"),
        ([1], {"top_p": 1.5}, "from 0 to 1, got 1.5"),
        ([1], {"top_k": 2.5}, "top_k must be an integer"),
        ([1], {"max_tokens": -1}, "max_tokens must be"),
        ([1], {"seed": -1}, "seed must be"),
        ([1], {"stop_ids": [211]}, "stop_ids must have ids in the vocabulary of 211"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_bad_input_is_refused_at_the_call(prompt, options, message, tmp_path):
    model = Model(Toy().save(tmp_path), device="cpu", context=50)
    with pytest.raises(ValueError, match=re.escape(message)):
        model.generate(prompt, **options)


def test_logits_check_their_ids_too(model):
    for ids, message in ([], "empty"), ([211], "vocabulary"), ([1] * 51, "context"):
        with pytest.raises(ValueError, match=message):
            model.logits(ids)


def test_generation_stops_when_the_context_is_full(model):
    assert [len(list(model.generate(random_ids(length)))) for length in (1, 44, 49, 50)] == [49, 6, 1, 0]
    assert list(model.generate([1], max_tokens=0)) == []
    assert model.logits(random_ids(50)).shape == (50, 211)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("config", [{}, MOE], ids=["dense", "experts"])
def test_logits_that_are_not_numbers_are_an_error_and_leave_the_model_usable(config, value, decoder_device, tmp_path):
    toy = Toy(**config)
    toy.values["model.embed_tokens.weight"][7, 3] = value
    model = Model(toy.save(tmp_path), device=decoder_device)
    before = list(model.generate([1, 2], max_tokens=5, stop_ids=[7]))
    for prompt, options in ([7], {}), ([1, 7, *[2] * 40], {"temperature": 1, "top_p": 0.5}):
        with pytest.raises(ValueError, match=f"logits at position {len(prompt) - 1} are NaN"):
            next(model.generate(prompt, **options))
    with pytest.raises(ValueError, match="NaN"):
        model.logits([1, 7])
    assert list(model.generate([1, 2], max_tokens=5, stop_ids=[7])) == before != []


def test_one_logit_that_is_not_a_number_is_an_error(device, tmp_path):
    toy = Toy()
    toy.values["lm_head.weight"][200, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        next(Model(toy.save(tmp_path), device=device).generate([1]))


@pytest.mark.gpu
def test_a_model_that_is_too_large_says_so_before_uploading(tmp_path, unread, monkeypatch):
    monkeypatch.setattr(_driver, "free_bytes", lambda _: 100_000_000)
    with pytest.raises(ValueError, match=r"needs 0\.2\d GB and cuda:0 has 0\.10 GB free"):
        Model(Toy().save(tmp_path))


@pytest.mark.gpu
def test_the_default_context_is_the_models_or_what_fits(tmp_path, monkeypatch):
    assert Model(Toy().save(tmp_path)).context == 2048
    monkeypatch.setattr(_driver, "free_bytes", lambda _: 300_000_000)
    assert 55_000 < Model(Toy(max_position_embeddings=2**20).save(tmp_path)).context < 65_000


@pytest.mark.gpu
def test_memory_follows_use_and_comes_back_when_the_model_is_dropped(gpu, tmp_path):
    """A position takes 64 KB, so the context would take 64 GB."""
    sizes = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256}
    folder = Toy(**sizes).save(tmp_path)
    list(Model(folder).generate(random_ids(600), max_tokens=2))  # which loads the kernels
    before, model = _driver.free_bytes(gpu), Model(folder, context=2**20)
    assert _driver.free_bytes(gpu) > before - 2**28
    answer = model.generate(random_ids(17_000))
    next(answer)
    assert before - 2**31 < _driver.free_bytes(gpu) < before - 2**30
    del answer, model
    assert _driver.free_bytes(gpu) > before - 2**25
