"""What each goal of the Makefile would compile, in a copy of the checkout that has no cubins."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cubin_build import toolchain
from nvfp4._core.chips import target_for

from tests.helpers import ROOT


@pytest.fixture
def compiled(tmp_path):
    """Gives the target and the name of each cubin that a run of make would compile."""
    for folder in "cubin_build", "nvfp4", "ptx":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("_cubins", "__pycache__"))
    shutil.copy(ROOT / "Makefile", tmp_path)

    def run(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")} | variables
        command = ["make", "--dry-run", f"PYTHON={sys.executable}", *arguments]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        return set(re.findall(r"compile nvfp4/_cubins/(\w+)/(\w+)", printed))

    return run


@pytest.fixture
def compiled_targets(compiled):
    return lambda *arguments, **variables: {target for target, _ in compiled(*arguments, **variables)}


def test_build_compiles_for_every_chip_or_for_those_named(compiled_targets):
    assert compiled_targets("build") == set(toolchain.TARGETS)
    assert compiled_targets("build", "TARGETS=sm_80 sm_90a") == {"sm_80", "sm_90a"}


@pytest.mark.parametrize(
    ("edited", "names"),
    [
        ("decoder/sample.cu", {"sample"}),
        ("decoder/route.cuh", {"tokens", "resident"}),
        ("products/ring/ring_results.cuh", {"tma", "cp_async"}),  # which they include by way of ring_kernel.cuh
        ("wrappers/types.cuh", {source.stem for source in toolchain.sources("sm_90a")}),
    ],
)
def test_an_edit_rebuilds_only_the_cubins_that_include_the_file(compiled, tmp_path, edited, names):
    for cubin in map(tmp_path.joinpath, toolchain.cubins()):
        cubin.parent.mkdir(parents=True, exist_ok=True)
        cubin.touch()
    assert compiled("build") == set()
    stale = {(cubin.parent.name, cubin.stem) for cubin in toolchain.cubins() if cubin.stem in names}
    assert compiled("build", f"--assume-new=ptx/{edited}") == stale


@pytest.mark.parametrize("source", toolchain.sources("sm_90a"), ids=lambda source: source.stem)
def test_the_compiler_reads_the_headers_that_make_knows_of(has_nvcc, source):
    command = [toolchain.find_nvcc().path, "--generate-dependencies", "-arch=sm_90a", f"-I{toolchain.PTX}", source]
    read = map(Path, subprocess.check_output([*command, *toolchain.FLAGS], text=True).split())
    assert {path for path in read if path.is_relative_to(toolchain.PTX)} == toolchain.inputs(source)


def test_run_compiles_nothing_without_a_gpu(compiled_targets):
    assert compiled_targets("run", CUDA_VISIBLE_DEVICES="") == set()


@pytest.mark.gpu
def test_run_compiles_only_for_the_gpu_that_is_present(gpu, compiled_targets, request):
    present = "sm_90a" if request.config.getoption("--rehearse") else target_for(gpu.capability)
    assert compiled_targets("run") == {present}
