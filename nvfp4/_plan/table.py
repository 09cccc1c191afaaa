"""Configurations measured to beat the rules by 2% or more, for common shapes.

`nvfp4 tune` finds such entries, and `python -m tests.speed.table_gains` shows what each one wins. These shapes are
also those of our benchmarks, so published figures are taken without them, under NVFP4_RULES_ONLY=1.

The first for a key is the default, and any others are for when their kernel is forced.
"""

from .kernels import Config, Direct
from .kernels.ring import Tma

_H100: dict[str, list[Config]] = {
    # GPU MODE's shapes
    "4096x7168 vectors=8/1 nvfp4": [Direct(2, 128, 1)],
    "4096x7168 vectors=8/1 nvfp4 overlap": [Direct(2, 128, 1)],
    "7168x2048 vectors=4/1 nvfp4": [Direct(2, 64, 2)],
    # The same bytes as single matrices
    "32768x7168 vectors=16/16 bfloat16 overlap": [Tma(4, 1, 8, 4)],
    "28672x2048 vectors=1/1 bfloat16": [Direct(2, 64, 2, "lean")],
    # Llama-3.1-8B
    "6144x4096 vectors=1/1 bfloat16 overlap": [Direct(2, 64, 1)],
    "4096x4096 vectors=16/16 bfloat16 overlap": [Tma(4, 1, 2, 4)],
    "14336x4096 vectors=1/1 bfloat16 gated overlap": [Direct(2, 64, 2)],
    # Qwen3-30B-A3B
    "2048x768 vectors=8/1 bfloat16 experts overlap": [Direct(2, 32, 8, "lean")],
}

# By target and number of SMs, since those decide how thread blocks fall into waves.
MEASURED = {("sm_90a", 132): _H100}
