"""What each goal of the Makefile would compile, in a copy of the checkout that has no cubins."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from cubin_build import toolchain
from nvfp4._core.chips import target_for

from tests.helpers import ROOT


@pytest.fixture
def compiled_targets(tmp_path):
    for folder in "cubin_build", "nvfp4", "ptx":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("_cubins", "__pycache__"))
    shutil.copy(ROOT / "Makefile", tmp_path)

    def run(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")} | variables
        command = ["make", "--dry-run", f"PYTHON={sys.executable}", *arguments]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        return set(re.findall(r"compile nvfp4/_cubins/(\w+)", printed))

    return run


def test_build_compiles_for_every_chip_or_for_those_named(compiled_targets):
    assert compiled_targets("build") == set(toolchain.TARGETS)
    assert compiled_targets("build", "TARGETS=sm_80 sm_90a") == {"sm_80", "sm_90a"}


def test_run_compiles_nothing_without_a_gpu(compiled_targets):
    assert compiled_targets("run", CUDA_VISIBLE_DEVICES="") == set()


@pytest.mark.gpu
def test_run_compiles_only_for_the_gpu_that_is_present(gpu, compiled_targets, request):
    present = "sm_90a" if request.config.getoption("--rehearse") else target_for(gpu.capability)
    assert compiled_targets("run") == {present}
