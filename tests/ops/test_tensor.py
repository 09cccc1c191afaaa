"""Wrapping, copying, views and joining."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import assert_meets, ones, poison, product, random_x, to_host


def powers_of_two(rng, shape):
    """With these as global scales, dequantising rounds nothing."""
    return np.float32(2.0 ** rng.integers(-4, 4, shape))


def assert_holds(tensor, values):
    assert tensor.shape == values.shape
    np.testing.assert_array_equal(to_host(tensor.dequantize()), values)


def test_wrapping_shares_the_callers_memory():
    w = ones((4, 32))
    tensor = nvfp4.Tensor(w.codes, w.scales.view(ml_dtypes.float8_e4m3fn), 0.5)
    assert (tensor.shape, tensor.device, tensor.nbytes, tensor.global_scale) == ((4, 32), "cpu", 72, 0.5)
    assert tensor.codes is w.codes
    w.codes[0] = 0x44
    assert nvfp4.gemv(tensor, np.ones(32, np.float32)).tolist() == [32, 16, 16, 16]


def test_to_copies_wrapped_memory_once(device):
    w = ones((4, 32))
    owned = w.tensor().to(device)
    w.codes[:] = 0
    assert owned.to(device) is owned
    assert owned.device == ("cpu" if device == "cpu" else "cuda:0")
    assert_holds(owned.to("cpu"), np.ones((4, 32)))
    assert not owned.to("cpu").codes.flags.writeable


@pytest.mark.parametrize("layout", ["rows", "blocked"])
def test_copies_and_pickles_hold_values_and_not_addresses(device, rng, layout):
    w = Sample.random(rng, (130, 80), powers_of_two(rng, 130))
    for duplicate in copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor)):
        assert_holds(duplicate(w.tensor(layout).to(device)), w.values())


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        *(
            ("rows", key)
            for key in (np.s_[:, 3:200], np.s_[..., 16:48], np.s_[-1, 5], np.s_[:, 7, 32:], np.s_[:, None])
        ),
        *(("blocked", key) for key in (np.s_[1], np.s_[:, 128:], np.s_[1:, :256, 64:], np.s_[None, ..., 64:128])),
    ],
    ids=str,
)
def test_views(device, rng, layout, key):
    w = Sample.random(rng, (3, 300, 208), powers_of_two(rng, (3, 300)))
    view = w.tensor(layout).to(device)[key]
    assert_holds(view, w.values()[key])
    assert_holds(view.to("cpu"), w.values()[key])
    assert_holds(nvfp4.Tensor(view.codes, view.scales, view.global_scale, scale_layout=layout), w.values()[key])


@pytest.mark.parametrize("layout", ["rows", "blocked"])
@pytest.mark.parametrize("vectors", [1, 3])
def test_a_shard_multiplies_in_place(backend, rng, layout, vectors):
    w, x = Sample.random(rng, (300, 512)), random_x(rng, (vectors, 192), "bfloat16")
    out = poison(vectors, 172, device=backend.device)
    nvfp4.gemv(backend.tensor(w, layout)[128:, 64:256], backend.array(x), out=out, kernel=backend.kernel)
    assert_meets(expect_gemv(Sample(w.codes[128:, 32:128], w.scales[128:, 4:16]), x), out)


@pytest.mark.parametrize(
    ("layout", "key", "error", "message"),
    [
        ("rows", np.s_[:, 8:], ValueError, "multiples of 16, got 8:256"),
        ("rows", np.s_[:, :24], ValueError, "multiples of 16, got 0:24"),
        ("rows", np.s_[::2], ValueError, "step 1"),
        ("rows", np.s_[5:5], ValueError, "not be empty"),
        ("rows", np.s_[:, 0], ValueError, "columns as the last axis"),
        ("rows", [0, 1], TypeError, "got list"),
        ("rows", 256, IndexError, "out of range"),
        ("blocked", np.s_[64:], ValueError, "multiples of 128, got 64:256"),
        ("blocked", np.s_[:, 16:], ValueError, "multiples of 64, got 16:256"),
        ("blocked", 3, ValueError, "cuts them with a slice"),
    ],
)
def test_other_cuts_raise(layout, key, error, message):
    with pytest.raises(error, match=message):
        ones((256, 256)).tensor(layout)[key]


def test_concatenate_keeps_each_parts_scale_and_reads_any_layout(device, rng):
    parts = [
        Sample.random(rng, (2, rows, 80), powers_of_two(rng, shape)) for rows, shape in ((130, ()), (1, (2, 1)), (7, 7))
    ]
    tensors = [part.tensor(layout).to(device) for part, layout in zip(parts, ("blocked", "rows", "rows"), strict=True)]
    assert_holds(nvfp4.concatenate(tensors), np.concatenate([part.values() for part in parts], axis=1))


@pytest.mark.parametrize("shape", [(48,), (5, 48)])
@pytest.mark.parametrize("layout", ["rows", "blocked"])
def test_stack(device, rng, shape, layout):
    parts = [Sample.random(rng, shape, scale) for scale in (0.5, 2.0, 4.0)]
    stacked = nvfp4.stack(part.tensor(layout).to(device) for part in parts)
    assert_holds(stacked, np.stack([part.values() for part in parts]))
    assert to_host(stacked.global_scale).size == 3


def test_fused_layers_keep_their_own_global_scales(backend):
    columns = 64 if backend.kernel in ("tma", "cp_async", "gemm") else 16  # which need aligned rows
    fused = nvfp4.concatenate([backend.tensor(ones((1, columns), global_scale=scale)) for scale in (0.5, 0.3)])
    assert product(backend, fused[:, :16], np.ones(16, np.float32)).tolist() == [8, np.float32(4.8)]
