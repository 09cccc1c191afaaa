"""Which chips the build backend has make compile for, in a checkout of its own."""

import pytest

from cubin_build import toolchain

backend = pytest.importorskip("cubin_build.backend")
SOUND, OLD = (f"release 13.2, V{version}" for version in ("13.2.86", "13.2.78"))


@pytest.fixture
def made(tmp_path, monkeypatch):
    """The targets that make is asked for. Nothing is compiled or packed."""
    targets = set()

    def make(command, **_):
        targets.update(command[-1].removeprefix("TARGETS=").split() or toolchain.TARGETS)

    monkeypatch.setattr(backend, "ROOT", tmp_path)
    monkeypatch.setattr(backend, "missing_packages", list)
    monkeypatch.setattr(backend.subprocess, "run", make)
    for name in "build_wheel", "build_editable":
        monkeypatch.setattr(backend.build_meta, name, lambda *_: "nvfp4.whl")
    return targets


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("build", [backend.build_wheel, backend.build_editable])
@pytest.mark.parametrize(
    ("settings", "targets"),
    [
        (None, set(toolchain.TARGETS)),
        ({"cubins": "sm_89,sm_120f"}, {"sm_89", "sm_120f"}),
        ({"cubins": "none"}, set()),
    ],
)
def test_every_chip_is_compiled_for_unless_some_are_named(made, build, settings, targets):
    build("dist", settings)
    assert made == targets


@pytest.mark.parametrize("setting", ["sm_90", "", "sm_80 sm_89", ["sm_80", "sm_89"]])
def test_an_unknown_chip_is_refused(made, setting):
    with pytest.raises(SystemExit, match="cubins must be none, or some of sm_100a,"):
        backend.build_wheel("dist", {"cubins": setting})
    assert made == set()


def test_a_wheel_for_one_chip_takes_no_stale_cubin_of_another(made, tmp_path):
    sound = write(tmp_path / "nvfp4/_cubins/sm_90a/copy.cubin", SOUND)
    old = write(tmp_path / "nvfp4/_cubins/sm_100a/copy.cubin", OLD)
    left_over = write(tmp_path / "build/lib/nvfp4/_cubins/sm_89/copy.cubin", SOUND)
    backend.build_wheel("dist", {"cubins": "sm_80"})
    assert made == {"sm_80", "sm_90a", "sm_100a"}
    assert (sound.exists(), old.exists(), left_over.exists()) == (True, False, False)
