"""Runs a product on the CPU or in a chosen kernel, into a poisoned output, and holds it to the contract."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4 import _driver
from nvfp4._plan.kernels import KERNELS
from nvfp4._runtime.cubins import chip_of
from nvfp4._tools.reference.products import Sample, expect_gated, expect_gemv

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))
X_TYPES = ("float16", "bfloat16", "float32", "nvfp4")


def ones(shape, code=0x22, scale=0x38, global_scale=1.0):
    """By default every value is 1."""
    *leading, columns = shape
    codes = np.full((*leading, columns // 2), code, np.uint8)
    return Sample(codes, np.full((*leading, columns // 16), scale, np.uint8), global_scale)


def random_x(rng, shape, x_type):
    return Sample.random(rng, shape, 0.01) if x_type == "nvfp4" else rng.standard_normal(shape).astype(x_type)


def to_host(array):
    return array.numpy() if isinstance(array, nvfp4.DeviceArray) else np.asarray(array)


def put(array, device):
    return array if device == "cpu" else nvfp4.to_device(array)


def poison(*shape, dtype=np.float32, device="cpu"):
    return put(np.full(shape, np.nan, dtype), device)


def assert_meets(expected, got):
    mismatch = expected.mismatch(to_host(got))
    assert mismatch is None, mismatch


def assert_all_right(cases, device):
    for case in cases:
        mismatch = case.mismatch(device)
        assert mismatch is None, f"{case}: {mismatch}"


@dataclass(frozen=True)
class Backend:
    device: str
    kernel: str | None

    @staticmethod
    def named(name):
        if name in KERNELS and not KERNELS[name].runs_on(chip_of(_driver.get_device(0))):
            pytest.skip(f"this chip cannot run {name}")
        return Backend("cpu" if name == "cpu" else "cuda", None if name in ("cpu", "default") else name)

    def array(self, array):
        return None if array is None else put(array, self.device)

    def tensor(self, sample, scale_layout="rows"):
        least = KERNELS[self.kernel or "direct"].least_alignments
        scale = sample.global_scale
        scale = self.array(scale) if isinstance(scale, np.ndarray) else scale
        codes = self._rows(sample.codes, least.codes)
        if sample.scales is None:
            return nvfp4.FP8Tensor(codes, scale)
        is_blocked = scale_layout == "blocked"
        scales = self.array(sample.blocked_scales()) if is_blocked else self._rows(sample.scales, least.scales)
        return nvfp4.Tensor(codes, scales, scale, scale_layout=scale_layout)

    def _rows(self, array, alignment):
        """Where a kernel needs aligned rows, they are padded with bytes that are NaN as scales."""
        if alignment == 1:
            return self.array(array)
        length = array.shape[-1]
        padding = [(0, 0)] * (array.ndim - 1) + [(0, -length % alignment)]
        return self.array(np.pad(array, padding, constant_values=0x7F))[..., :length]

    def check(
        self,
        w,
        x,
        *,
        up=None,
        bias=None,
        ids=None,
        factors=None,
        residual=None,
        dtype=np.float32,
        layout="rows",
        x_layout="rows",
        activation=None,
    ):
        """Returns the result, once every element of it has been compared with float64."""
        if up is None:
            expected = expect_gemv(w, x, bias, ids).activated(activation)
        else:
            expected = expect_gated(w, up, x, ids, activation or "silu")
        expected = expected if factors is None else expected.summed_over(ids, factors)
        expected = expected if residual is None else expected.plus(residual)
        out = self.array(np.where(np.isfinite(expected.values), np.nan, 0).astype(dtype))
        vectors = self.tensor(x, x_layout) if isinstance(x, Sample) else self.array(x)
        options = {"experts": self.array(ids), "out": out, "kernel": self.kernel}
        options |= {"activation": activation} if activation else {}
        if up is None:
            options |= {"expert_weights": self.array(factors), "residual": self.array(residual)}
            returned = nvfp4.gemv(self.tensor(w, layout), vectors, bias=self.array(bias), **options)
        else:
            returned = nvfp4.gated_gemv(self.tensor(w, layout), self.tensor(up, layout), vectors, **options)
        assert returned is out
        result = to_host(out)
        assert_meets(expected, result)
        return result


def product(backend, tensor, x):
    out = poison(*tensor.shape[:-1], device=backend.device)
    return to_host(nvfp4.gemv(tensor, backend.array(x), out=out, kernel=backend.kernel))
