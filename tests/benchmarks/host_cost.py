"""Measures the host's time for a call, beside torch's linear function and layer, and from import to the first result.

python -m tests.benchmarks.host_cost
"""

import statistics
import time

import torch

CALLS, ROUNDS = 500, 21  # With this few calls the GPU's queue never fills, so the host never waits.


def microseconds_each(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS


@torch.no_grad()
def main():
    dense = torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(1, 1024, dtype=torch.bfloat16, device="cuda")
    y = torch.full_like(x, torch.nan)
    torch.cuda.synchronize()

    start = time.perf_counter()
    import nvfp4
    import nvfp4.torch

    w = nvfp4.quantize(dense).to("cuda")
    nvfp4.gemv(w, x, out=y)
    torch.cuda.synchronize()
    print(f"import, quantize and first result, once torch has its context: {time.perf_counter() - start:.2f} s")
    wanted = x.double() @ torch.from_dlpack(w.dequantize()).double().T
    torch.testing.assert_close(y.double(), wanted, rtol=2**-7, atol=1e-2)

    theirs, ours = torch.nn.Linear(1024, 1024, False, "cuda", torch.bfloat16), nvfp4.torch.Linear(w)
    prompt = x.repeat(128, 1)
    for name, layer in ("nn.Linear", theirs), ("nvfp4.torch.Linear", ours):
        start = time.perf_counter()
        layer(x)
        print(f"the first call of {name}: {1e3 * (time.perf_counter() - start):.2f} ms")
    for vectors in x, prompt:
        torch.testing.assert_close(ours(vectors).double(), wanted.expand_as(vectors), rtol=2**-7, atol=1e-2)

    calls = {
        "torch.nn.functional.linear(x, w)": lambda: torch.nn.functional.linear(x, dense),
        "nvfp4.gemv(w, x, out=y)": lambda: nvfp4.gemv(w, x, out=y),
        "nvfp4.gemv(w, x)": lambda: nvfp4.gemv(w, x),
        "nn.Linear": lambda: theirs(x),
        "nvfp4.torch.Linear": lambda: ours(x),
        "nn.Linear, 128 tokens": lambda: theirs(prompt),
        "nvfp4.torch.Linear, 128 tokens": lambda: ours(prompt),
    }
    rounds = [[microseconds_each(call) for call in calls.values()] for _ in range(ROUNDS)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, each in zip(calls, times, strict=True):
        print(f"{name:<34}{each:6.1f} µs {each / times[0]:5.2f}×")


if __name__ == "__main__":
    main()
