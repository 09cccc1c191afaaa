"""`nvfp4 bench --model`: times the linear layers of all of a model's blocks for one decode step, in one CUDA graph.

Every block has its own copy of one set of random weights, and each layer's input is a slice of the previous layer's
output.
"""

import json
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from ... import _driver
from ..._arrays.libraries import NUMPY
from ..._core.operands import Operands
from ..._core.packed import Packed
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._ops.call import Call
from ..._runtime.transfer import copy_into, download, upload
from ...llm._workbench import packed_layers
from ..random_models.configs import CONFIGS, FAMILY_GROUPS
from ..random_models.model import random_program
from ..reference.products import Expected
from .errors import WrongResult
from .timing import Timer, Timing
from .workload import Copies, Workload, expect, random_ids, random_weights


def _layers_of(name: str) -> list[Workload]:
    """Returns the four layers of one block: the fused qkv, o, the gated pair of gate and up, and down."""
    if CONFIGS[name]["model_type"] not in FAMILY_GROUPS["attention"]:
        raise ValueError(f"the blocks of {name} are not all alike, so it needs --generate, --drafts or --agent")
    program = random_program(CONFIGS[name] | {"num_hidden_layers": 1, "vocab_size": 16})
    return [
        Workload(each.rows, each.columns, each.matrices_per_token, gated=each.is_gated, experts=each.experts)
        for each in packed_layers(program)
    ]


@dataclass
class _Layer:
    weights: list[Packed]
    x: View  # [tokens, 1 or slots, K]
    ids: View | None
    out: View  # [tokens, slots, M]
    gain: float = 1.0  # `normalize_output` has multiplied the last matrix's global scale by this.

    def run(self, stream: int, *, overlap: bool, kernel: str | None) -> None:
        w, *up = self.weights
        operands = Operands(w, self.x, up[0] if up else None, experts=self.ids, out=self.out)
        Call(operands, [], overlap, stream, kernel).fill_out()

    def normalize_output(self, stream: int, *, overlap: bool, kernel: str | None) -> None:
        """Adjusts the last matrix's global scale so that the layer's output has an RMS of 1, and runs the layer.

        A gated layer squares any drift in the size of its input, so with the same scale in every block the activations
        would soon be zeros or infinities. Even another kernel configuration's rounding is such a drift, so this is
        repeated for each way of running the step.
        """
        self.run(stream, overlap=overlap, kernel=kernel)
        last = self.weights[-1]
        assert isinstance(last.global_scale, float)
        rms = np.sqrt(np.mean(download(self.out).astype(np.float64) ** 2))
        scale = float(np.float32(last.global_scale / rms))
        self.gain *= scale / last.global_scale
        self.weights = [*self.weights[:-1], Packed(last.codes, last.scales, scale, blocked=False)]
        self.run(stream, overlap=overlap, kernel=kernel)


class _Step:
    """Every block's layers on the GPU, each feeding the next. `nbytes` counts the weights that they read."""

    def __init__(self, workloads: list[Workload], block_count: int, tokens: int, x_type: str, timer: Timer) -> None:
        rng, device = np.random.default_rng(0), timer.device.ordinal
        self.samples = [
            random_weights(rng, workload) for workload in tqdm(workloads, desc="making weights", leave=False)
        ]
        copies = [Copies(samples, block_count, device) for samples in self.samples]
        self.layers: list[_Layer] = []
        self.nbytes = 0

        previous = upload(rng.standard_normal((tokens, 1, workloads[0].columns)).astype(x_type), device)
        for block in range(block_count):
            ids = random_ids(rng, tokens, workloads[-1].batches, workloads[-1].experts or 1)
            for workload, weights in zip(workloads, copies, strict=True):
                out = upload(np.full((tokens, workload.batches, workload.rows), np.nan, x_type), device)
                x = previous[:, : workload.batches, : workload.columns]
                layer = _Layer(weights.weights[block], x, upload(ids, device) if workload.experts else None, out)
                self.layers.append(layer)
                self.nbytes += workload.touched_bytes(ids if workload.experts else None)
                previous = out

    def poison(self) -> None:
        for layer in self.layers:
            copy_into(layer.out, NUMPY.read(np.full(layer.out.shape, np.nan, layer.out.dtype)))

    def check(self) -> None:
        """Checks each layer's output against float64 on its actual input. Blocks share weights, so go in one batch."""
        for at, samples in enumerate(tqdm(self.samples, desc="checking", leave=False)):
            layers = self.layers[at :: len(self.samples)]
            x, got = (np.concatenate([download(getattr(layer, name)) for layer in layers]) for name in ("x", "out"))
            ids = [download(layer.ids) for layer in layers if layer.ids]
            unscaled = expect(samples, x, np.concatenate(ids) if ids else None)
            gains = np.repeat([layer.gain for layer in layers], len(x) // len(layers))[:, None, None]
            if not np.isfinite(unscaled.values).all():
                raise WrongResult("a layer's input is not finite")
            if mismatch := Expected(unscaled.values * gains, unscaled.slack * gains).mismatch(got):
                raise WrongResult(mismatch)


def run(name: str, tokens: int, x_type: str, kernel: str | None, *, as_json: bool) -> None:
    workloads, timer = _layers_of(name), Timer(_driver.get_device(0))
    step = _Step(workloads, CONFIGS[name]["num_hidden_layers"], tokens, x_type, timer)
    # The plain read gets one buffer as large as all the weights, filled with copies of the first layer's.
    filler = step.samples[0][0]
    count = ceil_div(step.nbytes, sum(array.nbytes for array in filler.arrays))
    memory = Copies([filler], count, timer.device.ordinal).memory
    one_row = memory.restride((1, memory.nbytes), (memory.nbytes, 1))
    read = min(timer.chain(calls) for calls in timer.reads(one_row, step.nbytes, overlap=False))

    timings = {}
    for way, overlap in ("chain", False), ("overlapped", True):

        def enqueue(stream: int, overlap: bool = overlap) -> None:
            for layer in step.layers:
                layer.run(stream, overlap=overlap, kernel=kernel)

        for layer in step.layers:  # This also loads the kernels, which cannot be done during the capture.
            layer.normalize_output(timer.stream, overlap=overlap, kernel=kernel)
        step.poison()
        _driver.Graph(timer.device, timer.stream, lambda: enqueue(timer.stream)).replay()
        step.check()
        timings[way] = Timing(timer.chain([enqueue], laps=1), read, step.nbytes)

    if as_json:
        facts = {"device": timer.device.name, "model": name, "tokens": tokens, "x_type": x_type, "bytes": step.nbytes}
        print(json.dumps(facts | {way: timing.as_json() for way, timing in timings.items()}, indent=1))
        return
    print(f"{timer.device.name}: one step of {name}, {tokens} token(s) of {x_type}, checked against float64")
    print(
        f"{len(step.layers)} launches touch {step.nbytes / 1e9:.2f} GB; one plain read of as much takes {read:.0f} µs"
    )
    for way, timing in timings.items():
        print(f"{way:>10}: {timing.us:7.0f} µs {timing.gb_per_s:6.0f} GB/s {timing.ratio:6.2f}× the read")
