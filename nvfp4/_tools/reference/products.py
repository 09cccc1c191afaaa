"""Random operands, their products in float64, and the error that the accuracy contract allows.

It shares no arithmetic with the kernels or the CPU path.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ..._core.formats import FP8, NVFP4, Format, NDArray, Shape
from ..._ops.tensor import from_arrays

_NIBBLES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
_CODE_PAIRS = np.array([(_NIBBLES[byte % 16], _NIBBLES[byte // 16]) for byte in range(256)])
_E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
_FINITE_E4M3_BYTES = np.flatnonzero(np.isfinite(_E4M3)).astype(np.uint8)

# These are the RMS of the values of `Sample.random` with a global scale of 1, in FP8 and in NVFP4.
RANDOM_FP8_RMS = float(np.sqrt(np.nanmean(_E4M3**2)))
RANDOM_RMS = float(np.sqrt(np.mean(_NIBBLES**2))) * RANDOM_FP8_RMS


@dataclass(frozen=True)
class Sample:
    """A quantised tensor in plain numpy arrays: NVFP4 with row-major block scales, or FP8 with `scales` None."""

    codes: NDArray
    scales: NDArray | None
    global_scale: NDArray | float = 1.0

    @staticmethod
    def random(
        rng: np.random.Generator, shape: Shape, global_scale: NDArray | float = 1.0, format: Format = NVFP4
    ) -> "Sample":
        """Returns a tensor in which every finite code and scale, of either sign, is equally likely."""

        def finite_e4m3(*sizes: int) -> NDArray:
            return _FINITE_E4M3_BYTES[rng.integers(len(_FINITE_E4M3_BYTES), size=sizes, dtype=np.uint8)]

        *leading, columns = shape
        if format == FP8:
            return Sample(finite_e4m3(*shape), None, global_scale)
        codes = rng.integers(256, size=(*leading, columns // 2), dtype=np.uint8)
        return Sample(codes, finite_e4m3(*leading, columns // 16), global_scale)

    @staticmethod
    def unit_scale(columns: int, format: Format = NVFP4) -> float:
        """Returns the global scale with which a random matrix's product has about the same RMS as its input."""
        return float(np.float32(1 / ((RANDOM_RMS if format == NVFP4 else RANDOM_FP8_RMS) * columns**0.5)))

    @property
    def shape(self) -> Shape:
        return self.codes.shape if self.scales is None else (*self.codes.shape[:-1], 2 * self.codes.shape[-1])

    @property
    def arrays(self) -> list[NDArray]:
        return [self.codes] if self.scales is None else [self.codes, self.scales]

    def tensor(self, scale_layout: str = "rows") -> Any:
        scales = self.blocked_scales() if scale_layout == "blocked" else self.scales
        return from_arrays(self.codes, scales, self.global_scale, scale_layout)

    def blocked_scales(self) -> NDArray:
        """Returns the scales in the blocked layout, as `[..., bytes of a matrix]`, with NaN in the padding."""
        assert self.scales is not None
        *matrices, rows, blocks = np.atleast_2d(self.scales).shape
        r, c = np.ogrid[:rows, :blocks]
        tiles_down, tiles_across = math.ceil(rows / 128), math.ceil(blocks / 4)
        tile = r // 128 * tiles_across + c // 4
        offset_in_tile = 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
        buffer = np.full((*matrices, tiles_down * tiles_across * 512), 0x7F, np.uint8)
        buffer[..., 512 * tile + offset_in_tile] = self.scales
        return buffer

    def values(self, index: Any = ...) -> NDArray:
        """Returns the dequantised values in float64. `index` selects from the axes before the last."""
        scale = np.broadcast_to(np.float32(self.global_scale), self.shape[:-1])[index].astype(np.float64)
        if self.scales is None:
            return _E4M3[self.codes[index]] * scale[..., None]
        steps = _E4M3[self.scales[index]] * scale[..., None]
        blocks = _CODE_PAIRS.take(self.codes[index], axis=0).reshape(*steps.shape, 16)
        blocks *= steps[..., None]
        return blocks.reshape(*steps.shape[:-1], -1)


@dataclass(frozen=True)
class Expected:
    """A result in float64. Each element may be off by its `slack`, plus one unit in the output's last place."""

    values: NDArray
    slack: NDArray

    def mismatch(self, got: NDArray) -> str | None:
        """Describes the first element that breaks the contract, or returns None if none does."""
        if got.shape != self.values.shape:
            return f"the shape is {got.shape}, not {self.values.shape}"
        info = ml_dtypes.finfo(got.dtype)  # type: ignore[no-untyped-call]
        with np.errstate(all="ignore"):
            result = got.astype(np.float64)
            exponents = np.floor(np.log2(np.maximum(np.abs(self.values), float(info.smallest_normal))))
            allowed = self.slack + float(info.eps) * 2**exponents
            close = np.abs(result - self.values) <= allowed
            overflowed = np.isinf(result) & (np.sign(result) * self.values + allowed > float(info.max))
            good = np.where(np.isfinite(self.values), close | overflowed, ~np.isfinite(result))
            if not good.all():
                at = tuple(np.argwhere(~good)[0].tolist())
                return (
                    f"{np.count_nonzero(~good)} of {good.size} results are wrong; the first, at {at}, "
                    f"is {result[at]} instead of {self.values[at]} ± {allowed[at]:.3g}"
                )
        return None

    @np.errstate(all="ignore")
    def summed_over(self, ids: NDArray, expert_weights: NDArray) -> "Expected":
        """Returns the weighted sum over each token's experts. A negative id adds nothing."""
        factors = np.where(ids < 0, 0, expert_weights.astype(np.float64))[..., None]
        return Expected((factors * self.values).sum(axis=-2), (np.abs(factors) * self.slack).sum(axis=-2))

    @np.errstate(all="ignore")
    def plus(self, residual: NDArray) -> "Expected":
        added = residual.astype(np.float64)
        return Expected(self.values + added, self.slack + 2**-16 * np.abs(added))

    @np.errstate(all="ignore")
    def activated(self, activation: str | None) -> "Expected":
        """Returns an activation of the values. Its slack covers theirs, and float32's rounding after them."""
        x, reach = self.values, np.abs(self.values) + self.slack
        # `steepest` bounds the activation's slope within the slack.
        match activation:
            case None:
                return self
            case "relu2":
                y, steepest = np.where(np.isfinite(x), np.maximum(x, 0) ** 2, np.nan), 2 * np.maximum(x + self.slack, 0)
            case "silu":
                y, steepest = x / (1 + np.exp(-x)), np.minimum(1.1, (reach + 1) * np.exp(x + self.slack))
            case _:
                inner, highest = (math.sqrt(2 / math.pi) * (z + 0.044715 * z**3) for z in (x, x + self.slack))
                # This is x · (1 + tanh(inner)) / 2, in a form that does not cancel.
                y = x * np.exp(-np.logaddexp(0, -2 * inner))
                steepest = np.minimum(1.13, (1 + 1.6 * reach + 0.22 * reach**3) * np.exp(2 * highest))
        return Expected(y, steepest * self.slack + 2**-20 * np.abs(y) + 2**-126)

    def relative_error(self, got: NDArray) -> float:
        return float(np.linalg.norm(got.astype(np.float64) - self.values) / np.linalg.norm(self.values))


@np.errstate(all="ignore")
def expect_gemv(w: Sample, x: Sample | NDArray, bias: NDArray | None = None, ids: NDArray | None = None) -> Expected:
    vectors = x.values() if isinstance(x, Sample) else x.astype(np.float64)
    *matrices, rows, columns = w.shape
    chosen = np.arange(int(np.prod(matrices))).reshape(matrices) if ids is None else ids
    places = np.broadcast_shapes(chosen.shape, vectors.shape[:-1])
    chosen, vectors = np.broadcast_to(chosen, places), np.broadcast_to(vectors, (*places, columns))
    values, slack = np.zeros((*places, rows)), np.zeros((*places, rows))
    rows_per_job = max(1, 2**18 // columns)

    @np.errstate(all="ignore")
    def multiply(number: int, here: NDArray, xs: NDArray, slack_each: NDArray, first_row: int) -> None:
        part = slice(first_row, first_row + rows_per_job)
        weights = w.values((*np.unravel_index(number, matrices or ()), part) if matrices else part)
        values[..., part][here] = np.einsum("tk,mk->tm", xs, weights)  # BLAS's threads would compete with the pool.
        slack[..., part][here] = np.einsum("tk,mk->tm", slack_each, np.abs(weights, out=weights))

    jobs = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for number in np.unique(chosen[chosen >= 0]):
            here = chosen == number
            xs = vectors[here]
            slack_each = 2**-16 * np.abs(xs) + 2**-36 * np.abs(xs).max(axis=1, keepdims=True)
            jobs += [pool.submit(multiply, number, here, xs, slack_each, row) for row in range(0, rows, rows_per_job)]
    for job in jobs:
        job.result()
    if bias is not None:
        added = bias.astype(np.float64)
        if ids is not None:
            added = np.where(chosen[..., None] < 0, 0, np.broadcast_to(added, w.shape[:-1])[chosen.clip(0)])
        values, slack = values + added, slack + 2**-16 * np.abs(added)
    return Expected(values, slack)


@np.errstate(all="ignore")
def expect_gated(
    gate: Sample, up: Sample, x: Sample | NDArray, ids: NDArray | None = None, activation: str = "silu"
) -> Expected:
    """Returns activation(gate · x) * (up · x). Its slack covers the slack of both sums."""
    g, u = expect_gemv(gate, x, ids=ids).activated(activation), expect_gemv(up, x, ids=ids)
    return Expected(g.values * u.values, g.slack * (np.abs(u.values) + u.slack) + np.abs(g.values) * u.slack)
