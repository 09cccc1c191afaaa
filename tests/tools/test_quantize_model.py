"""`nvfp4 quantize`."""

import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import nvfp4
from nvfp4._checkpoint import encode, writer
from nvfp4._tools.cli import main

from tests.helpers import ROOT
from tests.helpers.checkpoint_files import E4M3, compressed_tensors, fp8, save, save_shards
from tests.helpers.memory import traced_memory
from tests.helpers.models import SMOL
from tests.helpers.products import BFLOAT16, ones, put
from tests.helpers.programs import run_program

BLOCK = "model.layers.0."


@pytest.fixture
def quantize(tmp_path, quantize_device, monkeypatch, capsys):
    """Writes a source, runs the command in small pieces, and gives the result, or else the error."""
    monkeypatch.setattr(encode, "_PIECE_VALUES", 1000)

    def run(tensors, *options, config=None):
        (tmp_path / "source").mkdir(exist_ok=True)
        save_shards(tmp_path / "source", tensors, count=min(3, len(tensors)))
        (tmp_path / "source" / "config.json").write_text(json.dumps(config or {}))
        failed = main(["quantize", str(tmp_path / "source"), str(tmp_path / "target"), *options])
        run.out, run.err = capsys.readouterr()
        assert (tmp_path / "target").exists() != failed
        assert failed or f"on the {'CPU' if quantize_device == 'cpu' else 'GPU'}" in run.out
        return run.err.splitlines()[-1] if failed else nvfp4.load(tmp_path / "target")

    run.device = quantize_device
    return run


@pytest.fixture
def dense(rng):
    return lambda *shape: (rng.standard_normal(shape) * rng.uniform(0.1, 1)).astype(BFLOAT16)


def assert_quantises(device, layer, values, *group):
    """By least squares, with twice the global scale of the largest value in it and in `group`."""
    scale = np.float32(max(np.abs(each.astype(np.float32)).max() for each in (values, *group))) / np.float32(1344)
    wanted = nvfp4.quantize(put(values, device), global_scale=scale, search=True).to("cpu")
    assert layer.weight.global_scale == pytest.approx(scale, rel=2**-22)
    np.testing.assert_array_equal(layer.weight.codes, wanted.codes)
    np.testing.assert_array_equal(layer.weight.scales, wanted.scales)


def test_modelopts_source_gives_modelopts_bytes(quantize, fixtures):
    theirs, expected = nvfp4.load(fixtures / "modelopt"), np.load(fixtures / "modelopt" / "expected.npz")
    ours = quantize(
        {f"{name}.weight": expected[f"{name}.source"].astype(BFLOAT16) for name in theirs}, "--method", "modelopt"
    )
    assert list(ours) == list(theirs)
    for name, layer in ours.items():
        assert layer.weight.global_scale == theirs[name].weight.global_scale
        np.testing.assert_array_equal(layer.weight.codes, theirs[name].weight.codes)
        np.testing.assert_array_equal(layer.weight.scales, theirs[name].weight.scales)


@pytest.mark.parametrize("format", writer.FORMATS)
def test_what_is_quantised_left_shared_and_copied(quantize, dense, tmp_path, format):
    groups = [
        ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        ["self_attn.o_proj"],
        *([f"mlp.experts.{expert}.gate_proj", f"mlp.experts.{expert}.up_proj"] for expert in range(2)),
    ]
    weights = {BLOCK + name: dense(40, 64) for group in groups for name in group}
    left = ["model.embed_tokens", "lm_head", BLOCK + "mlp.gate", BLOCK + "mlp.skipped", "vision_tower.layers.0.fc1"]
    rest = {f"{name}.weight": dense(8, 64) for name in left}
    rest |= {BLOCK + "input_layernorm.weight": dense(64), BLOCK + "mlp.odd.weight": dense(8, 24)}
    bias = {BLOCK + "self_attn.q_proj.bias": dense(40)}
    (tmp_path / "source").mkdir()
    for name in "tokenizer.json", "chat_template.jinja", "generation_config.json", "README.md":
        (tmp_path / "source" / name).write_text(name)

    tensors = {f"{name}.weight": values for name, values in weights.items()} | rest | bias
    layers = quantize(tensors, "--format", format, "--skip", "*.skipped", "typo", config={"vision_config": {}})
    assert layers.keys() == weights.keys()
    for group in groups:
        for name in group:
            assert_quantises(
                quantize.device,
                layers[BLOCK + name],
                weights[BLOCK + name],
                *(weights[BLOCK + other] for other in group),
            )
    assert {name: array.tobytes() for name, array in layers.tensors.items()} == {
        name: rest[name].tobytes() for name in rest
    }
    assert layers[BLOCK + "self_attn.q_proj"].bias.tobytes() == bias[BLOCK + "self_attn.q_proj.bias"].tobytes()
    assert set(layers.config["quantization_config"]["ignore"]) == {*left, BLOCK + "mlp.odd"}
    copied = {path.name for path in (tmp_path / "target").iterdir() if path.read_bytes() == path.name.encode()}
    assert copied == {"tokenizer.json", "chat_template.jinja", "generation_config.json"}

    assert f"left 1 as they are, since K is not a multiple of 16: {BLOCK}mlp.odd\n" in quantize.out
    assert "--skip typo matches nothing" in quantize.err
    exact = {name: values.astype(np.float64) for name, values in weights.items()}
    errors = {
        name: np.linalg.norm(layers[name].weight.dequantize() - w) / np.linalg.norm(w) for name, w in exact.items()
    }
    worst = max(errors, key=errors.get)
    assert re.search(
        rf"size: .* before, .* after\nworst relative error: {errors[worst]:.4f}, in {worst}\n$", quantize.out
    )


@pytest.mark.parametrize(
    ("skip", "named", "fused"),
    [
        ("*.v_proj", ["attn.v_proj"], ["attn.k_proj", "attn.q_proj"]),
        ("*.in_proj_z", ["attn.in_proj_z"], ["attn.in_proj_qkv"]),
        ("*.1.w2", ["experts.1.w2"], ["experts.0.w1", "experts.0.w2", "experts.1.w1"]),
    ],
)
def test_a_skip_leaves_the_whole_set_that_engines_fuse(quantize, dense, skip, named, fused):
    names = [f"attn.{leaf}" for leaf in ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z")]
    names += [f"{expert}.{leaf}" for expert in ("experts.0", "experts.1", "shared_experts") for leaf in ("w1", "w2")]
    layers = quantize({f"{BLOCK}{name}.weight": dense(8, 32) for name in names}, "--skip", skip)
    assert set(layers) == {BLOCK + name for name in names if name not in named + fused}
    assert f"fuse them with a layer that is left: {', '.join(BLOCK + name for name in fused)}\n" in quantize.out


@pytest.mark.parametrize(("inner", "options"), [(32, ["--skip", "*.down_proj"]), (24, [])], ids=["skipped", "odd K"])
def test_stacked_experts_are_left_together(quantize, dense, inner, options):
    stacks = {BLOCK + "experts.gate_up_proj": dense(2, 2 * inner, 48), BLOCK + "experts.down_proj": dense(2, 48, inner)}
    layers = quantize(stacks | {BLOCK + "o_proj.weight": dense(8, 32)}, "--format", "compressed-tensors", *options)
    assert (list(layers), layers.tensors.keys()) == ([BLOCK + "o_proj"], stacks.keys())
    patterns = [each[3:] for each in layers.config["quantization_config"]["ignore"] if each.startswith("re:")]
    assert any(re.match(pattern, BLOCK + "experts.0.gate_proj") for pattern in patterns)  # as engines ask


@pytest.mark.parametrize("is_nested", [False, True])
def test_layers_that_their_readers_need_dense_are_left(quantize, dense, is_nested):
    blocks, config = "model.language_model.layers" if is_nested else "model.layers", {"num_hidden_layers": 2}
    left = [f"{blocks}.0.mamba.dt_proj", f"{blocks}.2.eh_proj", f"{blocks}.2.mlp.up_proj", "mtp.layers.0.mlp.up_proj"]
    tensors = {f"{name}.weight": dense(8, 32) for name in (f"{blocks}.1.mlp.up_proj", *left)}
    layers = quantize(tensors, config={"text_config": config} if is_nested else config)
    assert list(layers) == [f"{blocks}.1.mlp.up_proj"]
    assert [layers.tensors[f"{name}.weight"].tobytes() for name in left] == [
        tensors[f"{name}.weight"].tobytes() for name in left
    ]
    assert "left 3 as they are, since they are of the MTP head" in quantize.out


def test_stacked_experts_become_a_layer_each(quantize, dense):
    gate_up, down = dense(2, 64, 48), dense(2, 48, 32)
    layers = quantize({BLOCK + "experts.gate_up_proj": gate_up, BLOCK + "experts.down_proj": down})
    assert len(layers) == 6
    for expert in range(2):
        for name, values in ("gate", gate_up[expert, :32]), ("up", gate_up[expert, 32:]):
            assert_quantises(quantize.device, layers[f"{BLOCK}experts.{expert}.{name}_proj"], values, gate_up[expert])
        assert_quantises(quantize.device, layers[f"{BLOCK}experts.{expert}.down_proj"], down[expert])


def test_transposed_stacks_stay_stacks(quantize, dense):
    """As gpt-oss's are. The second is square, so only the first shows which way round it is."""
    stacks = {BLOCK + "experts.gate_up_proj": dense(2, 48, 96), BLOCK + "experts.down_proj": dense(2, 48, 48)}
    assert "only --format modelopt" in quantize(stacks, "--format", "compressed-tensors")
    layers = quantize(stacks | {BLOCK + "experts.down_proj_bias": dense(2, 48)})
    for name, values in stacks.items():
        assert_quantises(quantize.device, layers[name], values.swapaxes(1, 2))
    assert layers[BLOCK + "experts.down_proj"].bias.shape == (2, 48)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_dtypes_and_a_layer_of_zeros(quantize, dense, dtype):
    values = dense(8, 32).astype(dtype)
    layers = quantize({BLOCK + "a.weight": values, BLOCK + "b.weight": 0 * values}, "--format", "compressed-tensors")
    assert_quantises(quantize.device, layers[BLOCK + "a"], values)
    assert not layers[BLOCK + "b"].weight.dequantize().any()


@pytest.mark.parametrize(
    ("weight", "config", "message"),
    [
        (np.full((4, 16), np.nan, BFLOAT16), {}, f"must be finite, and {BLOCK}a.weight has nan"),
        (np.ones((4, 16), E4M3), {}, "a cannot be read: its weights are FP8 with no scale"),
        (np.ones((4, 16), BFLOAT16), {"quantization_config": {}}, "quantised already"),
        (np.ones((4, 16), BFLOAT16), {"model_type": "gpt2"}, "transposed"),
        (np.ones((4, 24), BFLOAT16), {}, "no layer to quantise; 1 left since K is not"),
    ],
)
def test_refusals(quantize, weight, config, message):
    assert message in quantize({BLOCK + "a.weight": weight}, config=config)


BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 48]}}


@pytest.mark.parametrize("format", writer.FORMATS)
@pytest.mark.parametrize("kind", ["tensor", "row", "inv"])
def test_an_fp8_source(quantize, dense, kind, format):
    fused, left = [BLOCK + "attn.q_proj", BLOCK + "attn.k_proj"], ["lm_head", BLOCK + "skipped", "visual.0.fc"]
    tensors, exact = {}, {}
    for name, columns in {**dict.fromkeys([*fused, *left], 64), BLOCK + "odd": 56}.items():
        parts, values = fp8(name, dense(40, columns), kind, (16, 48))
        tensors |= parts | {f"{name}.input_scale": np.float32(3), f"{name}.bias": dense(40)}
        exact[name] = values.astype(np.float32)
    tensors[BLOCK + "attn.k_scale"] = np.float32(2)

    layers = quantize(tensors, "--format", format, "--skip", "*.skipped", config=BLOCKS | {"vision_config": {}})
    assert layers.keys() == set(fused)
    for name, layer in layers.items():
        assert_quantises(quantize.device, layer, exact[name], *map(exact.get, fused))
        assert (layer.input_scale, layer.bias.tobytes()) == (None, tensors[f"{name}.bias"].tobytes())
    left.append(BLOCK + "odd")
    assert layers.tensors.keys() == {f"{name}.{part}" for name in left for part in ("weight", "bias")}
    for name in left:
        np.testing.assert_array_equal(layers.tensors[f"{name}.weight"], exact[name].astype(BFLOAT16), strict=True)
    assert "weight_block_size" not in layers.config["quantization_config"]
    assert "wrote 4 FP8 layers that were left in bfloat16" in quantize.out


def test_fp8_stacks_with_a_scale_for_each_block(quantize, dense):
    tensors, exact = {}, {}
    for name, shape in ("gate_up_proj", (64, 80)), ("down_proj", (80, 32)):
        parts, exact[name] = zip(*(fp8("", dense(*shape), "inv", (16, 48)) for _ in range(3)), strict=True)
        for ours, theirs in ("", ".weight"), ("_scale_inv", ".weight_scale_inv"):
            tensors[f"{BLOCK}experts.{name}{ours}"] = np.stack([each[theirs] for each in parts])
    layers = quantize(tensors, config=BLOCKS)
    assert (len(layers), len(layers.tensors)) == (9, 0)
    for expert, (gate_up, down) in enumerate(zip(*map(np.float32, exact.values()), strict=True)):
        for name, values in ("gate", gate_up[:32]), ("up", gate_up[32:]):
            assert_quantises(quantize.device, layers[f"{BLOCK}experts.{expert}.{name}_proj"], values, gate_up)
        assert_quantises(quantize.device, layers[f"{BLOCK}experts.{expert}.down_proj"], down)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({BLOCK + "a.weight_scale": np.float32("nan")}, "a.weight_scale to be finite, got nan"),
        ({BLOCK + "a.weight_scale": np.ones((4, 1), np.uint8)}, "a cannot be read: it is MXFP8"),
        ({BLOCK + "a.pre_quant_scale": np.ones(32, BFLOAT16)}, "a cannot be read: it needs a further step"),
        ({"in_proj_weight": np.ones((4, 32), E4M3)}, "quantised already"),
        (compressed_tensors(BLOCK + "b", ones((4, 32))), "quantised already"),
    ],
)
def test_an_fp8_source_that_is_refused(quantize, dense, change, message):
    assert message in quantize(fp8(BLOCK + "a", dense(4, 32), "tensor")[0] | change)


def test_the_target_is_checked_before_anything_is_fetched(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "mine").touch()
    for source, target, message in (
        ("some/model", tmp_path, "holds mine, and nothing is overwritten"),
        ("some/model", tmp_path / "new", "pip install huggingface_hub"),
        ("./some/folder", tmp_path / "new", "must be a folder or a name"),
    ):
        assert main(["quantize", source, str(target)]) == 1
        assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["mine"]


SIGNALLED = """
import os, shutil, signal, sys
from nvfp4._checkpoint.writer import Writer
from nvfp4._tools.cli import main

number, rmtree = int(sys.argv[1]), shutil.rmtree
signal.signal(number, signal.SIG_DFL)  # which it is not under nohup
Writer.add_layer = lambda *_: os.kill(os.getpid(), number)
shutil.rmtree = lambda *args, **kwargs: (os.kill(os.getpid(), number), rmtree(*args, **kwargs))
main(["quantize", *sys.argv[2:]])
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_leaves_nothing_even_if_it_comes_again_while_cleaning(tmp_path, dense, number):
    save(tmp_path / "model.safetensors", {BLOCK + "a.weight": dense(8, 32)})
    (tmp_path / "tokenizer.json").write_text("{}")
    command = [sys.executable, "-c", SIGNALLED, str(number.value), tmp_path, tmp_path / "new" / "target"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (-number, False)
    assert not (tmp_path / "new").exists()


def test_memory_does_not_grow_with_the_model(tmp_path, monkeypatch):
    """It reads into arrays and maps nothing, so Python's own count sees all of it."""
    monkeypatch.setattr(writer, "SHARD_BYTES", 1 << 20)
    monkeypatch.setattr(encode, "_PIECE_VALUES", 1 << 14)
    monkeypatch.delattr("nvfp4._checkpoint.shard.Shard.map")
    values = np.ones((512, 1024), BFLOAT16)
    save(
        tmp_path / "model.safetensors",
        {f"layers.{at}.{leaf}.weight": values for at in range(12) for leaf in ("a", "emb")},
    )
    with traced_memory() as traced:
        assert main(["quantize", str(tmp_path), str(tmp_path / "target")]) == 0
    assert traced.peak < 2.5 * writer.SHARD_BYTES  # the model has 24 times that, and the result 15


ASK = """
import sys
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained({folder!r})
model, report = transformers.AutoModelForCausalLM.from_pretrained({folder!r}, output_loading_info=True)
assert not any(report.values()) and "nvfp4" not in sys.modules
chat = [{{"role": "user", "content": "What is the capital of France?"}}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=7, do_sample=False)[0, prompt["input_ids"].shape[1] :]))
"""


def test_smollm_from_the_hub_answers_in_plain_transformers(tmp_path, capsys):
    for package in "transformers", "compressed_tensors":
        pytest.importorskip(package)
    failed = main(["quantize", SMOL, str(tmp_path), "--format", "compressed-tensors", "--method", "least-squares"])
    if "hub did not give it" in (error := capsys.readouterr().err):
        pytest.skip(error)
    assert not failed
    assert "Paris" in run_program(ASK.format(folder=str(tmp_path)), may_complain=True)
