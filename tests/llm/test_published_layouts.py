"""The ways in which published checkpoints differ from what `save_pretrained` writes. The files are written directly."""

import json
import re

import numpy as np
import pytest

import nvfp4
from nvfp4._checkpoint import encode
from nvfp4._core.formats import NVFP4
from nvfp4._tools.cli import main
from nvfp4.llm import Model, _weights
from nvfp4.llm._program import Linear

from tests.helpers import checkpoint_files as files
from tests.helpers.answers import ids_of
from tests.helpers.models import (
    HYBRID_MOE,
    MOE,
    MixedToy,
    Toy,
    assert_logits,
    dequantized,
    random_ids,
    stack_experts,
    transformers_logits,
    with_mtp,
    with_stacks,
)
from tests.helpers.products import BFLOAT16

IDS = random_ids(40)
# The width is 96, so with 48 the stack of gate and up is square, and with 96 that of down is.
INNERS = [32, 48, 96]


def logits(folder, device="cpu", **options):
    return Model(folder, device=device, **options).logits(IDS)


def formats_of_experts(model):
    return {each.w.format for each in model._runner._program.body if isinstance(each, Linear) and each.experts}


@pytest.mark.parametrize("transposed", [False, True], ids=["in rows", "transposed"])
@pytest.mark.parametrize("inner", INNERS)
def test_16_bit_stacks_run_as_they_are(inner, transposed, device, tmp_path):
    toy = Toy("nothing", **MOE | {"moe_intermediate_size": inner})
    model = Model(toy.write(tmp_path, with_stacks(toy.values, transposed=transposed)), device=device, quantize=False)
    assert formats_of_experts(model) == {BFLOAT16}
    assert_logits(model, IDS, toy.logits(IDS))


@pytest.mark.parametrize("transposed", [False, True], ids=["in rows", "transposed"])
@pytest.mark.parametrize("inner", INNERS)
def test_16_bit_stacks_are_quantised_as_the_command_would(inner, transposed, device, tmp_path):
    toy = Toy("nothing", **MOE | {"moe_intermediate_size": inner})
    source = toy.write(tmp_path / "source", with_stacks(toy.values, transposed=transposed))
    assert main(["quantize", str(source), str(tmp_path / "target"), "--method", "least-squares"]) == 0
    rounded = dequantized(nvfp4.load(tmp_path / "target"))
    rounded = {name: values.swapaxes(1, 2) if values.ndim == 3 else values for name, values in rounded.items()}
    for name, values in stack_experts(dict(toy.values)).items():
        error = stack_experts(dict(rounded))[name].astype(np.float32) - values.astype(np.float32)
        assert np.linalg.norm(error) < 0.1 * np.linalg.norm(values.astype(np.float32))
    model = Model(source, device=device)
    assert formats_of_experts(model) == {NVFP4}
    assert_logits(model, IDS, transformers_logits(toy.config, rounded, IDS))


def test_each_value_of_a_transposed_stack_is_quantised_once(tmp_path, monkeypatch):
    toy, counts = Toy("nothing", **MOE), []
    monkeypatch.setattr(
        _weights,
        "encode",
        lambda job, *args, **options: counts.append(np.prod(job.shape)) or encode.encode(job, *args, **options),
    )
    Model(toy.write(tmp_path, with_stacks(toy.values, transposed=True)), device="cpu")
    assert sum(counts) == sum(values.size for name, values in toy.values.items() if "_proj" in name)


@pytest.mark.parametrize("quantize", [True, False])
def test_qwen3_6_as_it_is_published(quantize, device, tmp_path):
    """It is in a wrapper and in shards, and the experts of its MTP head are stacked too."""
    toy = with_mtp(Toy("nothing", **HYBRID_MOE, mtp_num_hidden_layers=1))
    apart, published = toy.save(tmp_path / "apart"), tmp_path / "published"
    tensors = {re.sub(r"^model\.", "model.language_model.", name): w for name, w in with_stacks(toy.values).items()}
    published.mkdir()
    files.save_shards(published, tensors | {"model.visual.blocks.0.attn.qkv.weight": np.ones((48, 16), BFLOAT16)})
    config = {"model_type": "qwen3_5_moe", "text_config": toy.config, "vision_config": {}}
    (published / "config.json").write_text(json.dumps(config))

    models = [Model(folder, device=device, quantize=quantize, drafts=2) for folder in (published, apart)]
    assert formats_of_experts(models[0]) == {NVFP4 if quantize else BFLOAT16}
    assert models[0]._runner._program.mtp
    assert_logits(models[0], IDS, models[1].logits(IDS))
    answers = [model.generate([1], max_tokens=40, temperature=1, seed=0) for model in models]
    ours, theirs = ((ids_of(answer), answer.steps) for answer in answers)
    assert ours[1] < len(ours[0]) == 40
    assert ours == theirs or device != "cpu"


@pytest.mark.parametrize("transposed", [False, True], ids=["in rows", "transposed"])
@pytest.mark.parametrize("kind", ["row", "inv"])
def test_stacks_in_fp8(kind, transposed, device, tmp_path):
    """The stack of gate and up is square."""
    toy = MixedToy({"experts": kind}, **MOE | {"hidden_size": 128, "moe_intermediate_size": 64})
    for name in toy.widened:
        toy.values[f"{name}.weight"] = toy.values[f"{name}.weight"].astype(np.float32).astype(BFLOAT16)
    toy.fp8, toy.BLOCK = with_stacks(toy.fp8, transposed=transposed), toy.BLOCK[:: -1 if transposed else 1]
    toy.write(tmp_path, {name: values for name, values in toy.values.items() if "experts" not in name})
    assert_logits(Model(tmp_path, device=device, quantize=False), IDS, toy.logits(IDS))


@pytest.mark.parametrize("quantize", [True, False])
def test_stacks_whose_names_end_in_weight(quantize, tmp_path):
    toy = Toy("nothing", **MOE)
    tensors = {re.sub(r"_proj$", "_proj.weight", name): values for name, values in with_stacks(toy.values).items()}
    got = logits(toy.write(tmp_path / "stacked", tensors), quantize=quantize)
    np.testing.assert_allclose(got, logits(toy.save(tmp_path / "apart"), quantize=quantize), atol=1e-4)


@pytest.mark.parametrize("quantize", [True, False])
def test_square_stacks_whose_layout_nothing_shows_are_refused(quantize, tmp_path, unread):
    toy = Toy("nothing", **MOE | {"moe_intermediate_size": 96})
    tensors = with_stacks(toy.values, transposed=True)
    for name in [name for name in tensors if name.endswith("gate_up_proj")]:
        halves = np.split(tensors.pop(name), 2, axis=2)
        tensors |= {name.replace("gate_up", leaf): half for leaf, half in zip(("gate", "up"), halves, strict=True)}
    with pytest.raises(ValueError, match=r"experts\.gate_proj of .* square, and nothing shows whether"):
        Model(toy.write(tmp_path, tensors), quantize=quantize)


@pytest.mark.parametrize(
    ("prefix", "head"),
    [
        ("", "lm_head."),
        ("language_model.", "lm_head."),
        ("language_model.model.", "lm_head."),
        ("model.language_model.model.", "model.language_model.lm_head."),
        ("model.language_model.language_model.language_model.", "lm_head."),
        ("model.", "model.lm_head."),
    ],
)
def test_other_prefixes(prefix, head, tmp_path):
    """The config says that the head is tied, so one that was not found would go unnoticed."""
    toy = Toy("nothing")
    wanted = logits(toy.save(tmp_path / "usual"))
    toy.config["tie_word_embeddings"] = True
    tensors = {re.sub(r"^model\.", prefix, name).replace("lm_head.", head): w for name, w in toy.values.items()}
    np.testing.assert_array_equal(logits(toy.write(tmp_path, tensors)), wanted)


@pytest.mark.parametrize("names", [["lm_head"], ["lm_head", "model.embed_tokens"]], ids=["as the head", "twice"])
def test_tied_weights_under_either_name(names, tmp_path):
    toy = Toy(tie_word_embeddings=True)
    wanted, table = toy.logits(IDS), toy.values.pop("model.embed_tokens.weight")
    toy.values |= {f"{name}.weight": table for name in names}
    assert_logits(Model(toy.save(tmp_path), device="cpu"), IDS, wanted)


def test_stored_tables_of_rope_change_nothing(tmp_path):
    toy = Toy()
    wanted = logits(toy.save(tmp_path / "without"))
    for name in "inv_freq", "cos_cached", "sin_cached":
        toy.values[f"model.layers.0.self_attn.rotary_emb.{name}"] = np.ones(16, np.float32)
    np.testing.assert_array_equal(logits(toy.save(tmp_path)), wanted)
