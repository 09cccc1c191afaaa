"""Memory is not freed under a kernel, even by a driver whose cuMemFree does not wait."""

import gc

import numpy as np
import pytest
from cuda.bindings import driver

import nvfp4

from tests.helpers.frameworks import STALL_CYCLES, Torch, open_framework
from tests.helpers.products import ones, poison

pytestmark = pytest.mark.gpu


def watch_frees(monkeypatch, observe):
    """Gives a list that gets `observe()` at the start of each free."""
    gc.collect()
    seen, free = [], driver.cuMemFree
    monkeypatch.setattr(driver, "cuMemFree", lambda pointer: seen.append(observe()) or free(pointer))
    return seen


@pytest.mark.parametrize("calls", [1, 3], ids=["first", "repeated"])
@pytest.mark.parametrize("where", ["legacy", "torch", "cupy", "external"])
def test_dropped_weights_wait_for_the_kernel(where, calls, monkeypatch):
    cuda, framework = Torch("cuda").module.cuda, open_framework("cupy" if where == "cupy" else "torch")
    if where == "external":
        owner = open_framework("cupy").new_stream()
        stream = cuda.ExternalStream(owner.ptr)
    else:
        stream = cuda.default_stream() if where == "legacy" else framework.new_stream()
    as_torchs = cuda.ExternalStream(stream.ptr) if where == "cupy" else stream
    w = ones((4, 64)).tensor().to("cuda")
    with framework.using(stream):
        x, y = framework.array(np.ones(64, np.float32)), framework.array(poison(4))
        nvfp4.gemv(w, x)  # loading kernels waits for the GPU
        cuda._sleep(1)
        was_idle = watch_frees(monkeypatch, as_torchs.query)
        for call in range(calls):
            if call == calls - 1:
                with cuda.stream(as_torchs):
                    cuda._sleep(STALL_CYCLES)
            nvfp4.gemv(w, x, out=y)
        del w
        assert was_idle == [True, True]
        assert framework.numpy(y).tolist() == [64] * 4


def test_a_free_during_a_capture_is_put_off_and_not_lost(monkeypatch):
    framework, w = Torch("cuda"), ones((4, 64)).tensor().to("cuda")
    x, garbage = framework.array(np.ones(64, np.float32)), [poison(8, device="cuda")]
    nvfp4.gemv(w, x)
    frees = watch_frees(monkeypatch, lambda: None)
    (y, _), replay = framework.capture(lambda: (nvfp4.gemv(w, x), garbage.clear()))
    assert not frees
    replay()
    _later = poison(8, device="cuda")
    assert len(frees) == 1
    assert framework.numpy(y).tolist() == [64] * 4
