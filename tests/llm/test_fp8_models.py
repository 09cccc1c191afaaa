"""The decoder on checkpoints that have FP8 layers."""

import numpy as np
import pytest

import nvfp4
from nvfp4._checkpoint import encode
from nvfp4._core.formats import FP8, NVFP4
from nvfp4._tools.cli import main
from nvfp4.llm import Model, _weights
from nvfp4.llm._program import Linear
from nvfp4.llm._weights import Checkpoint

from tests.helpers.memory import traced_memory
from tests.helpers.models import (
    HYBRID,
    HYBRID_MOE,
    MOE,
    MixedToy,
    Toy,
    assert_logits,
    assert_runs_as,
    dequantized,
    random_ids,
    transformers_logits,
)
from tests.helpers.products import BFLOAT16

MIXED_ATTENTION = {r"0\.self_attn\.k": "tensor", r"0\.self_attn\.v": "inv", r"1\.self_attn\.[qv]": "row"}
MIXED_ATTENTION |= {"self_attn": "tensor", "lm_head": "row"}
MODELS = {
    "llama": {
        "kinds": MIXED_ATTENTION | {"up_proj": "row", "down_proj": "block"},
        "quantised": r"0\.self_attn\.q_proj\.w|gate_proj|1\.mlp",
        "attention_bias": True,
    },
    "experts by row and by tensor": MOE
    | {"kinds": MIXED_ATTENTION | {r"experts\.[0-2]": "row", "experts": "tensor"}, "quantised": r"1\.mlp\.experts"},
    "experts by block": MOE
    | {"kinds": MIXED_ATTENTION | {"experts": "inv", r"gate\.": "row"}, "quantised": r"1\.mlp\.experts"},
    "wholly by tensor, with a tied head": {"kinds": {"_proj|embed": "tensor"}, "tie_word_embeddings": True},
    "wholly by block": {"kinds": {"_proj": "4 axes"}},
    "K of 168": {"kinds": {"_proj": "row"}, "intermediate_size": 168},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_transformers_logits(name, decoder_device, tmp_path):
    toy = MixedToy(**MODELS[name])
    quantize = name != "wholly by block"  # which alone would be quantised by default
    checkpoint = Checkpoint(toy.save(tmp_path), "cpu", quantize=quantize)
    for layer in toy.kinds:
        exact = toy.values[f"{layer}.weight"]
        assert checkpoint.take(layer, exact.shape).format is (BFLOAT16 if layer in toy.widened else FP8)
        if layer in toy.widened:
            toy.values[f"{layer}.weight"] = exact.astype(np.float32).astype(BFLOAT16)
    model = Model(tmp_path, device=decoder_device, context=256, quantize=quantize)
    assert_runs_as(model, toy.logits, random_ids(70), count=80)


def formats_of_layers(model):
    return {each.w.format for each in model._runner._program.body if isinstance(each, Linear) and each.w.shape[-2] > 16}


BY_BLOCK = {
    "Qwen's": {"kinds": {r"_proj(_qkv|_z)?\.": "inv"}, **HYBRID},
    "Qwen's with experts": {"kinds": {r"_proj(_qkv|_z)?\.": "inv"}, **HYBRID_MOE},
    "llm-compressor's": {"kinds": {"_proj": "block"}, "attention_bias": True},
    "ModelOpt's": {"kinds": {"_proj": "4 axes"}},
    "a few layers by row or in 16 bits": {"kinds": {"o_proj": "row", "mlp|q_proj": "inv"}},
}


@pytest.mark.parametrize("name", BY_BLOCK)
def test_a_model_with_block_scales_is_quantised_as_its_dense_values_would_be(name, device, tmp_path):
    toy, ids = MixedToy(**BY_BLOCK[name]), random_ids(40)
    dense = Toy.write(toy, tmp_path / "dense", {key: values.astype(np.float32) for key, values in toy.values.items()})
    assert main(["quantize", str(dense), str(tmp_path / "rounded"), "--method", "least-squares"]) == 0
    model = Model(toy.save(tmp_path / "fp8"), device=device)
    assert formats_of_layers(model) == {NVFP4}
    assert_logits(model, ids, transformers_logits(toy.config, dequantized(nvfp4.load(tmp_path / "rounded")), ids))
    assert BFLOAT16 in formats_of_layers(Model(tmp_path / "fp8", device=device, quantize=False))


def test_a_head_by_row_stays_in_fp8_when_the_blocks_are_quantised(tmp_path):
    model = Model(MixedToy({"_proj": "inv", "lm_head": "row"}).save(tmp_path), device="cpu")
    assert (formats_of_layers(model), model._runner._program.head[-1].w.format) == ({NVFP4}, FP8)


def test_a_model_that_is_mostly_by_row_runs_as_it_is(tmp_path):
    model = Model(MixedToy({"o_proj": "inv", "_proj": "row"}).save(tmp_path), device="cpu")
    assert formats_of_layers(model) == {FP8, BFLOAT16}


def test_no_layer_is_held_widened_while_it_is_quantised(tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "_PIECE_VALUES", 1 << 14)
    monkeypatch.setattr(_weights, "_READERS", 1)
    toy = MixedToy({"_proj": "inv"}, hidden_size=256, intermediate_size=2048)
    folder, values = toy.save(tmp_path), sum(toy.values[f"{name}.weight"].size for name in toy.kinds)
    with traced_memory() as traced:
        Model(folder, device="cpu")
    assert traced.peak < 1.5 * values  # bytes, where bfloat16 alone would take 2 for each value


@pytest.mark.parametrize(
    ("kind", "scale", "message"),
    [
        ("tensor", np.float32("nan"), "up_proj.weight_scale to be finite"),
        ("block", np.full((3, 3), np.inf, np.float32), "up_proj.weight_scale to be finite"),
        ("block", np.ones((2, 1), np.float32), "up_proj of .* cannot be used: .* no block size"),
        ("block", np.ones((160, 3), np.uint8), "up_proj of .* cannot be used: it is MXFP8"),
    ],
)
def test_a_bad_scale_is_refused(kind, scale, message, tmp_path):
    toy = MixedToy({"_proj": kind})
    toy.fp8["model.layers.1.mlp.up_proj.weight_scale"] = scale
    with pytest.raises(ValueError, match=message):
        Model(toy.save(tmp_path), device="cpu")
