"""Finds how many bfloat16 tokens make it faster for `nvfp4.torch.Linear` to dequantise and use torch's matmul.

    python -m tests.benchmarks.long_prompts

Each cell is the µs for a call in a CUDA graph on weights that are not in L2: by the kernel, and then by dequantising.
"""

import math
import statistics

import numpy as np
import torch

from nvfp4._runtime import caches
from nvfp4._tools.reference.products import Sample
from nvfp4.torch import Linear, _linear

SHAPES = (1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)
TOKENS = 128, 256, 384, 512, 768, 1024, 2048
COLD_BYTES = 200e6


def microseconds(layers, x, wanted, most_gemv_tokens):
    _linear.MOST_GEMV_TOKENS[True, torch.bfloat16] = most_gemv_tokens
    caches.reset()
    if not ((layers[0](x) - wanted).norm(dim=1) < 0.01 * wanted.norm(dim=1)).all():
        raise SystemExit("a result is wrong")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for layer in layers:
            layer(x)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / len(layers)


def main():
    print(f"{torch.cuda.get_device_name()}\n{'tokens':<11}" + "".join(f"{tokens:>12}" for tokens in TOKENS))
    for rows, columns in SHAPES:
        sample = Sample.random(np.random.default_rng(0), (rows, columns), 1e-3)
        w, values = sample.tensor().to("cuda"), torch.from_numpy(sample.values()).cuda()
        layers, line = [Linear(w) for _ in range(math.ceil(COLD_BYTES / w.nbytes))], f"{rows}×{columns}".ljust(11)
        for tokens in TOKENS:
            x = torch.randn(tokens, columns, dtype=torch.bfloat16, device="cuda")
            wanted = x.double() @ values.T
            line += "{:7.0f}/{:4.0f}".format(*(microseconds(layers, x, wanted, most) for most in (math.inf, 0)))
        print(line)


if __name__ == "__main__":
    main()
