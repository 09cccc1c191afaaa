"""The accuracy contract, on the CPU and in every kernel."""

import pickle

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.cases import TYPES, Case
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import (
    BFLOAT16,
    FLOATS,
    X_TYPES,
    assert_all_right,
    assert_meets,
    ones,
    poison,
    put,
    random_x,
    to_host,
)


# Rows and columns end just before, on and just after the edges of tiles, slabs and load widths.
@pytest.mark.parametrize("shape", [(1, 16), (3, 48), (17, 288), (127, 1024), (130, 2080), (259, 4352)])
@pytest.mark.parametrize("layout", ["rows", "blocked"])
@pytest.mark.parametrize("x_type", X_TYPES)
def test_one_vector(backend, rng, shape, layout, x_type):
    backend.check(Sample.random(rng, shape, 0.3), random_x(rng, shape[-1:], x_type), layout=layout, x_layout=layout)


@pytest.mark.parametrize("vectors", [2, 5, 8, 9, 16, 17, 35, 64, 65, 130])
@pytest.mark.parametrize("x_type", X_TYPES)
def test_many_vectors(backend, rng, vectors, x_type):
    backend.check(Sample.random(rng, (70, 1312)), random_x(rng, (vectors, 1312), x_type), x_layout="blocked")


@pytest.mark.parametrize("vectors", [16, 64])
@pytest.mark.parametrize("x_type", X_TYPES)
def test_many_long_vectors(backend, rng, vectors, x_type):
    backend.check(Sample.random(rng, (40, 28672)), random_x(rng, (vectors, 28672), x_type))


@pytest.mark.parametrize("vectors", [1, 8, 64])
@pytest.mark.parametrize("x_type", X_TYPES)
@pytest.mark.gpu
def test_weights_that_we_own_share_a_pass_at_any_k(rng, launched, vectors, x_type):
    w, x = Sample.random(rng, (70, 4304), 1e-3), random_x(rng, (vectors, 4304), x_type)
    on_gpu = x.tensor().to("cuda") if x_type == "nvfp4" else put(x, "cuda")
    for owned in w.tensor().to("cuda"), nvfp4.concatenate([w.tensor().to("cuda")]):
        assert_meets(expect_gemv(w, x), nvfp4.gemv(owned, on_gpu, out=poison(vectors, 70, device="cuda")))
        assert (launched[-1].plan.cubin == "direct") == (vectors == 1)
        assert launched[-1].plan.fields["wide_codes"]
        assert owned.nbytes == w.codes.nbytes + w.scales.nbytes
        np.testing.assert_array_equal(owned.codes.numpy(), w.codes)
        np.testing.assert_array_equal(owned.scales.numpy(), w.scales)


@pytest.mark.parametrize(
    ("matrices", "vectors"),
    [((3,), (3,)), ((3,), ()), ((3, 1), (3, 5)), ((3,), (5, 1)), ((3,), (5, 3)), ((2, 3), (2, 3)), ((), (2, 3, 4))],
)
@pytest.mark.parametrize("x_type", ["bfloat16", "nvfp4"])
def test_leading_axes_broadcast_like_matvec(backend, rng, matrices, vectors, x_type):
    backend.check(Sample.random(rng, (*matrices, 21, 128)), random_x(rng, (*vectors, 128), x_type))


@pytest.mark.parametrize("vectors", [1, 4, 12, 64])
@pytest.mark.parametrize("x_type", X_TYPES)
def test_sums_are_not_kept_in_half_precision(backend, rng, vectors, x_type):
    w, x = Sample.random(rng, (96, 8192)), random_x(rng, (vectors, 8192), x_type)
    assert expect_gemv(w, x).relative_error(backend.check(w, x)) <= 1e-5


@pytest.mark.parametrize("x_type", X_TYPES)
def test_all_positive_data_at_the_longest_k(backend, rng, x_type):
    """Truncation errors all point one way here, so none cancel."""

    def positive(operand):
        return Sample(operand.codes & 0x77, operand.scales & 0x7F) if isinstance(operand, Sample) else abs(operand)

    backend.check(positive(Sample.random(rng, (5, 2**17))), positive(random_x(rng, (2, 2**17), x_type)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("outlier", [2.0**10, 2.0**15])
def test_an_outlier_does_not_drown_its_neighbours(backend, rng, dtype, outlier):
    w = Sample.random(rng, (32, 1024))
    w.codes[:16, 0] = 0  # these rows do not see the outlier, so their bound is tight
    w.codes[16:] &= 0x77
    w.scales[16:] = 0x38
    x = rng.uniform(0.9, 1, (3, 1024)) * [[1], [2**-9], [2**-14]]
    x[:, 0] = outlier
    backend.check(w, x.astype(dtype))


def one_large_weight():
    """It comes first, and the rest are small enough to be cut short beside it."""
    w = ones((1, 256), 0x77, 0x05)
    w.codes[0, :8], w.scales[0, 0] = [0x07] + [0] * 7, 0x7E
    return w


def test_subnormal_x_does_not_cost_the_other_products_their_bits(backend):
    [result] = backend.check(one_large_weight(), np.full(256, 2.0**-24, np.float16))
    assert abs(result - 1.6105548e-4) <= 2.5e-9


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("vectors", [1, 13, 50])
@pytest.mark.parametrize("largest", [2.0**-24, 2.0**-13, 1.999, 2, 63, 65000])
def test_tiny_values_beside_a_largest_of_any_size(backend, rng, dtype, vectors, largest):
    """Each row has few large weights, and none meets the largest value, so that the bound is tight."""
    w = Sample.random(rng, (48, 512))
    w.codes[:] &= 0x77
    w.scales[:] = np.where(rng.random(w.scales.shape) < 0.05, 0x7E, rng.integers(1, 16, w.scales.shape))
    w.codes[:, 1::128] = 0
    x = rng.integers(1, 4, (vectors, 512)) * 2.0**-24
    x[::2, 2::256] = largest
    backend.check(w, x.astype(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_run_of_products_that_each_just_miss_the_last_bit(backend, dtype):
    """The tensor core's worst case, for each place that its last bit may have."""
    large, small = 6 * 448, 6 * 5 / 512
    x = np.repeat(0.99 * 2.0 ** np.arange(-10, -4)[:, None] / small, 256, axis=1)
    x[:, 0] = 1.01 * 2**17 / large
    backend.check(one_large_weight(), x.astype(dtype))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32], ids=str)
@pytest.mark.parametrize("global_scale", [2.0**-40, 2.0**40])
def test_the_ends_of_the_promised_range(backend, rng, dtype, global_scale):
    x = rng.uniform(-1, 1, (3, 512)) * [[2.0**-39], [2.0**40], [0]]
    backend.check(Sample.random(rng, (9, 512), global_scale), x.astype(dtype))


@pytest.mark.parametrize("x_type", ["float16", "nvfp4"])
def test_every_code_with_every_finite_scale_is_exact(backend, x_type):
    scale_bytes = np.array([byte for byte in range(256) if byte & 0x7F != 0x7F], np.uint8)
    codes = np.tile(np.arange(0, 16, 2, dtype=np.uint8) * 0x11 + 0x10, (len(scale_bytes), 1))
    w = Sample(codes, scale_bytes[:, None])
    identity = np.eye(16, dtype=np.uint8) * 2
    x = Sample(identity[:, ::2] | identity[:, 1::2] << 4, np.full((16, 1), 0x38, np.uint8))
    result = backend.check(w, x if x_type == "nvfp4" else x.values().astype(x_type))
    np.testing.assert_array_equal(result, w.values().T)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("bias_type", FLOATS, ids=str)
@pytest.mark.parametrize("bias_shape", [(), (37,), (3, 37), (3, 1)])
def test_bias_and_result_types(backend, rng, dtype, bias_type, bias_shape):
    bias = np.asarray(rng.standard_normal(bias_shape)).astype(bias_type)
    backend.check(Sample.random(rng, (37, 64), 1e-3), random_x(rng, (3, 64), "float16"), bias=bias, dtype=dtype)


@pytest.mark.parametrize("scale_shape", [(), (19,), (2, 1, 1), (2, 1, 19)])
def test_arrays_of_global_scales(backend, rng, scale_shape):
    w = Sample.random(rng, (2, 1, 19, 64), np.asarray(rng.uniform(0.5, 2, scale_shape), np.float32))
    backend.check(w, Sample.random(rng, (2, 5, 64), rng.uniform(0.5, 2, (2, 5)).astype(np.float32)))


def test_a_result_beyond_its_type_is_infinite(backend):
    x = np.array([[1000], [-1000]], np.float16).repeat(128, axis=1)
    result = backend.check(ones((2, 128)), x, dtype=np.float16)
    np.testing.assert_array_equal(result, [[np.inf] * 2, [-np.inf] * 2])


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
@pytest.mark.parametrize("x_type", X_TYPES)
def test_a_nan_scale_spoils_only_its_row(backend, rng, nan, x_type):
    w = Sample.random(rng, (20, 272))
    w.scales[5, 0] = w.scales[12, -1] = nan
    result = backend.check(w, random_x(rng, (3, 272), x_type))
    assert np.isnan(result).sum(axis=0).tolist() == [3 * (row in (5, 12)) for row in range(20)]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_non_finite_x_spoils_only_its_vector(backend, rng, value, dtype):
    x = rng.standard_normal((11, 272)).astype(dtype)
    x[1, 0] = x[9, -1] = value
    result = backend.check(Sample.random(rng, (20, 272)), x)
    assert np.isfinite(result).sum(axis=1).tolist() == [20 * (vector not in (1, 9)) for vector in range(11)]


@pytest.mark.parametrize(
    ("x_type", "dtype", "expected"),
    [("bfloat16", None, "bfloat16"), ("nvfp4", None, "float16"), ("float16", np.float32, "float32")],
)
def test_the_result_is_the_kind_of_array_that_x_is(device, rng, x_type, dtype, expected):
    w, x = Sample.random(rng, (9, 64), 1e-3), random_x(rng, (64,), x_type)
    y = nvfp4.gemv(w.tensor().to(device), x.tensor().to(device) if x_type == "nvfp4" else put(x, device), dtype=dtype)
    assert (type(y), y.dtype) == (np.ndarray if device == "cpu" else nvfp4.DeviceArray, np.dtype(expected))
    assert_meets(expect_gemv(w, x), y)


@pytest.mark.gpu
@pytest.mark.parametrize("x_type", ["float32", "nvfp4"])
def test_host_operands_are_copied_to_gpu_weights(rng, x_type):
    w, x, bias = Sample.random(rng, (3, 9, 64)), random_x(rng, (2, 1, 64), x_type), np.float32(rng.random((3, 9)))
    ids, out = np.array([[2, 0], [1, 1]]), poison(2, 2, 18)[..., ::2]
    nvfp4.gemv(w.tensor().to("cuda"), x.tensor() if x_type == "nvfp4" else x, bias=bias, experts=ids, out=out)
    assert_meets(expect_gemv(w, x, bias, ids), out)


def test_no_vectors_give_an_empty_result(device):
    y = nvfp4.gemv(ones((4, 32)).tensor().to(device), put(np.ones((0, 32), np.float32), device))
    assert to_host(y).shape == (0, 4)


@pytest.mark.parametrize("leading", [(0,), (3, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("scale", [None, 0.5, np.ones(1, np.float32)], ids=["found", "number", "array"])
def test_no_vectors_may_be_quantized_too(device, leading, scale):
    scale = put(scale, device) if isinstance(scale, np.ndarray) else scale
    x = nvfp4.quantize(put(np.ones((*leading, 128), np.float32), device), global_scale=scale)
    for same in x, x[:], x.to("cpu"), pickle.loads(pickle.dumps(x)), nvfp4.concatenate([x, x])[..., : leading[-1], :]:
        assert to_host(nvfp4.gemv(ones((4, 128)).tensor().to(device), same)).shape == (*leading, 4)
        assert to_host(same.dequantize()).shape == (*leading, 128)


def test_reversed_and_stepped_views(device, rng):
    w, x = Sample.random(rng, (2, 11, 64)), random_x(rng, (2, 128), "float16")
    out = poison(2, 22, device=device)[::-1, ::-2]
    tensor = nvfp4.Tensor(put(w.codes, device)[::-1, ::-1], put(w.scales, device)[::-1, ::-1])
    nvfp4.gemv(tensor, put(x, device)[:, ::-2], out=out)
    assert_meets(expect_gemv(Sample(w.codes[::-1, ::-1], w.scales[::-1, ::-1]), x[:, ::-2]), out)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["direct", "cp_async", "gemm"])
def test_more_vectors_than_a_grid_has_room_for(rng, kernel):
    w, x = Sample.random(rng, (2, 64)), random_x(rng, (4_300_000 if kernel == "cp_async" else 70_000, 64), "float16")
    out = poison(len(x), 2, device="cuda")
    assert_meets(expect_gemv(w, x), nvfp4.gemv(w.tensor().to("cuda"), nvfp4.to_device(x), out=out, kernel=kernel))


@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_random_cases(backend, types):
    """On a GPU, these add up to 3,500."""
    rng = np.random.default_rng([TYPES.index(types), *str(backend).encode()])
    count = 15 if backend.device == "cpu" else 100
    assert_all_right((Case.random(rng, backend.kernel, *types) for _ in range(count)), backend.device)


@pytest.mark.gpu
@pytest.mark.parametrize("types", TYPES, ids="-".join)
def test_random_cases_for_the_persistent_design(has_tma, launched, types):
    rng = np.random.default_rng(TYPES.index(types))
    assert_all_right((Case.random(rng, "tma", *types).for_persistent() for _ in range(40)), "cuda")
    assert sum(launch.plan.cubin == "persistent" for launch in launched) >= 30


@pytest.mark.parametrize("vectors", [1, 16, 64])
def test_bits_repeat(backend, rng, vectors):
    repeats = 3 if backend.device == "cpu" else 1000
    w, x = Sample.random(rng, (1000, 5120)), random_x(rng, (vectors, 5120), "bfloat16")
    tensor, on_device = w.tensor().to(backend.device), backend.array(x)
    out = poison(repeats, vectors, 1000, device=backend.device)
    for repeat in range(repeats):
        nvfp4.gemv(tensor, on_device, out=out[repeat], kernel=backend.kernel)
    results = to_host(out)
    assert_meets(expect_gemv(w, x), results[0])
    assert (results.view(np.uint32) == results[0].view(np.uint32)).all()
