"""Configurations measured to beat the rules by 2% or more, for common shapes.

`nvfp4 tune` finds such entries, and `python -m tests.benchmarks.table_gains` shows what each one wins. These shapes are
also those of our benchmarks, so published figures are taken without them, under NVFP4_RULES_ONLY=1.
"""

from .kernels import Config, Direct

_H100: dict[str, Config] = {
    # Llama-3.1-8B
    "6144x4096 vectors=1/1 bfloat16 overlap": Direct(8, 1, 16, prefetch=True),
    # Qwen3-30B-A3B
    "2048x768 vectors=8/1 bfloat16 experts overlap": Direct(2, 2, 16),
}

# By target and number of SMs, since those decide how thread blocks fall into waves.
MEASURED = {("sm_90a", 132): _H100}
