"""Finds the cubins for a GPU. Each is loaded when one of its kernels is first needed."""

from pathlib import Path
from typing import Any

from .._core.chips import Chip, target_for
from .._driver import CudaError, Device, load_kernel
from .caches import memoize

CUBINS = Path(__file__).resolve().parent.parent / "_cubins"


@memoize(64)
def chip_of(device: Device) -> Chip:
    target = target_for(device.capability)
    if target is None:
        major, minor = device.capability
        raise CudaError(
            f"there is no cubin for {device.name}, whose compute capability is {major}.{minor}; "
            "nvfp4 is built for 8.0, 8.6, 8.7, 8.9, 9.0, 10.0, 10.3 and 12.x"
        )
    return Chip(target, device.sm_count, device.shared_bytes, device.memory_speed)


@memoize(1024)
def find_kernel(device: Device, source: str, symbol: str, shared_percent: int = -1) -> Any:
    """Loads the kernel `symbol` from the cubin `source`, for this GPU.

    With a positive `shared_percent`, the kernel may use that share of the most dynamic shared memory that a thread
    block can have.
    """
    chip = chip_of(device)
    cubin = CUBINS / chip.target / f"{source}.cubin"
    shared_bytes = chip.shared_bytes_each(1) * shared_percent // 100 if shared_percent > 0 else 0
    return load_kernel(device, cubin, symbol, shared_bytes, shared_percent)
