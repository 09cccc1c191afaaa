"""Producers that share their names, and how each is told from the others."""

import copy
import json

import numpy as np
import pytest

from nvfp4._tools.reference.products import Sample

from tests.helpers.checkpoint_files import assert_holds, comfyui, compressed_tensors, mlx, modelopt, modelopt_stack
from tests.helpers.products import ones

NVFP4 = {"format": "nvfp4"}
LISTED = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {"p": NVFP4}})}
BY_MODELOPT = {"quantization_config": {"quant_method": "modelopt"}}


@pytest.fixture
def w(rng):
    """Aligned, so that blocked scales have the shape of plain ones."""
    return Sample.random(rng, (128, 64), 0.5)


@pytest.mark.parametrize("shape", [(128, 64), (48, 80), (130, 16)], ids=str)
@pytest.mark.parametrize("sign", ["tensor", "header", "user"])
def test_comfyui(load, rng, shape, sign):
    w, name = Sample.random(rng, shape, 0.5), "model.diffusion_model.p"
    tensors = comfyui(name, w, NVFP4 | {"orig_shape": shape, "convrot": False} if sign == "tensor" else None)
    layers = load(tensors, LISTED if sign == "header" else None, producer="comfyui" if sign == "user" else None)
    assert_holds(layers[name], w)
    assert_holds(copy.deepcopy(layers)[name], w)
    assert not layers.tensors


@pytest.mark.parametrize(
    ("mark", "reason"),
    [
        (NVFP4 | {"convrot": True}, "convrot"),
        (NVFP4 | {"orig_shape": [120, 64]}, "orig_shape"),
        ({"format": "x"}, "as x"),
        ([], "as None"),
    ],
)
def test_whatever_else_comfyuis_mark_says_is_a_reason_to_skip(load, w, mark, reason):
    assert reason in load(comfyui("p", w, mark)).skipped["p"]


def test_a_step_in_the_headers_list_counts_whoever_the_user_names(load, w):
    header = {
        "quantization_config": "{}",
        "_quantization_metadata": json.dumps({"layers": {"p": NVFP4 | {"convrot": 1}}}),
    }
    assert "convrot" in load(comfyui("p", w), header, producer="comfyui").skipped["p"]


def test_a_mark_that_contradicts_the_user(load, w):
    assert "says otherwise" in load(comfyui("p", w, NVFP4), producer="modelopt").skipped["p"]


DOUBTS = {
    "ModelOpt's or SGLang's header": {"metadata": LISTED | {"quantization_config": "{}"}},
    "a header that does not list it": {"metadata": {"_quantization_metadata": "{}"}},
    "ComfyUI's header and ModelOpt's config": {"metadata": LISTED, "config": BY_MODELOPT},
    "a setting": {"config": {"quantization_config": {"quant_method": "modelopt", "swap_weight_nibbles": True}}},
    "a neighbour": {"other": comfyui("q", ones((128, 64)), NVFP4)},
    "a name": {"other": modelopt("model.diffusion_model.q", ones((128, 64)))},
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_layout_in_doubt_is_skipped_until_the_user_settles_it(load, w, doubt):
    options = dict(DOUBTS[doubt])
    other = options.pop("other", {}) | compressed_tensors("sure", w)
    layers = load(modelopt("p", w) | other, **options)
    assert "producer=" in layers.skipped["p"]
    assert_holds(layers["sure"], w)
    blocked = modelopt("p", Sample(w.codes, w.blocked_scales().reshape(128, 4), w.global_scale))
    for producer, tensors in (
        ("modelopt", modelopt("p", w)),
        ("ComfyUI", comfyui("p", w)),
        ("modelopt-blocked", blocked),
    ):
        assert_holds(load(tensors | other, producer=producer, **options)["p"], w)


@pytest.mark.parametrize("producer", [None, "modelopt"])
def test_one_padded_layer_shows_that_the_aligned_ones_are_blocked(load, w, producer):
    layers = load(comfyui("p", w) | comfyui("padded", ones((4, 64))), config=BY_MODELOPT, producer=producer)
    assert not layers
    assert "scales of padded are padded" in layers.skipped["p"]


@pytest.mark.parametrize(
    "options",
    [
        {"producer": "modelopt"},
        {"config": {"text_config": BY_MODELOPT}},
        {"config": {"quantization": {"quant_algo": "NVFP4"}}, "config_name": "hf_quant_config.json"},
        {"config": {"quantization_config": {"quant_method": "quark"}}},
    ],
)
def test_a_config_or_the_user_names_the_plain_layout(load, w, options):
    assert_holds(load(modelopt("p", w), **options)["p"], w)


@pytest.mark.parametrize("config", [None, {"model_type": "llama"}])
@pytest.mark.filterwarnings("error")
def test_with_no_producer_named_only_the_shapes_can_settle_the_layout(load, w, rng, config):
    short, narrow, stack = (Sample.random(rng, shape, 0.5) for shape in [(64, 64), (128, 48), (2, 128, 256)])
    plain = modelopt("short", short) | modelopt("narrow", narrow) | modelopt_stack("experts.up_proj", stack)
    layers = load(modelopt("plain", w) | comfyui("comfy", w) | plain, config=config)
    assert {name: "producer=" in reason for name, reason in layers.skipped.items()} == {"plain": True, "comfy": True}
    for name, wanted in ("short", short), ("narrow", narrow), ("experts.up_proj", stack):
        assert_holds(layers[name], wanted)


def test_quarks_input_scale(load, w):
    layer = load(modelopt("p", w, input_scale_2=np.float32(3)))["p"]
    assert layer.input_scale == 3
    assert_holds(layer, w)


@pytest.mark.parametrize("shape", [(5, 48), (3, 5, 32)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"config": {"quantization": {"mode": "nvfp4"}}},
        {"config": {"quantization": {"mode": "affine", "p": {"mode": "nvfp4"}}}},
        {"metadata": {"format": "mlx"}},
        {"producer": "mlx"},
    ],
    ids=str,
)
def test_mlx(load, rng, shape, options):
    w = Sample.random(rng, shape)
    assert_holds(load(mlx("p", w), **options)["p"], w)


@pytest.mark.parametrize(
    ("parts", "mode", "reason"),
    [
        ({}, None, 'producer="mlx"'),
        ({}, "mxfp4", "mxfp4 mode"),
        ({"biases": np.ones((128, 4), np.float16)}, "nvfp4", "affine mode"),
        ({"scales": np.ones((128, 2), np.uint8)}, "nvfp4", "MXFP4"),
        ({"scales": np.ones((128, 1), np.uint8)}, "nvfp4", "group size"),
        ({"global_scale": np.float32(2)}, "nvfp4", "global_scale"),
    ],
)
def test_mlxs_other_modes(load, w, parts, mode, reason):
    tensors = mlx("p", w) | {f"p.{part}": value for part, value in parts.items()}
    assert reason in load(tensors, config=mode and {"quantization": {"mode": mode}}).skipped["p"]


def test_an_unknown_producer(load, w):
    with pytest.raises(ValueError, match=r"producer must be one of modelopt, .* got 'nvidia'"):
        load(modelopt("p", w), producer="nvidia")
