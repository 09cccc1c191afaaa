"""Streams, events and graphs. A stream is passed around as its integer handle."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cuda.bindings import driver

from .device import Device
from .status import GpuFault, call

# This is CU_STREAM_LEGACY. The handle 0 is never used, because it means the per-thread stream when
# CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM is set.
LEGACY_STREAM = 1


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Keeps this thread's driver calls within the block from invalidating a graph capture that they are not part of."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call(driver.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        call(driver.cuThreadExchangeStreamCaptureMode, before)


def on_collection(owner: object, device: Device, release: Callable[[], object]) -> None:
    """Calls `release` when `owner` is collected, which may be on any thread and at any time."""
    process = os.getpid()

    def finalize() -> None:
        if os.getpid() == process:  # a forked child has only a copy of the handle
            # After a sticky fault nothing can be released, and the program gets the error from a call of its own.
            with suppress(GpuFault), device.current(), relaxed_capture():
                release()

    weakref.finalize(owner, finalize).atexit = False  # the driver releases everything when the process exits


def release_with(owner: object, device: Device, release: Callable[..., Any], handle: Any) -> None:
    """Calls the driver's function `release` on `handle` when `owner` is collected."""
    on_collection(owner, device, lambda: call(release, handle))


def synchronize(device: Device, stream: int) -> None:
    with device.current():
        call(driver.cuStreamSynchronize, stream)


def is_capturing(device: Device, stream: int) -> bool:
    with device.current():
        return bool(call(driver.cuStreamIsCapturing, stream))


class Stream:
    """A stream that does not wait for the legacy stream."""

    def __init__(self, device: Device) -> None:
        with device.current():
            self.handle = int(call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        release_with(self, device, driver.cuStreamDestroy, self.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Event:
    """A CUDA event, which is recorded at the present end of `stream` when it is created.

    With `spins`, a thread that waits for it keeps its core busy, and so goes on sooner than one that has slept.
    """

    def __init__(self, device: Device, stream: int, *, timed: bool = False, spins: bool = False) -> None:
        flags = driver.CUevent_flags
        self._device = device
        with device.current():
            untimed = flags.CU_EVENT_DISABLE_TIMING | (0 if spins else flags.CU_EVENT_BLOCKING_SYNC)
            self._handle = call(driver.cuEventCreate, flags.CU_EVENT_DEFAULT if timed else untimed)
            release_with(self, device, driver.cuEventDestroy, self._handle)
            self.record(stream)
        self.handle = int(self._handle)

    def record(self, stream: int) -> None:
        """Records the event again, at the present end of `stream`. The GPU must be current."""
        call(driver.cuEventRecord, self._handle, stream)

    def make_stream_wait(self, stream: int) -> None:
        """Makes later work on `stream` wait for this event."""
        with self._device.current():
            call(driver.cuStreamWaitEvent, stream, self._handle, 0)

    def wait(self) -> None:
        with self._device.current():
            self.wait_while_current()

    def wait_while_current(self) -> None:
        """Waits on the host for the event. Unlike `wait`, it needs the GPU to be current already."""
        call(driver.cuEventSynchronize, self._handle)

    def microseconds_since(self, start: "Event") -> float:
        self.wait()
        with self._device.current():
            return 1000 * float(call(driver.cuEventElapsedTime, start._handle, self._handle))


class Graph:
    """A CUDA graph of whatever `enqueue` puts on `stream`, captured so that it can be replayed there."""

    def __init__(self, device: Device, stream: int, enqueue: Callable[[], object]) -> None:
        self._device, self._stream = device, stream
        with device.current():
            call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
            try:
                enqueue()
            finally:
                graph = call(driver.cuStreamEndCapture, stream)
                release_with(self, device, driver.cuGraphDestroy, graph)
            self._executable = call(driver.cuGraphInstantiate, graph, 0)
            release_with(self, device, driver.cuGraphExecDestroy, self._executable)
            self.nodes: int = call(driver.cuGraphGetNodes, graph)

    def replay(self) -> None:
        with self._device.current():
            call(driver.cuGraphLaunch, self._executable, self._stream)
