"""The decoder on checkpoints that have FP8 layers."""

import numpy as np
import pytest

from nvfp4._core.formats import FP8
from nvfp4.llm import Model
from nvfp4.llm._weights import Checkpoint

from tests.helpers.models import MOE, MixedToy, assert_runs_as, random_ids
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
    checkpoint = Checkpoint(toy.save(tmp_path), "cpu")
    for layer in toy.kinds:
        exact = toy.values[f"{layer}.weight"]
        assert checkpoint.take(layer, exact.shape).format is (BFLOAT16 if layer in toy.widened else FP8)
        if layer in toy.widened:
            toy.values[f"{layer}.weight"] = exact.astype(np.float32).astype(BFLOAT16)
    assert_runs_as(Model(tmp_path, device=decoder_device, context=256), toy.logits, random_ids(70), count=80)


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
