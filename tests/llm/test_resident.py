"""The resident kernel: its plan, the choice of it, and that it neither hangs nor strays."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from nvfp4._core.formats import BFLOAT16, NVFP4
from nvfp4._runtime import tuned
from nvfp4._tools.random_model import CONFIGS, RandomCheckpoint, random_program
from nvfp4.llm import Model
from nvfp4.llm._families import build_program
from nvfp4.llm._gpu import resident as _resident
from nvfp4.llm._gpu import runner as _gpu
from nvfp4.llm._gpu import trial as _trial
from nvfp4.llm._gpu.phases import Unsuitable, plan_resident
from nvfp4.llm._program import Buffer
from nvfp4.llm._weights import Weight

from tests.helpers import ROOT
from tests.helpers.models import BASE, MOE, Toy, assert_close, random_ids
from tests.helpers.problems import CHIPS

LLAMA_70B = CONFIGS["Llama-3.1-8B"] | {"hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672}
# Layers that take several laps of the rings, and more bands than there are SMs, with ragged ends.
WIDE = BASE | {"hidden_size": 2320, "intermediate_size": 9488, "num_attention_heads": 20, "head_dim": 128}
WIDE_EXPERTS = WIDE | MOE | {"num_experts": 140, "num_experts_per_tok": 5, "moe_intermediate_size": 528}


class Shapes(RandomCheckpoint):
    def take(self, name, shape):
        return Weight(shape, NVFP4 if name.endswith("_proj") else np.dtype("float32"), None)


def plan_of(config, chip):
    return plan_resident(build_program(config, lambda: Shapes(1)), chip)


@pytest.fixture
def has_resident(gpu, kernels):
    if "tma" not in kernels:
        pytest.skip("this chip has no resident kernel")


@pytest.mark.parametrize("chip", [name for name, chip in CHIPS.items() if chip.has_tma])
@pytest.mark.parametrize(
    "config", [*list(CONFIGS.values())[:3], BASE, WIDE, WIDE_EXPERTS], ids=lambda each: each["hidden_size"]
)
def test_a_plan_fits_the_chip_and_reads_only_what_was_sent_once(config, chip):
    chip = CHIPS[chip]
    plan = plan_of(config, chip)
    assert plan.launch.grid == (chip.sm_count, 1, 1)
    assert plan.launch.shared_bytes < chip.shared_bytes_each(1)
    assert 1 <= plan.in_flight[0] <= plan.in_flight[1] <= plan.slots
    sent = set()
    for phase in plan.phases:
        outputs = [at for name, at in phase.handoffs.items() if name in ("out", "out_squares", "parts")]
        assert {at for at in phase.handoffs.values() if at not in outputs} <= sent
        assert len(sent | set(outputs)) == len(sent) + len(outputs)
        sent |= set(outputs)
        if phase.work == "product":
            assert phase.numbers["bands"] <= phase.numbers["bands_each"] * chip.sm_count
    assert max(sent) < plan.handoff_bytes
    assert [phase.work for phase in plan.phases].count("attend") == config["num_hidden_layers"]


@pytest.mark.parametrize(
    ("config", "changes", "reason"),
    [
        (BASE, {"target": "sm_89"}, "no TMA"),
        (BASE, {"sm_count": 1}, "attention needs 2 SMs"),
        (CONFIGS["Qwen3.6-27B"], {}, "it has DeltaNet"),
        (CONFIGS["Qwen3.6-27B"] | {"full_attention_interval": 1}, {}, "its attention has a gate"),
        (BASE | {"mlp_bias": True}, {}, "have biases"),
        (BASE | MOE | {"num_experts": 600}, {}, "among more than 512"),
        (LLAMA_70B, {"sm_count": 48}, "more than 512 for each SM"),
        (LLAMA_70B | {"intermediate_size": 53248}, {"shared_bytes": 100 * 1024}, "leaves no ring"),
    ],
)
def test_what_it_does_not_suit(config, changes, reason):
    with pytest.raises(Unsuitable, match=reason):
        plan_of(config, replace(CHIPS["H100"], **changes))


def next_logits(model, ids):
    """By the graph for one token, which `Model.logits` does not use. The bias makes the last id the first answer."""
    options = {"max_tokens": 2, "logit_bias": {ids[-1]: 100}} if ids[1:] else {"max_tokens": 1}
    assert len(list(model.generate(ids[:-1] or ids, **options))) == options["max_tokens"]
    return model._runner.last_logits()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [WIDE, WIDE_EXPERTS, BASE | {"head_dim": 256, "num_attention_heads": 22}, BASE | {"model_type": "mistral"}],
    ids=["wide", "wide experts", "large heads and groups", "a window"],
)
def test_its_logits_are_the_launches_at_every_number_of_splits(config, has_resident):
    """There is a split for each 64 keys, up to 32. In one of over 256 keys, a warp has several tiles."""
    step, ids = random_program(config), random_ids(17_000)
    models = [Model._of(step, "cuda", len(ids) + 1, is_resident) for is_resident in (True, False)]
    if "leaves no ring" in models[0]._runner.way and models[0]._runner._memory.chip.shared_bytes < 128 * 1024:
        pytest.skip("this chip has too little shared memory for the model")
    assert [model._runner.way.split(",")[0] for model in models] == ["one resident kernel", "launches"]
    lengths = [1, 2, 16, 17, *(64 * n + n % 2 for n in range(1, 34)), 4096, 4097, 8192, 8193, 17_000]
    ours, theirs = (np.stack([next_logits(model, ids[:length]) for length in lengths]) for model in models)
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert_close(errors, "cuda")
    assert "num_experts" in config or errors.max() < 0.03


BUSY = """
import numpy as np, nvfp4
w, x = nvfp4.quantize(np.ones((8192, 4096), "float32")).to("cuda"), nvfp4.to_device(np.ones((512, 4096), "float16"))
out = nvfp4.gemv(w, x)
print(flush=True)
while True:
    nvfp4.gemv(w, x, out=out)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("config", [WIDE, WIDE_EXPERTS], ids=["dense", "experts"])
def test_bits_repeat_over_10000_steps_even_while_another_process_uses_the_gpu(config, has_resident):
    model = Model._of(random_program(config), "cuda", 10_001, is_resident=True)
    alone = list(model.generate([1], temperature=1, seed=0))
    assert len(alone) == 10_000
    with subprocess.Popen([sys.executable, "-c", BUSY], cwd=ROOT, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert list(model.generate([1], temperature=1, seed=0)) == alone
            assert other.poll() is None
        finally:
            other.kill()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_nan_with_the_bits_of_a_missing_word_is_not_waited_for(dtype, has_resident, tmp_path, monkeypatch):
    monkeypatch.setattr(_trial, "is_proven", lambda chip: True)
    toy = Toy(dtype=dtype)
    toy.values["model.embed_tokens.weight"][7].view(np.uint8)[:] = 0xFF
    with pytest.raises(ValueError, match="NaN"):
        next(Model(toy.save(tmp_path)).generate([7]))


@pytest.fixture
def lost_handoff(monkeypatch):
    """The first attention sends its results to the wrong place."""

    def plan(step, chip):
        plan = plan_resident(step, chip)
        plan.phases[2].handoffs["out"] = plan.phases[2].handoffs["parts"]
        return plan

    monkeypatch.setattr(_gpu, "plan_resident", plan)
    monkeypatch.setattr(_resident, "_PATIENCE", 10_000)


@pytest.mark.gpu
def test_a_wait_that_runs_out_is_an_error_and_spoils_nothing(has_resident, lost_handoff):
    model = Model._of(random_program(BASE), "cuda", 50, is_resident=True)
    before = model.logits([1, 2])
    for _ in range(2):
        with pytest.raises(nvfp4.CudaError, match="gave up waiting"):
            next(model.generate([1]))
    np.testing.assert_array_equal(model.logits([1, 2]), before)


@pytest.fixture
def way(has_resident, tmp_path, monkeypatch, capsys):
    """What the log says of a model as it loads, on a chip that is new to us. The model must then work."""
    monkeypatch.setenv("NVFP4_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NVFP4_LOG", "1")
    monkeypatch.setattr(_trial, "_PROVEN", set())

    def load(context=600, **features):
        model = Model(Toy(**features).save(tmp_path), context=context)
        assert len(list(model.generate([1], max_tokens=2))) == 2
        [line] = [line for line in capsys.readouterr().err.splitlines() if "a token on cuda:0 runs by" in line]
        return line.partition("runs by ")[2]

    return load


@pytest.mark.gpu
def test_the_log_says_which_way_and_why(way, monkeypatch):
    assert way(quantised="[qkv]_proj") == "launches, since some of its layers are bfloat16, not NVFP4"
    first = way(context=3)
    assert "in a trial the resident kernel agreed" in first
    assert way().startswith(f"{first} (delete ")
    monkeypatch.setattr(_trial, "is_proven", lambda chip: True)
    assert way().startswith("one resident kernel, since it suits")
    monkeypatch.setenv("NVFP4_LAUNCHES", "1")
    assert way() == "launches, since NVFP4_LAUNCHES is set"


@pytest.mark.gpu
def test_a_trial_that_fails_leaves_launches(way, lost_handoff):
    assert way().startswith("launches, since the resident kernel failed in a trial: the resident kernel gave up")


@pytest.mark.gpu
def test_a_trial_that_disagrees_leaves_launches(way, monkeypatch):
    monkeypatch.setattr(_resident, "_global_scale", lambda w: _resident.GlobalScale(number=1e-4))
    assert way().startswith("launches, since the resident kernel's logits were off by")


@pytest.mark.parametrize(
    ("gain", "seconds", "is_kept"), [(1.01, 0.9, True), (1.01, 1.1, False), (1.1, 0.5, False), (np.nan, 0.5, False)]
)
def test_a_trial_keeps_it_only_if_it_agrees_and_is_faster(gain, seconds, is_kept, tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "cache_path", lambda device: tmp_path / "chip.json")
    monkeypatch.setattr(tuned, "made_for", lambda device: {})
    plan, logits = plan_of(BASE, CHIPS["H100"]), np.ones((5, 9))
    samples = {False: _trial.Outcome(logits, 1), True: _trial.Outcome(gain * logits, seconds)}
    assert _trial.verdict(None, plan, samples.get).is_resident == is_kept
    assert _trial.verdict(None, plan, lambda _: pytest.fail("it was tried again")).is_resident == is_kept

    [path] = tmp_path.iterdir()
    path.write_text("damaged")
    with pytest.raises(SystemExit):
        _trial.verdict(None, plan, lambda is_resident: sys.exit() if is_resident else samples[False])
    assert "did not finish" in _trial.verdict(None, plan, samples.get).reason


def edited(config, edit):
    program = build_program(config, lambda: Shapes(1))
    return replace(program, body=edit(program.body))


def changed(index, **fields):
    return lambda body: [each._replace(**fields) if at == index else each for at, each in enumerate(body)]


BIAS, OTHER = Weight((96,), np.dtype("float32"), None), Buffer("other", 96, BFLOAT16)


# A dense block is: 1 norm, 2 qkv, 3 attention, 4 o, 5 norm, 6 gate and up, 7 down. With experts, 6 is the router.
@pytest.mark.parametrize(
    ("config", "edit", "reason"),
    [
        (BASE, lambda body: [*body[:5], ("new",), *body[5:]], "no phase for tuple"),
        (BASE, lambda body: [*body[:2], body[1]._replace(out=OTHER), *body[2:]], "a norm does not directly follow"),
        (BASE, lambda body: [body[0], body[2]._replace(x=body[0].out), *body[3:]], "no phase sends residual"),
        (BASE, lambda body: [*body[:3], body[2]._replace(start=16), *body[3:]], "in several parts"),
        (BASE, changed(4, x=Buffer("normed", 96, BFLOAT16)), "without a norm"),
        (BASE, changed(4, out=Buffer("other", 96)), "adds to something else"),
        (BASE, changed(3, head_size=128), "not all of one size"),
        (BASE, changed(6, bias=BIAS), "a gated layer is unusual"),
        (BASE | MOE, changed(6, bias=BIAS), "a router has a bias"),
        (BASE | MOE, changed(7, has_shared=True), "a shared expert"),
        (BASE | MOE, changed(9, bias=BIAS), "its experts have biases"),
        (BASE | MOE, changed(9, topk_weights=None), "not those of the router before"),
    ],
)
def test_it_refuses_a_program_that_it_does_not_wholly_recognise(config, edit, reason):
    with pytest.raises(Unsuitable, match=reason):
        plan_resident(edited(config, edit), CHIPS["H100"])
