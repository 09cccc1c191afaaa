"""Driver statuses as exceptions."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver


class CudaError(RuntimeError):
    """The NVIDIA driver is missing or unsuitable, or it reported a failure."""

    __module__ = "nvfp4"


class OutOfGpuMemory(CudaError, MemoryError):
    """Unlike after a fault, the GPU is still usable."""


class GpuFault(CudaError):
    """A kernel or the GPU has failed in a way that lasts: every later call in this process fails too."""


# The statuses after which, by the driver's manual, the process must end before it can use the GPU again.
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
    """Calls the driver, and returns what follows the status, if anything does."""
    result = function(*args)
    if result[0]:
        raise failure(function, result[0])
    return result[-1]


def failure(function: Callable[..., Any], status: Any) -> CudaError:
    if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # we do initialise it, so only a fork leads here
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
    """Of one of the driver's own functions, for ctypes."""
    status, address, _ = driver.cuGetProcAddress(name.encode(), 12000, 0)
    if status or not address:
        raise CudaError(f"this NVIDIA driver has no {name}")
    return int(address)
