"""Swapped transformers models, against twins that hold the dequantised weights."""

import copy
import pickle

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.cli import main

from tests.helpers.families import assert_gives
from tests.helpers.frameworks import Torch
from tests.helpers.models import MOE, Toy
from tests.helpers.programs import run_program

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from nvfp4.torch import Linear, from_pretrained, swap_linears  # noqa: E402

from tests.helpers.twins import TINY, make_twins  # noqa: E402


@pytest.fixture
def twins(device):
    return make_twins(TINY, 1, torch.float32, Torch(device).device)


def random_tokens(count, device):
    return torch.randint(TINY["vocab_size"], (1, count), device=device)


def assert_same_logits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("length", [1, 7, 100])
def test_a_swapped_llama_matches_its_twin(twins, device, length):
    tokens = random_tokens(length, device)
    assert_same_logits(*(model(tokens).logits for model in twins))


def test_a_swapped_llama_decodes_from_a_static_cache(twins, device):
    """On a GPU, transformers compiles the step, and from the third on replays a CUDA graph."""
    (swapped, dense), prompt = twins, random_tokens(5, device)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    answer = swapped.generate(prompt, cache_implementation="static", **options)
    assert_same_logits(torch.stack(answer.logits, dim=1), dense(answer.sequences[:, :-1]).logits[:, -6:])


def test_a_swapped_llama_compiles_whole(twins, device):
    """On a GPU, with the compiler's own CUDA graphs, as transformers asks for. The third call replays one."""
    swapped, dense = twins
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(swapped, fullgraph=True, **options)
    mask = torch.ones(3, 3, dtype=torch.bool, device=device).tril()[None, None]
    for _ in range(3):
        tokens = random_tokens(3, device)
        with torch.no_grad():
            logits = compiled(tokens, attention_mask=mask, use_cache=False).logits.clone()
        assert_same_logits(logits, dense(tokens).logits)


def empty_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def swap_from(folder, device="cpu"):
    """The manual's way."""
    model, layers = empty_model(folder).to(device), nvfp4.load(folder)
    names = swap_linears(model, layers, skip=layers.skipped)
    rest = {name: torch.tensor(values.astype("float32")) for name, values in layers.tensors.items()}
    model.load_state_dict(rest, strict=False)
    return model, names


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
@pytest.mark.filterwarnings("error:.*not used")
def test_a_swap_takes_a_checkpoints_experts_and_can_be_saved(fixtures, name, device, tmp_path):
    model, names = swap_from(fixtures / "models" / name, Torch(device).device)
    assert any(each.endswith(".experts") for each in names) == (name == "qwen3-moe")
    model.save_pretrained(tmp_path)
    assert len(nvfp4.load(tmp_path)) == len(names) + 2 * sum(each.endswith(".experts") for each in names)
    expected = np.load(fixtures / "models" / name / "logits.npz")
    for each in model, from_pretrained(tmp_path, device_map=device):
        assert_gives(each, expected["tokens"], expected["logits"])


def by_hand(model):
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Linear(nvfp4.quantize(mlp.down_proj.weight.detach()))


@pytest.mark.parametrize(
    "change",
    [swap_linears, lambda model: swap_linears(model.model.layers[1]), by_hand],
    ids=["swapped", "one block swapped", "by hand"],
)
def test_plain_transformers_refuses_a_saved_model_but_not_a_dense_one_with_its_config(change, tmp_path):
    dense = empty_model(Toy().save(tmp_path / "toy"))
    model = copy.deepcopy(dense, {id(dense.config): dense.config})
    change(model)
    model.save_pretrained(tmp_path / "nvfp4")
    dense.save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="quantization config"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "nvfp4")
    tokens, plain = random_tokens(5, "cpu"), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert_same_logits(plain(tokens).logits, dense(tokens).logits)
    assert_same_logits(from_pretrained(tmp_path / "nvfp4")(tokens).logits, model(tokens).logits)


def test_plain_transformers_refuses_a_loaded_model_that_another_process_saved(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(from_pretrained(Toy(**MOE).save(tmp_path / "toy"))))
    program = f"import pickle; pickle.load(open({str(tmp_path / 'model')!r}, 'rb')).save_pretrained({str(tmp_path)!r})"
    run_program(program, may_complain=True)
    with pytest.raises(ValueError, match="quantization config"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_plain_transformers_refuses_a_model_whose_layer_was_made_before_it(tmp_path):
    program = f"""
import torch, transformers, nvfp4.torch
layer = nvfp4.torch.Linear(nvfp4.quantize(torch.ones(32, 32)))
model = transformers.LlamaModel(transformers.LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1))
model.layers[0].mlp.up_proj = layer
model.save_pretrained({str(tmp_path)!r})
"""
    run_program(program, may_complain=True)
    with pytest.raises(ValueError, match="quantization config"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_a_swapped_model_is_saved_as_the_command_writes_it(tmp_path):
    source = Toy(quantised="nothing").save(tmp_path / "source")
    assert main(["quantize", str(source), str(tmp_path / "command"), "--method", "least-squares"]) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    layers = {name: model.get_submodule(name).weight for name in swap_linears(model, skip="lm_head")}
    rest = {name: each.detach() for name, each in model.named_parameters()}
    nvfp4.save(tmp_path / "swapped", layers | rest, config=model.config.to_dict())
    ours, theirs = nvfp4.load(tmp_path / "swapped"), nvfp4.load(tmp_path / "command")
    assert ours.keys() == theirs.keys()
    for name, layer in theirs.items():
        assert ours[name].weight.global_scale == layer.weight.global_scale
        np.testing.assert_array_equal(ours[name].weight.dequantize(), layer.weight.dequantize())


def test_without_a_checkpoint_experts_stay_as_they_are(tmp_path):
    model = empty_model(Toy(**MOE).save(tmp_path))
    experts = model.model.layers[0].mlp.experts
    assert len(swap_linears(model)) == 2 * 4 + 1
    assert model.model.layers[0].mlp.experts is experts


@pytest.mark.parametrize(
    ("quantised", "module", "reason"),
    [
        ("([qkvo]|down)_proj", "experts", "its weights are 16-bit"),
        (r"_proj|gate\.", "gate", "it is a Qwen3Moe"),
        ("_proj|embed", "embed_tokens", "it is a Embedding"),
    ],
)
def test_a_module_that_would_keep_its_random_weights_is_refused(quantised, module, reason, tmp_path):
    with pytest.raises(ValueError, match=f"{module}: {reason}"):
        swap_from(Toy(**MOE, quantised=quantised).save(tmp_path))
    layers = nvfp4.load(tmp_path)
    assert swap_linears(empty_model(tmp_path), layers, skip=[*layers.skipped, f"*.{module}"])


def test_experts_that_the_checkpoint_has_under_another_name_are_refused(tmp_path):
    layers = nvfp4.load(Toy(**MOE).save(tmp_path))
    renamed = {name.replace(".mlp.experts.", ".ffn.experts."): layer for name, layer in layers.items()}
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts: the checkpoint has no layer of that name"):
        swap_linears(empty_model(tmp_path), renamed, skip=layers.skipped)


@pytest.mark.parametrize("is_tied_yet", [True, False])
def test_a_tied_head_stays_tied(is_tied_yet, tmp_path):
    toy = Toy(tie_word_embeddings=True)
    model, layers = empty_model(toy.save(tmp_path)), nvfp4.load(tmp_path)
    if not is_tied_yet:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    assert "lm_head" not in swap_linears(model, layers, skip=layers.skipped)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied_yet


def test_a_model_that_asks_for_its_heads_dtype():
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 16, "n_groups": 1}
    config = transformers.Mamba2Config(num_hidden_layers=1, chunk_size=8, tie_word_embeddings=False, **sizes)
    dense = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    swapped = copy.deepcopy(dense)
    for name in swap_linears(swapped):
        swapped.get_submodule(name).weight.dequantize(out=dense.get_submodule(name).weight)
    tokens = torch.arange(9)[None]
    assert_same_logits(swapped(tokens).logits, dense(tokens).logits)


def test_lora_trains_as_on_the_dequantised_model():
    peft, gradients = pytest.importorskip("peft"), []
    for model in make_twins(TINY, 1, torch.float32, "cpu"):
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        config._register_custom_module({Linear: peft.tuners.lora.Linear})
        torch.manual_seed(0)
        tuned, tokens = peft.get_peft_model(model, config), torch.arange(9)[None]
        tuned(tokens, labels=tokens).loss.backward()
        gradients.append([each.grad for each in tuned.parameters() if each.requires_grad])
    assert len(gradients[0]) == 4
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
