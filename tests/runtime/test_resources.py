"""Threads, contexts and running out of memory."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver

import nvfp4
from nvfp4 import _driver
from nvfp4._driver.status import call
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import assert_meets, ones, poison, put, to_host


def in_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.fixture
def eager_thread_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("eager_thread_switches")
@pytest.mark.parametrize("vectors", [1, 4])
def test_eight_threads_on_their_own_streams(device, vectors, rng):
    """All have the same shapes, and so share one prepared launch, but each has its own weights."""
    weights = [Sample.random(rng, (64, 256), 0.01 * (1 + number)) for number in range(8)]
    inputs = rng.standard_normal((8, 200 if device == "cuda" else 10, vectors, 256), np.float32)
    start = threading.Barrier(8, timeout=60)

    def work(w, xs):
        stream = _driver.Stream(_driver.get_device(0)) if device == "cuda" else None
        weight, x, out = w.tensor().to(device), put(xs, device), poison(*xs.shape[:-1], 64, device=device)
        start.wait()
        for step in range(len(xs)):
            nvfp4.gemv(weight, x[step], out=out[step], stream=stream)
        return to_host(out)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, weights, inputs))
    for w, xs, result in zip(weights, inputs, results, strict=True):
        assert_meets(expect_gemv(w, xs), result)


def assert_context_is_kept(rng):
    context, w = int(call(driver.cuCtxGetCurrent)), Sample.random(rng, (64, 256), 0.01)
    x = rng.standard_normal((5, 256), np.float32)

    def checked(value):
        assert int(call(driver.cuCtxGetCurrent)) == context
        return value

    weight, vectors = checked(w.tensor().to("cuda")), checked(nvfp4.to_device(x))
    assert_meets(expect_gemv(w, x), checked(checked(nvfp4.gemv(weight, vectors)).numpy()))
    assert_meets(expect_gemv(w, x[0]), checked(nvfp4.gemv(weight, x[0])))
    checked(checked(nvfp4.quantize(vectors)).dequantize())
    with pytest.raises(nvfp4.CudaError):
        nvfp4.to_device(np.broadcast_to(np.uint8(0), 1 << 42))
    del weight, vectors
    checked(gc.collect())


@pytest.mark.gpu
def test_a_thread_with_no_context_is_left_with_none(rng):
    def work():
        assert int(call(driver.cuCtxGetCurrent)) == 0
        assert_context_is_kept(rng)

    in_new_thread(work)


@pytest.mark.gpu
def test_the_callers_own_context_stays_current(rng):
    """It is on the last GPU, so where there are several this shows that the current device is kept too."""

    def work():
        last = call(driver.cuDeviceGet, call(driver.cuDeviceGetCount) - 1)
        options = (None, 0) if driver.CUDA_VERSION >= 13000 else (0,)
        context = call(driver.cuCtxCreate, *options, last)
        try:
            weight = ones((1, 16)).tensor().to("cuda:0")
            assert nvfp4.gemv(weight, np.ones(16, np.float32)) == 16
            assert int(call(driver.cuCtxGetCurrent)) == int(context)
            assert_context_is_kept(rng)
        finally:
            call(driver.cuCtxDestroy, context)

    in_new_thread(work)


@pytest.mark.gpu
def test_running_out_of_gpu_memory_is_an_error_that_passes(rng):
    tall, many = ones((1 << 20, 16)).tensor().to("cuda"), nvfp4.to_device(np.ones((1 << 19, 16), np.float32))
    with pytest.raises(nvfp4.CudaError, match=f"could not allocate {1 << 41:,} bytes.*OUT_OF_MEMORY"):
        nvfp4.gemv(tall, many)
    vast = nvfp4.Tensor(*(np.broadcast_to(np.zeros(n, np.uint8), (1 << 26, n)) for n in (1 << 15, 1 << 12)))
    with pytest.raises(nvfp4.CudaError, match="OUT_OF_MEMORY"):
        vast.to("cuda")

    w, x = Sample.random(rng, (64, 256), 0.01), rng.standard_normal((3, 256), np.float32)
    assert_meets(expect_gemv(w, x), nvfp4.gemv(w.tensor().to("cuda"), nvfp4.to_device(x)))
