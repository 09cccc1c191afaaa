"""Times FP8 weights in the shapes of Qwen3.6-27B's projections, beside a plain read and cuBLAS with bfloat16 weights.

    pip install torch
    python -m tests.benchmarks.fp8

Each result is checked against float64 first.
"""

import torch

from nvfp4 import _driver
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Uploaded, Workload

from tests.benchmarks.peers import cublas_products, time_peer

SHAPES = (16384, 5120), (14336, 5120), (5120, 6144)


def main():
    timer = Timer(_driver.get_device(0))
    print(f"{timer.device.name}, torch {torch.__version__}; µs")
    print(
        f"{'M×K':>12}",
        *(f"{name:>10}" for name in ("tokens", "read", "chain", "overlapped", "÷ read", "cuBLAS", "speed")),
    )
    for rows, columns in SHAPES:
        for tokens in 1, 8, 64:
            ours = Uploaded(Workload(rows, columns, tokens=tokens, x_type="bfloat16", format="fp8"), timer)
            read = min(map(timer.chain, ours.reads(overlap=True)))
            alone, overlapped = (timer.chain(ours.calls(overlap=overlap)) for overlap in (False, True))
            cublas = time_peer(timer, ours.operands, cublas_products(timer, ours.operands.weights[0]))
            figures = read, alone, overlapped, overlapped / read, cublas, cublas / overlapped
            print(f"{f'{rows}×{columns}':>12} {tokens:>10}", *(f"{figure:>10.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
