"""The resident kernel: its plan, the choice of it, and that it neither hangs nor strays."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import nvfp4
from nvfp4._core.formats import BFLOAT16, FP8, NVFP4
from nvfp4._runtime import tuned
from nvfp4._tools.random_model import CONFIGS, RandomCheckpoint, random_program
from nvfp4.llm import Model
from nvfp4.llm._families import build_program
from nvfp4.llm._gpu import resident as _resident
from nvfp4.llm._gpu import runner as _gpu
from nvfp4.llm._gpu import trial as _trial
from nvfp4.llm._gpu.phases import Unsuitable, plan_resident
from nvfp4.llm._gpu.resident_launch import resident_launch
from nvfp4.llm._gpu.resident_params import STATIC_BYTES
from nvfp4.llm._options import Options
from nvfp4.llm._program import Buffer
from nvfp4.llm._runner import Segment, Sequence
from nvfp4.llm._weights import Weight

from tests.helpers import ROOT
from tests.helpers.answers import ids_of
from tests.helpers.models import BASE, HYBRID, HYBRID_MOE, MOE, Toy, assert_close, random_ids
from tests.helpers.phases import Step
from tests.helpers.problems import CHIPS

LLAMA_70B = CONFIGS["Llama-3.1-8B"] | {"hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672}
# Layers that take several laps of the rings, and more bands than there are SMs, with ragged ends.
WIDE = BASE | {"hidden_size": 2320, "intermediate_size": 9488, "num_attention_heads": 20, "head_dim": 128}
WIDE_EXPERTS = WIDE | MOE | {"num_experts": 140, "num_experts_per_tok": 5, "moe_intermediate_size": 528}


WIDE_HYBRID = WIDE | HYBRID_MOE | {"linear_num_value_heads": 6, "linear_key_head_dim": 128, "num_experts": 290}


class Shapes(RandomCheckpoint):
    def take(self, name, shape):
        return Weight(shape, (len(shape) == 2 and self._packed_format(name)) or BFLOAT16, None)


def shapes_of(config):
    return build_program(config, lambda: Shapes(1, "attention" if "qwen3_5" in config["model_type"] else "router"))


def plan_of(config, chip):
    return plan_resident(shapes_of(config), chip)


@pytest.mark.parametrize("chip", [name for name, chip in CHIPS.items() if chip.has_tma])
@pytest.mark.parametrize(
    "config", [*CONFIGS.values(), BASE, WIDE, WIDE_EXPERTS, WIDE_HYBRID], ids=lambda each: each["hidden_size"]
)
def test_a_plan_fits_the_chip_and_reads_only_what_was_sent_once(config, chip):
    chip = CHIPS[chip]
    plan = plan_of(config, chip)
    for tokens in range(1, 9 if chip.sm_count > 100 else 2):
        launch = resident_launch(plan, chip, tokens)
        assert launch.plan.grid == (chip.sm_count, 1, 1)
        assert launch.plan.shared_bytes + STATIC_BYTES <= chip.shared_bytes_each(1)
        assert 1 <= launch.in_flight[0] <= launch.in_flight[1] <= launch.slots
    sent = set()
    for phase in plan.phases:
        outputs = [at for name, at in phase.handoffs.items() if name in ("out", "out_squares", "parts")]
        inputs = {at for at in phase.handoffs.values() if at not in outputs}
        assert (inputs if phase.work != "attention" else {min(inputs)}) <= sent
        assert len(sent | set(outputs)) == len(sent) + len(outputs)
        sent |= set(outputs)
        if phase.work == "product":
            assert 0 <= (first := phase.numbers["first_block"]) < chip.sm_count
            assert phase.numbers["bands"] <= phase.numbers["most_bands"] * (chip.sm_count - first)
    assert (min(sent), max(sent) < plan.token_bytes) == (-plan.parts_bytes, True)
    assert sum(phase.work != "product" for phase in plan.phases) == config["num_hidden_layers"]


def test_a_small_layer_goes_to_the_sms_that_its_neighbour_leaves_idle():
    _, qkvz, ba, *_ = plan_of(CONFIGS["Qwen3.6-27B"], CHIPS["H100"]).phases
    assert [(each.numbers["first_block"], each.numbers["most_bands"]) for each in (qkvz, ba)] == [(0, 8), (128, 2)]


@pytest.mark.parametrize(
    ("config", "changes", "reason"),
    [
        (BASE, {"target": "sm_89"}, "no TMA"),
        (BASE, {"sm_count": 1}, "attention needs 2 SMs"),
        (BASE | HYBRID | {"linear_value_head_dim": 15, "linear_num_value_heads": 16}, {}, "an odd size"),
        (BASE | MOE | {"num_experts": 1024}, {}, "among more than 1023"),
        (BASE | MOE | {"num_experts": 20, "num_experts_per_tok": 17}, {}, "more than 16 experts"),
        (BASE | {"hidden_size": 100}, {}, "its width is not a multiple of 16"),
        (BASE | {"intermediate_size": 100}, {}, "columns are not a multiple of 16"),
        (LLAMA_70B, {"sm_count": 48}, "more than 512 rows for each SM"),
        (LLAMA_70B | {"intermediate_size": 53248}, {"shared_bytes": 100 * 1024}, "leaves no ring"),
    ],
)
def test_what_it_does_not_suit(config, changes, reason):
    chip = replace(CHIPS["H100"], **changes)
    with pytest.raises(Unsuitable, match=reason):
        resident_launch(plan_of(config, chip), chip, 1)


class Mixed(RandomCheckpoint):
    """Each layer's format is drawn, or is the one given. FP8 has a scale for each row."""

    def __init__(self, seed, format=None):
        super().__init__(2)
        self._rng, self._formats = np.random.default_rng(seed), [format] if format else [NVFP4, FP8, BFLOAT16]

    def _packed_format(self, name):
        format = self._formats[self._rng.integers(len(self._formats))]
        return format if "_proj" in name and format is not BFLOAT16 else None

    def _random(self, name, shape):
        format, w = super()._random(name, shape)
        if format is FP8:
            w = nvfp4.FP8Tensor(w.codes, self._rng.uniform(0.5, 1.5, shape[0]).astype("float32") * w.global_scale)
        return format, w


def resident_model(config, checkpoint=None, context=2000):
    program = build_program(config, lambda: checkpoint) if checkpoint else random_program(config)
    model = Model._of(program, "cuda", context, is_resident=True)
    if model._runner._memory.chip.shared_bytes < 128 * 1024 and "leaves no ring" in model._runner.way:
        pytest.skip("this chip has too little shared memory for the model")
    assert model._runner._resident_tokens == 8, model._runner.way
    return model


# Each has (prompt's length, tokens) for each sequence. They cross tiles, splits and pages.
BATCHES = (
    [(70, 1)],
    [(0, 2)],
    [(509, 8)],
    [(62, 3), (1023, 2)],
    [(0, 1), (15, 1), (600, 1)],
    [(n * 37, 1) for n in range(8)],
    [(1, 4), (125, 1), (300, 2)],
    [(27, 6)],
    [(3, 2), (190, 2)],
)
SMALL = BASE | {"hidden_size": 272, "attention_bias": True}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "format"),
    [
        (SMALL | {"mlp_bias": True, "intermediate_size": 6208}, None),
        (SMALL | {"intermediate_size": 6208}, NVFP4),
        (SMALL | {"intermediate_size": 6208, "head_dim": 128}, FP8),
        (SMALL | {"intermediate_size": 6208, "model_type": "mistral", "sliding_window": 5}, BFLOAT16),
        (SMALL | MOE | {"moe_intermediate_size": 1040}, NVFP4),
        (SMALL | MOE | {"moe_intermediate_size": 528, "num_experts": 40}, FP8),
        (SMALL | MOE | {"moe_intermediate_size": 272}, BFLOAT16),
        (SMALL | HYBRID | {"head_dim": 256, "num_attention_heads": 18, "linear_conv_kernel_dim": 6}, None),
        (SMALL | HYBRID | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 2}, FP8),
        (SMALL | HYBRID_MOE | {"num_experts": 300}, NVFP4),
        (SMALL | HYBRID_MOE, FP8),
        (SMALL | HYBRID_MOE | {"shared_expert_intermediate_size": 80}, None),
        (SMALL | HYBRID_MOE | {"shared_expert_intermediate_size": 80}, NVFP4),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else getattr(each, "name", "mixed"),
)
def test_every_phase_agrees_with_the_launches_for_every_count_of_tokens(config, format, has_tma):
    """Rounding can tip a router's choice, and DeltaNet's first result, which the norm may magnify from nearly nothing.
    So a few such tokens may differ.
    """
    model, strays, count = resident_model(config, Mixed(0, format)), set(), 0
    for number, sizes in enumerate(BATCHES):
        step, has_routed = Step(model, sizes), False
        is_steady = np.array(
            [length > 0 or "layer_types" not in config for length, count in sizes for _ in range(count)]
        )
        for phase, errors in step.errors():
            has_routed |= bool(phase.router)
            assert np.isfinite(errors).all(), (sizes, phase)
            assert has_routed or (errors[is_steady] < 0.05).all(), (sizes, errors, phase)
            strays |= {(number, token) for token in np.flatnonzero(errors > 0.08)}
        count += step.tokens
    assert {sum(count for _, count in sizes) for sizes in BATCHES} == set(range(1, 9))
    assert len(strays) <= count // 6, strays


@pytest.mark.gpu
@pytest.mark.parametrize("config", [BASE, BASE | HYBRID_MOE], ids=["dense", "hybrid"])
def test_a_nan_in_one_sequence_reaches_no_other(config, has_tma):
    checkpoint = RandomCheckpoint(2, "attention")
    program = build_program(config, lambda: checkpoint)
    checkpoint.taken["model.embed_tokens"].read()[7] = np.nan
    model = Model._of(program, "cuda", 50, is_resident=True)
    assert model._runner._resident_tokens == 8
    prompts = [[1, 2], [3], [4], [5, 6]]
    # The bias makes 7 the third one's first token, so its NaN arises in a step that they all share.
    answers = [model.generate(each, max_tokens=5, logit_bias={7: 100 if each == [4] else -100}) for each in prompts]
    with pytest.raises(ValueError, match="NaN"):
        list(answers.pop(2))
    for prompt, answer in zip([[1, 2], [3], [5, 6]], answers, strict=True):
        tokens = list(answer)
        assert len(tokens) == 5
        wanted = model.score([*prompt, *ids_of(tokens)])[-5:]
        np.testing.assert_allclose([token.logprob for token in tokens], wanted, atol=0.1)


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
def test_its_logits_are_the_launches_at_every_number_of_splits(config, has_tma):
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
@pytest.mark.parametrize("config", [WIDE, WIDE_EXPERTS, WIDE_HYBRID], ids=["dense", "experts", "hybrid"])
@pytest.mark.parametrize("sequences", [1, 7])
def test_bits_repeat_over_10000_steps_even_while_another_process_uses_the_gpu(config, sequences, has_tma):
    """The runner is called directly, since when an answer joins the scheduler's steps depends on the clock."""
    runner = resident_model(config)._runner

    def run():
        batch = []
        for seed in range(sequences):
            pages = [runner.new_page() for _ in range(20 + runner.layout.state_pages)]
            batch.append(
                Segment(Sequence([seed], Options(temperature=1, seed=seed)), 0, 1, pages[:20], True, pages[20:])
            )
        return list(runner.run(batch, lambda: 10_000))

    alone = run()
    assert len({choices[-1][0].id for choices in alone}) > 100
    with subprocess.Popen([sys.executable, "-c", BUSY], cwd=ROOT, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert run() == alone
            assert other.poll() is None
        finally:
            other.kill()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_nan_with_the_bits_of_a_missing_word_is_not_waited_for(dtype, has_tma, tmp_path, monkeypatch):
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
def test_a_wait_that_runs_out_is_an_error_and_spoils_nothing(has_tma, lost_handoff):
    model = Model._of(random_program(BASE), "cuda", 50, is_resident=True)
    before = model.logits(range(9))
    for _ in range(2):
        with pytest.raises(nvfp4.CudaError, match="gave up waiting"):
            next(model.generate([1]))
    np.testing.assert_array_equal(model.logits(range(9)), before)


@pytest.fixture
def way(has_tma, tmp_path, monkeypatch, capsys):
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
    assert way(quantised="[qkv]_proj", dtype=np.float16).startswith(
        "launches, since some of its layers are float16, not"
    )
    first = way(context=3)
    assert "in a trial the resident kernel agreed" in first
    assert way().startswith(f"{first.partition(';')[0]} (delete ")
    monkeypatch.setattr(_trial, "is_proven", lambda chip: True)
    assert way().startswith("one resident kernel, since it suits")
    assert way(**MOE).endswith("of chip; more than 1 at once run by launches, since those are faster")
    monkeypatch.setenv("NVFP4_LAUNCHES", "1")
    assert way() == "launches, since NVFP4_LAUNCHES is set"


@pytest.mark.gpu
def test_a_trial_that_fails_leaves_launches(way, lost_handoff):
    assert way().startswith("launches, since the resident kernel failed in a trial: the resident kernel gave up")


@pytest.mark.gpu
def test_a_trial_that_disagrees_leaves_launches(way, monkeypatch):
    monkeypatch.setattr(_resident.ResidentKernel, "_global_scale", lambda self, w: self._number(0))
    assert way().startswith("launches, since the resident kernel's logits were off by")


@pytest.mark.parametrize(
    ("gains", "seconds", "most"),
    [
        ((1.01, 1, 1), (0.9, 0.9, 0.9), 8),
        ((1.01, 1, 1), (0.9, 0.9, 1.1), 2),
        ((1.01, 1, 1), (0.9, 1.1, 0.9), 1),
        ((1.01, 1, 1), (1.1, 0.9, 0.9), 0),
        ((1, 1, 1.1), (0.5, 0.5, 0.5), 0),
        ((np.nan, 1, 1), (0.5, 0.5, 0.5), 0),
    ],
)
def test_a_trial_keeps_it_only_if_it_agrees_and_is_faster(gains, seconds, most, tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "cache_path", lambda device: tmp_path / "chip.json")
    monkeypatch.setattr(tuned, "made_for", lambda device: {})

    def attempt(tokens, is_resident):
        at = (1, 2, 8).index(tokens)
        return (
            _trial.Outcome(np.full((5, 9), gains[at]), seconds[at])
            if is_resident
            else _trial.Outcome(np.ones((5, 9)), 1)
        )

    assert _trial.verdict(None, "shape", 8, attempt).tokens == most
    assert _trial.verdict(None, "shape", 8, lambda *_: pytest.fail("it was tried again")).tokens == most

    [path] = tmp_path.iterdir()
    path.write_text("damaged")
    with pytest.raises(SystemExit):
        _trial.verdict(None, "shape", 8, lambda tokens, is_resident: sys.exit() if is_resident else attempt(1, False))
    assert "did not finish" in _trial.verdict(None, "shape", 8, attempt).reason


def edited(config, edit):
    program = shapes_of(config)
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
        (BASE | HYBRID, changed(3, start=500), "parts leave a gap"),
        (BASE | HYBRID, lambda body: [*body[:3], *body[4:]], "no phase sends qkvzba"),
        (BASE | HYBRID, lambda body: [*body[:13], body[12], *body[13:]], "a sigmoid gate does not directly follow"),
        (BASE | {"mlp_bias": True}, lambda body: [*body[:6], body[7], body[6], *body[8:]], "a SiLU does not directly"),
        (BASE, changed(4, x=Buffer("normed", 96, BFLOAT16)), "a layer's x is unusual"),
        (BASE, changed(4, out=Buffer("other", 96)), "adds to something else"),
        (BASE, changed(3, head_size=128), "not all of one size"),
        (BASE, changed(6, bias=BIAS), "a gated layer is unusual"),
        (BASE | MOE, lambda body: [*body[:10], body[9], *body[10:]], "does not take their gated results"),
        (BASE | MOE, lambda body: [*body[:9], body[7], *body[9:]], "no phase sends experts' hidden"),
        (BASE | MOE, changed(9, bias=BIAS), "its experts have biases"),
        (BASE | MOE, changed(9, topk_weights=None), "not those of the router before"),
    ],
)
def test_it_refuses_a_program_that_it_does_not_wholly_recognise(config, edit, reason):
    with pytest.raises(Unsuitable, match=reason):
        plan_resident(edited(config, edit), CHIPS["H100"])
