"""The text model inside a multimodal wrapper, as transformers writes and runs one."""

import json
import re

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.cli import main
from nvfp4.llm import Model
from nvfp4.llm._families.wrappers import WRAPPERS
from nvfp4.llm._weights import Checkpoint

from tests.helpers import checkpoint_files as files
from tests.helpers.families import GEMMA4, QWEN4, QWEN4_MOE
from tests.helpers.models import (
    BASE,
    HYBRID,
    HYBRID_MOE,
    MOE,
    Toy,
    assert_runs_as,
    dequantized,
    random_ids,
    stack_experts,
)
from tests.helpers.vocabularies import byte_tokenizer

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1}
TOWER |= {"num_heads": 2, "embed_dim": 16, "out_hidden_size": 128, "head_dim": 8, "deepstack_visual_indexes": []}
BY_AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}
TEXTS = {"qwen3_5": HYBRID, "qwen3_5_moe": HYBRID_MOE, "qwen3_vl_moe": MOE | BY_AXES}
TEXTS |= dict.fromkeys(("gemma4", "gemma4_unified"), GEMMA4)
# No token here has more positions than the index's budget.
INDEX = {"indexer_kv_heads": 1, "indexer_budget": 256, "indexer_compress_ratio": 4}
TEXTS |= {"qwen4": QWEN4 | INDEX} | dict.fromkeys(("qwen4_moe", "qwen4_exp"), QWEN4_MOE | INDEX)
TEXTS |= dict.fromkeys(("qwen3_vl", "qwen2_vl", "qwen2_5_vl"), BY_AXES)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_text_model_gives_the_wrappers_logits(name, tmp_path, monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers", minversion="5.17")
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    text = BASE | TEXTS.get(name, {}) | {"model_type": WRAPPERS[name].family, "hidden_size": 128}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name, text_config=json.loads(json.dumps(text)), vision_config={**TOWER})
    torch.manual_seed(0)
    wrapper = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in wrapper.parameters():
        parameter.data += torch.randn(parameter.shape) * 0.1
    wrapper.save_pretrained(tmp_path / "source")
    assert main(["quantize", str(tmp_path / "source"), str(tmp_path / "target")]) == 0

    dense = dequantized(nvfp4.load(tmp_path / "target"))
    files.save(tmp_path / "source" / "model.safetensors", stack_experts(dense), {"format": "pt"})
    twin, missing = type(wrapper).from_pretrained(tmp_path / "source", output_loading_info=True)
    assert not missing["missing_keys"]

    def reference(ids):
        with torch.no_grad():
            return twin(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()

    taken, take = [], Checkpoint.take
    monkeypatch.setattr(Checkpoint, "take", lambda self, name, shape: taken.append(name) or take(self, name, shape))
    assert_runs_as(Model(tmp_path / "target", device="cpu"), reference, random_ids(30), count=4)
    assert not [each for each in taken if re.search("vis|proj[e]|connector", each)]


def wrapped(toy, prefix="model.language_model.", head="lm_head.", **outer):
    renamed = {re.sub(r"^model\.", prefix, name).replace("lm_head.", head): w for name, w in toy.values.items()}
    toy.values, toy.config = renamed, {"model_type": "mistral3", "text_config": toy.config, **outer}
    return toy


@pytest.mark.parametrize(
    ("prefix", "head"),
    [
        ("model.language_model.", "lm_head."),
        ("language_model.model.", "language_model.lm_head."),
        ("model.", "lm_head."),
    ],
)
def test_each_way_of_naming_the_text_models_tensors(prefix, head, tmp_path):
    toy, ids = Toy(model_type="mistral"), random_ids(9)
    wanted = Model(toy.save(tmp_path / "alone"), device="cpu").logits(ids)
    np.testing.assert_array_equal(Model(wrapped(toy, prefix, head).save(tmp_path), device="cpu").logits(ids), wanted)


def test_qwens_first_configs_which_have_no_text_config(tmp_path):
    toy, ids = Toy(model_type="qwen2", rope_theta=500.0, rms_norm_eps=1e-4), random_ids(9)
    wanted = Model(toy.save(tmp_path / "alone"), device="cpu").logits(ids)
    toy.config |= {"model_type": "qwen2_5_vl", "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    np.testing.assert_array_equal(Model(toy.save(tmp_path), device="cpu").logits(ids), wanted)


def test_the_text_configs_stop_id_counts(tmp_path):
    toy = Toy(model_type="mistral")
    first = next(Model(toy.save(tmp_path / "alone"), device="cpu").generate([1])).id
    toy.config["eos_token_id"] = first
    answer = Model(wrapped(toy).save(tmp_path), device="cpu").generate([1])
    assert (list(answer), answer.finish_reason) == ([], "stop")


@pytest.mark.parametrize(
    ("text", "outer", "message"),
    [
        ({"model_type": "ministral3"}, {}, "text_config of config.json sets model_type to 'ministral3'"),
        ({"hidden_act": "gelu"}, {}, "text_config of config.json sets hidden_act"),
        ({"num_hidden_layers": 1}, {}, "has model.language_model.layers.1"),
        ({}, {"model_type": "mllama"}, "model_type to 'mllama'"),
        ({}, {"architectures": ["Mistral3ForSequenceClassification"]}, "Mistral3ForSequenceClassification"),
        ({}, {"text_config": 3}, "text_config of config.json must be a JSON object"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_wrapper_is_refused_by_name(text, outer, message, tmp_path, unread):
    toy = Toy(model_type="mistral")
    toy.config |= text
    with pytest.raises(ValueError, match=re.escape(message)):
        Model(wrapped(toy, **outer).save(tmp_path))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"content": [{"type": "text", "text": "What is it?"}, {"type": "image"}]}, "image"),
        ({"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, "image_url"),
        ({"content": [{"video": "film.mp4"}]}, "video"),
        ({"content": [{"type": "input_audio"}]}, "input_audio"),
        ({"content": "What is it?", "images": ["photo.png"]}, "images"),
    ],
)
def test_a_message_with_an_image_is_refused_by_name(fields, name, tmp_path):
    byte_tokenizer(folder := Toy(vocab_size=258).save(tmp_path), chat_template="{{ messages[0].content[0].text }}")
    model = Model(folder, device="cpu")
    with pytest.raises(ValueError, match=f"has '{name}', and nvfp4.llm takes only text"):
        model.generate([{"role": "user", **fields}])
    text = {"role": "user", "content": [{"type": "text", "text": "image"}], "audio": None, "images": []}
    assert model.decode(model.encode([text])) == "image"
