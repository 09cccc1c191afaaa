"""Turns the driver's status codes into exceptions."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver


class CudaError(RuntimeError):
    """The NVIDIA driver is missing or unsuitable, or it reported a failure."""

    __module__ = "nvfp4"


class OutOfGpuMemory(CudaError, MemoryError):
    """An allocation has failed. Unlike after a `GpuFault`, the GPU is still usable."""


class GpuFault(CudaError):
    """A kernel or the GPU has failed with a sticky error, so every later call in this process fails too."""


# According to the driver's manual, a process cannot use the GPU again after any of these statuses.
_FAULTS = {
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT",
        "CONTAINED",
        "ECC_UNCORRECTABLE",
        "EXTERNAL_DEVICE",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "MISALIGNED_ADDRESS",
        "MPS_CLIENT_TERMINATED",
    )
}


def call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    """Calls a driver function, raises if it fails, and returns its last result, or the status if it has no other."""
    result = function(*args)
    if result[0]:
        raise failure(function, result[0])
    return result[-1]


def failure(function: Callable[..., Any], status: Any) -> CudaError:
    # nvfp4 always initialises the driver first, so only a fork can lead here.
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        return CudaError(
            "a GPU cannot be used in a process made by fork after its parent used CUDA; "
            'start processes with spawn, as in multiprocessing.get_context("spawn")'
        )
    _, meaning = driver.cuGetErrorString(status)
    message = f"{function.__name__} failed with {status.name}: {(meaning or b'unknown').decode()}"
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return OutOfGpuMemory(message)
    return GpuFault(message) if status.name in _FAULTS else CudaError(message)


def address_of(name: str) -> int:
    """Returns the address of the driver's function `name`, so that ctypes can call it without the bindings."""
    status, address, _ = driver.cuGetProcAddress(name.encode(), 12000, 0)
    if status or not address:
        raise CudaError(f"this NVIDIA driver has no {name}")
    return int(address)
