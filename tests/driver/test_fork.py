"""The driver does not survive a fork."""

import pytest
from cuda.bindings import driver

import nvfp4
from nvfp4._driver.status import call

from tests.helpers.programs import run_program

FORK = """
import os
import numpy as np, nvfp4
from cuda.bindings import driver
from tests.helpers.products import ones

w, x = ones((4, 64)).tensor(), np.ones(64, np.float32)
calls = [lambda: w.to("cuda"), lambda: nvfp4.to_device(x)]
if {parent_uses_nvfp4}:
    on_gpu, y = (w.to("cuda"), nvfp4.to_device(x)), nvfp4.to_device(x[:4])
    calls += [lambda: nvfp4.gemv(*on_gpu, out=y), lambda: nvfp4.gemv(*on_gpu), y.numpy]
    calls[2]()
else:
    driver.cuInit(0)
if os.fork() == 0:
    for each in calls:
        try:
            each()
        except nvfp4.CudaError as error:
            print("fork" in str(error) and "spawn" in str(error), end=" ")
    calls = each = on_gpu = y = None
    print(nvfp4.gemv(w, x).sum(), flush=True)
    os._exit(0)
assert os.wait()[1] == 0
print(nvfp4.gemv(w.to("cuda"), x).sum())
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("parent_uses_nvfp4", "calls"), [(True, 5), (False, 2)])
def test_a_forked_child_is_told_to_spawn_and_keeps_the_cpu(parent_uses_nvfp4, calls):
    assert run_program(FORK.format(parent_uses_nvfp4=parent_uses_nvfp4)) == "True " * calls + "256.0\n256.0\n"


def test_the_status_that_a_child_gets_is_explained():
    with pytest.raises(nvfp4.CudaError, match=r"fork.*spawn"):
        call(lambda: (driver.CUresult.CUDA_ERROR_NOT_INITIALIZED,))
