"""What the small files of a name on the hub rule out is refused before any weight is fetched."""

import json
import logging
import re
import warnings

import numpy as np
import pytest

import nvfp4
from nvfp4._checkpoint.methods import reason_not_to_fetch, recorded_formats
from nvfp4._checkpoint.records import read_record_files
from nvfp4._tools.cli import main
from nvfp4.llm import Model, _weights

from tests.helpers.checkpoint_files import save_shards
from tests.helpers.hub import NAME
from tests.helpers.models import HYBRID_MOE, MOE, MixedToy, Toy
from tests.helpers.vocabularies import byte_tokenizer

TORCH = "nvfp4.torch.from_pretrained"


def publish(hub, settings, **generation):
    toy = Toy("nothing")
    toy.config |= settings
    return toy.save(hub.folder, **generation)


def fetched_weights(hub):
    return {name for name in hub.fetched if name.endswith((".safetensors", ".gguf"))}


def refusal(hub, load=Model, **options):
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        load(NAME, **options)
    assert not fetched_weights(hub)
    return str(caught.value)


def command_refusal(hub, capsys, *arguments):
    assert main(list(map(str, arguments))) == 1
    assert not fetched_weights(hub)
    return capsys.readouterr().err


def recording(**record):
    return {"quantization_config": record}


def compressed(*groups):
    groups = {f"group_{at}": {"targets": [target], "weights": weights} for at, (target, weights) in enumerate(groups)}
    return recording(quant_method="compressed-tensors", config_groups=groups)


FP4, INT4 = {"type": "float", "num_bits": 4, "group_size": 16}, {"type": "int", "num_bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("settings", "message", "names_torch"),
    [
        ({"model_type": "gemma2"}, "model_type to 'gemma2'", True),
        ({"model_type": "gpt2"}, "model_type to 'gpt2'", False),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'", True),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type to 'longrope'", True),
        ({"head_dim": 1024}, "up to 512, got 1024", True),
        (MOE | {"num_experts": 2048}, "at most 1,024", True),
        (HYBRID_MOE | {"output_gate_type": "sigmoid"}, "output_gate_type", True),
        # These are read only as the blocks are built.
        ({"intermediate_size": "large"}, "intermediate_size in config.json must be", False),
        (MOE | {"num_experts_per_tok": 7}, "got 7 of 6", False),
        ({"vocab_size": 0}, "vocab_size in config.json must be", False),
        ({"eos_token_id": 999}, "in the vocabulary of 211", False),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_setting_is_refused_as_it_is_in_a_folder(hub, settings, message, names_torch):
    folder, error = publish(hub, settings), refusal(hub)
    assert (message in error, TORCH in error) == (True, names_torch)
    with pytest.raises(ValueError, match=f"^{re.escape(error)}$"):
        Model(folder)


def test_a_setting_for_generation(hub):
    publish(hub, {}, num_beams=4)
    assert "num_beams to 4" in refusal(hub)


def test_only_a_model_that_may_be_in_16_bits_is_sent_to_quantize_first(hub):
    publish(hub, {"model_type": "gemma2"} | compressed(("Linear", FP4)))
    assert refusal(hub).endswith(TORCH)
    with pytest.raises(ValueError, match=f"{TORCH}, after `nvfp4 quantize`"):
        Model(publish(hub, {"model_type": "gemma2"}))


UNREADABLE = {
    "awq": recording(quant_method="awq"),
    "bitsandbytes": {"text_config": recording(quant_method="bitsandbytes")},
    "mxfp4": recording(quant_method="mxfp4"),
    "int4": compressed(("re:.*mlp.*", FP4), ("re:.*attn.*", INT4)),
    "MXFP4": compressed(("Linear", FP4 | {"group_size": 32})),
    "W4A8_AWQ": recording(quant_method="modelopt", quant_algo="W4A8_AWQ"),
    "MXFP8": recording(quant_algo="MIXED_PRECISION", quantized_layers={"model.layers.0.o": {"quant_algo": "MXFP8"}}),
    "uint4": recording(quant_method="quark", global_quant_config={"weight": {"dtype": "uint4"}}),
    "int3": recording(quant_method="auto-round", data_type="int", bits=3),
    "Int4WeightOnlyConfig": recording(
        quant_method="torchao", quant_type={"default": {"_type": "Int4WeightOnlyConfig"}}
    ),
    "affine": {"quantization": {"bits": 4, "group_size": 64, "mode": "affine"}},
    "records a rotation": recording(quant_method="auto-round", rotation_config={"block_size": 32}),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_weights_that_nothing_here_reads(hub, cause):
    publish(hub, {"model_type": "gemma2"} | UNREADABLE[cause])
    error = refusal(hub)
    assert (cause in error, TORCH in error) == (True, False)


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json"])
def test_a_record_in_a_file_of_its_own(hub, name):
    record = {"quantization": {"quant_algo": "INT4_AWQ"}} if name.startswith("hf") else {"bits": 4, "group_size": 128}
    (publish(hub, {}) / name).write_text(json.dumps(record))
    assert f"{name} gives its weights as int4".lower() in refusal(hub).lower()


@pytest.mark.parametrize("has_config", [True, False])
def test_a_repository_of_gguf_files(hub, has_config):
    (publish(hub, {}) / "model.safetensors").rename(hub.folder / "model-Q4_K_M.gguf")
    if not has_config:
        (hub.folder / "config.json").unlink()
    assert ("holds no .safetensors file" if has_config else "has no config.json") in refusal(hub)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        recording(quant_method="a new one"),
        compressed(("Linear", FP4), ("re:.*visual.*", INT4), ("re:mtp.*", INT4)),
        recording(quant_method="compressed-tensors", config_groups=[1]),
    ],
    ids=["none", "unknown", "of optional parts", "malformed"],
)
def test_a_model_that_runs_is_fetched_and_warns_once(hub, settings):
    folder = publish(hub, settings, an_unknown_setting=1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        logits = Model(NAME, device="cpu").logits([1, 2])
    assert (fetched_weights(hub), sum("ignored" in str(each.message) for each in caught)) == ({"model.safetensors"}, 1)
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_array_equal(logits, Model(folder, device="cpu").logits([1, 2]))


def test_the_records_of_real_producers_rule_nothing_out(fixtures):
    folders = [fixtures / name for name in ("modelopt", "compressed-tensors", "quark", "mlx")]
    for folder in *folders, *fixtures.glob("models/*"), *fixtures.glob("configs/nvidia*"):
        records = read_record_files(folder, forgiving=False)
        assert (reason_not_to_fetch(records), "NVFP4" in recorded_formats(records)) == (None, True), folder


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (compressed(("Linear", FP4)), [], "quantised already"),
        (UNREADABLE["awq"], [], "quantised already"),
        (UNREADABLE["records a rotation"], [], "records a rotation"),
        ({"model_type": "gpt2"}, [], "transposed"),
        ({"model_type": "gemma2"}, ["--method", "moments"], "cannot be calibrated"),
        ({}, ["--text", __file__], "needs a tokenizer"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_quantize(hub, settings, options, message, tmp_path, capsys):
    publish(hub, settings)
    assert message in command_refusal(hub, capsys, "quantize", NAME, tmp_path / "target", *options)


def test_quantize_fetches_a_model_in_fp8(hub, tmp_path):
    MixedToy({"_proj": "inv"}).save(hub.folder)
    assert not main(["quantize", NAME, str(tmp_path / "target"), "--method", "least-squares"])
    assert len(nvfp4.load(tmp_path / "target")) == 14


@pytest.mark.parametrize(
    ("other", "message"), [({"hidden_act": "gelu"}, "hidden_act"), ({"vocab_size": 300}, "different vocabularies")]
)
def test_compare_checks_both_models_first(hub, other, message, tmp_path, capsys):
    publish(hub, {})
    assert message in command_refusal(hub, capsys, "compare", NAME, Toy(**other).save(tmp_path / "other"))


def test_generate(hub, capsys):
    publish(hub, {})
    assert "no tokenizer" in command_refusal(hub, capsys, "generate", NAME, "Hello")


def test_a_load_says_what_it_is_doing(hub, caplog, monkeypatch):
    monkeypatch.setattr(_weights, "_SECONDS_BETWEEN_LINES", 0)
    publish(hub, {})
    with caplog.at_level(logging.INFO, "nvfp4"):
        Model(NAME, device="cpu")
    lines = [each.getMessage() for each in caplog.records if each.name == "nvfp4.loading"]
    assert [each.split()[0] for each in lines[:3]] == ["fetching", "quantising", "reading"]
    assert lines[-1] == "reading the weights: 100%"


def test_generate_names_torch(hub, capsys):
    byte_tokenizer(publish(hub, {"model_type": "gemma2"}))
    assert TORCH in command_refusal(hub, capsys, "generate", NAME, "Hello")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (UNREADABLE["awq"], "awq"),
        ({"model_type": "unheard_of"} | compressed(("Linear", FP4)), "unheard_of"),
        ({}, "has no NVFP4 or FP8 layer"),
    ],
    ids=["method", "family", "16 bits"],
)
def test_from_pretrained(hub, settings, message):
    pytest.importorskip("transformers")
    from nvfp4.torch import from_pretrained

    (publish(hub, settings) / "model.safetensors").unlink()
    save_shards(hub.folder, Toy("nothing").values)
    assert message in refusal(hub, from_pretrained)


def test_from_pretrained_fetches_a_model_that_only_its_tensors_show_to_be_quantised(hub):
    pytest.importorskip("transformers")
    from nvfp4.torch import Linear, from_pretrained

    Toy().save(hub.folder, "torchao")
    assert isinstance(from_pretrained(NAME).model.layers[0].mlp.up_proj, Linear)
