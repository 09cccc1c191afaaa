"""The rehearsal must be able to fail."""

import numpy as np
import pytest

import nvfp4
from cubin_build import toolchain
from nvfp4._runtime import caches
from nvfp4._tools.reference import Sample

from tests.helpers import rehearsal
from tests.helpers.products import Backend

SWAPS = {
    "decode": ("{byte0, byte1, byte2, byte3}, %4", "{byte1, byte0, byte2, byte3}, %4"),
    "load": ("{%0, %1, %2, %3, %4, %5, %6, %7}, [%8]", "{%4, %5, %6, %7, %0, %1, %2, %3}, [%8]"),
    "encode": ("byte, %2, %1", "byte, %1, %2"),
}


@pytest.fixture(autouse=True)
def _needs_nvcc():
    if toolchain.find_nvcc() is None:
        pytest.skip("needs nvcc 13")


def multiply_and_quantize(rng):
    Backend("cuda", "direct").check(Sample.random(rng, (8, 2048)), rng.standard_normal(2048).astype(np.float16))
    dense = rng.standard_normal((4, 64)).astype(np.float32)
    assert nvfp4.quantize(nvfp4.to_device(dense)).codes.numpy().tobytes() == nvfp4.quantize(dense).codes.tobytes()


def test_the_stand_ins_assemble():
    folder = rehearsal.build("sm_100a", names=["direct", "convert"]) / "sm_100a"
    assert all((folder / name).read_bytes().startswith(b"\x7fELF") for name in ("direct.cubin", "convert.cubin"))


@pytest.mark.gpu
@pytest.mark.parametrize("swap", [None, *SWAPS])
def test_a_swapped_operand_in_a_blackwell_wrapper_is_caught(gpu, rng, swap):
    if gpu.capability != (9, 0):
        pytest.skip("needs a Hopper GPU that is not already posing as another")
    folder = rehearsal.build("sm_100a", SWAPS.get(swap, ("", "")), names=["direct", "convert"])
    try:
        with pytest.MonkeyPatch.context() as patch:
            rehearsal.pose_as(patch, gpu, "sm_100a", folder)
            if swap is None:
                multiply_and_quantize(rng)
            else:
                with pytest.raises(AssertionError):
                    multiply_and_quantize(rng)
    finally:
        caches.reset()
