"""The Qwen3.5 family: each feature against transformers in float32, and the fixtures from two producers."""

import re

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.cli import main
from nvfp4._tools.random_models.configs import small_config
from nvfp4._tools.random_models.model import random_program
from nvfp4._tools.reference.decoder import decoder_mismatch
from nvfp4.llm import Model
from nvfp4.llm._program import SigmoidGate, TopK

from tests.helpers.answers import ids_of
from tests.helpers.models import HYBRID, HYBRID_MOE, MixedToy, Toy, assert_runs_as, random_ids
from tests.helpers.products import BFLOAT16

LINEAR, FULL = "linear_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}


def linear(key_heads, value_heads, key_size, value_size, taps=4):
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    values = key_heads, value_heads, key_size, value_size, taps
    return {f"linear_{name}": value for name, value in zip(names, values, strict=True)}


FEATURES = {
    "plain": {},
    "the published heads": linear(1, 3, 128, 128) | {"head_dim": 256, "num_attention_heads": 6},
    "odd heads": linear(3, 3, 20, 7),
    "a convolution of 1": linear(1, 2, 16, 16, 1),
    "a convolution of 2": linear(1, 2, 16, 16, 2),
    "a convolution of 7": linear(1, 2, 16, 16, 7),
    "only DeltaNet": {"layer_types": [LINEAR] * 2},
    "only attention": {"layer_types": [FULL] * 2},
    "states in several pages": {"num_hidden_layers": 5, "layer_types": [LINEAR, LINEAR, FULL, LINEAR, LINEAR]},
    "biases, a tied head and a large epsilon": {
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rms_norm_eps": 0.05,
    },
    "RoPE on all columns": {"partial_rotary_factor": 1.0},
    "RoPE on half, by axes": {
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    },
    "YaRN on some columns": {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.4}},
    "DeltaNet and attention in 16 bits": {"quantised": r"mlp\.\w+_proj"},
    "everything in NVFP4": HYBRID_MOE | {"quantised": r"(proj(_\w+)?|gate|head|tokens)\.weight"},
    "experts": HYBRID_MOE,
    "a larger shared expert": HYBRID_MOE | {"shared_expert_intermediate_size": 80},
    "a shared expert in 16 bits": HYBRID_MOE | {"quantised": r"\d\.\w+_proj"},
    "all experts in 16 bits": HYBRID_MOE | {"quantised": r"attn\.\w+_proj"},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature(feature, device, tmp_path):
    toy = Toy(**HYBRID | FEATURES[feature])
    assert_runs_as(Model(toy.save(tmp_path), device=device), toy.logits, random_ids(140))


@pytest.mark.parametrize(("inner", "is_joined"), [(48, True), (64, False)])
def test_a_shared_expert_joins_the_others_if_it_is_like_them(inner, is_joined, tmp_path):
    folder = Toy(**HYBRID_MOE | {"shared_expert_intermediate_size": inner}).save(tmp_path)
    body = Model(folder, device="cpu")._runner._program.body
    assert [each.has_shared for each in body if isinstance(each, TopK)] == [is_joined] * 2
    assert sum(isinstance(each, SigmoidGate) for each in body) == (1 if is_joined else 3)


@pytest.mark.parametrize("producer", ["compressed-tensors", "torchao", "torchao-blocked"])
def test_a_producer(producer, device, tmp_path):
    toy = Toy(**HYBRID_MOE)
    assert_runs_as(Model(toy.save(tmp_path, producer), device=device), toy.logits, random_ids(40))


@pytest.mark.parametrize(
    "kinds",
    [
        {r"attn\..*proj(_qkv|_z)?\.": "tensor", "lm_head": "row"},
        {r"_attn\.(q|v)_proj|in_proj_(z|a)|shared_expert\.": "row"},
        {r"attn\..*proj(_qkv|_z)?\.": "inv"},
    ],
    ids=["by tensor", "some by row", "by block"],
)
def test_fp8_layers_among_the_others(kinds, device, tmp_path):
    toy = MixedToy(kinds, r"experts\.", **HYBRID_MOE | {"num_experts_per_tok": HYBRID_MOE["num_experts"]})
    toy.save(tmp_path)
    for layer in toy.widened:
        toy.values[f"{layer}.weight"] = toy.values[f"{layer}.weight"].astype(np.float32).astype(BFLOAT16)
    assert_runs_as(Model(tmp_path, device=device), toy.logits, random_ids(70))


def test_short_prompts_and_ones_that_cross_pages(device, tmp_path):
    toy = Toy(**HYBRID)
    model = Model(toy.save(tmp_path), device=device)
    size = model._runner.page_tokens
    for length in 1, 2, 3, 4, 17, size - 5, size, size + 1, size + 2, 2 * size + 3:
        assert_runs_as(model, toy.logits, random_ids(length), count=10)


@pytest.mark.parametrize(
    ("device", "heads"),
    [("cpu", {}), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ({}, linear(1, 4, 128, 128)))],
    ids=["cpu", "cuda", "cuda with the published heads"],
)
def test_heads_that_forget_slowly_over_8192_tokens(heads, device, tmp_path):
    """A state in 16 bits would round both such a decay and such small updates away."""
    toy, ids = Toy(**HYBRID | heads | {"max_position_embeddings": 9000, "num_attention_heads": 2}), random_ids(8192)
    toy.values["model.layers.0.linear_attn.dt_bias"][:] = -14, -12, -11, -10
    toy.values["model.embed_tokens.weight"][:, 0] = 0.5
    toy.values["model.layers.0.linear_attn.in_proj_b.weight"][:, 0] = -1  # so that little is overwritten
    model = Model(toy.save(tmp_path), device=device)
    assert_runs_as(model, toy.logits, ids)
    early = [*random_ids(1000), *ids[1000:]]
    last, other = (model.logits(each)[-1] for each in (ids, early))
    assert np.linalg.norm(last - other) > 0.05 * np.linalg.norm(last), "the start must still matter"


@pytest.mark.parametrize(("name", "on_a_gpu"), [("qwen3.5", 0.01), ("qwen3.5-moe", 0.03)])
def test_the_producers_models(fixtures, name, on_a_gpu, device):
    expected = np.load(fixtures / "models" / name / "logits.npz")
    logits = Model(fixtures / "models" / name, device=device).logits(expected["tokens"])
    errors = np.linalg.norm(logits - expected["logits"], axis=1) / np.linalg.norm(expected["logits"], axis=1)
    assert np.abs(logits - expected["logits"]).max() <= 1e-4 if device == "cpu" else np.median(errors) <= on_a_gpu


def test_the_trained_models_greedy_tokens(fixtures, device):
    """On a GPU, rounding may tip a close choice."""
    expected, model = np.load(fixtures / "models/qwen3.5/logits.npz"), Model(fixtures / "models/qwen3.5", device=device)
    answers = [model.generate(prompt, max_tokens=128, temperature=0, stop_ids=()) for prompt in expected["prompts"]]
    for answer, greedy, margins in zip(answers, expected["greedy"], expected["margins"], strict=True):
        differing = np.flatnonzero(ids_of(answer) != greedy)
        assert not len(differing) or (device != "cpu" and margins[differing[0]] < 0.2)


def test_the_trained_model_answers_the_command(fixtures, device, capsys):
    assert not main(["generate", str(fixtures / "models/qwen3.5"), "Run close.", "--temperature=0", "--device", device])
    assert re.search(r'</think>\s+<tool_call>\s+{"name": "run", .*"close"}}', capsys.readouterr().out)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(6))
def test_random_models_agree_with_the_cpu(number):
    config = small_config(np.random.default_rng(number), number, "DeltaNet")
    assert decoder_mismatch(random_program(config, ("attention", "some", "all")[number // 2]), 560) is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"attn_output_gate": False}, "attn_output_gate to False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type to 'sigmoid'"),
        ({"norm_topk_prob": False}, "norm_topk_prob to False"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers to [0]"),
        ({"layer_types": [LINEAR, "sliding_attention"]}, "sliding_attention"),
        ({"layer_types": [FULL, LINEAR]}, "lacks model.layers.0.self_attn.q_proj"),
        ({"linear_key_head_dim": 256}, "linear_key_head_dim in config.json must be at most 128"),
        ({"linear_num_key_heads": 3}, "does not divide linear_num_value_heads"),
        ({"linear_conv_kernel_dim": 3}, "conv1d must have shape (320, 1, 3)"),
        ({"partial_rotary_factor": 0.1}, "an even number of a head's columns, got 0.1"),
        ({"partial_rotary_factor": 2}, "an even number of a head's columns, got 2"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
    ],
    ids=lambda each: str(each)[:50],
)
def test_a_setting_is_refused_by_name(setting, message, tmp_path, unread):
    toy = Toy(**HYBRID_MOE)
    toy.config |= setting
    with pytest.raises(ValueError, match=re.escape(message)):
        Model(toy.save(tmp_path))


def test_quantize_leaves_the_small_gates_and_the_mtp_head(device, tmp_path):
    toy, ids = Toy("nothing", **HYBRID_MOE), random_ids(20)
    mtp = {name.replace("model.layers.1", "mtp.layers.0"): w for name, w in toy.values.items() if "layers.1" in name}
    toy.values |= mtp | {"mtp.fc.weight": np.ones((96, 192), BFLOAT16)}
    source = toy.save(tmp_path / "source")
    assert main(["quantize", str(source), str(tmp_path / "target"), "--method", "least-squares"]) == 0
    wanted = {name for name in toy.values if re.search(r"^model.*_proj(_qkv|_z)?\.weight", name)}
    assert {f"{name}.weight" for name in nvfp4.load(tmp_path / "target")} == wanted
    ours, theirs = (Model(folder, device=device, drafts=0).logits(ids) for folder in (source, tmp_path / "target"))
    np.testing.assert_array_equal(ours, theirs)
