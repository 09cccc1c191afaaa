"""`quantize` with a search for each block's scale."""

import ml_dtypes
import numpy as np
import pytest

import nvfp4

from tests.helpers.checkpoint_files import E4M3
from tests.helpers.products import FLOATS, put, to_host


def moments_of(rng, blocks):
    """Of inputs whose columns differ in size, and go together."""
    x = (rng.standard_normal((blocks, 16, 30)) + rng.standard_normal((blocks, 1, 30))) * np.exp(
        rng.normal(size=(blocks, 16, 1))
    )
    return (x @ x.swapaxes(1, 2) / 30).astype(np.float32)


def costs(errors, moments):
    errors = errors.reshape(*errors.shape[:-1], -1, 16)
    return np.einsum("...bi,bij,...bj->...b", errors, moments.astype(np.float64), errors)


def least_costs(dense, global_scale, moments):
    """Of each block, by trying each of the ten scales in float64."""
    usual = nvfp4.quantize(dense, global_scale=global_scale).scales.view(np.uint8).astype(int)
    values, found = dense.astype(np.float64), []
    for step in range(-2, 8):
        scales = (usual + step).clip(1, 0x7E).astype(np.uint8).view(E4M3).astype(np.float64)
        steps = (scales.astype(np.float32) * global_scale[..., None]).repeat(16, axis=-1)
        codes = (dense.astype(np.float32) / steps).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
        found.append(costs(values - codes * steps, moments))
    return np.min(found, axis=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(48,), (300, 80), (2, 3, 16_464)])
@pytest.mark.parametrize("place", [None, "host", "device"])
def test_each_block_gets_the_best_of_ten_scales(device, rng, dtype, shape, place):
    spread = np.exp(rng.uniform(-12, 2, (*shape[:-1], shape[-1] // 16))).repeat(16, axis=-1)
    dense, moments = (rng.standard_normal(shape) * spread).astype(dtype), moments_of(rng, shape[-1] // 16)
    dense[..., 16:32] = 0
    options = {"moments": put(moments, device) if place == "device" else moments} if place else {"search": True}
    w = nvfp4.quantize(put(dense, device), **options)
    scale = np.asarray(to_host(w.global_scale), np.float32)
    np.testing.assert_array_equal(scale, 2 * np.asarray(nvfp4.quantize(dense).global_scale))
    moments = moments if place else np.broadcast_to(np.eye(16), moments.shape)
    got = costs(dense.astype(np.float64) - to_host(w.dequantize()), moments)
    size = costs(np.abs(dense.astype(np.float64)), np.abs(moments))
    np.testing.assert_array_less(got, 1.001 * least_costs(dense, scale, moments) + 1e-7 * size + 1e-300)
    assert got.sum() < 0.9 * costs(dense.astype(np.float64) - nvfp4.quantize(dense).dequantize(), moments).sum()


def test_normal_weights_lose_less_and_moments_help_the_products(device, rng):
    dense, x = rng.standard_normal((256, 256)).astype(np.float32), rng.standard_normal((2000, 256))
    x *= np.exp(1.5 * rng.standard_normal(256))
    blocks = x.reshape(2000, 16, 16).swapaxes(0, 1)
    plain, searched, weighted = (
        dense - to_host(nvfp4.quantize(put(dense, device), **options).dequantize())
        for options in ({}, {"search": True}, {"moments": blocks.swapaxes(1, 2) @ blocks / 2000})
    )
    assert (
        np.linalg.norm(searched) / np.linalg.norm(dense) < 0.083 < 0.093 < np.linalg.norm(plain) / np.linalg.norm(dense)
    )
    assert np.linalg.norm(x @ weighted.T) < 0.7 * np.linalg.norm(x @ searched.T)


def test_moments_of_zero_leave_the_usual_scales_and_their_size_does_not_matter(device, rng):
    dense, moments = put(rng.standard_normal((9, 32)).astype(np.float32), device), moments_of(rng, 2).astype(np.float64)

    def scales(**options):
        return to_host(nvfp4.quantize(dense, global_scale=0.01, **options).scales).tolist()

    assert scales(moments=0 * moments) == scales() != scales(moments=moments)
    assert scales(moments=moments * 2.0**200) == scales(moments=moments) == scales(moments=moments * 2.0**-200)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"search": "yes"}, TypeError, "search must be True or False"),
        ({"moments": np.ones((32, 32), np.float32)}, ValueError, r"must have shape \(2, 16, 16\), for K = 32"),
        ({"moments": np.ones((2, 16, 16), int)}, TypeError, "moments must have dtype"),
        ({"moments": np.full((2, 16, 16), np.nan)}, ValueError, "moments must be finite"),
        ({"moments": -np.ones((2, 16, 16))}, ValueError, "no negative diagonal"),
    ],
)
def test_bad_options(device, options, error, message):
    with pytest.raises(error, match=message):
        nvfp4.quantize(put(np.ones((3, 32), np.float32), device), **options)


@pytest.mark.gpu
def test_moments_on_a_gpu_must_suit_the_kernel():
    dense, moments = np.ones((3, 32), np.float32), put(np.ones((2, 16, 32), np.float32), "cuda")[..., ::2]
    with pytest.raises(ValueError, match="on the host or with the values"):
        nvfp4.quantize(dense, moments=moments)
    with pytest.raises(ValueError, match="must be contiguous"):
        nvfp4.quantize(put(dense, "cuda"), moments=moments)
