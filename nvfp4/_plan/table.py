"""Configurations measured to beat the rules of choose.py, for common shapes. `nvfp4 tune` prints such entries.

The first for a key is the default, and any others are for when their kernel is forced.
"""

from .direct import DirectConfig as Direct
from .ring import RingConfig as Ring

_H100: dict[str, list[Direct | Ring]] = {
    # GPU MODE's shapes
    "7168x16384 vectors=1/1 nvfp4": [Direct(2, 128, 1), Ring("cp_async", 8, 1, 2, 3)],
    "4096x7168 vectors=8/1 nvfp4": [Direct(2, 128, 1)],
    "4096x7168 vectors=8/1 nvfp4 overlap": [Direct(2, 128, 1)],
    "7168x2048 vectors=4/1 nvfp4": [Direct(2, 64, 2)],
    "7168x2048 vectors=4/1 nvfp4 overlap": [Direct(2, 32, 4)],
}

# By target and number of SMs, since those decide how thread blocks fall into waves.
MEASURED = {("sm_90a", 132): _H100}
