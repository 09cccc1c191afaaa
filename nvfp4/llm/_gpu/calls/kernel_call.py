"""One launch of a decoder's kernel, before it is bound to a device."""

import ctypes
from typing import NamedTuple

# Prefill's products ask for all of an SM's shared memory. The driver rounds this percentage up to that, for the kernels
# between them.
BESIDE_PRODUCTS = 95


class KernelCall(NamedTuple):
    cubin: str
    symbol: str
    grid: tuple[int, int, int]
    warps: int
    p: ctypes.Structure
    shared_bytes: int = 0
    percent: int = 0  # This is the share of an SM's shared memory to ask for.
