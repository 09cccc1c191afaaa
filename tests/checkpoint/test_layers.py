"""What `load` makes of a checkpoint's tensors."""

import json
import re

import numpy as np
import pytest

import nvfp4
from nvfp4._checkpoint.layers import Summary
from nvfp4._core.formats import NVFP4
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.checkpoint_files import (
    E4M3,
    PRODUCERS,
    assert_holds,
    compressed_tensors,
    modelopt,
    modelopt_stack,
    named,
    torchao,
    written_by,
)
from tests.helpers.products import BFLOAT16, FLOATS, assert_meets, ones, poison, put, to_host

W = ones((4, 64))
DENSE = np.ones((4, 64), BFLOAT16)
ONE = np.float32(1)


def run(layer, x, backend):
    out = poison(*layer.weight.shape[:-1], device=backend.device)
    return to_host(layer.to(backend.device)(backend.array(x), out=out, kernel=backend.kernel))


@pytest.mark.parametrize("shape", [(1, 16), (130, 80), (256, 128)], ids=str)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_each_producers_layer_is_read(load, rng, producer, shape):
    w = Sample.random(rng, shape, 0.25)
    layer = load(*written_by(producer, "lm_head", w), producer="modelopt" if producer == "modelopt" else None)[
        "lm_head"
    ]
    assert_holds(layer, w)
    assert (type(layer.weight.global_scale), layer.bias, layer.input_scale) == (float, None, None)
    assert layer.weight.scale_layout == ("blocked" if producer == "torchao-blocked" else "rows")


def test_a_divisor_divides_and_a_factor_multiplies(load, backend):
    w = ones((1, 16))
    divided = compressed_tensors("divided", w) | {"divided.weight_global_scale": np.float32([4])}
    layers = load(divided | modelopt("multiplied", ones(w.shape, global_scale=4)))
    assert run(layers["divided"], np.ones(16, np.float32), backend) == [4]
    assert run(layers["multiplied"], np.ones(16, np.float32), backend) == [64]


def test_input_scales_multiply(load):
    tensors, metadata = torchao("c.weight", W, act_per_tensor_scale=np.float32(0.25))
    tensors |= modelopt("a", W, input_scale=np.float32(3)) | compressed_tensors(
        "b", W, input_global_scale=np.float32([3])
    )
    scales = [layer.input_scale for layer in load(tensors, metadata).values()]
    assert scales == [3, float(ONE / np.float32(3)), 0.25]
    assert {type(scale) for scale in scales} == {float}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_bias_is_added(load, rng, producer, dtype, backend):
    w, bias = Sample.random(rng, (5, 256), 2**-10), rng.standard_normal(5).astype(dtype)
    x = rng.standard_normal(256).astype(np.float16)
    tensors, metadata = written_by(producer, "proj", w)
    layer = load(tensors | {"proj.bias": bias}, metadata)["proj"]
    assert_meets(expect_gemv(w, x, bias), run(layer, x, backend))


def test_torchaos_global_scale_is_optional(load):
    assert_holds(load(*torchao("proj.weight", W, with_global_scale=False))["proj"], W)


def test_experts_stored_apart_come_in_order_and_stack(load, rng):
    experts = {f"mlp.experts.{e}.up_proj": Sample.random(rng, (4, 32), 2.0**-e) for e in range(12)}
    layers = load({key: value for name in sorted(experts) for key, value in modelopt(name, experts[name]).items()})
    assert list(layers) == list(experts)
    stacked = nvfp4.stack([layer.weight for layer in layers.values()])
    np.testing.assert_array_equal(stacked.dequantize(), [w.values() for w in experts.values()])


def check_experts(layer, w, bias, rng, device):
    assert_holds(layer, w)
    x, ids = rng.standard_normal((2, 1, w.shape[-1])).astype(BFLOAT16), np.int32([[1, 0], [0, w.shape[0] - 1]])
    out = poison(2, 2, w.shape[1], device=device)
    layer.to(device)(put(x, device), experts=put(ids, device), out=out)
    assert_meets(expect_gemv(w, x, bias, ids), out)


# In the first, the codes are square, so only the scales show that they are transposed.
@pytest.mark.parametrize("shape", [(3, 32, 64), (2, 5, 288)], ids=str)
def test_modelopts_transposed_stacks(load, rng, shape, device):
    w, bias = Sample.random(rng, shape, 0.5), rng.standard_normal(shape[:2]).astype(BFLOAT16)
    tensors = modelopt_stack("experts.gate_up_proj", w, bias=bias, input_scale=np.float32(2))
    layers = load(tensors | modelopt_stack("experts.down_proj", w))
    assert (list(layers), layers.skipped) == (["experts.down_proj", "experts.gate_up_proj"], {})
    assert (layers["experts.gate_up_proj"].input_scale, layers["experts.down_proj"].bias) == (2, None)
    check_experts(layers["experts.gate_up_proj"], w, bias, rng, device)


@pytest.mark.parametrize(("parameter", "name"), [("experts.up_proj", "experts.up_proj"), ("experts.weight", "experts")])
@pytest.mark.parametrize(
    ("rows", "blocked", "in_place"), [(5, False, True), (256, True, True), (96, True, False), (250, True, False)]
)
def test_torchaos_stacks(load, rng, parameter, name, rows, blocked, in_place, device):
    w = Sample.random(rng, (3, rows, 80), np.float32([[1], [0.5], [4]]))
    layer = load(*torchao(parameter, w, blocked=blocked))[name]
    assert layer.weight.scale_layout == ("blocked" if blocked and in_place else "rows")
    check_experts(layer, w, None, rng, device)


def test_an_input_scale_for_each_expert_is_left_out(load):
    layers = load(*torchao("experts.up", ones((2, 4, 16)), act_per_tensor_scale=np.float32([[[1]], [[2]]])))
    assert layers["experts.up"].input_scale is None


def test_a_stack_in_use_is_not_rearranged_again(load):
    layers = load(modelopt_stack("experts.up", ones((2, 4, 16))))
    assert layers["experts.up"].weight is layers["experts.up"].weight


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_nan_scale_names_layer_row_and_block(load, producer, nan):
    w = ones((200, 112))
    w.scales[165, 6] = nan
    tensors, metadata = written_by(producer, "mlp.bad", w)
    layers = load(tensors | modelopt("mlp.good", W), metadata)
    with pytest.raises(ValueError, match=r"layer mlp\.bad has a NaN scale at row 165, block 6 "):
        layers["mlp.bad"]
    assert_holds(layers["mlp.good"], W)


@pytest.mark.parametrize("rows", [100, 128])
@pytest.mark.parametrize("kind", ["transposed", "plain", "blocked"])
def test_a_nan_scale_in_a_stack_names_the_expert(load, monkeypatch, kind, rows):
    monkeypatch.setattr("nvfp4._checkpoint.read._SCAN_BYTES", 100)
    w = ones((2, rows, 80))
    w.scales[1, 70, 4] = 0x7F
    files = [modelopt_stack("e.up", w)] if kind == "transposed" else torchao("e.up", w, blocked=kind == "blocked")
    with pytest.raises(ValueError, match=r"layer e\.up has a NaN scale at expert 1, row 70, block 4 "):
        load(*files)["e.up"]


def test_nan_in_blocked_padding_is_not_read(load, backend):
    layer = load(*torchao("proj.weight", ones((3, 96)), blocked=True))["proj"]
    assert np.count_nonzero(layer.weight.scales == 0x7F) == 1024 - 18
    assert run(layer, np.ones(96, np.float32), backend).tolist() == [96] * 3


@pytest.mark.parametrize(
    ("write", "part", "value"),
    [
        (modelopt, "weight_scale_2", np.nan),
        (modelopt, "weight_scale_2", np.inf),
        (compressed_tensors, "weight_global_scale", 0),
        (compressed_tensors, "weight_global_scale", 1e-45),
        (compressed_tensors, "weight_global_scale", np.inf),
    ],
)
def test_an_unusable_global_scale_is_an_error(load, write, part, value):
    layers = load(write("proj", W) | {f"proj.{part}": np.float32(value)})
    with pytest.raises(ValueError, match=rf"layer proj needs proj\.{part} to be finite"):
        layers["proj"]


@pytest.mark.parametrize("value", [np.float32(np.inf), np.float32(np.nan), np.float32(0), -ONE, np.int32(1)], ids=repr)
@pytest.mark.parametrize(("write", "part"), [(modelopt, "input_scale"), (compressed_tensors, "input_global_scale")])
def test_an_unusable_input_scale_does_not_block_its_layer(load, write, part, value):
    layer = load(write("proj", W, **{part: value}))["proj"]
    assert layer.input_scale is None
    assert_holds(layer, W)


@pytest.mark.parametrize("lost", range(3))
@pytest.mark.parametrize("producer", [*PRODUCERS, "stack"])
def test_a_missing_tensor_costs_only_its_layer(load, producer, lost):
    stack = modelopt_stack("mlp.proj", ones((2, 4, 16))), None
    tensors, metadata = stack if producer == "stack" else written_by(producer, "mlp.proj", W)
    del tensors[list(tensors)[lost]]
    layers = load(tensors | compressed_tensors("good", W), metadata)
    assert re.search("lacks _?weight", layers.skipped["mlp.proj"])
    assert_holds(layers["good"], W)


def test_a_bias_that_torchaos_header_lists_must_be_there(load):
    tensors, metadata = torchao("proj.weight", W)
    assert "lacks bias" in load(tensors, metadata | {"proj.bias": '{"_type": "Tensor"}'}).skipped["proj"]


def changed(tensors, **parts):
    return tensors | named("p.", **parts)


LOW_RANK = {"svdquant_lora_a": DENSE, "svdquant_lora_b": DENSE[:, :4], "pre_quant_scale": DENSE[0]}
HALF_SCALES = W.scales[:, :2]
SKIPPED = {
    "16-bit": (named("p.", weight=DENSE, bias=DENSE[:, 0]), "16-bit (BF16)"),
    "not compressed": (named("p.", weight=DENSE, weight_scale=DENSE[:, :4], weight_global_scale=ONE), "16-bit"),
    "torchao FP8": (named("p._weight_", qdata=DENSE.astype(E4M3), scale=ONE), "FP8"),
    "packed MXFP4": (named("p.", weight_packed=W.codes, weight_scale=HALF_SCALES), "MXFP4"),
    "ModelOpt MXFP4": (named("p.", weight=W.codes, weight_scale=HALF_SCALES), "MXFP4"),
    "gpt-oss": (named("p_", blocks=W.codes.reshape(1, 4, 2, 16), scales=HALF_SCALES[None], bias=DENSE[:1]), "MXFP4"),
    "int4": (named("p.", weight_packed=np.ones((4, 8), np.int32), weight_scale=DENSE[:, :1]), "I32"),
    "int4 AWQ": (changed(modelopt("p", W), weight_scale=np.ones((4, 1), np.float32)), "scales are F32"),
    "GPTQ": (named("p.", qweight=np.ones((8, 4), np.int32), scales=DENSE), "qweight"),
    "bitsandbytes": ({"p.weight": W.codes.reshape(-1, 1), "p.weight.absmax": DENSE[0]}, "weight.absmax"),
    "groups of 32": (changed(modelopt("p", W), weight_scale=HALF_SCALES.view(E4M3)), "group size is 32"),
    "padded scales": (changed(modelopt("p", W), weight_scale=np.ones((128, 4), E4M3)), "padded to whole tiles"),
    "K of 24": (changed(modelopt("p", W), weight=W.codes[:, :12], weight_scale=np.ones((4, 2), E4M3)), "(4, 24)"),
    "no rows": (modelopt("p", ones((0, 16))), "shape (0, 8)"),
    "AWQ": (modelopt("p", W, pre_quant_scale=DENSE[0]), "pre_quant_scale"),
    "AWQ stack": (modelopt_stack("p", ones((2, 4, 64)), pre_quant_scale=DENSE[0]), "pre_quant_scale"),
    "AWQ quantizer": (modelopt("p", W) | {"p.input_quantizer._pre_quant_scale": DENSE[0]}, "pre_quant_scale"),
    "SVD": (modelopt("p", W, **LOW_RANK), "low-rank branch"),
    "reordered": (compressed_tensors("p", W, weight_g_idx=np.zeros(64, np.int32)), "weight_g_idx"),
    "zero points": (compressed_tensors("p", W, weight_zero_point=W.scales.view(E4M3)), "weight_zero_point"),
    "rotation": (compressed_tensors("p", W) | {"p.R4_input.weight": DENSE}, "R4_input.weight"),
    "fused scales": (changed(modelopt("p", W), weight_scale_2=np.float32([1, 2])), "global scale has shape (2,)"),
    "short bias": (modelopt("p", W, bias=np.ones(1, np.float32)), "bias must have shape (4,), got (1,)"),
    "stack of other names": ({"p": W.codes[None], "p_block_scales": W.scales[None].view(E4M3)}, "lacks weight_scale"),
    "stack with another global": (
        named("p_", weight=W.codes[None], weight_scale=W.scales[None].view(E4M3), alpha=ONE),
        "lacks",
    ),
    "integer bias": (modelopt("p", W, bias=np.ones(4, np.int32)), "p.bias is I32"),
    "no torchao header": (torchao("p.weight", W)[0], "is_swizzled_scales"),
}


@pytest.mark.parametrize("case", SKIPPED)
def test_other_layers_are_skipped_with_the_reason(load, case):
    tensors, reason = SKIPPED[case]
    layers = load(tensors | compressed_tensors("p2", W))
    assert (list(layers), "p" in layers, layers.get("p")) == (["p2"], False, None)
    assert reason in layers.skipped["p"]
    with pytest.raises(KeyError, match=f"layer p was skipped: .*{re.escape(reason)}"):
        layers["p"]


def test_a_16_bit_stack_is_skipped(load):
    layers = load({"mlp.experts.up_proj": DENSE[None], "mlp.experts.up_proj_bias": DENSE})
    assert layers.skipped == {"mlp.experts.up_proj": "its weights are 16-bit (BF16), not NVFP4"}


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("NVFP4Tensor", "MXTensor", "MXTensor"), ("16", "32", "group size is 32"), ("false", "true", "blocked layout")],
)
def test_torchaos_header_is_believed(load, old, new, reason):
    tensors, metadata = torchao("p.weight", ones((128, 64)))
    assert reason in load(tensors, {"p.weight": metadata["p.weight"].replace(old, new)}).skipped["p"]


def test_norms_and_cache_scales_are_neither_layers_nor_in_the_way(load):
    tensors = modelopt("attn.k_proj", W, k_scale=ONE, k_bias=DENSE[0]) | compressed_tensors(
        "attn.v_proj", W, v_scale=ONE
    )
    layers = load(
        tensors | named("attn.", k_scale=ONE, sinks=DENSE[0]) | named("norm.", weight=DENSE[0], bias=DENSE[0])
    )
    assert (list(layers), layers.skipped) == (["attn.k_proj", "attn.v_proj"], {})


def test_the_configs_lists_are_not_believed(load, tmp_path):
    lists = {"quant_algo": "FP8", "exclude_modules": ["*"], "ignore": ["a", "b"], "targets": ["c"]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": lists}))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": lists}))
    layers = load(modelopt("a", W) | compressed_tensors("b", W) | {"c.weight": DENSE})
    assert (list(layers), list(layers.skipped)) == (["a", "b"], ["c"])


def test_an_unknown_name_suggests_a_near_one(load):
    layers = load(modelopt("mlp.up_proj", W) | modelopt("attn.q_proj", W))
    with pytest.raises(KeyError, match=r"no layer mlp\.up_proj\.weight; a similar name is mlp\.up_proj"):
        layers["mlp.up_proj.weight"]
    assert layers.get(0) is None


def test_listing_reads_no_tensor(load, monkeypatch):
    monkeypatch.delattr("nvfp4._checkpoint.shard.Shard.map")
    layers = load(compressed_tensors("a", W, bias=DENSE[:, 0]) | modelopt_stack("b", ones((2, 4, 16)), input_scale=ONE))
    assert (len(layers), list(layers), "a" in layers, "a" in layers.keys()) == (2, ["a", "b"], True, True)  # noqa: SIM118
    assert "2 layers" in repr(layers)
    assert layers._summaries() == {
        "a": Summary((4, 64), NVFP4, "compressed-tensors", has_bias=True, has_input_scale=False),
        "b": Summary((2, 4, 16), NVFP4, "ModelOpt", has_bias=False, has_input_scale=True),
    }


def test_a_miss_in_get_looks_for_no_similar_name(load, monkeypatch):
    layers = load(modelopt("a", W))
    monkeypatch.delattr(type(layers), "_explain_absence")
    assert (layers.get("b", 7), layers.tensors.get("b")) == (7, None)


def test_the_rest_of_the_model(load):
    rest = {
        "norm.weight": DENSE[0],
        "head.weight": DENSE,
        "fp8.weight": DENSE.astype(E4M3),
        "fp8.scale_weight": ONE,
        "positions": np.arange(3, dtype=np.int32),
        "p.k_scale": ONE,
    }
    layers = load(modelopt("p", W, input_scale=ONE, bias=DENSE[:, 0]) | rest, config={"hidden_size": 64})
    assert (list(layers), layers.config, layers.tensors.keys()) == (["p"], {"hidden_size": 64}, rest.keys())
    for name, array in layers.tensors.items():
        assert (array.dtype, array.shape, array.tobytes()) == (rest[name].dtype, rest[name].shape, rest[name].tobytes())
        assert not array.flags.writeable


def test_without_a_config(load):
    assert load(modelopt("p", W)).config == {}
