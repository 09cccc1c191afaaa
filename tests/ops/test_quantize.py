import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import Sample

from tests.helpers.products import FLOATS, poison, product, put, to_host


def nibbles(tensor):
    codes = to_host(tensor.codes)
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(tensor.shape)


def test_ties_go_to_the_even_code(device):
    values = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], np.float32)
    w = nvfp4.quantize(put(np.concatenate([values, -values]), device), global_scale=1)
    assert nibbles(w).tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 8, 10, 10, 12, 12, 14, 14, 15]


def test_minus_zero_gets_the_code_of_zero(device):
    w = nvfp4.quantize(put(np.array([-0.0] * 15 + [6], np.float32), device), global_scale=1)
    assert nibbles(w).tolist() == [0] * 15 + [7]


@pytest.mark.parametrize(("largest", "byte"), [(0, 0x38), (1e-9, 0x01), (6 * 17, 0x58), (6 * 19, 0x5A), (1e9, 0x7E)])
def test_scales_round_to_even_and_are_clamped(device, largest, byte):
    w = nvfp4.quantize(put(np.full(16, largest, np.float32), device), global_scale=1)
    assert to_host(w.scales).tolist() == [byte]


@pytest.mark.parametrize("shape", [(48,), (5, 48), (3, 5, 48), (2, 3, 1, 16)])
def test_each_matrix_gets_its_own_global_scale(device, rng, shape):
    dense = rng.standard_normal(shape).astype(np.float32)
    found = to_host(nvfp4.quantize(put(dense, device)).global_scale)
    largest = np.abs(np.atleast_2d(dense)).max(axis=(-1, -2))
    np.testing.assert_array_equal(found, (largest / np.float32(2688))[..., None] if len(shape) > 2 else largest / 2688)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_value_gets_its_nearest_code(device, rng, dtype):
    dense = rng.standard_normal((40, 20_000)).astype(dtype)
    w = nvfp4.quantize(put(dense, device))
    steps = Sample(np.full((40, 10_000), 0x22, np.uint8), to_host(w.scales), to_host(w.global_scale)).values()
    wanted = np.abs(dense.astype(np.float64))
    nearest = np.min([abs(code * steps - wanted) for code in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], axis=0)
    assert (abs(to_host(w.dequantize()) - dense.astype(np.float64)) <= nearest + 2**-20 * steps).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("scale", [None, 1e-3, "rows"])
def test_the_gpu_gives_the_bytes_that_the_cpu_gives(rng, dtype, scale):
    spread = np.exp(rng.uniform(-14, 3, (3, 70, 66, 1)))
    dense = (rng.standard_normal((3, 70, 66, 16)) * spread).reshape(3, 70, -1).astype(dtype)
    dense[1, 5] = 0
    rows = rng.uniform(1e-3, 1, 70).astype(np.float32)
    on_cpu, on_gpu = (
        nvfp4.quantize(put(dense, device)[:, ::-1, ::2], global_scale=put(rows, device) if scale == "rows" else scale)
        for device in ("cpu", "cuda")
    )
    for name in "codes", "scales", "global_scale":
        np.testing.assert_array_equal(to_host(getattr(on_gpu, name)), getattr(on_cpu, name))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("scale", [None, 1.0])
def test_non_finite_values(device, value, scale):
    dense = np.ones((3, 32), np.float32)
    dense[1, 20] = value
    if device == "cpu":
        with pytest.raises(ValueError, match=r"must be finite, got .* at index \(1, 20\)"):
            nvfp4.quantize(dense, global_scale=scale)
    else:
        w = nvfp4.quantize(put(dense, device), global_scale=scale)
        assert np.argwhere(to_host(w.scales) == 0x7F).tolist() == [[1, 1]]
        assert np.isnan(nvfp4.gemv(w, np.ones(32, np.float32))).tolist() == [False, True, False]


def test_a_given_array_of_global_scales_is_copied(device):
    scale = put(np.full(2, 0.5, np.float32), device)
    w = nvfp4.quantize(put(np.full((2, 16), 3, np.float32), device), global_scale=scale)
    nvfp4.gemv(w, put(np.ones(16, np.float32), device), out=scale)
    assert to_host(w.global_scale).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", ["rows", "blocked"])
@pytest.mark.parametrize("shape", [(80,), (130, 80), (2, 3, 16_464)])
def test_dequantize(device, rng, dtype, layout, shape):
    w = Sample.random(rng, shape, np.asarray(rng.uniform(0.1, 1, shape[:-1]), np.float32))
    steps = Sample(np.full_like(w.codes, 0x22), w.scales, w.global_scale).values().astype(np.float32)
    expected = (Sample(w.codes, np.full_like(w.scales, 0x38)).values().astype(np.float32) * steps).astype(dtype)
    tensor = w.tensor(layout).to(device)
    out = poison(*shape[:-1], 2 * shape[-1], dtype=dtype, device=device)[..., 1::2]
    assert tensor.dequantize(out=out) is out
    for result in out, tensor.dequantize(dtype=dtype):
        assert to_host(result).tobytes() == expected.tobytes()


def test_zeros_quantize_to_finite_scales(backend):
    w = nvfp4.quantize(backend.array(np.zeros((4, 64), np.float32)))
    assert (to_host(w.scales) == 0x38).all()
    assert product(backend, w, np.ones(64, np.float32)).tolist() == [0] * 4


def test_values_beyond_the_global_scale_saturate(backend):
    w = nvfp4.quantize(backend.array(np.full((1, 16), 10000, np.float32)), global_scale=1)
    assert to_host(w.dequantize()).tolist() == [[2688] * 16]
    assert product(backend, w, np.ones(16, np.float32)).tolist() == [16 * 2688]
