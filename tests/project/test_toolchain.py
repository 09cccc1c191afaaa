"""The choice of compiler, among stand-ins that only say their version and write it to their output."""

import runpy
import sys

import pytest

from cubin_build import toolchain

FAKE_NVCC = """#!/bin/sh
text="Cuda compilation tools, release 13.0, V{version}"
for last; do :; done
if [ "$1" = --version ]; then echo "$text"; else echo "$text" > "$last"; fi
"""


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    def install(*versions):
        for version in versions:
            (tmp_path / version).mkdir()
            (tmp_path / version / "nvcc").write_text(FAKE_NVCC.format(version=version))
            (tmp_path / version / "nvcc").chmod(0o755)
        monkeypatch.setenv("PATH", ":".join(str(tmp_path / version) for version in versions))

    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(toolchain, "packaged_tool", lambda _: None)
    return install


def test_an_older_nvcc_is_passed_over(on_path):
    on_path("12.9.86", "13.2.78", "13.2.86", "13.3.33")
    assert toolchain.find_nvcc().version == (13, 2, 86)
    assert toolchain.missing_packages() == []


def test_with_only_an_older_one_a_sound_one_is_asked_for(on_path):
    on_path("13.2.78")
    assert toolchain.missing_packages() == [toolchain.NVCC_PACKAGES]


def test_an_older_one_builds_for_earlier_chips_and_says_what_it_leaves_out(on_path, tmp_path, monkeypatch, capsys):
    on_path("13.0.88")
    hopper, blackwell = (tmp_path / target / "copy.cubin" for target in ("sm_90a", "sm_100a"))
    blackwell.parent.mkdir()
    blackwell.write_text("stale")
    for cubin in hopper, blackwell:
        monkeypatch.setattr(sys, "argv", ["cubin_build", "compile", str(cubin)])
        runpy.run_module("cubin_build")
    assert toolchain.version_in(hopper.read_bytes()) == (13, 0, 88)
    assert not blackwell.exists()
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"left out {blackwell}: nvcc 13.0.88 may miscompile")


def test_an_older_one_makes_no_wheel(on_path, tmp_path):
    pytest.importorskip("setuptools")
    from cubin_build import backend

    on_path("13.0.88")
    with pytest.raises(SystemExit, match=r"a wheel needs nvcc 13\.2\.86 or later: pip install"):
        backend.build_wheel(str(tmp_path))
