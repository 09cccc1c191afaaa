"""A stand-in for the CUDA driver, so that the host's side of any chip runs without a GPU.

    with standing_in("RTX 5090") as gpu:
        Model(folder, device="cuda") ...

It computes nothing. It keeps the chip's memory, and checks each call as the driver would, or more strictly. A new
kernel is checked with no change here, from its cubin. Only one whose results the host reads needs a line in `kernels`.

chips        each chip's figures
cubins       what a cubin says of its kernels
allocations  the GPU's memory, and the check of every address
launches     the checks of a launch and of a tensor map
kernels      what the host reads back from kernels
functions    the driver's functions
rules        how a broken rule is reported
"""

import functools
import gc
import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

from nvfp4 import _driver
from nvfp4._driver import free_memory, kernel_graph, memory, streams
from nvfp4._runtime import caches
from nvfp4.llm._engine.loop import Engine
from nvfp4.llm._gpu import runner

from tests.helpers.stand_in.chips import CHIPS
from tests.helpers.stand_in.functions import StandIn
from tests.helpers.stand_in.rules import Violation

__all__ = ["CHIPS", "Violation", "standing_in"]


@contextmanager
def standing_in(chip, **traits):
    """Makes the chip of that name cuda:0. A broken rule fails the block, even if the package has caught the error."""
    gpu, finalizers = StandIn(CHIPS[chip], **traits), []

    def finalize(*arguments):
        finalizers.append(weakref.finalize(*arguments))
        return finalizers[-1]

    if _driver.get_device.cache_info().currsize:
        gc.collect()  # A real GPU's garbage must go back to the real driver.
    with pytest.MonkeyPatch.context() as patch:
        _replace_functions(patch, gpu)
        _replace_caches(patch)
        _watch_arguments(patch, gpu)
        engines = _watch_engines(patch)
        patch.setattr(memory, "hold_until", lambda *_: None)  # Every copy has ended already.
        patch.setattr(streams, "weakref", SimpleNamespace(finalize=finalize))
        patch.setattr(free_memory, "available_on_the_host", gpu.available_on_the_host)
        patch.setattr("platform.release", lambda: "6.8.0-generic")
        patch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: gpu.seconds))
        caches.reset()
        try:
            yield gpu
        finally:
            # The real driver must never be given one of the stand-in's handles.
            for engine in list(engines):
                engine.stop()
            for each in finalizers:
                each.detach()
            caches.reset()
    assert not gpu.violations, gpu.violations


def _replace_functions(patch, gpu):
    """The bindings' types and constants stay. Any function that the stand-in lacks is a violation."""
    for name in _function_names():
        patch.setattr(driver, name, gpu.function(name))
    patch.setattr(kernel_graph, "_add_edges", gpu.function("cuGraphAddDependencies"))


@functools.cache
def _function_names():
    return [name for name in dir(driver) if name.startswith("cu") and name[2].isupper()]


def _replace_caches(patch):
    """What the package has cached of a real GPU is put aside, and comes back afterwards."""
    fresh = functools.cache(lambda cached: functools.cache(cached.__wrapped__))
    for module in [module for name, module in list(sys.modules.items()) if name.startswith("nvfp4.")]:
        for name, value in list(vars(module).items()):
            is_the_drivers = isinstance(value, type(fresh)) and value.__module__.startswith("nvfp4._driver.")
            if is_the_drivers and value.cache_info().maxsize is None:  # `caches.reset` empties the bounded ones.
                patch.setattr(module, name, fresh(value))


def _watch_engines(patch):
    engines, initialize = weakref.WeakSet(), Engine.__init__

    def watched(self, *arguments, **options):
        initialize(self, *arguments, **options)
        engines.add(self)

    patch.setattr(Engine, "__init__", watched)
    return engines


def _watch_arguments(patch, gpu):
    """The driver is given only the arguments' addresses, so their sizes are taken from where they are packed."""
    initialize = _driver.Launch.__init__

    def watched(self, *arguments, **options):
        initialize(self, *arguments, **options)
        gpu.arguments[self._pointers_address] = self._arguments

    patch.setattr(_driver.Launch, "__init__", watched)
