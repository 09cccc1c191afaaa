import json
from dataclasses import dataclass

import numpy as np
import pytest

import nvfp4
from nvfp4._plan.choose import candidates
from nvfp4._plan.kernels.direct import Direct
from nvfp4._plan.kernels.persistent import Persistent
from nvfp4._plan.kernels.ring import CpAsync, Tma
from nvfp4._runtime import caches, tuned
from nvfp4._runtime.cubins import chip_of
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Uploaded, Workload
from nvfp4._tools.cli import main
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import assert_meets

WINNERS = {"one": Direct(2, 1, 14), "other": Tma(8, 4, 1, 3, 4, 2, 2), "third": Persistent(4, 3, 11, 5)}


@dataclass(frozen=True)
class Described:
    """All that the cache needs of a GPU."""

    name: str = "NVIDIA B200"
    capability: tuple = (10, 0)
    sm_count: int = 148
    shared_bytes: int = 228 * 1024
    memory_speed: int = 8000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFP4_CACHE_DIR", str(tmp_path / "cache"))
    caches.reset()
    yield tmp_path / "cache"
    caches.reset()


def test_winners_are_added_to_one_file_for_each_kind_of_gpu(folder):
    assert tuned.winners(Described()) == {}
    for key, config in WINNERS.items():
        tuned.save(Described(), {key: config})
    assert tuned.winners(Described()) == WINNERS
    assert tuned.winners(Described(sm_count=74)) == {}
    assert [path.name for path in folder.iterdir()] == ["nvidia-b200-148.json"]


def test_a_failed_write_leaves_the_old_file(folder, monkeypatch):
    path = tuned.save(Described(), WINNERS)
    before = path.read_bytes()

    def fill_the_disk(self, text):
        self.write_bytes(text[:10].encode())
        raise OSError("no space left")

    monkeypatch.setattr(type(path), "write_text", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        tuned.save(Described(), {"new": Direct(1, 2, 16)})
    assert path.read_bytes() == before
    assert list(folder.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (lambda text: text[:50], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"rows": 14', '"rows": "14"'), "is damaged"),
        (lambda text: text.replace('"stages"', '"steps"'), "is damaged"),
        (lambda text: text.replace('"build": "', '"build": "0'), "another build"),
        (lambda text: text.replace("sm_100a", "sm_90a"), "another chip"),
    ],
)
def test_a_damaged_or_stale_file_is_ignored_with_a_warning(spoil, warning):
    path = tuned.save(Described(), WINNERS)
    path.write_text(spoil(path.read_text()))
    with pytest.warns(UserWarning, match=f"ignoring {path}, which .*{warning}"):
        assert tuned.winners(Described()) == {}


@pytest.mark.gpu
def test_later_calls_use_what_tune_found_unless_it_cannot_serve_them(gpu, rng, launched, monkeypatch):
    monkeypatch.setattr(Timer, "copies_for", lambda *_: 2)
    assert main(["tune", "96,512", "--dtype", "float16"]) == 0
    path = tuned.cache_path(gpu)
    assert "96x512 vectors=1/1 float16" in tuned.winners(gpu)
    stored = json.loads(path.read_text())
    odd = CpAsync(1, 2, 1, 1, 5, 1, 1).stored()
    path.write_text(json.dumps({**stored, "winners": dict.fromkeys(stored["winners"], odd)}))
    caches.reset()

    w, x = Sample.random(rng, (96, 512)), rng.standard_normal(513).astype(np.float16)
    for part, kernel in (np.s_[:512], "cp_async"), (np.s_[1:], "direct"):  # the second is not aligned
        y = nvfp4.gemv(w.tensor().to("cuda"), nvfp4.to_device(x)[part], dtype=np.float32)
        assert_meets(expect_gemv(w, x[part]), y)
        assert launched[-1].plan.cubin == kernel


@pytest.mark.gpu
@pytest.mark.parametrize(
    "workload",
    [
        Workload(3001, 5120),
        Workload(7168, 8192, tokens=8, x_type="bfloat16"),
        Workload(2500, 2880, tokens=11, x_type="float32", gated=True),
        Workload(3001, 5120, x_type="float16"),
        Workload(1500, 9216, tokens=64, x_type="bfloat16"),
        Workload(3001, 9472, x_type="bfloat16", gated=True, format="fp8"),
        Workload(5000, 2816, batches=3, x_type="float32"),
        Workload(1500, 9216, tokens=40, x_type="bfloat16", format="fp8"),
        Workload(1028, 6144, tokens=45, x_type="float16"),
        Workload(520, 3072, batches=4, tokens=100, x_type="nvfp4", gated=True, experts=12),
    ],
    ids=str,
)
def test_every_configuration_is_right_on_a_busy_gpu(gpu, workload, monkeypatch):
    """Rings wrap many times here, and a stage that is freed too soon shows."""
    monkeypatch.setattr(Timer, "copies_for", lambda *_: 2)
    uploaded = Uploaded(workload, Timer(gpu))
    configs = list(candidates(uploaded.problem, chip_of(gpu)))
    assert len(configs) > 5
    for config in configs:
        uploaded.calls_with(config, overlap=False)  # which raises if any result is wrong
