"""A product to time: its random operands, enough copies of the weights to keep them cold, and its right answer."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ..._arrays.libraries import NUMPY
from ..._core.formats import FORMATS, UINT8, NDArray, Shape
from ..._core.operands import Operands, Views, addresses_of, layouts_of
from ..._core.packed import Packed
from ..._core.sizes import round_up
from ..._core.view import View, contiguous_strides
from ..._ops.call import Call
from ..._plan.kernels import Config
from ..._plan.problem import Problem, describe
from ..._runtime.gemv import prepare_config
from ..._runtime.launches import Enqueue
from ..._runtime.transfer import allocate, copy_into, copy_packed, download, upload
from ..reference.products import RANDOM_RMS, Expected, Sample, expect_gated, expect_gemv
from .errors import WrongResult
from .timing import Timer

_ARRAY_ALIGNMENT = 256  # An allocator would align each array to this many bytes.


@dataclass(frozen=True)
class Workload:
    """The shape and types of a product.

    batches: how many matrices it reads, or with `experts` how many of them each token chooses.
    tokens: how many vectors each matrix multiplies, or with `experts` how many there are in all.
    experts: the number of matrices in the stack that ids choose from, or 0 for a product without ids.
    """

    rows: int
    columns: int
    batches: int = 1
    tokens: int = 1
    x_type: str = "nvfp4"
    gated: bool = False
    experts: int = 0
    format: str = "nvfp4"

    def __str__(self) -> str:
        batches = f"{self.batches}of{self.experts}" if self.experts else self.batches
        words = [f"{self.rows},{self.columns},{batches}"]
        if self.gated:
            words.append("gated")
        if self.format == "fp8":
            words.append("fp8")
        return " ".join(words)

    @property
    def tensor_count(self) -> int:
        """How many weight tensors it has: gate and up if it is gated, and otherwise one."""
        return 2 if self.gated else 1

    @property
    def weight_shape(self) -> Shape:
        return (self.experts, self.rows, self.columns) if self.experts else (self.batches, 1, self.rows, self.columns)

    @property
    def host_bytes(self) -> int:
        """An estimate of the host memory that it takes to make the weights and compute the answer in float64."""
        weights = math.prod(self.weight_shape) * self.tensor_count
        return 2 * FORMATS[self.format].nbytes(weights) + 40 * self.batches * self.tokens * (self.rows + self.columns)

    def touched_bytes(self, ids: NDArray | None) -> int:
        """Returns the bytes of codes and scales that a call reads. An expert that several tokens choose counts once."""
        matrices = self.batches if ids is None else len(np.unique(ids))
        return matrices * self.tensor_count * self.rows * FORMATS[self.format].nbytes(self.columns)


class HostOperands:
    """A workload's random operands in host memory, and the result that they must give."""

    def __init__(self, workload: Workload) -> None:
        rng = np.random.default_rng(0)
        self.weights = random_weights(rng, workload)
        self.ids = None
        x_shape = workload.batches, workload.tokens, workload.columns
        if workload.experts:
            self.ids = random_ids(rng, workload.tokens, workload.batches, workload.experts)
            x_shape = workload.tokens, 1, workload.columns
        self.x: Sample | NDArray
        if workload.x_type == "nvfp4":
            self.x, self.out_type = Sample.random(rng, x_shape, 1 / RANDOM_RMS), np.dtype("float16")
        else:
            self.x, self.out_type = rng.standard_normal(x_shape).astype(workload.x_type), np.dtype(workload.x_type)
        self.weight_bytes = workload.touched_bytes(self.ids)
        self.expected = expect(self.weights, self.x, self.ids)

    def poison(self) -> NDArray:
        """Returns an output full of NaN, so that an element that is never written fails the check."""
        return np.full(self.expected.values.shape, np.nan, self.out_type)

    def check(self, result: NDArray) -> None:
        if mismatch := self.expected.mismatch(result):
            raise WrongResult(mismatch)


def random_weights(rng: np.random.Generator, workload: Workload) -> list[Sample]:
    format = FORMATS[workload.format]
    scale = Sample.unit_scale(workload.columns, format)
    return [Sample.random(rng, workload.weight_shape, scale, format) for _ in range(workload.tensor_count)]


def random_ids(rng: np.random.Generator, tokens: int, chosen: int, experts: int) -> NDArray:
    """Returns int32 `[tokens, chosen]`, with distinct experts for each token."""
    return np.stack([rng.permutation(experts)[:chosen] for _ in range(tokens)]).astype(np.int32)


def expect(weights: list[Sample], x: Sample | NDArray, ids: NDArray | None) -> Expected:
    return expect_gated(weights[0], weights[1], x, ids) if len(weights) == 2 else expect_gemv(weights[0], x, ids=ids)


class Copies:
    """`count` copies of some weights in one GPU allocation.

    `memory` has a contiguous row of bytes for each copy, for the plain read. `weights` has each copy's tensors.
    """

    def __init__(self, samples: list[Sample], count: int, device: int) -> None:
        arrays = [array for sample in samples for array in sample.arrays]
        starts = np.cumsum([0] + [round_up(array.nbytes, _ARRAY_ALIGNMENT) for array in arrays]).tolist()
        memory = allocate((count, starts[-1]), UINT8, device)

        def views(copy: int) -> list[View]:
            return [
                memory[copy].restride(array.shape, contiguous_strides(array.shape, 1), start)
                for array, start in zip(arrays, starts, strict=False)
            ]

        def tensors(copy: int) -> list[Packed]:
            parts, packed = iter(views(copy)), []
            for sample in samples:
                codes = next(parts)
                scales = None if sample.scales is None else next(parts)
                packed.append(Packed(codes, scales, float(sample.global_scale), blocked=False))
            return packed

        for view, array in zip(views(0), arrays, strict=True):
            copy_into(view, NUMPY.read(array))
        copy_into(memory[1:], memory[0].broadcast_to("weights", memory[1:].shape))
        self.memory = memory
        self.weights = [tensors(copy) for copy in range(count)]


class Uploaded:
    """A workload's operands on a GPU, with enough copies of the weights to keep each out of L2 until its turn."""

    def __init__(self, workload: Workload, timer: Timer) -> None:
        self.operands, self._timer = HostOperands(workload), timer
        device, x, ids = timer.device.ordinal, self.operands.x, self.operands.ids
        self.copies = Copies(self.operands.weights, timer.copies_for(self.operands.weight_bytes), device)
        vectors = copy_packed(x.tensor()._packed, device) if isinstance(x, Sample) else upload(x, device)
        chosen = None if ids is None else upload(ids, device)
        self._out = upload(self.operands.poison(), device)
        self._on_gpu: list[Views] = [
            Operands(w, vectors, up[0] if up else None, experts=chosen, out=self._out) for w, *up in self.copies.weights
        ]

    @property
    def problem(self) -> Problem:
        return describe(layouts_of(self._on_gpu[0]))

    def calls(self, *, overlap: bool, kernel: str | None = None) -> list[Enqueue]:
        """Returns a call for each copy of the weights, as `gemv` would make it, after checking the last's result."""

        def call(views: Views, stream: int) -> None:
            Call(views, [], overlap, stream, kernel).fill_out()

        return self._checked([functools.partial(call, views) for views in self._on_gpu])

    def calls_with(self, config: Config, *, overlap: bool) -> list[Enqueue]:
        """Returns checked calls as `calls` does, but with the given configuration of a kernel."""
        bind = prepare_config(self.problem, config, overlap).bind
        return self._checked([bind(addresses_of(views)) for views in self._on_gpu])

    def reads(self, *, overlap: bool) -> list[list[Enqueue]]:
        return self._timer.reads(self.copies.memory, self.operands.weight_bytes, overlap=overlap)

    def _checked(self, calls: list[Enqueue]) -> list[Enqueue]:
        copy_into(self._out, NUMPY.read(self.operands.poison()))
        calls[-1](self._timer.stream)
        self.operands.check(download(self._out))
        return calls
