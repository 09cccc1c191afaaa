"""Reading and writing FP8 layers."""

import json
import os

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4._checkpoint import widen, writer
from nvfp4._core.formats import FP8
from nvfp4._tools.reference.products import Sample

from tests.helpers.checkpoint_files import E4M3, assert_holds, compressed_tensors, fp8, named, save_shards
from tests.helpers.memory import traced_memory
from tests.helpers.models import Toy, random_ids
from tests.helpers.products import BFLOAT16, ones

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CODES, ONE = np.ones((4, 64), E4M3), np.float32(1)
MODELOPT = {"quantization_config": {"quant_method": "modelopt"}}


def sample(rng, shape, scales=()):
    """Its scales are exact in 16 bits."""
    return Sample.random(rng, shape, rng.uniform(1, 9, scales).astype(BFLOAT16).astype(np.float32), FP8)


def blocks_of(*sizes):
    groups = {f"group_{at}": {"weights": {"block_structure": size}} for at, size in enumerate(sizes)}
    return {"quantization_config": {"config_groups": groups}}


@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("stored", [(), (1,), (1, 1), (20,), (20, 1)])
def test_a_layer_spread_over_shards(tmp_path, rng, stored, dtype, part):
    w, bias = sample(rng, (20, 48), (20,) if 20 in stored else ()), rng.standard_normal(20).astype(BFLOAT16)
    parts = {"weight": w.codes.view(E4M3), part: w.global_scale.reshape(stored).astype(dtype), "bias": bias}
    save_shards(tmp_path, named("p.", **parts, input_scale=np.float32([0.25])) | compressed_tensors("q", ones((4, 16))))
    layers = nvfp4.load(tmp_path)
    assert (list(layers), layers.skipped, dict(layers.tensors)) == (["p", "q"], {}, {})
    layer = layers["p"]
    assert (type(layer.weight), layer.input_scale, layer.bias.tobytes()) == (nvfp4.FP8Tensor, 0.25, bias.tobytes())
    assert_holds(layer, w)


@pytest.mark.parametrize("suffix", ["_weight_scale", "_scale_inv"])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("each", ["stack", "expert", "row"])
def test_a_pair_of_stacks_shows_which_way_round_they_are(load, rng, each, is_transposed, suffix):
    tensors, wanted = {}, {}
    for name, rows in ("experts.gate_up_proj", 64), ("experts.down_proj", 32):  # the second is square
        w = wanted[name] = sample(rng, (3, rows, 32), {"stack": (1, 1), "expert": (3, 1), "row": (3, rows)}[each])
        for key, array in (name, w.codes.view(E4M3)), (name + suffix, w.global_scale[..., None]):
            tensors[key] = array.swapaxes(1, 2) if is_transposed else array
    layers = load(tensors)
    for name, w in wanted.items():
        assert_holds(layers[name], w)


def test_a_lone_stack_needs_another_sign(load, rng):
    w = sample(rng, (3, 32, 32))
    tensors = {"experts.up_proj": w.codes.view(E4M3).swapaxes(1, 2), "experts.up_proj_weight_scale": w.global_scale}
    assert "whether it is stored transposed" in load(tensors).skipped["experts.up_proj"]
    assert_holds(load(tensors, producer="modelopt")["experts.up_proj"], w)
    assert_holds(load(tensors, config=MODELOPT)["experts.up_proj"], w)
    assert_holds(load(named("p.", weight=w.codes.view(E4M3), weight_scale=w.global_scale))["p"], w)


@pytest.mark.parametrize(
    ("kind", "shape", "block", "config", "reason"),
    [
        # Dividing the shapes would give blocks of 65 by 72.
        ("inv", (130, 144), (128, 128), {"quantization_config": {"weight_block_size": [128, 128]}}, "each block"),
        ("block", (70, 80), (32, 64), blocks_of([32, 64], None, [128, 128]), "each block"),
        ("block", (70, 48), (32, 64), blocks_of([32, 64]), "each block"),
        ("4 axes", (256, 384), (128, 128), MODELOPT, "each block"),
        ("row", (20, 24), None, None, "K = 24"),
        ("tensor", (20, 24), None, None, "K = 24"),
    ],
)
def test_a_layer_that_no_kernel_takes_is_skipped_but_can_be_widened(load, rng, kind, shape, block, config, reason):
    tensors, exact = fp8("p", rng.standard_normal(shape), kind, block)
    layers = load(tensors, config=config)
    assert (list(layers), layers.tensors.keys()) == ([], tensors.keys())
    assert reason in layers.skipped["p"]
    [(name, dense)] = layers._dense_tensors("F32").items()
    np.testing.assert_array_equal(dense.read(), exact.astype(np.float32), strict=True)
    np.testing.assert_array_equal(dense.read(range(7, 19)), exact[7:19].astype(np.float32))
    np.testing.assert_array_equal(layers._dense_tensors()[name].map(), np.float32(exact).astype(BFLOAT16), strict=True)


def test_widening_holds_only_a_piece_in_float32(load, rng, monkeypatch):
    monkeypatch.setattr(widen, "_PIECE_VALUES", 1 << 13)
    tensors, exact = fp8("p", rng.standard_normal((1000, 1024)), "block")
    dense = load(tensors, config=blocks_of([128, 128]))._dense_tensors()["p.weight"]
    with traced_memory() as traced:
        values = dense.read()
    assert traced.peak < 1.25 * values.nbytes
    np.testing.assert_array_equal(values, np.float32(exact).astype(BFLOAT16))


def mark(**settings):
    return np.frombuffer(json.dumps({"format": "float8_e4m3fn", **settings}).encode(), np.uint8)


SKIPPED = {
    "no scale of a known name; it has weight": {},
    "it has scale_weight, weight": {"scale_weight": ONE},
    "it is MXFP8": {"weight_scale": np.ones((4, 2), np.uint8)},
    "MXFP8 (blocks of 32": {"weight_scale_inv": np.ones((4, 2), ml_dtypes.float8_e8m0fnu)},
    "scales in U8": {"weight_scale": np.ones((1, 1), np.uint8)},
    "F8_E5M2": {"weight": CODES.astype(ml_dtypes.float8_e5m2), "weight_scale": ONE},
    "F8_E4M3FNUZ": {"weight": CODES.astype(ml_dtypes.float8_e4m3fnuz), "weight_scale": ONE},
    "scales of shape (64,)": {"weight_scale": np.ones(64, np.float32)},
    "fits no block size": {"weight_scale": np.ones((4, 2), np.float32)},
    "fits more than one block size": {"weight_scale": np.ones((2, 2), np.float32)},
    "(weight_scale)": {"weight_scale": ONE, "weight_scale_inv": ONE},
    "(weight_scale_2)": {"weight_scale": ONE, "weight_scale_2": ONE},
    "(weight_zero_point)": {"weight_scale": ONE, "weight_zero_point": ONE},
    "(pre_quant_scale)": {"weight_scale": np.ones((2, 1), np.float32), "pre_quant_scale": ONE},
    "sets convrot": {"weight_scale": ONE, "comfy_quant": mark(convrot=True)},
    "bias must have shape (4,)": {"weight_scale": ONE, "bias": ONE},
    "neither a matrix nor a stack": {"weight": CODES[0], "weight_scale": ONE},
}


@pytest.mark.parametrize("reason", SKIPPED)
def test_a_layer_whose_values_are_not_known_is_skipped_and_never_widened(load, reason):
    tensors = named("p.", **{"weight": CODES} | SKIPPED[reason])
    layers = load(tensors, config=blocks_of([2, 32], [3, 48], [2, 64]))
    assert reason in layers.skipped["p"]
    assert (list(layers), layers._dense_tensors()) == ([], layers.tensors._stored)


def test_a_rotation_counts_and_a_plain_mark_does_not(load):
    tensors = named("p.", weight=CODES, weight_scale=ONE, comfy_quant=mark())
    assert list(load(tensors)) == ["p"]
    assert "rotation" in load(tensors, config={"quantization_config": {"rotation_config": {"size": 32}}}).skipped["p"]


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_scale_that_is_not_finite_is_refused(load, bad):
    tensors = named("p.", weight=CODES, weight_scale=np.float32([1, 1, bad, 1]))
    tensors |= named("q.", weight=CODES, weight_scale=np.float32([[1], [bad]]))
    layers = load(tensors, config=blocks_of([2, 64]))
    with pytest.raises(ValueError, match=f"p.weight_scale to be finite, got {bad}"):
        layers["p"]
    with pytest.raises(ValueError, match=f"q.weight_scale to be finite, got {bad}"):
        layers._dense_tensors()["q.weight"].read()


def record(folder):
    return nvfp4.load(folder).config["quantization_config"]


def assert_same(got, wanted):
    assert (got.keys(), got.tensors.keys()) == (wanted.keys(), wanted.tensors.keys())
    for name, layer in wanted.items():
        assert type(got[name].weight) is type(layer.weight)
        np.testing.assert_array_equal(got[name].weight.codes, layer.weight.codes)
        if isinstance(layer.weight, nvfp4.FP8Tensor):
            np.testing.assert_array_equal(got[name].weight.global_scale, layer.weight.global_scale, strict=True)
            assert got[name].input_scale == layer.input_scale
        else:
            np.testing.assert_array_equal(got[name].weight.scales, layer.weight.scales)
            np.testing.assert_allclose(got[name].weight.global_scale, layer.weight.global_scale, rtol=2**-22)


@pytest.mark.parametrize("format", writer.FORMATS)
def test_a_mixed_model_is_saved(tmp_path, rng, format, device):
    samples = {"a": sample(rng, (20, 48)), "b": sample(rng, (20, 48), 20), "c": sample(rng, (20, 48))}
    mapping = {name: w.tensor().to(device) for name, w in samples.items()} | {"d": ones((4, 16)).tensor()}
    mapping["a"] = nvfp4.Linear(mapping["a"], input_scale=0.5)
    nvfp4.save(tmp_path, mapping, format=format)
    layers = nvfp4.load(tmp_path)
    assert [layer.input_scale for layer in layers.values()] == [0.5, None, None, None]
    for name, w in samples.items():
        np.testing.assert_array_equal(layers[name].weight.codes, w.codes)
        np.testing.assert_array_equal(np.float32(layers[name].weight.global_scale), w.global_scale, strict=True)

    shapes = [layers._stored[name].global_scale.shape for name in samples]
    if format == "modelopt":
        algorithms = [each["quant_algo"] for each in record(tmp_path)["quantized_layers"].values()]
        assert algorithms == ["FP8", *["FP8_PER_CHANNEL_PER_TOKEN"] * 2, "W4A16_NVFP4"]
        assert (record(tmp_path)["quant_algo"], shapes) == ("MIXED_PRECISION", [(), (20,), (20,)])
    else:
        groups = {each["weights"]["strategy"]: each["targets"] for each in record(tmp_path)["config_groups"].values()}
        assert groups == {"tensor": ["a"], "channel": ["b", "c"], "tensor_group": ["d"]}
        assert (record(tmp_path)["format"], shapes) == ("mixed-precision", [(1,), (20, 1), (20, 1)])


@pytest.mark.parametrize("input_scale", [None, 2])
@pytest.mark.parametrize("scales", [(), (3, 1), (3, 32)])
def test_a_stack_is_saved(tmp_path, rng, scales, input_scale):
    w, bias = sample(rng, (3, 32, 32), scales), rng.standard_normal((3, 32), np.float32)
    nvfp4.save(tmp_path, {"experts.up_proj": nvfp4.Linear(w.tensor(), bias=bias, input_scale=input_scale)})
    layer = nvfp4.load(tmp_path)["experts.up_proj"]
    assert_holds(layer, w)
    np.testing.assert_array_equal(layer.bias, bias)
    assert np.shape(layer.weight.global_scale) == scales
    assert layer.input_scale == input_scale


@pytest.mark.parametrize("format", writer.FORMATS)
@pytest.mark.parametrize(("name", "own"), [("qwen3.5", "modelopt"), ("qwen3.5-moe", "compressed-tensors")])
def test_a_producers_mixed_model_is_saved_as_it_described_it(tmp_path, fixtures, name, own, format):
    original = nvfp4.load(fixtures / "models" / name)
    assert {type(layer.weight) for layer in original.values()} == {nvfp4.Tensor, nvfp4.FP8Tensor}
    nvfp4.save(tmp_path, {**original, **original.tensors}, config=original.config, format=format)
    assert_same(nvfp4.load(tmp_path), original)
    if format == own:
        ours, theirs = record(tmp_path), original.config["quantization_config"]
        for key in "quant_algo", "quantized_layers", "format":
            assert ours.get(key) == theirs.get(key)
        for key, group in theirs["config_groups"].items():
            for kind in "weights", "input_activations":
                wanted = {
                    each: value for each, value in group[kind].items() if value is not None and each != "observer"
                }
                assert ours["config_groups"][key][kind] == wanted


def test_plain_transformers_reads_a_saved_mixed_model(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    toy, mapping = Toy(quantised="down_proj"), {}
    for name, values in toy.values.items():
        mapping[name] = values.tensor() if isinstance(values, Sample) else values
        if "self_attn" in name:
            tensors, toy.values[name] = fp8("", values, "row")
            mapping[name] = nvfp4.FP8Tensor(tensors[".weight"], tensors[".weight_scale"][:, 0].astype(np.float32))
    nvfp4.save(tmp_path, mapping, config=toy.config, format="compressed-tensors")
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16), random_ids(20)
    with torch.no_grad():
        got, wanted = model(torch.tensor([ids])).logits[0].float().numpy(), toy.logits(ids)
    assert np.linalg.norm(got - wanted) < 0.15 * np.linalg.norm(wanted)  # it rounds the FP8 layers' inputs to FP8


W8, OTHER = (nvfp4.FP8Tensor(CODES, scale) for scale in (1, 2))
REFUSED = {
    "q_proj is NVFP4 and k_proj is FP8": {"q_proj": ones((4, 64)).tensor(), "k_proj": W8},
    "one scale and an input scale and w3 is FP8 with a scale": {"w1": nvfp4.Linear(W8, input_scale=1), "w3": W8},
    "experts.0.w1 is FP8 .* experts.1.w2 is NVFP4": {"experts.0.w1": W8, "experts.1.w2": ones((4, 64)).tensor()},
    "gate_proj is quantised and up_proj is not": {"gate_proj": W8, "up_proj.weight": CODES.astype(BFLOAT16)},
    "weight_scale of p must be finite": {"p": nvfp4.FP8Tensor(CODES, np.float32([1, 1, np.nan, 1]))},
    "input_scale of p must be finite": {"p": nvfp4.Linear(W8, input_scale=np.inf)},
    "arrays of q are a quantised layer's": {"p": W8, "q.weight": CODES, "q.weight_scale": ONE},
    "arrays of q are quantised in a way": {"p": W8, "q.weight": CODES, "q.weight_scale": np.ones((2, 2), np.float32)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_engines_or_the_config_could_not_take_is_refused(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.save(tmp_path / "new", REFUSED[message], config={"model_type": "llama"})
    assert os.listdir(tmp_path) == []


def test_fused_fp8_layers_may_differ_in_their_scales(tmp_path):
    mapping = {"q_proj": nvfp4.Linear(W8, input_scale=1), "k_proj": nvfp4.Linear(OTHER, input_scale=1)}
    nvfp4.save(tmp_path, mapping, config={"model_type": "llama"})
    assert [layer.weight.global_scale for layer in nvfp4.load(tmp_path).values()] == [2, 1]
    assert (record(tmp_path)["quant_algo"], "group_size" in record(tmp_path)) == ("FP8", False)


@pytest.mark.parametrize("scale", [np.float32(0.25), np.full(1, 0.25, BFLOAT16)], ids=["float32", "bfloat16"])
def test_the_shards_of_a_table_share_its_scale(load, rng, scale):
    shards = {f"table.shard_{at}": rng.standard_normal((4, 16)).astype(E4M3) for at in range(3)}
    tensors = {f"{name}.weight": codes for name, codes in shards.items()} | {"table.weight_scale": scale}
    layers = load(tensors)
    assert (list(layers), layers.skipped, len(layers.tensors)) == (list(shards), {}, 0)
    for name, codes in shards.items():
        np.testing.assert_array_equal(layers[name].weight.dequantize(), codes.astype(np.float32) / 4)
    assert "further step" in load(tensors | {"table.weight_zero_point": scale}).skipped["table.shard_1"]
    assert not load(tensors | {"table.weight_scale": np.ones((4, 1), np.float32)})
