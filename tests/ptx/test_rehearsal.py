"""The rehearsal must be able to fail."""

import numpy as np
import pytest

import nvfp4
from nvfp4._runtime import caches
from nvfp4._tools.reference.products import Sample

from tests.helpers import rehearsal
from tests.helpers.products import Backend

pytestmark = pytest.mark.usefixtures("has_nvcc")


def multiply_and_quantize(rng):
    Backend("cuda", "direct").check(Sample.random(rng, (8, 2048)), rng.standard_normal(2048).astype(np.float16))
    dense = rng.standard_normal((4, 64)).astype(np.float32)
    assert nvfp4.quantize(nvfp4.to_device(dense)).codes.numpy().tobytes() == nvfp4.quantize(dense).codes.tobytes()


def test_the_stand_ins_assemble():
    folder = rehearsal.build("sm_100a", names=rehearsal.SWAPPED_CUBINS) / "sm_100a"
    assert all((folder / name).read_bytes().startswith(b"\x7fELF") for name in ("direct.cubin", "convert.cubin"))


def test_builds_are_kept_apart_by_compiler_and_a_newer_one_is_preferred(tmp_path):
    for version, names in ("13.0.88", "ab"), ("13.2.86", "ab"), ("13.10.1", "a"):
        (tmp_path / version / "sm_80").mkdir(parents=True)
        for name in names:
            (tmp_path / version / "sm_80" / f"{name}.cubin").touch()
    for ours, used in ((13, 0, 88), "13.2.86"), ((13, 3, 33), "13.3.33"):
        assert rehearsal.newest_build(tmp_path, ours, "sm_80", "ab") == tmp_path / used


@pytest.mark.gpu
@pytest.mark.parametrize("swap", [None, *rehearsal.SWAPS])
def test_a_swapped_operand_in_a_blackwell_wrapper_is_caught(gpu, rng, swap):
    if gpu.capability != (9, 0):
        pytest.skip("needs a Hopper GPU that is not already posing as another")
    folder = rehearsal.build("sm_100a", rehearsal.SWAPS.get(swap, ("", "")), names=rehearsal.SWAPPED_CUBINS)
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
