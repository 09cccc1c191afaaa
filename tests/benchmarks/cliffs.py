"""Looks for cliffs: calls that take much longer than similar ones.

    python -m tests.benchmarks.cliffs

Weights come from `to("cuda")`, which lets the calls overlap, and are not in L2. Every result is checked against float64
first.
"""

import numpy as np

import nvfp4
from nvfp4 import _driver
from nvfp4._core.sizes import round_up
from nvfp4._runtime import convert
from nvfp4._tools.benchmarks.timing import Timer
from nvfp4._tools.benchmarks.workload import Workload, random_weights
from nvfp4._tools.reference.products import Expected, expect_gemv

from tests.helpers.products import assert_meets, poison

MOST_TOKENS = 256


class Layer:
    """A random matrix on the GPU, with `tokens` vectors for it. Its methods return the µs of a call."""

    def __init__(self, timer, rows, columns, tokens, x_type="bfloat16", layout="rows"):
        rng = np.random.default_rng(0)
        [self.sample] = random_weights(rng, Workload(rows, columns))
        first, x = self.sample.tensor(layout)[0, 0].to("cuda"), rng.standard_normal((tokens, columns)).astype(x_type)
        wrapped = nvfp4.Tensor(first.codes, first.scales, first.global_scale, scale_layout=layout)
        self.copies = [wrapped.to("cuda") for _ in range(timer.copies_for(first.nbytes))]
        self.timer, self.x, self.expected = timer, nvfp4.to_device(x), expect_gemv(self.sample, x)

    def time(self, tokens):
        x, out = self.x[:tokens], poison(tokens, self.copies[0].shape[0], dtype=self.x.dtype, device="cuda")
        calls = [lambda stream, w=w: nvfp4.gemv(w, x, out=out, stream=stream) for w in self.copies]
        calls[-1](self.timer.stream)
        assert_meets(Expected(self.expected.values[0, :tokens], self.expected.slack[0, :tokens]), out)
        return self.timer.chain(calls, laps=1, samples=5)

    def time_dequantize(self):
        outs = [poison(*self.copies[0].shape, dtype="bfloat16", device="cuda") for _ in range(4)]
        calls = [convert.dequantize(w._packed, out._view) for w, out in zip(self.copies, outs, strict=False)]
        calls[0](self.timer.stream)
        values = self.sample.values((0, 0))
        assert_meets(Expected(values, np.zeros_like(values)), outs[0])
        return self.timer.chain(calls)


def compare(label, time, beside):
    print(f"{label:<58}{time:7.1f}{beside:7.1f}{time / beside:7.2f}", flush=True)


def main():
    timer = Timer(_driver.get_device(0))
    print(f"{timer.device.name}; µs, µs of what it is compared with, and their ratio")
    odd, even = (Layer(timer, 4096, columns, 64) for columns in (4304, 4352))
    for tokens in 1, 8, 64:
        compare(f"4096×4304 beside 4096×4352, {tokens} tokens", odd.time(tokens), even.time(tokens))
    wide = Layer(timer, 14336, 4096, 8, "float32")
    compare("14336×4096 with float32 x, 1 token beside 8", wide.time(1), wide.time(8))
    blocked, rows = (Layer(timer, 14336, 4096, 64, layout=layout) for layout in ("blocked", "rows"))
    for tokens in 1, 8, 64:
        compare(
            f"14336×4096, blocked scales beside row-major, {tokens} tokens", blocked.time(tokens), rows.time(tokens)
        )
    print(f"{'14336×4096, dequantised to bfloat16':<58}{rows.time_dequantize():7.1f}")
    for shape in (4096, 4096), (4096, 14336):
        layer = Layer(timer, *shape, MOST_TOKENS)
        times = {tokens: layer.time(tokens) for tokens in range(1, MOST_TOKENS + 1)}
        worst = max(times, key=lambda tokens: times[tokens] / times[round_up(tokens, 16)])
        multiple = round_up(worst, 16)
        compare(f"{shape[0]}×{shape[1]}, the worst count, {worst}, beside {multiple}", times[worst], times[multiple])
        print("    for each multiple of 16:", *(f"{times[tokens]:.1f}" for tokens in range(16, MOST_TOKENS + 1, 16)))


if __name__ == "__main__":
    main()
