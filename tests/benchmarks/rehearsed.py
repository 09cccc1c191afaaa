"""Runs another module on a Hopper GPU, but with the code that is built for Ampere, which multiplies by `mma.sync`.

    python -m tests.benchmarks.rehearsed tests.benchmarks.many_tokens
    python -m tests.benchmarks.rehearsed nvfp4 bench --model Llama-3.1-8B --generate

The plans are for an A100's shared memory, and for this GPU's number of SMs. It shows how near that code comes to this
GPU's own limits, and not the speed of any other chip. Blackwell's code cannot be timed so, since its rehearsal has a
long stand-in for the instruction that converts FP4.
"""

import runpy
import sys

import pytest

from nvfp4 import _driver

from tests.helpers import rehearsal


def main():
    gpu = _driver.get_device(0)
    with pytest.MonkeyPatch.context() as patch:
        rehearsal.pose_as(patch, gpu, "sm_80", rehearsal.build("sm_80"), sm_count=gpu.sm_count)
        patch.setattr(sys, "argv", sys.argv[1:])
        runpy.run_module(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
