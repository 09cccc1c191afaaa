"""Whole transformers models from checkpoints that have FP8 layers."""

import warnings
import weakref

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4._checkpoint.widen import Widened
from nvfp4.llm import Model

from tests.helpers.checkpoint_files import E4M3, save
from tests.helpers.families import assert_gives
from tests.helpers.frameworks import Torch
from tests.helpers.models import MOE, MixedToy, Toy, assert_logits, random_ids, with_stacks
from tests.helpers.products import BFLOAT16

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from nvfp4.torch import Experts, Linear, from_pretrained, swap_linears  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.* not used", "error:.* dequantised")

IDS = random_ids(20, 100)
KINDS = {"[qo]_proj|lm_head": "row", r"experts\.[0-2]": "row", "_proj": "tensor"}


def load(folder, device="cpu"):
    return from_pretrained(folder, dtype=torch.float32, device_map=Torch(device).device)


def held_in_fp8(model):
    return {name for name, module in model.named_modules() if getattr(module, "scales", True) is None}


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_mixed_models_from_their_producers_and_their_saved_copies(fixtures, name, device, tmp_path):
    folder = fixtures / "models" / name
    expected, layers, model = np.load(folder / "logits.npz"), nvfp4.load(folder), load(folder, device)
    assert held_in_fp8(model) == {name for name in layers if isinstance(layers[name].weight, nvfp4.FP8Tensor)} != set()
    model.save_pretrained(tmp_path)
    assert {name for name in layers.tensors if name.startswith("mtp.")} <= nvfp4.load(tmp_path).tensors.keys()
    for each in model, load(tmp_path, device):
        assert_gives(each, expected["tokens"], expected["logits"])


def test_fp8_layers_and_experts_stay_in_fp8(device, tmp_path):
    toy = MixedToy(KINDS, r"1\.mlp\.experts|0\.self_attn\.k_proj\.w", **MOE, attention_bias=True)
    model, wanted = load(toy.save(tmp_path / "first"), device), toy.logits(IDS)
    stacks = {f"model.layers.0.mlp.experts.{part}_stack" for part in ("gate", "up", "down")}
    model.save_pretrained(tmp_path / "second", max_shard_size="50KB")
    for each in model, load(tmp_path / "second", device):
        assert held_in_fp8(each) == stacks | {name for name in toy.kinds if "experts" not in name}
        assert_gives(each, IDS, wanted)
    assert_logits(Model(tmp_path / "second", device=device), IDS, wanted)


def test_a_swap(device, tmp_path):
    toy = MixedToy(KINDS, r"1\.mlp\.experts", **MOE)
    layers = nvfp4.load(toy.save(tmp_path))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**toy.config)).float()
    state = {name: torch.from_numpy(values.astype(np.float32)) for name, values in layers.tensors.items()}
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    swapped = swap_linears(model.to(Torch(device).device).eval(), layers, skip=layers.skipped)
    assert (
        sorted(type(model.get_submodule(name)).__name__ for name in swapped)
        == [Experts.__name__] * 2 + [Linear.__name__] * 9
    )
    assert_gives(model, IDS, toy.logits(IDS))


def test_a_swap_that_would_leave_fp8_to_be_loaded_unscaled_is_refused(tmp_path):
    toy = MixedToy({"o_proj": "inv"}, r"mlp\..*_proj")
    layers = nvfp4.load(toy.save(tmp_path))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**toy.config))
    with pytest.raises(ValueError, match=r"2 skipped layer.* use from_pretrained\n  model.layers.0.self_attn.o_proj"):
        swap_linears(model, layers, skip=layers.skipped)
    assert len(swap_linears(model, layers, skip=["*.self_attn.*", "lm_head"])) == 6


@pytest.mark.parametrize(
    "features",
    [
        {"kinds": {"_proj": "inv"}, "attention_bias": True},
        MOE | {"kinds": {"experts|lm_head": "block", "_proj": "row"}},
        {"kinds": {"_proj": "row"}, "intermediate_size": 168},
    ],
    ids=["wholly by block", "experts by block", "K of 168"],
)
def test_a_layer_that_no_kernel_takes_is_widened(features, device, tmp_path):
    toy = MixedToy(**features)
    with pytest.warns(UserWarning, match=f"^{len(toy.widened)} layer.* dequantised"):
        model = load(toy.save(tmp_path), device)
    assert held_in_fp8(model) == toy.kinds.keys() - set(toy.widened)
    assert_gives(model, IDS, toy.logits(IDS))


@pytest.mark.parametrize("kind", ["row", "inv"])
def test_experts_in_stacks(kind, tmp_path):
    toy = MixedToy({"experts": kind}, **MOE | {"moe_intermediate_size": 64})
    wanted, scale = toy.logits(IDS), "weight_scale" + "_inv" * (kind == "inv")
    for block in "model.layers.0.mlp.experts", "model.layers.1.mlp.experts":
        for stack, names in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            for part, suffix in ("weight", ""), (scale, "_scale_inv"):
                each = [[toy.fp8.pop(f"{block}.{at}.{name}_proj.{part}") for name in names] for at in range(6)]
                toy.fp8[f"{block}.{stack}{suffix}"] = np.stack([np.concatenate(rows) for rows in each])
    toy.values = {name: values for name, values in toy.values.items() if "experts" not in name}
    with warnings.catch_warnings(action="ignore"):
        model = load(toy.save(tmp_path))
    assert len(held_in_fp8(model)) == (6 if kind == "row" else 0)
    assert_gives(model, IDS, wanted)


@pytest.mark.parametrize(
    ("layer", "part", "error", "message"),
    [
        ("up_proj", "weight_scale_inv", ValueError, "4.up_proj: its weights are FP8 with no scale"),
        ("up_proj", "weight", RuntimeError, "conversion"),
        ("down_proj", "weight", (RuntimeError, ValueError), "mismatch"),
    ],
)
def test_widened_experts_must_all_be_there(layer, part, error, message, tmp_path):
    toy, name = MixedToy({"experts": "inv"}, **MOE), f"model.layers.1.mlp.experts.4.{layer}"
    del toy.values[f"{name}.weight"]
    toy.fp8 = {key: values for key, values in toy.fp8.items() if not key.startswith(f"{name}.{part}")}
    with pytest.raises(error, match=message):
        load(toy.save(tmp_path))


def test_widened_layers_are_not_all_in_float32_at_once(tmp_path, monkeypatch):
    toy, read, made, alive = MixedToy({"_proj": "inv"}, num_hidden_layers=4), Widened.read, [], []

    def watched(tensor):
        made.append(weakref.ref((values := read(tensor)).base))
        alive.append(sum(each() is not None for each in made))
        return values

    monkeypatch.setattr(Widened, "read", watched)
    with pytest.warns(UserWarning, match="28 layer.* dequantised"):
        model = from_pretrained(toy.save(tmp_path))
    assert (len(alive), {each.dtype for each in model.parameters()}) == (28, {torch.bfloat16})
    assert max(alive) <= 8


@pytest.mark.parametrize("kind", ["row", "inv"])
def test_an_mtp_head_is_saved_again_with_its_scales_applied_or_beside_it(kind, tmp_path):
    toy = MixedToy({"_proj": kind}, num_hidden_layers=3, num_nextn_predict_layers=1)
    toy.config["num_hidden_layers"] = 2
    with warnings.catch_warnings(action="ignore"):
        load(toy.save(tmp_path / "first")).save_pretrained(tmp_path / "second")
    saved = nvfp4.load(tmp_path / "second")
    for name in (name for name in toy.kinds if ".layers.2." in name):
        exact = toy.values[f"{name}.weight"].astype(np.float32)
        if kind == "row":
            np.testing.assert_array_equal(saved[name].weight.dequantize(), exact)
        else:
            np.testing.assert_array_equal(saved.tensors[f"{name}.weight"], exact.astype(BFLOAT16))


@pytest.mark.parametrize(
    ("name", "dtype", "scale", "message"),
    [
        ("layers.0.self_attn.q_proj", E4M3, None, "q_proj: its weights are FP8 with no scale"),
        ("layers.0.self_attn.q_proj", E4M3, np.ones((2, 2), np.float32), "q_proj: .* no block size"),
        ("layers.0.self_attn.q_proj", E4M3, np.float32("nan"), "q_proj.weight_scale to be finite"),
        ("layers.0.self_attn.q_proj", ml_dtypes.float8_e5m2, np.float32(2), "q_proj: .*F8_E5M2"),
        ("norm", E4M3, None, "nothing usable for 1 weight.*\n  model.norm.weight"),
    ],
)
def test_fp8_is_never_taken_for_dense(name, dtype, scale, message, tmp_path):
    toy, key = Toy(quantised=r"mlp\..*_proj"), f"model.{name}.weight"
    toy.values |= {key: toy.values[key].astype(dtype)} | ({} if scale is None else {f"{key}_scale": scale})
    with pytest.raises(ValueError, match=message):
        from_pretrained(toy.save(tmp_path))


def test_a_widened_layer_with_a_nan_scale_is_refused(tmp_path):
    toy = MixedToy({"experts": "inv"}, **MOE)
    toy.fp8["model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"][0, 1] = np.nan
    with pytest.raises(ValueError, match=r"2\.up_proj\.weight_scale_inv to be finite"):
        from_pretrained(toy.save(tmp_path))


@pytest.mark.parametrize("kinds", [{}, {"experts": "inv"}], ids=["dense", "by block"])
@pytest.mark.parametrize("inner", [192, 64, 128], ids=["not square", "gate and up square", "down square"])
def test_qwen3_vls_transposed_stacks_that_are_loaded_dense(inner, kinds, tmp_path):
    """transformers by itself takes a square one to be in rows."""
    text = MOE | {"hidden_size": 128, "moe_intermediate_size": inner, "norm_topk_prob": True}
    toy = MixedToy(kinds | {"self_attn": "row"}, **text)
    wanted, rope = toy.logits(IDS), {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    tensors = with_stacks(toy.values | toy.fp8, transposed=True)
    tensors = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
    tower = {"depth": 0, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 128, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(
        text_config=toy.config | {"model_type": "qwen3_vl_moe_text", "rope_parameters": rope},
        vision_config=tower | {"patch_size": 2, "num_position_embeddings": 4},
        quantization_config={"quant_method": "fp8", "weight_block_size": toy.BLOCK[::-1]},
    )
    config.save_pretrained(tmp_path)
    state = transformers.Qwen3VLMoeForConditionalGeneration(config).state_dict()
    save(tmp_path / "model.safetensors", tensors | {name: w.numpy() for name, w in state.items() if "visual" in name})
    with warnings.catch_warnings(action="ignore"):
        assert_gives(load(tmp_path), IDS, wanted)
