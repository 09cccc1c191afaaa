"""FP8 weights. tests/ops/test_gemv.py has their random cases, with gates, experts, biases and residuals."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4._core.formats import FP8
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import FLOATS, assert_meets, ones, poison, put, random_x, to_host

FINITE = np.array([byte for byte in range(256) if byte & 0x7F != 0x7F], np.uint8)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_width = pytest.mark.parametrize("vectors", [1, 13, 50])


def random_fp8(rng, shape, global_scale=1.0):
    return Sample.random(rng, shape, global_scale, FP8)


def values_of(tensor):
    return to_host(tensor.dequantize())


# Rows and columns end just before, on and just after the edges of tiles and of a lane's chunks.
@pytest.mark.parametrize("shape", [(1, 16), (3, 48), (9, 144), (17, 288), (127, 1024), (130, 2112), (259, 4352)])
@pytest.mark.parametrize("vectors", [1, 9, 65])
@each_dtype
def test_shapes(backend, rng, shape, vectors, dtype):
    backend.check(random_fp8(rng, shape, 0.3), random_x(rng, (vectors, shape[-1]), dtype))


@each_dtype
@pytest.mark.parametrize("together", [False, True])
def test_every_finite_code_is_exact_in_every_column(backend, dtype, together):
    w = Sample(FINITE[np.add.outer(np.arange(len(FINITE)), np.arange(256)) % len(FINITE)], None)
    identity = np.eye(256, dtype=dtype)
    columns = np.arange(256) if together else np.array([0, 1, 6, 23, 100, 130, 255])
    result = backend.check(w, identity) if together else [backend.check(w, identity[at]) for at in columns]
    np.testing.assert_array_equal(result, w.values().T[columns])


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
@each_width
def test_a_nan_code_spoils_only_its_row(backend, rng, nan, vectors):
    w, x = random_fp8(rng, (20, 512)), random_x(rng, (vectors, 512), "bfloat16")
    w.codes[5, 0] = w.codes[12, -1] = w.codes[13, 20] = nan
    x[:, 20] = 0
    assert np.isnan(backend.check(w, x)).sum(axis=0).tolist() == [vectors * (row in (5, 12, 13)) for row in range(20)]


@each_dtype
@each_width
@pytest.mark.parametrize("largest", [2.0**-24, 2.0**-13, 1.999, 2, 65000])
def test_tiny_values_beside_a_largest_of_any_size(backend, rng, dtype, vectors, largest):
    """Each row has few large weights, and none meets the largest value, so that the bound is tight."""
    codes = np.where(rng.random((48, 512)) < 0.05, 0x7E, rng.integers(1, 16, (48, 512))).astype(np.uint8)
    codes[:, 2::256] = 0
    x = rng.integers(1, 4, (vectors, 512)) * 2.0**-24
    x[::2, 2::256] = largest
    backend.check(Sample(codes, None), x.astype(dtype))


@each_dtype
@pytest.mark.parametrize("together", [False, True])
def test_a_run_of_products_that_each_just_miss_the_last_bit(backend, dtype, together):
    w = Sample(np.full((1, 256), 0x05, np.uint8), None)
    w.codes[0, 0] = 0x7E
    x = np.repeat(0.99 * 2.0 ** np.arange(-10, -4)[:, None] * 512 / 5, 256, axis=1)
    x[:, 0] = 1.01 * 2**17 / 448
    for some in [x] if together else x:
        backend.check(w, some.astype(dtype))


@each_dtype
@pytest.mark.parametrize(("vectors", "columns"), [(1, 16384), (1, 2**17), (2, 2**17)])
def test_all_positive_data_at_a_long_k(backend, rng, dtype, vectors, columns):
    w = Sample(random_fp8(rng, (5, columns)).codes & 0x7F, None)
    backend.check(w, abs(random_x(rng, (vectors, columns), dtype)))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("global_scale", [2.0**-40, 2.0**40])
def test_the_ends_of_the_promised_range(backend, rng, dtype, global_scale):
    x = rng.uniform(-1, 1, (3, 512)) * [[2.0**-39], [2.0**40], [0]]
    for some in x, x[0], x[1]:
        backend.check(random_fp8(rng, (9, 512), global_scale), some.astype(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("vectors", [1, 8, 64])
def test_weights_that_we_own_overlap_and_share_a_pass(rng, kernels, launched, vectors):
    w, x = random_fp8(rng, (70, 4304), 1e-3), random_x(rng, (vectors, 4304), "bfloat16")
    y = nvfp4.gemv(w.tensor().to("cuda"), put(x, "cuda"), out=poison(vectors, 70, device="cuda"))
    assert_meets(expect_gemv(w, x), y)
    [launch] = launched
    assert (launch.plan.cubin == "direct", launch.overlap) == (vectors == 1, "tma" in kernels)
    assert "fp8" in launch.plan.symbol


def test_attributes_and_codes_of_either_dtype(rng):
    w = random_fp8(rng, (3, 32), np.float32([1, 2, 3]))
    for codes in w.codes, w.codes.view(ml_dtypes.float8_e4m3fn):
        tensor = nvfp4.FP8Tensor(codes, w.global_scale)
        assert (tensor.shape, tensor.device, tensor.nbytes) == ((3, 32), "cpu", 96 + 12)
        assert tensor.codes is codes
        assert repr(tensor) == "FP8Tensor(shape=(3, 32), device='cpu')"
        np.testing.assert_array_equal(tensor.dequantize(), w.values())


def test_views_copies_and_pickles(device, rng):
    w = random_fp8(rng, (2, 5, 80), rng.choice([0.5, 1, 4], (2, 5)).astype(np.float32))
    tensor, values = w.tensor().to(device), w.values()
    for made, wanted in (
        (tensor[1, 1:4, 16:64], values[1, 1:4, 16:64]),
        (tensor.to("cpu"), values),
        (pickle.loads(pickle.dumps(tensor)), values),
        (pickle.loads(pickle.dumps(nvfp4.Linear(tensor[0]))).weight, values[0]),
        (nvfp4.concatenate([tensor[0], tensor[1, :2]]), np.concatenate([values[0], values[1, :2]])),
        (nvfp4.stack([tensor[1], tensor[0]]), values[::-1]),
    ):
        assert type(made) is nvfp4.FP8Tensor
        np.testing.assert_array_equal(values_of(made), wanted)


@each_dtype
def test_dequantize_rounds_once_and_keeps_nan(device, dtype):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    wanted = (codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * np.float32(0.3)).astype(dtype)
    got = to_host(nvfp4.FP8Tensor(codes, 0.3).to(device).dequantize(dtype=dtype))
    np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))


def fp8(*shape):
    return nvfp4.FP8Tensor(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp8(4, 24), ValueError, "multiple of 16"),
        (lambda: nvfp4.FP8Tensor(np.zeros((4, 16), ml_dtypes.float8_e5m2)), TypeError, "e5m2"),
        (lambda: nvfp4.FP8Tensor(np.zeros((4, 16), ml_dtypes.float8_e4m3fnuz)), TypeError, "e4m3fnuz"),
        (lambda: nvfp4.FP8Tensor(np.zeros((4, 16), np.uint8), np.nan), ValueError, "finite"),
        (lambda: nvfp4.FP8Tensor(np.zeros((4, 16), np.uint8), np.ones(3, np.float32)), ValueError, "global_scale"),
        (lambda: nvfp4.gemv(fp8(4, 16), ones((16,)).tensor()), TypeError, "nvfp4 x and fp8 weights"),
        (lambda: nvfp4.gemv(ones((4, 16)).tensor(), fp8(16)), TypeError, "got fp8 x"),
        (lambda: nvfp4.gated_gemv(fp8(4, 16), ones((4, 16)).tensor(), np.ones(16, np.float32)), TypeError, "format"),
        (lambda: nvfp4.concatenate([fp8(4, 16), ones((4, 16)).tensor()]), TypeError, "one format"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
