"""The choice between the resident kernel and launches."""

import sys

import numpy as np
import pytest

from nvfp4._runtime import tuned
from nvfp4.llm import Model
from nvfp4.llm._gpu import resident as _resident
from nvfp4.llm._gpu import trial as _trial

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
