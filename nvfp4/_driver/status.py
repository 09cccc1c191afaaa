"""Driver statuses as exceptions."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver


class CudaError(RuntimeError):
    """The NVIDIA driver is missing or unsuitable, or it reported a failure."""

    __module__ = "nvfp4"


def call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    """Calls the driver, and returns what follows the status, if anything does."""
    result = function(*args)
    if result[0]:
        _, meaning = driver.cuGetErrorString(result[0])
        raise CudaError(f"{function.__name__} failed with {result[0].name}: {(meaning or b'unknown').decode()}")
    return result[-1]
