"""Installs the package as users do: into a new environment, outside the checkout, with no nvcc to be found.

These need a package index and take minutes, so they run only with `pytest --installs`.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest

from cubin_build import toolchain

from tests.helpers.models import SMOL
from tests.helpers.once import made_once

PROGRAM = """
import numpy as np, nvfp4, pathlib
folder = pathlib.Path(nvfp4.__file__).parent
w = nvfp4.quantize(np.full((4, 32), 3, np.float32), global_scale=1)
print(nvfp4.gemv(w, np.ones(32, np.float32)).tolist(), len(list(folder.glob("_cubins/*/*.cubin"))), folder.parent.name)
"""
# The package is imported first, since pytest then puts the checkout on the path for the tests' helpers.
PYTEST = """
import nvfp4, pytest, sys
assert nvfp4.__file__.startswith(sys.prefix), nvfp4.__file__
sys.exit(pytest.main(["-q", *sys.argv[1:]]))
"""
QUICKEST_TARGET = "sm_80"


@pytest.fixture(scope="module", autouse=True)
def _asked_for(request):
    if not request.config.getoption("--installs"):
        pytest.skip("needs --installs")


@pytest.fixture(scope="module")
def distributions():
    def build(folder):
        program = f"from cubin_build import backend as b; f = {str(folder)!r}; b.build_wheel(f); b.build_sdist(f)"
        subprocess.run([sys.executable, "-c", program], cwd=toolchain.ROOT, check=True)

    folder = made_once("dist", build)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{toolchain.ROOT}",
    }


def new_environment(folder):
    """Returns its folder of scripts, and the command that runs our pip on it, which is quicker than giving it one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin", [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]


def run_tests_on_what_is_installed(python, *paths):
    subprocess.run([python, "-I", "-c", PYTEST, *paths], cwd=toolchain.ROOT, check=True)


def test_the_wheel_is_small_and_holds_only_the_package(distributions):
    names = zipfile.ZipFile(distributions["wheel"]).namelist()
    assert distributions["wheel"].stat().st_size < 15e6
    assert {name.split("/")[0].split("-")[0] for name in names} == {"nvfp4"}
    assert "nvfp4/py.typed" in names


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_the_sources_that_are_handed_out_are_those_that_were_compiled_for_every_chip(distributions, source, tmp_path):
    """So an install from them need compile for only one chip to show that they build."""
    if source == "sdist":
        with tarfile.open(distributions["sdist"]) as archive:
            archive.extractall(tmp_path, filter="data")
    else:
        subprocess.run(["git", "clone", "--quiet", toolchain.ROOT], cwd=tmp_path, check=True)

    def build_inputs(root):
        paths = root / "Makefile", *root.glob("cubin_build/*.py"), *root.glob("ptx/**/*.cu*")
        return {path.relative_to(root): path.read_text() for path in paths}

    [copy] = tmp_path.iterdir()
    assert build_inputs(copy) == build_inputs(toolchain.ROOT), "git installs only what is committed"
    assert not (copy / "nvfp4" / "_cubins").exists()


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_install(distributions, source, tmp_path):
    targets = toolchain.TARGETS if source == "wheel" else (QUICKEST_TARGET,)
    settings = [] if source == "wheel" else ["--config-settings", f"cubins={QUICKEST_TARGET}"]
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not shutil.which("nvcc", path=folder))
    hidden = {"CUDA_HOME", "PYTHONPATH", "MAKEFLAGS"}
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | {"PATH": path}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    scripts, pip = new_environment(tmp_path / "env")
    run(*pip, "install", "--no-cache-dir", *settings, distributions[source])
    cubins = len(toolchain.cubins(targets))
    assert run(scripts / "python", "-c", PROGRAM) == f"[96.0, 96.0, 96.0, 96.0] {cubins} site-packages\n"
    assert "geomean" in run(scripts / "nvfp4", "bench", "64,256")
    for cubin in scripts.parent.rglob("nvfp4/_cubins/*/*.cubin"):
        assert toolchain.version_in(cubin.read_bytes()) >= (13, 2, 86), cubin
    assert "nvcc" not in run(*pip, "list")


def test_the_llm_extra_answers_with_no_framework(distributions, tmp_path):
    scripts, pip = new_environment(tmp_path)
    subprocess.run([*pip, "install", f"{distributions['wheel']}[llm]", "pytest", "hypothesis"], check=True)
    # transformers holds tokenizers back, so only here is it the newest.
    run_tests_on_what_is_installed(scripts / "python", "tests/llm/test_text.py")
    assert not re.search("torch|jax|transformers", subprocess.check_output([*pip, "list"], text=True))
    command = [scripts / "nvfp4", "generate", SMOL, "What is the capital of France?", "--max-tokens", "8"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if "hub did not give it" in done.stderr:
        pytest.skip(done.stderr)
    assert "Paris" in done.stdout, done.stderr


def test_the_lowest_declared_versions(distributions, tmp_path):
    """The tests that lean on each dependency, in an environment that has only those versions."""
    declared = tomllib.loads((toolchain.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in declared]
    assert all("==" in requirement for requirement in lowest)
    scripts, pip = new_environment(tmp_path)
    subprocess.run([*pip, "install", distributions["wheel"], *lowest, "pytest", "hypothesis"], check=True)
    tests = [f"tests/{name}" for name in ("driver", "arrays", "ops", "checkpoint", "tools")]
    run_tests_on_what_is_installed(scripts / "python", *tests)
