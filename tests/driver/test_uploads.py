"""A driver may read a copy's source as late as the stream's order allows, pageable or not."""

import ctypes
import gc
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver

import nvfp4
from nvfp4 import _driver
from nvfp4._core.view import View
from nvfp4._driver import holding, memory
from nvfp4._runtime.transfer import enqueue_copy

from tests.helpers.products import poison
from tests.helpers.waiting import wait_until


class LateDriver:
    """Stands for a GPU and its events too. It reads nothing until `finish`."""

    def __init__(self, monkeypatch):
        self.current, self._copies = nullcontext, []
        self._awaited, self._ended = threading.Event(), threading.Event()
        monkeypatch.setattr(_driver, "get_device", lambda _: self)
        monkeypatch.setattr(_driver, "is_capturing", lambda *_: False)
        monkeypatch.setattr(holding, "relaxed_capture", nullcontext)
        monkeypatch.setattr(memory, "Event", lambda *_: SimpleNamespace(wait=self._wait))
        monkeypatch.setattr(driver, "cuMemcpyHtoDAsync", lambda *copy: self._copies.append(copy[:3]) or (0,))
        monkeypatch.setattr(driver, "cuPointerGetAttributes", lambda *_: (0, [int(self.is_pinned)]))

    def upload(self, source, *, is_pinned):
        self.is_pinned, target = is_pinned, np.full(source.shape, np.nan)
        on_gpu = View(target.ctypes.data, target.shape, target.strides, target.dtype, 0, False, target)
        enqueue_copy(on_gpu, View.of_numpy(source), stream=5)
        return target

    def _wait(self):
        self._awaited.set()
        self._ended.wait()

    def finish(self):
        assert self._awaited.wait(60)  # or the thread that waits could start after the patches have been undone
        for copy in self._copies:
            ctypes.memmove(*copy)
        self._ended.set()


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_pageable_array_may_be_changed_and_dropped_at_once(step, monkeypatch):
    gpu, source = LateDriver(monkeypatch), np.arange(64.0)
    target = gpu.upload(source[::step], is_pinned=False)
    source[:] = -1
    del source
    _reusing_freed_memory = [np.full(64 // step, -2.0) for _ in range(20)]
    gpu.finish()
    np.testing.assert_array_equal(target, np.arange(64.0)[::step])


def test_a_pinned_array_is_read_in_the_streams_order_and_lives_until_then(monkeypatch):
    gpu, source = LateDriver(monkeypatch), np.zeros(8)
    target, alive = gpu.upload(source, is_pinned=True), weakref.ref(source)
    source[:] = 3  # as earlier work on the stream might
    del source
    gc.collect()
    assert alive() is not None
    gpu.finish()
    assert target.tolist() == [3] * 8
    wait_until(lambda: alive() is None, seconds=10)


@pytest.mark.gpu
def test_the_driver_tells_pinned_memory_from_pageable(gpu):
    pinned, pageable = np.ctypeslib.as_array(_driver.pinned(gpu, ctypes.c_float * 8)), np.ones(8, np.float32)
    assert [_driver.is_pinned(gpu, array[2:].ctypes.data) for array in (pinned, pageable)] == [True, False]
    pinned[:] = 2
    assert nvfp4.to_device(pinned, out=poison(8, device="cuda"), stream=0).numpy().tolist() == [2] * 8
