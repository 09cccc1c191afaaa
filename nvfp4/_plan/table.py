"""Configurations measured to beat the rules, for common shapes. `nvfp4 tune` prints such entries.

The first for a key is the default, and any others are for when their kernel is forced.
"""

from .kernels import Config, Direct
from .kernels.ring import CpAsync, Tma

_H100: dict[str, list[Config]] = {
    # GPU MODE's shapes
    "7168x16384 vectors=1/1 nvfp4": [Direct(2, 128, 1), CpAsync(8, 1, 2, 3)],
    "4096x7168 vectors=8/1 nvfp4": [Direct(2, 128, 1)],
    "4096x7168 vectors=8/1 nvfp4 overlap": [Direct(2, 128, 1)],
    "7168x2048 vectors=4/1 nvfp4": [Direct(2, 64, 2)],
    "7168x2048 vectors=4/1 nvfp4 overlap": [Direct(2, 32, 4)],
    # The same bytes as single matrices
    "32768x7168 vectors=1/1 bfloat16": [Direct(2, 128, 1, "lean")],
    "32768x7168 vectors=1/1 bfloat16 overlap": [Direct(2, 128, 1, "lean")],
    "32768x7168 vectors=16/16 bfloat16": [Tma(4, 1, 8, 4)],
    "32768x7168 vectors=16/16 bfloat16 overlap": [Tma(4, 1, 8, 4)],
    "28672x2048 vectors=1/1 bfloat16": [Direct(2, 64, 2, "lean")],
    "28672x2048 vectors=1/1 bfloat16 overlap": [Direct(2, 32, 4)],
    "28672x2048 vectors=8/8 bfloat16 overlap": [Tma(4, 1, 7, 6)],
    "28672x2048 vectors=16/16 bfloat16 overlap": [Tma(4, 1, 7, 4)],
    # Llama-3.1-8B
    "6144x4096 vectors=1/1 bfloat16 overlap": [Direct(2, 64, 1)],
    "4096x4096 vectors=8/8 bfloat16 overlap": [Tma(4, 1, 2, 6)],
    "4096x4096 vectors=16/16 bfloat16 overlap": [Tma(4, 1, 2, 4)],
    "14336x4096 vectors=1/1 bfloat16 gated": [Direct(2, 128, 1)],
    "14336x4096 vectors=1/1 bfloat16 gated overlap": [Direct(2, 64, 2)],
    "4096x14336 vectors=1/1 bfloat16 overlap": [Direct(2, 128, 2, "lean")],
    # Experts: Qwen3-30B-A3B's, and DeepSeek-V3's
    "768x2048 vectors=8/1 bfloat16 gated experts overlap": [Direct(2, 32, 8)],
    "2048x768 vectors=8/1 bfloat16 experts overlap": [Direct(2, 32, 8, "lean")],
    "2048x7168 vectors=8/1 bfloat16 experts": [Direct(2, 32, 4, "lean")],
    "2048x7168 vectors=8/1 bfloat16 experts overlap": [Direct(2, 32, 4, "lean")],
}

# By target and number of SMs, since those decide how thread blocks fall into waves.
MEASURED = {("sm_90a", 132): _H100}
