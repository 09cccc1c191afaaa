"""torch sees only its own ops, so a trace of a bare call would replay without the product."""

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.frameworks import Torch
from tests.helpers.products import assert_meets, poison

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from nvfp4.torch import Linear  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

TRACERS = {
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
}


@pytest.fixture(params=TRACERS)
def trace(request):
    return TRACERS[request.param]


@pytest.fixture
def w(rng):
    return Sample.random(rng, (8, 64), 0.01)


def test_a_trace_of_a_bare_call_is_refused(trace, device, w):
    framework, weight = Torch(device), w.tensor().to(device)
    x, out = framework.array(np.ones(64, np.float32)), framework.array(poison(8))
    for call in (
        lambda x: nvfp4.gemv(weight, x),
        lambda x: nvfp4.gemv(weight, x, out=out),
        lambda x: nvfp4.quantize(x).codes,
    ):
        for _ in range(3):  # so that it is a repeat
            call(x)
        with pytest.raises(TypeError, match=r"use nvfp4\.torch"):
            trace(call, x)


def test_a_trace_of_the_layer_follows_its_input(trace, device, w, rng):
    framework, (first, second) = Torch(device), rng.standard_normal((2, 3, 64), np.float32)
    traced = trace(Linear(w.tensor(), device=device), framework.array(first))
    assert_meets(expect_gemv(w, second), framework.numpy(traced(framework.array(second))))


def test_a_mode_that_does_not_trace_is_no_obstacle(device, w):
    framework, x = Torch(device), np.ones(64, np.float32)
    vector, out = framework.array(x), framework.array(poison(8))
    with torch.device(device):
        nvfp4.gemv(w.tensor().to(device), vector, out=out)
    assert_meets(expect_gemv(w, x), framework.numpy(out))
