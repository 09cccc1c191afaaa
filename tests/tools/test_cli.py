import json
import os
import subprocess
import sys

import numpy as np
import pytest

import nvfp4
from nvfp4 import _cpu
from nvfp4._runtime.gemv import PreparedProduct
from nvfp4._tools.arguments import parse
from nvfp4._tools.benchmarks import agent_speed, products
from nvfp4._tools.benchmarks.errors import WrongResult
from nvfp4._tools.cli import main
from nvfp4._tools.commands.check import _sampler_trial, random_cases
from nvfp4._tools.random_models.configs import CONFIGS
from nvfp4._tools.reference.products import Expected
from nvfp4.llm._gpu.inputs import InputWriter
from nvfp4.llm._gpu.launches import Launcher
from nvfp4.llm._workbench import fix_draft_count

from tests.helpers import ROOT
from tests.helpers.checkpoint_files import E4M3, comfyui, compressed_tensors, save
from tests.helpers.models import BASE, HYBRID
from tests.helpers.problems import CHIPS
from tests.helpers.products import ones


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(_):
        raise nvfp4.CudaError("no NVIDIA driver was found")

    monkeypatch.setattr(nvfp4._driver, "get_device", refuse)


def test_bench_without_a_gpu_says_so_and_times_the_cpu(no_gpu, capsys):
    assert main(["bench", "64,256,2", "32x64", "--json"]) == 0
    out, err = capsys.readouterr()
    assert "No usable GPU, so this times the CPU path: no NVIDIA driver" in err
    results = json.loads(out)["results"]
    assert [(row["rows"], row["columns"], row["batches"], row["x_type"]) for row in results] == [
        (64, 256, 2, "nvfp4"),
        (32, 64, 1, "nvfp4"),
    ]
    assert results[0]["cpu"]["ratio"] == pytest.approx(results[0]["cpu"]["us"] / results[0]["cpu"]["read_us"])


def test_the_cpus_table_is_in_units_that_suit_it(no_gpu, monkeypatch, capsys):
    monkeypatch.setattr(products, "_microseconds", lambda _: 1500.0)
    assert main(["bench", "128,1024"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[3:5] == ["M,K,L kernel ms MB/s read ms ÷ read", "128,1024,1 numpy 1.5 49 1.5 1.00"]


def test_bench_times_a_checkpoints_distinct_shapes(no_gpu, fixtures, capsys):
    assert main(["bench", str(fixtures / "modelopt"), "--tokens", "3", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert sorted((row["rows"], row["columns"]) for row in results) == [(64, 128), (128, 128), (128, 384), (384, 128)]
    assert {(row["tokens"], row["x_type"]) for row in results} == {(3, "bfloat16")}


def test_bench_times_fp8_weights(no_gpu, capsys):
    assert main(["bench", "8,64", "--fp8", "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)["results"]
    assert (row["format"], row["x_type"]) == ("fp8", "bfloat16")
    assert row["cpu"]["gb_per_s"] * row["cpu"]["us"] * 1000 == pytest.approx(8 * 64)


def test_each_layer_is_listed_and_timed_in_its_own_format(no_gpu, tmp_path, capsys):
    fp8 = {"b.weight": np.ones((8, 64), E4M3), "b.weight_scale_inv": np.float32(2)}
    save(tmp_path / "model.safetensors", compressed_tensors("a", ones((8, 64))) | fp8)
    assert main(["inspect", str(tmp_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines == ["1 NVFP4 and 1 FP8 layers", "a 8x64 NVFP4 compressed-tensors", "b 8x64 FP8 DeepSeek", "0 skipped"]
    assert main(["bench", str(tmp_path), "--json"]) == 0
    assert [row["format"] for row in json.loads(capsys.readouterr().out)["results"]] == ["nvfp4", "fp8"]


def test_a_closed_pipe_ends_a_command_quietly(tmp_path):
    save(tmp_path / "model.safetensors", compressed_tensors("a", ones((8, 64))))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "nvfp4", "inspect", tmp_path]
    done = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_bench_counts_each_chosen_expert_once(no_gpu, capsys):
    """Sixteen tokens make 32 choices among three experts."""
    assert main(["bench", "8,64,2", "--experts", "3", "--tokens", "16", "--json"]) == 0
    timing = json.loads(capsys.readouterr().out)["results"][0]["cpu"]
    assert timing["gb_per_s"] * timing["us"] * 1000 == pytest.approx(3 * 8 * 64 * 9 / 16)


def test_bench_does_not_time_a_wrong_result(no_gpu, monkeypatch, capsys):
    monkeypatch.setattr(_cpu, "gemv", lambda *_, **__: None)
    assert main(["bench", "8,32"]) == 1
    out, err = capsys.readouterr()
    assert (out, "8 of 8 results are wrong" in err) == ("", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "64,24"], "multiple of 16"),
        (["bench", "0,16"], "must be positive"),
        (["bench", "1000000,1000000"], "and the limit here is"),
        (["bench", "16,16", "--tokens", "9999999999"], "and the limit here is"),
        (["inspect", "no\nwhere"], "no\\nwhere"),
        (["bench", "8,16", "--fp8", "--dtype", "nvfp4"], "only dense activations"),
        (["bench", "64"], "a shape is M,K or M,K,L"),
        (["bench", "nowhere"], "nowhere"),
        (["bench", "8,16,4", "--experts", "2"], "cannot choose L = 4 of 2"),
        (["bench", "8,16", "--kernel", "tma"], "no NVIDIA driver"),
        (["bench", "8,16", "--model", "llama-3.1-8b"], "sets its own shapes"),
        (["bench", "--generate"], "needs --model"),
        (["bench", "--agent"], "--agent needs --model"),
        (["bench", "--model", "qwen3.6-35b-a3b"], "needs --generate, --drafts or --agent"),
        (["bench", "--generate", "--model", "llama-3.1-8b"], "no NVIDIA driver"),
        (["check"], "no NVIDIA driver"),
        (["tune"], "no NVIDIA driver"),
    ],
)
def test_errors_are_one_line(no_gpu, capsys, arguments, message):
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_inspect(fixtures):
    command = [sys.executable, "-m", "nvfp4", "inspect", fixtures / "modelopt"]
    lines = [" ".join(line.split()) for line in subprocess.check_output(command, text=True).splitlines()]
    assert lines[0] == "7 NVFP4 layers"
    assert "model.layers.0.mlp.down_proj 128x384 NVFP4 ModelOpt, input scale" in lines
    assert "lm_head its weights are 16-bit (BF16), not NVFP4" in lines


def test_inspect_escapes_names_and_takes_a_producer_in_an_ascii_locale(tmp_path):
    folder = tmp_path / "größe"
    folder.mkdir()
    save(folder / "model.safetensors", comfyui("diffusion_model.\x1b[2J\né", ones((128, 64))))
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for options, heading in ([], "0 layers"), (["--producer", "comfyui"], "1 NVFP4 layers"):
        command = [sys.executable, "-m", "nvfp4", "inspect", folder, *options]
        printed = subprocess.check_output(command, env=environment).decode("ascii")
        assert printed.startswith(heading)
        assert r"diffusion_model.\x1b[2J\n\xe9" in printed


@pytest.mark.parametrize(
    ("wanted", "got"),
    [(1, np.nan), (np.nan, 1), (1, np.inf), (1e6, -np.inf), (1, 1 + 2**-9), (0, 2**-23)],
)
def test_the_judge_of_results_can_fail(wanted, got):
    assert "1 of 2 results are wrong" in Expected(np.array([1, wanted]), np.zeros(2)).mismatch(np.float16([1, got]))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [["--kernel", "cp_async"], ["--gated", "--experts", "3", "--dtype", "float16"]])
def test_bench(capsys, options):
    assert main(["bench", "2048,4096,2", "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["results"][0]["kernel"] == ("cp_async" if "--kernel" in options else "direct")
    assert report["geomean_ratio"].keys() == {"chain", "overlapped", "lone"}


TINY = CONFIGS["Qwen3-30B-A3B"] | {"num_hidden_layers": 3, "hidden_size": 128, "vocab_size": 500, "head_dim": 16}
TINY |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
TINY_LAYER_BYTES = 3 * (640 + 512 + 2 * 3 * 64) * 128 * 9 // 16


@pytest.mark.gpu
def test_bench_of_a_decode_step(monkeypatch, capsys):
    monkeypatch.setitem(CONFIGS, "tiny", TINY)
    assert main(["bench", "--model", "tiny", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bytes"] == TINY_LAYER_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize("broken", [False, True])
def test_bench_of_generation_times_only_a_right_result(monkeypatch, capsys, broken):
    monkeypatch.setitem(CONFIGS, "tiny", TINY)
    if broken:
        monkeypatch.setattr(Launcher, "_packed", lambda *_: lambda overlap: lambda stream: None)
    assert main(["bench", "--model", "tiny", "--generate", "--json"]) == broken
    out, err = capsys.readouterr()
    assert ("logits are off by" in err) == broken
    assert broken or json.loads(out)["bytes"] == TINY_LAYER_BYTES + (3 * 4 + 500) * 128 * 2


@pytest.mark.parametrize("config", [BASE, BASE | HYBRID], ids=["lookup", "MTP"])
def test_an_agents_drafts_are_right_five_times_in_six_and_its_turns_are_cached(config, device, monkeypatch):
    monkeypatch.setitem(CONFIGS, "tiny", config | {"hidden_size": 256, "vocab_size": 1800})
    monkeypatch.setattr(agent_speed, "SYSTEM_TOKENS", 600)
    monkeypatch.setattr(agent_speed, "READ_TOKENS", 150)
    monkeypatch.setattr(agent_speed, "WRITTEN_TOKENS", 100)
    agent = agent_speed.Agent("tiny", 2000, device)
    fix_draft_count(agent.model, 1)
    figures = agent.measure(2, 2)
    assert 1.7 < figures["tokens_per_step"] < 1.93
    assert 600 + 4 * 150 < figures["tokens_prefilled"] < 2 * 750 + 2 * 1000 - 3 * 500
    with pytest.raises(WrongResult):
        agent.answer(agent.filler(5))


@pytest.mark.gpu
def test_bench_of_an_agent(monkeypatch, capsys):
    monkeypatch.setitem(CONFIGS, "tiny", BASE | HYBRID | {"hidden_size": 512, "vocab_size": 7000})
    assert main(["bench", "--model", "tiny", "--agent"]) == 0
    assert capsys.readouterr().out.count("tokens prefilled") == 2


@pytest.mark.parametrize(("text", "nbytes"), [("0", 0), ("8GB", 8 * 10**9), ("1.5 GiB", 3 << 29), ("500m", 5 * 10**8)])
def test_the_cache_has_a_size_with_units(text, nbytes):
    assert parse(["serve", "model", "--cache", text]).cache == nbytes


@pytest.mark.parametrize("option", ["--cache=-1", "--cache=lots", "--cache=8 GB!", "--kv-bits=4"])
def test_a_cache_that_makes_no_sense_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        parse(["generate", "model", option])
    assert option.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("broken", [False, True])
def test_check_gives_a_verdict(gpu, monkeypatch, capsys, broken):
    if broken:
        monkeypatch.setattr(PreparedProduct, "bind", lambda *_: lambda stream: None)
    assert main(["check", "--cases", "2"]) == broken
    out = capsys.readouterr().out
    assert gpu.name in out
    assert out.endswith(f"verdict: {'FAILED' if broken else 'PASSED'}\n")


@pytest.mark.gpu
def test_check_notices_a_sampler_that_ignores_the_mask(gpu, monkeypatch, rng):
    assert [_sampler_trial(rng, gpu) for _ in range(12)] == [None] * 12
    sampled = InputWriter._sampled
    monkeypatch.setattr(InputWriter, "_sampled", lambda *given: setattr(out := sampled(*given), "mask", 0) or out)
    assert any(_sampler_trial(rng, gpu) for _ in range(6))


@pytest.mark.parametrize("chip", ["H100", "A100"])
def test_check_reaches_many_vectors_shared_experts_and_their_sums_in_every_kernel(chip):
    for name, cases in random_cases(np.random.default_rng(0), CHIPS[chip], 40).items():
        if name.startswith(("tma for one vector", "default")):
            continue
        many = [case for case in cases if case.vectors > 16]
        assert any(case.any_configuration and "experts" not in case.form for case in many) or name.startswith(
            "direct"
        ), name
        assert any("experts" in case.form for case in many), name
        assert any("weighted" in case.form for case in cases), name
