"""Driver statuses as exceptions."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver


class CudaError(RuntimeError):
    """The NVIDIA driver is missing or unsuitable, or it reported a failure."""

    __module__ = "nvfp4"


class OutOfGpuMemory(CudaError, MemoryError):
    """Unlike after a fault, the GPU is still usable."""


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
    kind = OutOfGpuMemory if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else CudaError
    return kind(f"{function.__name__} failed with {status.name}: {(meaning or b'unknown').decode()}")


def address_of(name: str) -> int:
    """Of one of the driver's own functions, for ctypes."""
    status, address, _ = driver.cuGetProcAddress(name.encode(), 12000, 0)
    if status or not address:
        raise CudaError(f"this NVIDIA driver has no {name}")
    return int(address)
