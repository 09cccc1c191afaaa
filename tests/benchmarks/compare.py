"""Times nvfp4 beside Humming (W4A16, its default settings) and cuBLAS (bfloat16 weights), in one run.

    pip install torch humming-kernels
    python -m tests.benchmarks.compare

Every library gets the same values and bfloat16 x, is checked against float64, and is timed in a CUDA graph of
calls on weights that are not in L2.
"""

import argparse
import statistics
from importlib import metadata

import torch

from nvfp4 import _driver
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Uploaded, Workload

from tests.benchmarks.humming_layers import humming_layer
from tests.benchmarks.peers import cublas_products, time_peer

SHAPES = ((7168, 16384), (32768, 7168), (28672, 2048), (4096, 4096))
COLUMNS = ("read", "nvfp4", "overlapped", "Humming", "cuBLAS")


def measure(timer, rows, columns, token_counts):
    """Yields the times in COLUMNS for each number of tokens."""
    layers = dense = None
    for tokens in token_counts:
        workload = Workload(rows, columns, tokens=tokens, x_type="bfloat16")
        ours = Uploaded(workload, timer)
        if layers is None:  # The weights are the same for every number of tokens.
            sample = ours.operands.weights[0]
            layers = [humming_layer(sample) for _ in range(timer.copies_for(ours.operands.weight_bytes))]
            dense = cublas_products(timer, sample)
        yield (
            min(map(timer.chain, ours.reads(overlap=False))),
            timer.chain(ours.calls(overlap=False)),
            timer.chain(ours.calls(overlap=True)),
            time_peer(timer, ours.operands, [lambda x, out, layer=layer: layer(x, out) for layer in layers]),
            time_peer(timer, ours.operands, dense),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 16, 32, 64])
    token_counts = parser.parse_args().tokens
    timer = Timer(_driver.get_device(0))
    print(f"{timer.device.name}, Humming {metadata.version('humming-kernels')}, torch {torch.__version__}; µs")
    print(f"{'M×K':>12} {'tokens':>6}", *(f"{name:>10}" for name in COLUMNS))
    results = {tokens: [] for tokens in token_counts}
    for rows, columns in SHAPES:
        for tokens, times in zip(token_counts, measure(timer, rows, columns, token_counts), strict=True):
            results[tokens].append(times)
            print(f"{f'{rows}×{columns}':>12} {tokens:>6}", *(f"{time:>10.1f}" for time in times), flush=True)
    for tokens, table in results.items():
        _, alone, overlapped, *peers = map(statistics.geometric_mean, zip(*table, strict=True))
        for name, peer in zip(COLUMNS[3:], peers, strict=True):
            print(f"{tokens:>2} tokens: {peer / alone:.2f}× as fast as {name}, and {peer / overlapped:.2f}× overlapped")


if __name__ == "__main__":
    main()
