"""The resident kernel agrees with the launches, never hangs, and repeats its bits."""

import subprocess
import sys

import numpy as np
import pytest

import nvfp4
from nvfp4._core.formats import BFLOAT16, FP8, NVFP4
from nvfp4._tools.random_models.model import RandomCheckpoint, random_program
from nvfp4.llm import Model
from nvfp4.llm._families import build_program
from nvfp4.llm._gpu import trial as _trial
from nvfp4.llm._options import Options
from nvfp4.llm._runner import Segment, Sequence

from tests.helpers import ROOT
from tests.helpers.answers import ids_of
from tests.helpers.models import (
    BASE,
    HYBRID,
    HYBRID_MOE,
    MOE,
    WIDE,
    WIDE_EXPERTS,
    WIDE_HYBRID,
    Toy,
    assert_close,
    random_ids,
)
from tests.helpers.phases import Step


class Mixed(RandomCheckpoint):
    """A checkpoint whose layers each have a random format, or all the one given. FP8 has a scale for each row."""

    def __init__(self, seed, format=None):
        super().__init__(BASE)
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


# A batch has (prefilled tokens, new tokens) for each sequence. These cross the ends of tiles, splits and pages.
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
    checkpoint = RandomCheckpoint(config, "attention")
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
    """Returns the logits after `ids` from a decode step of one token, which `Model.logits` would not use.

    The bias makes the last id the first token of the answer, so that the second step takes it as its input.
    """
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
    models = [Model._of(step, "cuda", len(ids) + 1, is_resident=is_resident) for is_resident in (True, False)]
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


@pytest.mark.gpu
def test_a_wait_that_runs_out_is_an_error_and_spoils_nothing(has_tma, lost_handoff):
    model = Model._of(random_program(BASE), "cuda", 50, is_resident=True)
    before = model.logits(range(9))
    for _ in range(2):
        with pytest.raises(nvfp4.CudaError, match="gave up waiting"):
            next(model.generate([1]))
    np.testing.assert_array_equal(model.logits(range(9)), before)
