"""Checkpoints that the producers themselves wrote, against the values that they read back."""

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import Expected

from tests.helpers.products import FLOATS, assert_meets, poison, put, to_host

PRODUCERS = ("modelopt", "compressed-tensors", "torchao", "quark", "mlx", "comfyui/marked.safetensors", "gguf")


def layers_of(path, **options):
    """Each layer that has expected values, with them."""
    if path.name == "gguf":
        pytest.importorskip("gguf")
    layers = nvfp4.load(path, **options)
    with np.load((path if path.is_dir() else path.parent) / "expected.npz") as file:
        expected = {}
        for key in file:
            name, _, part = key.rpartition(".")
            expected.setdefault(name, {})[part] = file[key]
    assert set(layers) >= set(expected) or options
    return [(layers[name], expected[name]) for name in layers if name in expected]


def check_product(layer, x, device, weights, vectors, y):
    out = poison(*y.shape, device=device)
    layer.to(device)(x, out=out)
    weights, vectors = np.abs(weights.astype(np.float64)), np.abs(vectors.astype(np.float64))
    assert_meets(Expected(y, (2**-16 * vectors + 2**-36 * vectors.max(axis=1, keepdims=True)) @ weights.T), out)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_layers_dequantize_to_the_producers_values(fixtures, producer, device):
    for layer, expected in layers_of(fixtures / producer):
        out = poison(*expected["dequant"].shape, device=device)
        layer.to(device).weight.dequantize(out=out)
        ulps = 2 if producer in ("compressed-tensors", "gguf") else 0  # they round in another order
        assert not np.isnan(to_host(out)).any()
        np.testing.assert_array_max_ulp(to_host(out), expected["dequant"], ulps)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_layers_give_the_producers_products(fixtures, producer, dtype, device):
    for layer, expected in layers_of(fixtures / producer):
        for tokens in (slice(None), slice(0, 1)):  # one vector and several go to different kernels
            x = expected["x"][tokens]
            check_product(layer, put(x.astype(dtype), device), device, expected["dequant"], x, expected["y"][tokens])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("producer", ["modelopt", "compressed-tensors"])
def test_layers_give_the_producers_w4a4_products(fixtures, producer, dtype, device):
    for layer, expected in layers_of(fixtures / producer):
        for tokens in (slice(None), slice(0, 1)):
            x = nvfp4.quantize(put(expected["x"][tokens].astype(dtype), device), global_scale=layer.input_scale)
            check_product(layer, x, device, expected["dequant"], expected["x_a4"][tokens], expected["y_a4"][tokens])


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_quantize_gives_modelopts_bytes(fixtures, dtype, device):
    for layer, expected in layers_of(fixtures / "modelopt"):
        source = put(expected["source"].astype(dtype), device)
        ours = nvfp4.quantize(source, global_scale=layer.weight.global_scale).to("cpu")
        np.testing.assert_array_equal(ours.scales, layer.weight.scales)
        np.testing.assert_array_equal(ours.codes, layer.weight.codes)


@pytest.mark.parametrize(
    ("producer", "skipped"),
    [
        ("modelopt", {"lm_head", "model.embed_tokens"}),
        ("compressed-tensors", {"model.embed_tokens"}),
        ("torchao", set()),
    ],
)
def test_only_the_16_bit_layers_are_skipped(fixtures, producer, skipped):
    assert set(nvfp4.load(fixtures / producer / "model.safetensors").skipped) == skipped


def test_comfyuis_unmarked_file_needs_the_users_word(fixtures):
    path = fixtures / "comfyui" / "unmarked.safetensors"
    [reason] = nvfp4.load(path).skipped.values()
    assert "producer=" in reason
    [(layer, expected)] = layers_of(path, producer="comfyui")
    np.testing.assert_array_equal(layer.weight.dequantize(), expected["dequant"])


def test_autorounds_rotated_layers_are_all_skipped(fixtures):
    layers = nvfp4.load(fixtures / "auto-round-rotated")
    assert not layers
    assert sum("rotation" in reason for reason in layers.skipped.values()) == 14


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "count"), [("models/llama", 14), ("models/qwen3-moe", 32), ("quark", 14), ("modelopt", 7)]
)
def test_whole_models(fixtures, name, count):
    layers = nvfp4.load(fixtures / name)
    assert len(list(layers.values())) == count
    assert layers.tensors["model.norm.weight"].shape == (layers.config["hidden_size"],)
    assert all(name.endswith(".weight") for name in layers.tensors)
