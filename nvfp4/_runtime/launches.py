"""Prepares a launch of any kernel once, so that it can be bound to different arguments cheaply."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from .. import _driver
from .._core.operands import Addresses
from .._plan.launch import Plan
from .caches import memoize
from .cubins import find_kernel

Enqueue = Callable[[int], None]  # enqueues some work on the stream that it is given
Bind = Callable[[Addresses], Enqueue]  # returns that work for operands at these addresses, whose layouts are fixed


class Prepared:
    """A kernel launch that lacks only its arguments. Any thread may use it.

    `sizes` are the sizes of the kernel's parameters in bytes. With `overlap`, the kernel may start before the previous
    one ends. It holds no reference to any array, so caching it keeps no memory alive.
    """

    def __init__(self, device: _driver.Device, plan: Plan, sizes: tuple[int, ...], overlap: bool) -> None:
        self.plan, self.overlap = plan, overlap
        kernel = find_kernel(device, plan.cubin, plan.symbol, plan.shared_percent)
        arguments = [ctypes.create_string_buffer(size) for size in sizes]
        self._buffers = [(at, memoryview(argument).cast("B")) for at, argument in enumerate(arguments)]
        self._lock = threading.Lock()  # the driver reads those buffers with the GIL released
        self._launch = _driver.Launch(
            device,
            kernel,
            plan.grid,
            plan.threads,
            arguments,
            cluster=plan.cluster,
            shared_bytes=plan.shared_bytes,
            overlap=overlap,
            cooperative=plan.cooperative,
        )

    def bind(self, *arguments: bytes) -> Enqueue:
        return functools.partial(self.launch, arguments)

    def launch(self, arguments: tuple[bytes | bytearray, ...], stream: int) -> None:
        with self._lock:
            for at, buffer in self._buffers:
                buffer[:] = arguments[at]
            self._launch.enqueue(stream)


prepare = memoize(1024)(Prepared)


def bind(device: _driver.Device, plan: Plan, *arguments: Any, overlap: bool = False) -> Enqueue:
    """Returns the launch of `plan` with `arguments`, which are one ctypes value for each kernel parameter."""
    return prepare(device, plan, tuple(map(ctypes.sizeof, arguments)), overlap).bind(*map(bytes, arguments))


def in_turn(steps: list[Enqueue]) -> Enqueue:
    def enqueue(stream: int) -> None:
        for step in steps:
            step(stream)

    return enqueue


def side_by_side(main: Enqueue, branch: Enqueue) -> Enqueue:
    """Joins two runs of launches that do not depend on each other. Only a graph runs them at the same time."""

    def enqueue(stream: int | _driver.KernelGraph) -> None:
        if isinstance(stream, _driver.KernelGraph):
            stream.side_by_side(main, branch)
        else:
            branch(stream)
            main(stream)

    return enqueue
