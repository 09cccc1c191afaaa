"""Qwen4's table of n-grams in FP8, against transformers on the dequantised table."""

import copy
import pickle
import shutil

import numpy as np
import pytest

import nvfp4

from tests.helpers import checkpoint_files as files
from tests.helpers.checkpoint_files import E4M3
from tests.helpers.families import SIZES, assert_gives
from tests.helpers.frameworks import Torch
from tests.helpers.models import random_ids
from tests.helpers.products import BFLOAT16

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")

from nvfp4._checkpoint.folder import read_headers  # noqa: E402
from nvfp4.torch import from_pretrained  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.* not used", "error:.* dequantised")

IDS, SHARDS = random_ids(20, 90), 12  # so that their numbers do not sort as text does
QWEN4 = SIZES | {
    "layer_types": ["linear_attention", "linear_attention"],
    "head_dim": 32,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "hc_lowrank"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts", "num_experts_per_tok"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 11,
    "make_ngram_vocab_size_divisible_by": SHARDS,
    "split_ngram_parts": SHARDS,
    "eos_token_id": 1,
}


def random_qwen4(folder, columns=16):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen4_moe_text", **QWEN4, ple_embed_dim=16 * columns)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        weight.data += torch.randn(weight.shape) * weight.shape[-1] ** -0.5
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return random_qwen4(tmp_path_factory.mktemp("qwen4"))


def with_fp8_table(source, folder, *, is_whole=False, dtype=np.float32, change=lambda tensors, table: None):
    """Gives a copy with its table in FP8, a twin with the dequantised table, and the table's name."""
    tensors = {name: np.array(each.map()) for name, each in read_headers(source).tensors.items()}
    table = next(name for name in tensors if ".shard_0." in name).partition(".shard_0.")[0]
    names = [f"{table}.shard_{at}.weight" for at in range(sum(".shard_" in name for name in tensors))]
    scale = np.array(max(np.abs(tensors[name]).max() for name in names).astype(np.float32) / 400, dtype)
    codes = {name: (tensors.pop(name).astype(np.float32) / np.float32(scale)).astype(E4M3) for name in names}
    dense = {name: values.astype(np.float32) * np.float32(scale) for name, values in codes.items()}
    quantised = {f"{table}.weight": np.concatenate(list(codes.values()))} if is_whole else codes
    quantised[f"{table}.weight_scale"] = scale
    change(quantised, table)
    for name, own in ("fp8", quantised), ("twin", dense):
        (folder / name).mkdir()
        shutil.copy(source / "config.json", folder / name)
        files.save(folder / name / "model.safetensors", tensors | own, {"format": "pt"})
    return folder / "fp8", folder / "twin", table


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([IDS]), use_cache=False).logits[0].numpy()


def load(folder, device="cpu"):
    return from_pretrained(folder, dtype=torch.float32, device_map=Torch(device).device)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("is_whole", [False, True], ids=["shards", "whole"])
def test_it_stays_in_fp8_on_the_host(source, is_whole, dtype, device, tmp_path):
    folder, twin, name = with_fp8_table(source, tmp_path, is_whole=is_whole, dtype=dtype)
    model, wanted = load(folder, device), logits_of(transformers.AutoModelForCausalLM.from_pretrained(twin))
    assert_gives(model, IDS, wanted)
    table = model.get_submodule(name)
    assert (table.codes.device.type, table.codes.itemsize, table.global_scale.shape) == ("cpu", 1, ())
    table.codes[::2] = 0
    with pytest.raises(AssertionError):  # The table must matter to the logits.
        assert_gives(model, IDS, wanted)


def test_it_is_saved_copied_and_cast(source, tmp_path):
    folder, _, name = with_fp8_table(source, tmp_path)
    wanted = logits_of(model := load(folder))
    model.save_pretrained(tmp_path / "saved")
    assert isinstance(nvfp4.load(tmp_path / "saved")[name].weight, nvfp4.FP8Tensor)
    for each in load(tmp_path / "saved"), copy.deepcopy(model):
        assert_gives(each, IDS, wanted)
    table, ids = model.get_submodule(name), torch.tensor([[3, 70]])
    rows = table(ids)
    assert torch.equal(pickle.loads(pickle.dumps(table))(ids), rows)
    assert torch.equal(model.bfloat16().get_submodule(name)(ids), rows.bfloat16())


def test_shards_with_scales_of_their_own(source, tmp_path):
    def change(tensors, table):
        scale = tensors.pop(f"{table}.weight_scale")
        for at, name in enumerate(list(tensors)):  # A negative scale gives the same values with the signs flipped.
            tensors[name], tensors[f"{name}_scale"] = (-tensors[name], -scale) if at % 2 else (tensors[name], scale)

    folder, twin, _ = with_fp8_table(source, tmp_path, change=change)
    assert_gives(load(folder), IDS, logits_of(transformers.AutoModelForCausalLM.from_pretrained(twin)))


@pytest.mark.parametrize("is_whole", [False, True], ids=["shards", "whole"])
def test_rows_that_are_no_multiple_of_16_are_widened(is_whole, device, tmp_path):
    folder, twin, name = with_fp8_table(random_qwen4(tmp_path / "source", columns=8), tmp_path, is_whole=is_whole)
    model = load(folder, device)
    assert model.get_submodule(name).weight.device.type == "cpu"
    assert_gives(model, IDS, logits_of(transformers.AutoModelForCausalLM.from_pretrained(twin)))


@pytest.mark.parametrize(
    ("lost", "message"),
    [("shard_3.weight", "lacks its shard 3"), ("shard_11.weight", "its shape is"), ("weight_scale", "no scale")],
)
def test_a_table_that_lacks_a_part_is_refused(source, lost, message, tmp_path):
    folder, _, _ = with_fp8_table(source, tmp_path, change=lambda tensors, table: tensors.pop(f"{table}.{lost}"))
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize("is_whole", [False, True], ids=["shards", "whole"])
def test_llm_compressors_model(fixtures, is_whole, tmp_path):
    expected = np.load(fixtures / "models/qwen4-moe/logits.npz")
    assert_gives(load(fixtures / "models/qwen4-moe"), expected["tokens"], expected["logits"])
    folder, twin, _ = with_fp8_table(fixtures / "models/qwen4-moe", tmp_path, is_whole=is_whole, dtype=BFLOAT16)
    assert_gives(load(folder), IDS, logits_of(load(twin)))
