"""Installs the package as users do: into a new environment, outside the checkout, with no nvcc to be found.

These need a package index and take minutes, so they run only with `pytest --installs`.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from cubin_build import toolchain

from tests.helpers.models import SMOL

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
CUBIN_COUNT = sum(len(toolchain.sources(target)) for target in toolchain.TARGETS)


@pytest.fixture(scope="module", autouse=True)
def _asked_for(request):
    if not request.config.getoption("--installs"):
        pytest.skip("needs --installs")


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    program = f"from cubin_build import backend as b; b.build_wheel({str(folder)!r}); b.build_sdist({str(folder)!r})"
    subprocess.run([sys.executable, "-c", program], cwd=toolchain.ROOT, check=True)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{toolchain.ROOT}",
    }


def run_tests_on_what_is_installed(python, *paths):
    subprocess.run([python, "-I", "-c", PYTEST, *paths], cwd=toolchain.ROOT, check=True)


def test_the_wheel_is_small_and_holds_only_the_package(distributions):
    names = zipfile.ZipFile(distributions["wheel"]).namelist()
    assert distributions["wheel"].stat().st_size < 15e6
    assert {name.split("/")[0].split("-")[0] for name in names} == {"nvfp4"}
    assert "nvfp4/py.typed" in names


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_install(distributions, source, tmp_path):
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not shutil.which("nvcc", path=folder))
    hidden = {"CUDA_HOME", "PYTHONPATH", "MAKEFLAGS"}
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | {"PATH": path}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    scripts = Path(tmp_path, "env", "bin")
    run(sys.executable, "-m", "venv", scripts.parent)
    run(scripts / "pip", "install", "--no-cache-dir", distributions[source])
    assert run(scripts / "python", "-c", PROGRAM) == f"[96.0, 96.0, 96.0, 96.0] {CUBIN_COUNT} site-packages\n"
    assert "geomean" in run(scripts / "nvfp4", "bench", "64,256")
    for cubin in scripts.parent.rglob("nvfp4/_cubins/*/*.cubin"):
        assert toolchain.version_in(cubin.read_bytes()) >= (13, 2, 86), cubin
    assert "nvcc" not in run(scripts / "pip", "list")


def test_the_llm_extra_answers_with_no_framework(distributions, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    scripts = tmp_path / "bin"
    subprocess.run([scripts / "pip", "install", f"{distributions['wheel']}[llm]", "pytest", "hypothesis"], check=True)
    # transformers holds tokenizers back, so only here is it the newest.
    run_tests_on_what_is_installed(scripts / "python", "tests/llm/test_text.py")
    assert not re.search("torch|jax|transformers", subprocess.check_output([scripts / "pip", "list"], text=True))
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
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    subprocess.run(
        [python, "-m", "pip", "install", distributions["wheel"], *lowest, "pytest", "hypothesis"], check=True
    )
    tests = [f"tests/{name}" for name in ("driver", "arrays", "ops", "checkpoint", "tools")]
    run_tests_on_what_is_installed(python, *tests)
