"""GPUs and their primary contexts, which torch, CuPy and JAX use too."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from cuda.bindings import driver

from .status import CudaError, call

_OLDEST_DRIVER = 13000  # the cubins come from nvcc 13


@functools.cache
def _initialize() -> int:
    """Returns the driver's CUDA version, as 1000 × major + 10 × minor."""
    try:
        version: int = call(driver.cuDriverGetVersion)
    except RuntimeError as error:  # the bindings raise this when libcuda is missing
        raise CudaError("no NVIDIA driver was found; GPU arrays need driver 580 or newer") from error
    if version < _OLDEST_DRIVER:
        raise CudaError(
            f"the NVIDIA driver is too old: it supports CUDA {version // 1000}.{version % 1000 // 10}, "
            "and nvfp4 needs CUDA 13 (driver 580 or newer)"
        )
    call(driver.cuInit, 0)
    return version


def has_gpu() -> bool:
    """Returns whether this process sees a GPU, even one that nvfp4 cannot use."""
    try:
        return driver.cuInit(0)[0] not in (
            driver.CUresult.CUDA_ERROR_NO_DEVICE,
            driver.CUresult.CUDA_ERROR_STUB_LIBRARY,
        )
    except RuntimeError:  # libcuda is missing
        return False


class Device:
    """One GPU: its properties and its primary context. `get_device` keeps one instance for each ordinal."""

    def __init__(self, ordinal: int) -> None:
        self.driver_version = _initialize()
        count = call(driver.cuDeviceGetCount)
        if not 0 <= ordinal < count:
            raise ValueError(f"there is no cuda:{ordinal}; this process sees {count} GPU(s)")
        handle = call(driver.cuDeviceGet, ordinal)

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call(driver.cuDeviceGetAttribute, key, handle))

        self.ordinal = ordinal
        self.name: str = call(driver.cuDeviceGetName, 256, handle).split(b"\0")[0].decode()
        self.capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.sm_count = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
        self.l2_bytes = attribute("L2_CACHE_SIZE")
        self.is_integrated = bool(attribute("INTEGRATED"))  # whether it shares the host's memory, as GB10 and Orin do
        self.has_memory_pools = bool(attribute("MEMORY_POOLS_SUPPORTED"))  # some virtual GPUs have none
        # This is in GB/s, with two transfers per clock. An integrated GPU may report zero, so there is a floor.
        self.memory_speed = max(100, 2e-6 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8)
        self._context = call(driver.cuDevicePrimaryCtxRetain, handle)
        self._context_address = int(self._context)

    def is_current(self) -> bool:
        status, context = driver.cuCtxGetCurrent()
        return not status and int(context) == self._context_address

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU's context current within the block, and then restores the thread's previous one."""
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    def synchronize(self) -> None:
        with self.current():
            call(driver.cuCtxSynchronize)


get_device = functools.cache(Device)


def current_ordinal() -> int:
    """Returns the GPU that is current on this thread, whichever library made it so, or 0 if none is."""
    _initialize()
    return int(call(driver.cuCtxGetDevice)) if int(call(driver.cuCtxGetCurrent)) else 0
