"""Times `gemv` with hundreds and thousands of tokens, beside cuBLAS with the same values as bfloat16 weights.

    pip install torch
    python -m tests.benchmarks.many_tokens

The shapes are Qwen3.6-27B's. x and the results are bfloat16. Every element of ours is first held to the accuracy bound,
against float64 on the GPU.
"""

import numpy as np
import torch

import nvfp4
from nvfp4 import _driver
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Workload, random_weights

from tests.benchmarks.peers import PEER_TOLERANCE

LAYERS = (34816, 5120, "nvfp4"), (5120, 17408, "nvfp4"), (16384, 5120, "fp8"), (5120, 6144, "fp8")
TOKENS = 256, 512, 2048, 8192


def compare(timer, copies, values, dense_copies, tokens):
    """Returns the TFLOPS of ours, and those of cuBLAS."""
    x = torch.randn(tokens, values.shape[1], dtype=torch.bfloat16, device="cuda")
    wanted, size = x.double() @ values.T, x.double().abs()
    allowed = 2**-7 * wanted.abs() + (2**-16 * size + 2**-36 * size.amax(1, keepdim=True)) @ values.abs().T
    ours, theirs = (torch.full_like(wanted, torch.nan, dtype=torch.bfloat16) for _ in range(2))
    our_calls = [lambda stream, w=w: nvfp4.gemv(w, x, out=ours, stream=stream) for w in copies]
    their_calls = [lambda _, w=w: torch.mm(x, w.T, out=theirs) for w in dense_copies]
    our_calls[-1](timer.stream), their_calls[-1](timer.stream)
    if not (((ours - wanted).abs() <= allowed).all() and (theirs - wanted).norm() <= PEER_TOLERANCE * wanted.norm()):
        raise SystemExit("a result is wrong")
    times = [timer.chain(calls, laps=1, samples=3) for calls in (our_calls, their_calls)]
    return [2e-6 * tokens * values.numel() / each for each in times]


def main():
    timer, rng = Timer(_driver.get_device(0)), np.random.default_rng(0)
    print(f"{timer.device.name}, torch {torch.__version__}; TFLOPS of ours and of cuBLAS, and their ratio")
    print(f"{'tokens':<20}", *(f"{tokens:>16}" for tokens in TOKENS))
    torch.cuda.set_stream(torch.cuda.ExternalStream(timer.stream))
    for rows, columns, format in LAYERS:
        [sample] = random_weights(rng, Workload(rows, columns, format=format))
        w, values = sample.tensor()[0, 0], torch.from_numpy(sample.values((0, 0))).cuda()
        count = timer.copies_for(w.nbytes)  # Both get as many, so that both keep the GPU as long at full power.
        copies, dense_copies = [w.to("cuda") for _ in range(count)], [values.bfloat16() for _ in range(count)]
        speeds = [compare(timer, copies, values, dense_copies, tokens) for tokens in TOKENS]
        print(
            f"{f'{rows}×{columns} {format}':<20}", *(f"{a:6.0f} {b:4.0f} {a / b:4.2f}" for a, b in speeds), flush=True
        )


if __name__ == "__main__":
    main()
