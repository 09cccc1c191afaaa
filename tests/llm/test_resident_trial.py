"""The choice between the resident kernel and launches."""

import functools
import multiprocessing
import os

import numpy as np
import pytest

from nvfp4._runtime import tuned
from nvfp4.llm import Model
from nvfp4.llm._gpu import resident as _resident
from nvfp4.llm._gpu import trial as _trial
from nvfp4.llm._gpu.runner import _TRIAL_STOPS

from tests.helpers.models import MOE, Toy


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
    monkeypatch.setattr(_resident.ResidentKernel, "_global_scale", lambda self, w: self._constant(0))
    assert way().startswith("launches, since the resident kernel's logits were off by")


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "cache_path", lambda device: tmp_path / "chip.json")
    monkeypatch.setattr(tuned, "made_for", lambda device: {})
    return functools.partial(_trial.verdict, None, "shape", 8)


def agreeing(tokens, is_resident):
    return _trial.Outcome(np.ones((5, 9)), 0.5 if is_resident else 1)


def never(*_):
    pytest.fail("it was tried again")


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
def test_a_trial_keeps_it_only_if_it_agrees_and_is_faster(gains, seconds, most, verdict):
    def attempt(tokens, is_resident):
        at = (1, 2, 8).index(tokens)
        return _trial.Outcome(np.full((5, 9), gains[at]), seconds[at]) if is_resident else agreeing(tokens, False)

    assert verdict(attempt).tokens == verdict(never).tokens == most


@pytest.mark.parametrize("noise", [0.01, 0.015, 0.03])
@pytest.mark.parametrize(("fault", "most"), [(0, 8), (0.2, 0)], ids=["right", "wrong"])
def test_chance_does_not_decide_where_rounding_tips_routers(noise, fault, most, verdict, rng, tmp_path):
    """Every way has its own error at each position, so that two of them differ by about `noise` at the median."""

    def attempt(tokens, is_resident):
        sizes = noise / 2**0.5 * rng.lognormal(0, 0.4, (len(_TRIAL_STOPS), 1)) + fault * is_resident
        return _trial.Outcome(1 + sizes * rng.standard_normal((len(sizes), 200)), 0.5 if is_resident else 1)

    for _ in range(30):
        assert verdict(attempt).tokens == most
        next(tmp_path.glob("*.json")).unlink()


def test_a_model_whose_logits_are_not_numbers_gives_no_verdict(verdict):
    assert verdict(lambda *_: _trial.Outcome(np.full((5, 9), np.nan), 1)).tokens == 0
    assert verdict(agreeing).tokens == 8


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, MemoryError])
def test_a_trial_that_is_interrupted_gives_no_verdict(kind, verdict):
    def attempt(tokens, is_resident):
        if is_resident:
            raise kind
        return agreeing(tokens, False)

    for _ in range(3):
        with pytest.raises(kind):
            verdict(attempt)
    assert verdict(agreeing).tokens == 8


@pytest.mark.parametrize(("deaths", "most"), [(1, 8), (2, 0)])
def test_only_trials_that_keep_ending_their_process_count_against_the_kernel(deaths, most, verdict):
    def attempt(tokens, is_resident):
        return os._exit(0) if is_resident else agreeing(tokens, False)

    for _ in range(deaths):
        process = multiprocessing.get_context("fork").Process(target=verdict, args=[attempt])
        process.start()
        process.join()
    assert verdict(agreeing).tokens == verdict(never).tokens == most


def test_a_damaged_verdict_is_replaced(verdict, tmp_path):
    verdict(agreeing)
    next(tmp_path.glob("*.json")).write_text("damaged")
    assert verdict(agreeing).tokens == verdict(never).tokens == 8
