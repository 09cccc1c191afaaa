"""`nvfp4.save`."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open

import nvfp4
from nvfp4._checkpoint import writer
from nvfp4._tools.reference.products import Sample

from tests.helpers import ROOT
from tests.helpers.checkpoint_files import E4M3, INDEX, assert_holds
from tests.helpers.products import BFLOAT16, ones, put

pytestmark = pytest.mark.filterwarnings("error")

W = ones((4, 32)).tensor()
DENSE = np.ones((4, 32), BFLOAT16)


@pytest.fixture(params=writer.FORMATS)
def format(request):
    return request.param


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "model"


def assert_same_bytes(layer, w):
    np.testing.assert_array_equal(layer.weight.codes, w.codes)
    np.testing.assert_array_equal(layer.weight.scales, w.scales)


def record(folder, name="config.json", key="quantization_config"):
    return json.loads((folder / name).read_text())[key]


@pytest.mark.parametrize("layout", ["rows", "blocked"])
def test_what_is_saved_loads_again(folder, format, layout, device, rng, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 6000)
    w, bias = Sample.random(rng, (130, 128), 0.3), rng.standard_normal(130).astype(BFLOAT16)
    table = rng.standard_normal((6, 4), np.float32)
    tensor = w.tensor(layout).to(device)
    mapping = {
        "a": nvfp4.Linear(tensor, bias=put(bias, device), input_scale=0.25),
        "b.weight": tensor[128:, 64:],
        "table.weight": put(table, device)[::-1, ::2],
        "count": np.int64(3),
    }
    nvfp4.save(folder, mapping, config={"hidden_size": 128}, format=format)

    layers = nvfp4.load(folder)
    assert (list(layers), layers.config["hidden_size"]) == (["a", "b"], 128)
    assert_same_bytes(layers["a"], w)
    assert_same_bytes(layers["b"], Sample(w.codes[128:, 32:], w.scales[128:, 4:]))
    ulps = 0 if format == "modelopt" else 1  # the other stores its reciprocal
    np.testing.assert_array_max_ulp(np.float32(layers["a"].weight.global_scale), np.float32(0.3), ulps)
    assert (layers["a"].bias.tobytes(), layers["a"].input_scale, layers["b"].input_scale) == (
        bias.tobytes(),
        0.25,
        None,
    )
    np.testing.assert_array_equal(layers.tensors["table.weight"], table[::-1, ::2], strict=True)
    np.testing.assert_array_equal(layers.tensors["count"], np.int64(3), strict=True)
    assert len(list(folder.glob("model-0000?-of-00002.safetensors"))) == 2
    assert {path.stat().st_mode for path in folder.iterdir()} == {(folder.stat().st_mode & 0o666) | 0o100000}


@pytest.mark.parametrize("scale", [0.5, np.float32([[1], [2], [4]])], ids=["shared", "for each expert"])
def test_a_stack_in_modelopts_format(folder, rng, scale):
    w, bias = Sample.random(rng, (3, 16, 32), scale), rng.standard_normal((3, 16), np.float32)
    nvfp4.save(folder, {"experts.up_proj": nvfp4.Linear(w.tensor(), bias=bias)})
    layer = nvfp4.load(folder)["experts.up_proj"]
    assert_holds(layer, w)
    np.testing.assert_array_equal(layer.bias, bias)


@pytest.mark.parametrize("format", writer.FORMATS)
def test_a_producers_own_checkpoint_is_written_as_it_wrote_it(folder, fixtures, format):
    original = nvfp4.load(fixtures / format)
    nvfp4.save(folder, {**original, **original.tensors}, config=original.config, format=format)

    def tensors(path):
        """By the library, and not by our reader."""
        with safe_open(path, "np") as file:
            names = file.offset_keys()
            return {name: (file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()) for name in names}

    ours, theirs = next(folder.glob("*.safetensors")), fixtures / format / "model.safetensors"
    assert tensors(ours) == tensors(theirs)
    if format == "modelopt":
        assert ours.read_bytes() == theirs.read_bytes()
        assert record(folder, "hf_quant_config.json", "quantization") == record(
            fixtures / format, "hf_quant_config.json", "quantization"
        )
    assert set(record(folder)["ignore"]) >= set(record(fixtures / format)["ignore"])
    for kind in "weights", "input_activations":
        wanted = record(fixtures / format)["config_groups"]["group_0"][kind]
        assert record(folder)["config_groups"]["group_0"][kind] == {
            key: wanted[key] for key in wanted.keys() - {"observer"}
        }


def test_the_config_says_which_layers_have_input_scales(tmp_path):
    calibrated = nvfp4.Linear(W, input_scale=1)
    for name, mapping in ("W4A16_NVFP4", {"a": W}), ("MIXED_PRECISION", {"a": W, "b": calibrated}):
        nvfp4.save(tmp_path / name, mapping)
        assert record(tmp_path / name)["quant_algo"] == name
    assert record(tmp_path / name)["quantized_layers"]["b"]["quant_algo"] == "NVFP4"


def test_the_callers_config_is_not_changed_and_its_old_records_are_not_kept(folder):
    config = {"text_config": {"compression_config": {"format": "int"}}, "transformers_weights": "old.safetensors"}
    before = json.dumps(config)
    nvfp4.save(folder, {"a": W}, config=config)
    assert json.dumps(config) == before
    assert nvfp4.load(folder).config == {"text_config": {}, "quantization_config": record(folder)}


REFUSED = {
    "p has a global scale for each row": ({"p": nvfp4.concatenate([W, ones((4, 32), global_scale=2).tensor()])}, {}),
    "p is a stack, which compressed-tensors": ({"p": nvfp4.stack([W, W])}, {"format": "compressed-tensors"}),
    "p has a global scale of 0": ({"p": ones((4, 32), global_scale=0).tensor()}, {"format": "compressed-tensors"}),
    "p must be a matrix": ({"p": W[0]}, {}),
    "p has a NaN scale at row 0": ({"p": ones((4, 32), scale=0x7F).tensor()}, {}),
    "input scale of p must be positive": ({"p": nvfp4.Linear(W, input_scale=0)}, {}),
    "name p.weight is taken": ({"p": W, "p.weight": DENSE}, {}),
    "p would not load again: .*pre_quant_scale": ({"p": W, "p.pre_quant_scale": DENSE[0]}, {}),
    "arrays of q are quantised": ({"p": W, "q.weight": DENSE.astype(E4M3)}, {}),
    "at least one NVFP4 or FP8 layer": ({"p.weight": DENSE}, {}),
    "q has dtype <U1": ({"p": W, "q": np.array(["a"])}, {}),
    "q must be a numpy array": ({"p": W, "q": [1]}, {}),
    "names must be strings": ({0: W}, {}),
    "format must be": ({"p": W}, {"format": "gguf"}),
    "config must be a dict": ({"p": W}, {"config": "config.json"}),
    "records a rotation": ({"p": W}, {"config": {"quantization_config": {"rotation_config": {"size": 32}}}}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_held_is_refused_by_name_and_leaves_nothing(tmp_path, folder, message):
    mapping, options = REFUSED[message]
    with pytest.raises((ValueError, TypeError), match=message):
        nvfp4.save(folder, mapping, **options)
    assert os.listdir(tmp_path) == []


OTHER = ones((4, 32), global_scale=2).tensor()
UNFUSABLE = {
    "a.q_proj and a.v_proj have different .* global_scale=": {"a.q_proj": W, "a.v_proj.weight": OTHER},
    "experts.1.w1 and experts.1.w3 have different": {"experts.1.w1": W, "experts.1.w3": OTHER},
    "a.gate_proj is quantised and a.up_proj is not": {"a.gate_proj": W, "a.up_proj.weight": DENSE},
    "experts.0.w1 is quantised and experts.1.w2 is not": {"experts.0.w1": W, "experts.1.w2.weight": DENSE},
}


@pytest.mark.parametrize("message", UNFUSABLE)
def test_a_model_that_engines_would_fuse_wrongly_is_refused(tmp_path, folder, format, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.save(folder, UNFUSABLE[message], config={"model_type": "llama"}, format=format)
    assert os.listdir(tmp_path) == []
    nvfp4.save(folder, UNFUSABLE[message], format=format)  # layers that are no model can have any scales
    assert_same_bytes(next(iter(nvfp4.load(folder).values())), W)


def test_gate_and_up_must_agree_for_each_expert_but_experts_may_differ(tmp_path):
    config, gate = {"architectures": ["Any"]}, nvfp4.stack([W, OTHER])
    nvfp4.save(tmp_path / "same", {"experts.gate_proj": gate, "experts.up_proj": gate}, config=config)
    assert len(nvfp4.load(tmp_path / "same")) == 2
    with pytest.raises(ValueError, match="different global scales"):
        nvfp4.save(tmp_path / "not", {"experts.gate_proj": gate, "experts.up_proj": nvfp4.stack([W, W])}, config=config)


def test_nothing_is_overwritten(tmp_path):
    nvfp4.save(tmp_path, {"a": W})  # an empty folder will do
    (tmp_path / "link").symlink_to("nowhere")
    before = {path: path.lstat().st_mtime_ns for path in tmp_path.iterdir()}
    for target in tmp_path, tmp_path / INDEX, tmp_path / "link":
        with pytest.raises(FileExistsError, match="nothing is overwritten"):
            nvfp4.save(target, {"b": W})
    assert {path: path.lstat().st_mtime_ns for path in tmp_path.iterdir()} == before


STOPPED = """
import os, resource, signal, sys
from pathlib import Path
import nvfp4
from nvfp4._checkpoint import writer
from tests.helpers.products import ones

signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job starts without
folder, how, after = sys.argv[1:]
writer.SHARD_BYTES, renamed, rename = 1, [], Path.rename

def stop_in_time(path, target):
    if len(renamed) == int(after):
        os.kill(os.getpid(), getattr(signal, how))
    renamed.append(rename(path, target))

Path.rename = stop_in_time
if how == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
nvfp4.save(folder, {"a": ones((4, 32)).tensor(), "b": ones((64, 256)).tensor()})
"""


@pytest.mark.parametrize(
    ("how", "after"), [("full", 0), ("SIGINT", 4), ("SIGTERM", 2), *(("SIGKILL", after) for after in (0, 2, 4))]
)
def test_a_stopped_write_leaves_no_checkpoint(tmp_path, folder, how, after):
    done = subprocess.run([sys.executable, "-c", STOPPED, folder, how, str(after)], cwd=ROOT, capture_output=True)
    assert b"OSError: could not write" in done.stderr if how == "full" else done.returncode == -getattr(signal, how)
    assert bool(os.listdir(tmp_path)) == (how == "SIGKILL")
    for path in folder, folder / ".partial", *folder.glob("model*"):
        with pytest.raises(FileNotFoundError):
            nvfp4.load(path)
    if how == "SIGKILL":
        with pytest.raises(FileExistsError, match=r"holds \.partial.*was killed and can be deleted"):
            nvfp4.save(folder, {"a": W})


def test_a_programs_own_signal_handlers_are_kept_and_any_thread_can_save(tmp_path):
    class Watched(dict):
        def items(self):
            signal.raise_signal(signal.SIGHUP)
            return super().items()

    received, before = [], signal.getsignal(signal.SIGTERM)
    previous = signal.signal(signal.SIGHUP, lambda number, _: received.append(number))
    try:
        nvfp4.save(tmp_path / "main", Watched(a=W))
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (received, signal.getsignal(signal.SIGTERM)) == ([signal.SIGHUP], before)
    with ThreadPoolExecutor() as pool:
        pool.submit(nvfp4.save, tmp_path / "other", {"a": W}).result()
    assert [list(nvfp4.load(tmp_path / name)) for name in ("main", "other")] == [["a"], ["a"]]
