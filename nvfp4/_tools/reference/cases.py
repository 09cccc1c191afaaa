"""Random calls with awkward shapes, strides and alignments, each compared with float64.

They go through the public interface, unless they force a configuration of the kernel.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import _driver
from ..._arrays.libraries import NUMPY, OWN
from ..._core.formats import BLOCK_COLUMNS, FORMATS, UINT8, NDArray, Shape
from ..._core.operands import Operands, addresses_of, layouts_of
from ..._core.sizes import round_up
from ..._ops.gemv import gated_gemv, gemv, read_operands
from ..._ops.tensor import PackedTensor, from_arrays
from ..._plan.choose import choose
from ..._plan.kernels import KERNELS
from ..._plan.kernels.interface import Alignments
from ..._plan.problem import describe
from ..._runtime.cubins import chip_of
from ..._runtime.gemv import prepare_config
from ..._runtime.transfer import allocate, copy_into, copy_to, parse_device
from .products import RANDOM_RMS, Expected, Sample, expect_gated, expect_gemv

X_TYPES = ("nvfp4", "float16", "bfloat16", "float32")
# Each pair is the format of the weights and the type of x.
TYPES = [("nvfp4", x_type) for x_type in X_TYPES] + [("fp8", x_type) for x_type in X_TYPES[1:]]

_FEW_VECTORS = 1, 1, 1, 2, 3, 7, 8, 9, 16, 19, 33, 64, 70
_MANY_VECTORS = 2, 17, 40, 64, 70, 96, 105, 128, 131, 160, 333, 600
_FILLER = 0xFF  # Gaps are filled with this byte, which is NaN as a scale and in every float type.


@dataclass(frozen=True)
class Case:
    """One call of `gemv` or `gated_gemv`. Its values and its gaps in memory follow from `seed`.

    kernel: the kernel to force, or None to leave the choice to the library.
    form: "plain", "bias", "gated", "experts", "gated experts" or "weighted experts".
    residual: the residual's dtype, "out" if the output is its own residual, or None. A gated call ignores it.
    alignment: the bytes that rows are aligned to, unless the kernel needs more.
    any_configuration: whether to force a random configuration of the kernel, which needs a GPU. The rules would give
        calls this small only a few of them.
    may_have_bias: unless this is false, every form that is neither plain nor gated has a bias.
    """

    kernel: str | None
    format: str
    rows: int
    columns: int
    matrices: int
    vectors: int
    x_type: str
    out_type: str
    scale_layout: str
    form: str
    residual: str | None
    per_row_scale: bool
    alignment: int
    any_configuration: bool
    seed: int
    may_have_bias: bool = True

    @staticmethod
    def random(rng: np.random.Generator, kernel: str | None, format: str, x_type: str) -> "Case":
        def pick(*options: Any) -> Any:
            return options[rng.integers(len(options))]

        blocks = pick(1, 2, 4, 16) * int(rng.integers(1, pick(4, 24, 80)))
        return Case(
            kernel=kernel,
            format=format,
            rows=pick(1, 4) * int(rng.integers(1, pick(5, 40, 150))),
            columns=BLOCK_COLUMNS * blocks,
            matrices=pick(1, 1, 2, 3),
            vectors=pick(*_MANY_VECTORS if kernel == "gemm" else _FEW_VECTORS),
            x_type=x_type,
            out_type=pick("float16", "bfloat16", "float32", "float32"),
            scale_layout=pick("rows", "rows", "blocked" if format == "nvfp4" else "rows"),
            form=pick("plain", "plain", "bias", "gated", "experts", "gated experts", "weighted experts"),
            residual=pick(None, None, None, "out", *X_TYPES[1:]),
            per_row_scale=pick(False, True),
            alignment=pick(1, 4, 8, 16, 32, 32, 32),
            any_configuration=kernel is not None and pick(False, True),
            seed=int(rng.integers(2**31)),
        )

    def for_persistent(self) -> "Case":
        """Returns a similar case that `tma` runs as its persistent kernel. Some are large enough to wrap its ring."""
        rng = np.random.default_rng(self.seed)
        rows = self.rows * int(rng.choice([1, 1, 3, 11]))
        form = "bias" if "experts" in self.form else self.form
        columns = 256 * int(rng.integers(1, rng.choice([4, 12, 36])))
        return replace(
            self, kernel="tma", rows=rows, columns=columns, vectors=1, scale_layout="rows", form=form, alignment=16
        )

    def for_grouped(self) -> "Case":
        """Returns a similar case of experts that the grouped kernel runs, if x has 16 bits."""
        rng = np.random.default_rng(self.seed)
        form, vectors = rng.choice(["experts", "gated experts", "weighted experts"]), int(rng.integers(2, 25))
        # A forced `direct` would sum over experts in one launch. The rules group ids only if each expert has few.
        kernel, matrices = (None, vectors) if "weighted" in form else ("direct", self.matrices)
        return replace(
            self,
            kernel=kernel,
            rows=16 * int(rng.integers(1, 13)),
            columns=64 * int(rng.integers(1, rng.choice([9, 65]))),
            matrices=matrices,
            vectors=vectors,
            scale_layout="rows",
            form=str(form),
            residual=None if kernel else self.residual,
            alignment=32,
            may_have_bias=False,
        )

    @property
    def activation(self) -> Any:
        """The call's activation. One case in three has the less usual one for its form."""
        usual, other = ("silu", "gelu_tanh") if "gated" in self.form else (None, "relu2")
        return usual if self.seed % 3 else other

    @property
    def least_alignments(self) -> Alignments:
        return KERNELS[self.kernel or "direct"].least_alignments

    def mismatch(self, device: str) -> str | None:
        """Runs the case. Returns a description of what was wrong, or None if it was right."""
        rng = np.random.default_rng(self.seed)
        placer = _Placer(rng, parse_device(device), self)
        is_gated = "gated" in self.form
        weights = [self._weights(rng) for _ in range(2 if is_gated else 1)]
        x, ids = self._vectors_and_ids(rng)
        expected, extras = self._expect(rng, weights, x, ids)
        in_place = self.residual == "out" and "residual" in extras
        out = placer.array(
            extras.pop("residual") if in_place else np.full(expected.values.shape, np.nan, self.out_type)
        )
        tensors = [placer.tensor(w) for w in weights]
        vectors = placer.tensor(x) if isinstance(x, Sample) else placer.array(x, self.least_alignments.x)
        placed = {name: placer.array(array) for name, array in {"experts": ids, **extras}.items() if array is not None}
        placed |= {"out": out, "residual": out} if in_place else {"out": out}
        if self.any_configuration and "weighted" not in self.form:
            self._run_any_configuration(rng, Operands(tensors[0], vectors, *tensors[1:], **placed))
        elif is_gated:
            gated_gemv(tensors[0], tensors[1], vectors, **placed, activation=self.activation, kernel=self.kernel)
        else:
            gemv(tensors[0], vectors, **placed, activation=self.activation, kernel=self.kernel)
        return expected.mismatch(out if isinstance(out, np.ndarray) else out.numpy()) or placer.stray_writes()

    def _vectors_and_ids(self, rng: np.random.Generator) -> tuple[Sample | NDArray, NDArray | None]:
        ids = None
        x_shape = (self.matrices, self.vectors, self.columns)
        if "experts" in self.form:
            slots = int(rng.integers(1, 4))
            ids = rng.integers(-1, self.matrices, (self.vectors, slots)).astype(rng.choice(["int32", "int64"]))
            x_shape = (self.vectors, int(rng.choice([1, slots])), self.columns)
        if self.x_type == "nvfp4":
            return Sample.random(rng, x_shape, 1 / RANDOM_RMS), ids
        return rng.standard_normal(x_shape).astype(self.x_type), ids

    def _expect(
        self, rng: np.random.Generator, weights: list[Sample], x: Sample | NDArray, ids: NDArray | None
    ) -> tuple[Expected, dict[str, NDArray]]:
        """Returns the expected result, and any bias, expert weights and residual that it drew, by their keywords."""
        if "gated" in self.form:
            return expect_gated(weights[0], weights[1], x, ids, self.activation), {}
        extras = {}

        def normal(shape: Shape, dtype: str) -> NDArray:
            return np.asarray(rng.standard_normal(shape)).astype(dtype)

        if self.form != "plain" and self.may_have_bias:
            extras["bias"] = normal(weights[0].shape[:-1], self.out_type)
        expected = expect_gemv(weights[0], x, extras.get("bias"), ids).activated(self.activation)
        if ids is not None and "weighted" in self.form:
            extras["expert_weights"] = normal(ids.shape, rng.choice(X_TYPES[1:]))
            expected = expected.summed_over(ids, extras["expert_weights"])
        if self.residual:
            dtype = self.out_type if self.residual == "out" else self.residual
            extras["residual"] = normal(expected.values.shape, dtype)
            expected = expected.plus(extras["residual"])
        return expected, extras

    def _run_any_configuration(self, rng: np.random.Generator, given: Operands[Any, Any]) -> None:
        """Runs the call with a random one of the kernel's configurations that take the most vectors in a pass.

        The GEMM has one configuration for each number of vectors, so it may get any.
        """
        views, *_ = read_operands(given)
        problem = describe(layouts_of(views), self.activation)
        assert problem.device is not None
        chip = chip_of(_driver.get_device(problem.device))
        configs = list(choose(problem, chip, self.kernel, overlap=False).config.candidates(problem, chip))
        vectors = [config.plan(problem, chip).fields["vectors"] for config in configs]
        fewest = 1 if self.kernel == "gemm" else max(vectors)
        config = configs[rng.choice(np.flatnonzero(np.greater_equal(vectors, fewest)))]
        prepare_config(problem, config, overlap=False).bind(addresses_of(views))(_driver.LEGACY_STREAM)

    def _weights(self, rng: np.random.Generator) -> Sample:
        matrices = (self.matrices,) if "experts" in self.form else (self.matrices, 1)
        format, shape = FORMATS[self.format], (*matrices, self.rows, self.columns)
        scale = Sample.unit_scale(self.columns, format)
        per_row = (scale * rng.uniform(0.5, 2, (*matrices, self.rows))).astype(np.float32)
        return Sample.random(rng, shape, per_row if self.per_row_scale else scale, format)


class _Placer:
    """Lays arrays out with random gaps. Each buffer ends where its data ends, so that memcheck sees any overrun."""

    def __init__(self, rng: np.random.Generator, device: int | None, case: Case) -> None:
        self._rng, self._device, self._case = rng, device, case
        self._buffers: list[Any] = []

    def tensor(self, sample: Sample) -> PackedTensor:
        code_alignment, scale_alignment, _ = self._case.least_alignments
        layout, scale = self._case.scale_layout, sample.global_scale
        scales = sample.blocked_scales() if layout == "blocked" else sample.scales
        return from_arrays(
            self.array(sample.codes, code_alignment),
            None if scales is None else self.array(scales, scale_alignment),
            self.array(scale) if isinstance(scale, np.ndarray) else scale,
            layout,
        )

    def array(self, values: NDArray, least_alignment: int = 1) -> Any:
        unit = max(self._case.alignment, least_alignment, values.itemsize)
        gaps = self._rng.integers(3, size=values.ndim + 1) * unit
        if self._rng.integers(2) == 0:  # Half of the arrays get only the padding that their alignment needs.
            gaps[:] = 0
        strides = [values.itemsize]
        for size, gap in zip(values.shape[:0:-1], gaps.tolist(), strict=False):
            reach = size * strides[0]
            strides.insert(0, round_up(reach, unit) + gap)
        start = int(gaps[-1])
        last = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
        end = start + last + values.itemsize
        staged = np.full(end, _FILLER, np.uint8)
        placement = values.shape, tuple(strides), start, values.dtype
        NUMPY.read(staged).restride(*placement).as_numpy()[...] = values
        buffer = allocate((end,), UINT8, self._device)
        copy_into(buffer, NUMPY.read(staged))
        self._buffers.append((buffer, placement))
        return OWN.export(buffer.restride(*placement))

    def stray_writes(self) -> str | None:
        """Returns a message if the gaps in the output were written to, or None. The output must be placed first."""
        buffer, (shape, strides, start, dtype) = self._buffers[0]
        after = copy_to(buffer, None)
        after.restride((*shape, dtype.itemsize), (*strides, 1), start).as_numpy()[...] = _FILLER
        return None if (after.as_numpy() == _FILLER).all() else "bytes between the results were overwritten"
