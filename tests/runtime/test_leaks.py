"""Each kind of call is measured apart, so that a leak in one cannot hide among the others."""

import gc
import sys

import numpy as np
import pytest
from cuda.bindings import driver

import nvfp4
from nvfp4 import _driver
from nvfp4._ops import repeats
from nvfp4._runtime import caches
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.memory import resident_bytes
from tests.helpers.products import assert_meets, poison, put

MIB = 1 << 20
GPU_CALLS = {"with out": 50_000, "without out": 50_000, "new buffers": 1_000, "new shapes": 2_000}
CPU_CALLS = 1_000


def memory_in_use(device):
    """Python's objects, the process's bytes and the GPU's bytes."""
    gc.collect()
    resident = resident_bytes()
    free = total = 0
    if device == "cuda":
        with _driver.get_device(0).current():
            status, free, total = driver.cuMemGetInfo()
        assert not status
    return np.array([sys.getallocatedblocks(), resident, total - free])


def assert_no_leak(kind, device, rng, calls):
    w, x = Sample.random(rng, (512, 256), 0.01), rng.standard_normal((4, 256), np.float32)
    weight, vectors, out = w.tensor().to(device), put(x, device), poison(4, 512, device=device)

    def operands(number):
        rows, columns, count = 1 + number % 512, 16 * (1 + number // 512), 1 + number % 3
        return weight[:rows, :columns], vectors[:count, :columns], out[:count, :rows]

    shapes = rng.permutation(512 * 16).tolist()
    usual = [operands(shapes.pop()) for _ in range(25)]

    def run(count):
        for number in range(count):
            part, xs, target = operands(shapes.pop()) if kind == "new shapes" else usual[number % len(usual)]
            if kind == "new buffers":
                part, xs, target = w.tensor().to(device), put(x, device), poison(4, 512, device=device)
            nvfp4.gemv(part, xs, out=None if kind == "without out" else target)
        if kind.startswith("new"):  # these rightly fill the caches, up to their bounds
            caches.reset()
        return memory_in_use(device)

    before = run(min(calls, 2_000))  # which loads kernels, and grows the allocators' pools
    objects, host_bytes, gpu_bytes = run(calls) - before
    assert objects < calls / 5, "objects leak"
    assert host_bytes < 16 * MIB
    assert gpu_bytes < 8 * MIB, "GPU memory leaks"
    assert_meets(expect_gemv(w, x), nvfp4.gemv(weight, vectors))


@pytest.mark.parametrize("kind", GPU_CALLS)
def test_calls_leak_nothing(kind, device, rng):
    assert_no_leak(kind, device, rng, GPU_CALLS[kind] if device == "cuda" else CPU_CALLS)


def test_one_object_for_each_call_without_out_would_be_caught(device, rng, monkeypatch):
    leaked, make_again = [], repeats.make_again
    monkeypatch.setattr(repeats, "make_again", lambda *arguments: leaked.append(object()) or make_again(*arguments))
    with pytest.raises(AssertionError, match="objects leak"):
        assert_no_leak("without out", device, rng, CPU_CALLS)
