"""nvfp4.torch.from_pretrained."""

import copy
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from nvfp4._ops.tensor import PackedTensor
from nvfp4.llm import Model

from tests.helpers import checkpoint_files as files
from tests.helpers.families import SIZES, assert_gives, quantized_with_twin
from tests.helpers.frameworks import Torch
from tests.helpers.models import MOE, ROTATION, Toy, assert_logits, random_ids
from tests.helpers.programs import run_program

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from nvfp4.torch import Experts, Linear, from_pretrained  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.* not used", "error:.* dequantised")

IDS = random_ids(20, 100)
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},  # which renames its blocks, and numbers its experts' layers
    "phimoe": {"num_local_experts": 4},  # which renames whatever is called a gate
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 32, "hidden_act": "gelu", **EXPERTS},
    "gemma2": {"head_dim": 16},
    "gpt_neox": {},
    "falcon": {},
    # Their code multiplies by dt_proj's weight, and RWKV's rescales weights in place.
    "mamba": {"time_step_rank": 16},
    "jamba": {
        "mamba_dt_rank": 16,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "expert_layer_period": 1,
        "expert_layer_offset": 0,
        "num_experts": 4,
    },
    "rwkv": {"rescale_every": 1},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
_QWEN_TEXT = SIZES | {"head_dim": 16, "rope_parameters": _QWEN_ROPE}
_DELTANET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_QWEN = {"image_token_id": 100, "vision_config": _QWEN_TOWER, "text_config": _QWEN_TEXT}
MULTIMODAL = {
    "mistral3": {
        "image_token_index": 100,
        "text_config": SIZES | {"model_type": "mistral", "head_dim": 16},
        "vision_config": _TOWER
        | {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16},
    },
    "qwen3_vl": _QWEN | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": _QWEN | {"text_config": _QWEN_TEXT | EXPERTS | {"num_experts": 4}},
    "qwen3_5": _QWEN | {"text_config": _QWEN_TEXT | _DELTANET},
}


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def load(folder, device="cpu", **options):
    return from_pretrained(folder, dtype=torch.float32, device_map=Torch(device).device, **options)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_models_from_llm_compressor_and_their_saved_copies(fixtures, name, device, tmp_path, monkeypatch):
    expected, folder = np.load(fixtures / "models" / name / "logits.npz"), fixtures / "models" / name
    with monkeypatch.context() as patch:
        patch.delattr(PackedTensor, "dequantize")
        model = load(folder, device)
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {device}
    experts = count(model, Experts) * getattr(model.config, "num_experts", 0)
    assert count(model, Linear) + 3 * experts == len(nvfp4.load(folder))
    model.save_pretrained(tmp_path)
    for each in model, load(tmp_path, device), pickle.loads(pickle.dumps(model)):
        assert not each.training
        assert_gives(each, expected["tokens"], expected["logits"])
    assert_logits(Model(tmp_path, device=device), expected["tokens"], expected["logits"])


@pytest.mark.parametrize("producer", files.PRODUCERS)
def test_a_producer(producer, device, tmp_path):
    toy = Toy(**MOE, attention_bias=True, tie_word_embeddings=True)
    model = load(toy.save(tmp_path / "first", producer), device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "second", max_shard_size="50KB")
    for each in model, load(tmp_path / "second", device):
        assert_gives(each, IDS, toy.logits(IDS))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family, tmp_path):
    folder, twin = quantized_with_twin(transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family]), tmp_path)
    wanted = twin(torch.tensor([IDS]), use_cache=False).logits[0].detach().numpy()
    model = load(folder)
    assert count(model, Linear) >= 6
    assert count(model, Experts) == 2 * any("experts" in key for key in FAMILIES[family])
    model.save_pretrained(tmp_path / "saved")
    for each in model, load(tmp_path / "saved"):
        assert_gives(each, IDS, wanted)


OWN_FORMULA = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "intermediate_size": 64},
    "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 96},
    "deepseek_v4": {"n_routed_experts": 4, "head_dim": 32, "q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2}
    | EXPERTS
    | {"num_key_value_heads": 1, "index_n_heads": 2, "index_head_dim": 32, "mlp_layer_types": ["moe"] * 2},
    "minimax_m3_vl_text": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "rotary_dim": 8}
    | {"dense_intermediate_size": 32, "shared_intermediate_size": 32},
}


@pytest.mark.parametrize("family", OWN_FORMULA)
def test_experts_with_their_own_formula_are_widened(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, **SIZES | OWN_FORMULA[family])
    folder, twin = quantized_with_twin(config, tmp_path)
    with pytest.warns(UserWarning, match=r"(?s)dequantised:.*experts"):
        model = load(folder)
    assert (count(model, Linear) >= 6, count(model, Experts)) == (True, 0)
    model.save_pretrained(tmp_path / "saved")
    for each in model, load(tmp_path / "saved"):
        assert_gives(each, IDS, twin(torch.tensor([IDS]), use_cache=False).logits[0].detach().numpy())


def multimodal_config(family):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(MULTIMODAL[family]))


def prompt_with_an_image(family):
    """The image is 2 by 4 patches, which become two tokens."""
    ids = torch.tensor([[5, 100, 100, 7, 9]])
    if family == "mistral3":
        return {"input_ids": ids, "pixel_values": torch.randn(1, 3, 8, 16), "image_sizes": torch.tensor([[8, 16]])}
    image = {"pixel_values": torch.randn(8, 3 * 2 * 4 * 4), "image_grid_thw": torch.tensor([[1, 2, 4]])}
    return {"input_ids": ids, "mm_token_type_ids": (ids == 100).int(), **image}


@pytest.mark.parametrize("family", MULTIMODAL)
@torch.no_grad()
def test_a_multimodal_model_keeps_its_class_and_its_tower(family, tmp_path):
    folder, twin = quantized_with_twin(multimodal_config(family), tmp_path)
    prompt, model = prompt_with_an_image(family), load(folder)
    assert count(model, Linear) >= 8
    model.save_pretrained(tmp_path / "saved")
    for each in model, load(tmp_path / "saved"):
        assert type(each) is type(twin)
        torch.testing.assert_close(each(**prompt).logits, twin(**prompt).logits, rtol=0, atol=1e-3)


def test_a_language_model_that_was_exported_without_its_tower(tmp_path):
    folder, twin = quantized_with_twin(multimodal_config("qwen3_5"), tmp_path)
    layers = nvfp4.load(folder)
    text = {name: values for name, values in layers.tensors.items() if "visual" not in name}
    nvfp4.save(tmp_path / "text", {**layers, **text}, config=layers.config)
    assert_gives(load(tmp_path / "text"), IDS, twin(torch.tensor([IDS])).logits[0].detach().numpy())


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_layer_that_must_be_dense_is_widened_if_another_producer_quantised_it(family, tmp_path, monkeypatch):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    monkeypatch.setattr("nvfp4._checkpoint.selection.is_read_directly", lambda _: False)
    folder, twin = quantized_with_twin(config, tmp_path)
    assert any(name.endswith(("dt_proj", "attention.output")) for name in nvfp4.load(folder))
    assert_gives(load(folder), IDS, twin(torch.tensor([IDS]), use_cache=False).logits[0].detach().numpy())


def test_an_mtp_head_is_saved_again(tmp_path):
    toy, whole = Toy(num_nextn_predict_layers=1), Toy(num_hidden_layers=3)
    head = {name: values for name, values in whole.values.items() if ".layers.2." in name}
    wanted, toy.values = toy.logits(IDS), toy.values | head | {"mtp.fc.weight": whole.values["lm_head.weight"]}
    model = load(toy.save(tmp_path / "first"))
    assert_gives(model, IDS, wanted)
    copy.deepcopy(model).save_pretrained(tmp_path / "second")
    first, second = nvfp4.load(tmp_path / "first"), nvfp4.load(tmp_path / "second")
    assert (second.keys(), second.tensors.keys()) == (first.keys(), first.tensors.keys())
    for name, layer in first.items():
        np.testing.assert_array_equal(second[name].weight.dequantize(), layer.weight.dequantize())
    for name, values in first.tensors.items():
        np.testing.assert_array_equal(second.tensors[name], values)


def test_blocks_that_the_config_does_not_declare_are_refused(tmp_path):
    toy = Toy()
    toy.config["num_hidden_layers"] = 1
    toy.values["model.layers.1.mlp.up_proj.weight"] = np.ones((160, 96), files.E4M3)
    with pytest.raises(ValueError, match=r"(?s)7 layer.* has no place.*layers.1.mlp.up_proj"):
        load(toy.save(tmp_path), trust_remote_code=False, attn_implementation="eager")
    with pytest.warns(UserWarning, match="7 layer.* not used"):
        assert len(load(tmp_path, config=tmp_path).model.layers) == 1


def test_experts_in_stacks_with_gate_and_up_together(device, tmp_path):
    toy, tensors = Toy(**MOE), {}
    for name, value in toy.values.items():
        if ".experts." not in name:
            tensors[name] = value if isinstance(value, np.ndarray) else value.tensor()
    for block in "model.layers.0.mlp.experts", "model.layers.1.mlp.experts":
        names = [[f"{block}.{at}.{part}_proj.weight" for part in ("gate", "up", "down")] for at in range(6)]
        for gate, up, _ in names:  # a stack has one global scale for each expert
            toy.values[up] = replace(toy.values[up], global_scale=toy.values[gate].global_scale)
        weights = [[toy.values[name].tensor() for name in each] for each in names]
        tensors[f"{block}.gate_up_proj"] = nvfp4.stack(nvfp4.concatenate(each[:2]) for each in weights)
        tensors[f"{block}.down_proj"] = nvfp4.stack(each[2] for each in weights)
    nvfp4.save(tmp_path, tensors)  # with no config, since the toy's q, k and v each have their own global scale
    (tmp_path / "config.json").write_text(json.dumps(toy.config))
    assert_gives(load(tmp_path, device), IDS, toy.logits(IDS))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_quantised_embedding_is_widened_and_a_head_is_not(is_tied, tmp_path):
    toy = Toy(quantised="_proj|embed|lm_head", tie_word_embeddings=is_tied)
    model = load(toy.save(tmp_path))
    assert isinstance(model.lm_head, Linear) != is_tied
    assert_gives(model, IDS, toy.logits(IDS))


def test_a_head_of_its_own_is_not_tied(tmp_path):
    toy = Toy(quantised="_proj|lm_head")
    wanted = toy.logits(IDS)
    toy.config["tie_word_embeddings"] = True
    assert_gives(load(toy.save(tmp_path)), IDS, wanted)


def test_a_quantised_router_is_widened_with_a_warning(tmp_path):
    toy = Toy(**MOE, quantised=r"_proj|gate\.")
    with pytest.warns(UserWarning, match=r"2 layer.* dequantised:\n  model.layers.0.mlp.gate: it is a Qwen3Moe"):
        assert_gives(load(toy.save(tmp_path)), IDS, toy.logits(IDS))


def test_options(tmp_path):
    folder = Toy().save(tmp_path / "inner", max_new_tokens=3, eos_token_id=[7, 9])
    model = from_pretrained(folder)
    assert (model.dtype, model.device.type, model.name_or_path) == (torch.bfloat16, "cpu", str(folder))
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert model.generation_config.eos_token_id == [7, 9]
    assert model.generate(torch.tensor([IDS]), min_new_tokens=3).shape == (1, len(IDS) + 3)

    options = {"dtype": "float16", "attn_implementation": "eager", "device_map": {"": "cpu"}, "num_hidden_layers": 1}
    with pytest.warns(UserWarning, match=r"7 layer.* not used:\n  model.layers.1.mlp.down_proj"):
        model, info = from_pretrained(tmp_path, subfolder="inner", output_loading_info=True, **options)
    assert (model.dtype, model.config._attn_implementation, len(model.model.layers)) == (torch.float16, "eager", 1)
    assert "model.layers.1.input_layernorm.weight" in info["unexpected_keys"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "the whole model on the CPU or on one GPU"),
        ({"device_map": "disk"}, "the whole model on the CPU or on one GPU"),
        ({"quantization_config": {}}, "does not take quantization_config"),
        ({"num_hidden_layers": 3}, r"nothing usable for 9 weight.*\n  model.layers.2.input_layernorm"),
        ({"intermediate_size": 176}, r"mlp.gate_proj cannot be swapped: its shape is \(176, 96\)"),
        ({"mlp_bias": True}, "only the model gives it a bias"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_pretrained(Toy().save(tmp_path), **options)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"quantised": "nothing"}, "has no NVFP4 or FP8 layer; `nvfp4 quantize`"),
        (MOE | {"quantised": r"experts\.[1-5]"}, "some of .*experts .* not .*0.down_proj: its weights are 16-bit"),
    ],
)
def test_a_checkpoint_that_cannot_be_held(features, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_pretrained(Toy(**features).save(tmp_path))


def test_an_expert_that_is_missing(tmp_path):
    toy = Toy(**MOE)
    del toy.values["model.layers.1.mlp.experts.4.up_proj.weight"]
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts cannot be swapped: the checkpoint lacks its 4.up"):
        from_pretrained(toy.save(tmp_path))


def test_without_transformers_it_says_what_to_install():
    program = """
import sys, nvfp4.torch
sys.modules["transformers"] = None
try:
    nvfp4.torch.from_pretrained("anything")
except ImportError as error:
    print(error)
"""
    assert "pip install transformers" in run_program(program)


def test_a_model_with_experts_compiles_whole(device, tmp_path):
    torch.compiler.reset()
    toy = Toy(**MOE)
    model = load(toy.save(tmp_path), device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    mask = torch.ones(len(IDS), len(IDS), dtype=torch.bool, device=device).tril()[None, None]
    with torch.no_grad():
        got = compiled(torch.tensor([IDS], device=device), attention_mask=mask, use_cache=False).logits[0]
    np.testing.assert_allclose(got.cpu(), toy.logits(IDS), rtol=0, atol=1e-3)


@pytest.mark.gpu
def test_generate_with_a_static_cache_which_compiles(tmp_path):
    model = load(Toy(**MOE, num_hidden_layers=1).save(tmp_path), "cuda")
    prompt, options = torch.tensor([IDS], device="cuda"), {"output_logits": True, "return_dict_in_generate": True}
    plain, static = (
        model.generate(prompt, min_new_tokens=6, max_new_tokens=6, cache_implementation=cache, **options)
        for cache in ("dynamic", "static")
    )
    torch.testing.assert_close(static.logits, plain.logits, rtol=0, atol=1e-3)


def test_smollm_answers_a_question(smollm):
    model, tokenizer = from_pretrained(smollm), transformers.AutoTokenizer.from_pretrained(smollm)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])


def test_a_dense_layer_that_needs_a_rotation_is_refused(tmp_path):
    toy = Toy(r"mlp\..*_proj")
    toy.config |= ROTATION
    with pytest.raises(ValueError, match=r"1\.self_attn\.o_proj: it needs the transform u"):
        from_pretrained(toy.save(tmp_path))
