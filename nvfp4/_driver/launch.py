"""Loads kernels from cubins, and launches them from arguments that are packed once."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from .device import Device
from .kernel_graph import KernelGraph
from .status import CudaError, call, failure


@functools.cache
def _load_library(cubin: Path) -> Any:
    """Loads a cubin. It is never unloaded, since a captured graph may refer to its kernels."""
    if not cubin.is_file():
        advice = "install again without `-C cubins`, or in a checkout run `make build` and see what it leaves out"
        raise CudaError(f"the cubin {cubin} is missing; {advice}")
    return call(driver.cuLibraryLoadFromFile, bytes(cubin), [], [], 0, [], [], 0)


def load_kernel(device: Device, cubin: Path, symbol: str, shared_bytes: int = 0, shared_percent: int = -1) -> Any:
    """Returns the kernel `symbol`, allowed to use `shared_bytes` of dynamic shared memory.

    `shared_percent` is its preferred carve-out, as a percentage of an SM's maximum shared memory. The rest is L1. At -1
    the driver chooses.
    """
    settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": shared_bytes, "PREFERRED_SHARED_MEMORY_CARVEOUT": shared_percent}
    with device.current():
        kernel = call(driver.cuLibraryGetKernel, _load_library(cubin), symbol.encode())
        function = call(driver.cuKernelGetFunction, kernel)
        for name, value in settings.items():
            attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            call(driver.cuFuncSetAttribute, function, attribute, value)
    return function


class Launch:
    """A kernel with its grid and its ctypes `arguments`, which may be changed in place between launches.

    Only one thread at a time may use it. With `overlap`, the kernel may start before the previous one ends
    (programmatic dependent launch). A `cooperative` launch runs all of its thread blocks at once, or else fails.
    """

    def __init__(
        self,
        device: Device,
        kernel: Any,
        grid: tuple[int, int, int],
        threads: tuple[int, int],
        arguments: Sequence[Any],
        *,
        cluster: int = 1,
        shared_bytes: int = 0,
        overlap: bool = False,
        cooperative: bool = False,
    ) -> None:
        self._device, self._kernel, self._arguments = device, kernel, arguments
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._pointers_address = ctypes.addressof(self._pointers)
        self._stream: int | None = None
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = *threads, 1
        config.sharedMemBytes = shared_bytes
        attributes = []
        if overlap:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
        if cooperative:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            attribute.value.cooperative = 1
        if cluster > 1:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            sides = attribute.value.clusterDim
            sides.x, sides.y, sides.z = cluster, 1, 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

    def enqueue(self, stream: int | KernelGraph) -> None:
        if stream != self._stream:
            if isinstance(stream, KernelGraph):
                return stream.add(self._kernel, self._config, self._pointers_address)
            self._config.hStream = self._stream = stream
        if not self._device.is_current():
            with self._device.current():
                return self.enqueue(stream)
        # This is the hot path, so it checks the status itself and avoids the overhead of `call`.
        if status := driver.cuLaunchKernelEx(self._config, self._kernel, self._pointers_address, 0)[0]:
            raise failure(driver.cuLaunchKernelEx, status)
