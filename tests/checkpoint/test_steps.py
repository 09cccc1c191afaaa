"""A step that changes a layer's product is a reason to skip it, wherever it is recorded."""

import json

import numpy as np
import pytest

from tests.helpers.checkpoint_files import compressed_tensors, modelopt
from tests.helpers.products import ones

ALL = ["lm_head", "mlp.down", "mlp.up"]
W = ones((4, 64))
LAYERS = compressed_tensors("lm_head", W) | compressed_tensors("mlp.down", W) | modelopt("mlp.up", W)


def transform(**use):
    return {"transform_config": {"config_groups": {"R4": {"type": "hadamard", "apply": [use]}}}}


def assert_keeps(layers, kept):
    assert list(layers) == kept
    assert ["rotation" in reason for reason in layers.skipped.values()] == [True] * (len(ALL) - len(kept))


@pytest.mark.parametrize(
    ("record", "kept"),
    [
        (transform(location="input", targets=["re:.*down$"]), ["lm_head", "mlp.up"]),
        (transform(location="input", targets="mlp.up"), ["lm_head", "mlp.down"]),
        (transform(location="output", targets=["Linear"], ignore=["lm_head"]), ["lm_head"]),
        (transform(location="somewhere new", targets=["lm_head"]), ["mlp.down", "mlp.up"]),
        (transform(location="input", targets=["re:model.*down$"]), []),
        (transform(location="input", targets=["lm_head", "LlamaMLP"]), []),
        (transform(location="input", targets=["re:("]), []),
        ({"transform_config": [1]}, []),
        (transform(location="weight_input", targets=["Linear"]), ALL),
        (transform(location="k_cache", targets=["LlamaAttention"]), ALL),
        ({"transform_config": {}, "rotation_config": None}, ALL),
        ({"rotation_config": {"algorithm": "hadamard"}}, []),
        ({"extra_config": {"mlp.up": {"hadamard_group_size": 32}}}, []),
        ({"quantized_layers": {"transformer": {"bits": 4}, "mlp.rotation_head": {"bits": 4}}}, ALL),
        ({"algo_config": [{"name": "rotation", "r4": True}]}, []),
        ({"algo_config": [{"name": "rotation", "r4": False, "online_r1_rotation": True}]}, []),
        ({"algo_config": [{"name": "gptq"}, {"name": "rotation", "r1": True, "r4": False, "rotation_size": 32}]}, ALL),
    ],
)
def test_which_layers_a_record_rules_out(load, record, kept):
    assert_keeps(load(LAYERS, config={"quantization_config": record}), kept)


RECORD = transform(location="input", targets=["re:.*down$"])


@pytest.mark.parametrize(
    "place",
    [
        {"config": {"text_config": {"quantization_config": RECORD}}},
        {"config": {"thinker_config": {"text_config": {"compression_config": RECORD}}}},
        {"config": {"compression_config": RECORD, "quantization_config": {}}},
        {"config": RECORD, "config_name": "quantization_config.json"},
        {"config": {"quantization_config": RECORD}, "config_name": "CONFIG.JSON"},
        {"metadata": {"quantization_config": json.dumps(RECORD)}},
    ],
)
def test_wherever_it_is_recorded_and_whoever_the_user_names(load, place):
    assert_keeps(load(LAYERS, producer="modelopt", **place), ["lm_head", "mlp.up"])


@pytest.mark.parametrize("name", ["mlp.input_rotation", "mlp.rotation.weight"])
def test_a_rotation_that_a_module_keeps_for_its_layers(load, name):
    layers = load(LAYERS | {name: np.ones(64, np.float32), "rotary_emb.inv_freq": np.ones(4, np.float32)})
    assert_keeps(layers, ["lm_head"])


def test_a_config_that_cannot_be_read_may_hide_one(load, tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON.*producer="):
        load(LAYERS)
    assert list(load(LAYERS, producer="modelopt")) == ALL
