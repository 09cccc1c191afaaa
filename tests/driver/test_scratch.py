"""A GPU with no memory pools, as some virtual ones are."""

import gc
import weakref

import numpy as np
import pytest
from cuda.bindings import driver

import nvfp4
from nvfp4 import _driver
from nvfp4._driver import holding
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import assert_meets, poison, put, random_x
from tests.helpers.waiting import wait_until

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _no_pools(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "has_memory_pools", False)
    for name in "cuMemPoolCreate", "cuMemAllocFromPoolAsync", "cuMemAllocAsync":
        monkeypatch.setattr(driver, name, lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None))


class SumOverExperts:
    """Of enough tokens to take two launches."""

    def __init__(self, gpu, rng, tokens):
        w, x = Sample.random(rng, (8, 300, 1024), 1e-4), random_x(rng, (tokens, 4, 1024), "bfloat16")
        ids, factors = rng.integers(8, size=(tokens, 4), dtype=np.int32), rng.random((tokens, 4), np.float32)
        self.expected = expect_gemv(w, x, ids=ids).summed_over(ids, factors)
        self.stream, self.outs = _driver.Stream(gpu), poison(10, tokens, 300, device="cuda")
        self._operands = w.tensor().to("cuda"), put(x, "cuda")
        self._routing = {"experts": put(ids, "cuda"), "expert_weights": put(factors, "cuda")}

    def enqueue(self, at):
        nvfp4.gemv(*self._operands, **self._routing, out=self.outs[at], stream=self.stream)


def test_streams_take_turns_with_the_scratch_memory(gpu, rng):
    sums = [SumOverExperts(gpu, rng, tokens) for tokens in (100, 300, 200)]
    for at in range(10):
        for each in sums:
            each.enqueue(at)
    for each in sums:
        for result in each.outs.numpy():
            assert_meets(each.expected, result)


def test_a_graph_has_its_own_memory_for_as_long_as_it_lives(gpu, rng):
    work = SumOverExperts(gpu, rng, 200)
    work.enqueue(0)

    def capture():
        return _driver.Graph(gpu, work.stream.handle, lambda: work.enqueue(1))

    graph, memory = capture(), weakref.ref(holding._held_by_graphs[-1][1])
    capture()
    graph.replay()
    assert_meets(work.expected, work.outs[1])
    # The nodes sort the ids, convert x, multiply, and sum the slots. None allocates.
    assert (graph.nodes, memory() is None) == (4, False)
    del graph
    gc.collect()

    def is_freed_by_the_next_capture():
        capture()
        return memory() is None

    wait_until(is_freed_by_the_next_capture, seconds=5)  # the driver tells of a graph's end a little later


def test_a_strided_upload_on_a_stream(gpu):
    out, values = poison(6, 8, device="cuda"), np.arange(24, dtype=np.float32).reshape(6, 4)
    nvfp4.to_device(values, out=out[:, ::2], stream=_driver.Stream(gpu))
    np.testing.assert_array_equal(out.numpy()[:, ::2], values)
