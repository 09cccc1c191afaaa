"""Checkpoints that the producers themselves wrote, against the values that they read back."""

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference import Expected

from tests.helpers.products import FLOATS, assert_meets, put, to_host

PRODUCERS = ("modelopt", "compressed-tensors", "torchao")


def layers_of(folder):
    """Each layer, with what is expected of it."""
    layers = nvfp4.load(folder)
    with np.load(folder / "expected.npz") as file:
        expected = {}
        for key in file:
            name, _, part = key.rpartition(".")
            expected.setdefault(name, {})[part] = file[key]
    assert set(layers) == set(expected)
    return [(layers[name], expected[name]) for name in layers]


def check_product(layer, x, device, weights, vectors, y):
    out = put(np.full(y.shape, np.nan, np.float32), device)
    layer.to(device)(x, out=out)
    weights, vectors = np.abs(weights.astype(np.float64)), np.abs(vectors.astype(np.float64))
    assert_meets(Expected(y, (2**-16 * vectors + 2**-36 * vectors.max(axis=1, keepdims=True)) @ weights.T), out)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_layers_dequantize_to_the_producers_values(fixtures, producer, device):
    for layer, expected in layers_of(fixtures / producer):
        out = put(np.full(expected["dequant"].shape, np.nan, np.float32), device)
        layer.to(device).weight.dequantize(out=out)
        ulps = 2 if producer == "compressed-tensors" else 0  # it divides where we multiply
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


@pytest.mark.parametrize("path", ["gguf", "gguf/model.gguf"])
def test_gguf_is_refused_by_name(fixtures, path):
    with pytest.raises(ValueError, match=r"model\.gguf is a GGUF file"):
        nvfp4.load(fixtures / path)
