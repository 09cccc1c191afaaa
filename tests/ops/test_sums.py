"""Residuals, and sums over experts."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import _driver
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.products import FLOATS, X_TYPES, assert_meets, ones, poison, put, random_x, to_host


@pytest.mark.parametrize("shape", [(37,), (3, 37), (20, 36)], ids=str)
@pytest.mark.parametrize("residual_type", FLOATS, ids=str)
def test_a_residual_is_added(backend, rng, shape, residual_type):
    w, x = Sample.random(rng, (shape[-1], 320), 1e-4), random_x(rng, (*shape[:-1], 320), "bfloat16")
    bias = rng.standard_normal(shape[-1], np.float32)
    backend.check(w, x, bias=bias, residual=rng.standard_normal(shape).astype(residual_type))


@pytest.mark.parametrize("vectors", [1, 9])
def test_a_residual_is_added_before_the_rounding(backend, vectors):
    """The product alone is beyond float16, and float16 could not tell it from the residual."""
    x, residual = np.full((vectors, 64), 2048, np.float16), np.full((vectors, 4), 3 - 2.0**17, np.float32)
    assert (backend.check(ones((4, 64)), x, residual=residual, dtype=np.float16) == 3).all()


@pytest.mark.parametrize(("vectors", "rows"), [(1, 1001), (40, 1001), (40, 1024)])
def test_out_may_be_the_residual_call_after_call(backend, rng, vectors, rows):
    w, x = Sample.random(rng, (rows, 2048), 1e-4), random_x(rng, (vectors, 2048), "float16")
    tensor, on_device, out = (
        w.tensor().to(backend.device),
        backend.array(x),
        backend.array(np.ones((vectors, rows), np.float32)),
    )
    for _ in range(3):
        expected = expect_gemv(w, x).plus(to_host(out).copy())
        nvfp4.gemv(tensor, on_device, residual=out[...], out=out, kernel=backend.kernel)
        assert_meets(expected, out)


def test_a_residual_may_not_overlap_out_in_any_other_way(device):
    w, x, buffer = ones((4, 32)).tensor().to(device), put(np.ones(32, np.float32), device), poison(8, device=device)
    for residual in buffer[1:5], buffer[3::-1], buffer[::2]:
        with pytest.raises(ValueError, match="out must not overlap an input"):
            nvfp4.gemv(w, x, residual=residual, out=buffer[:4])
    assert np.isnan(to_host(buffer)).all()


def test_a_negative_id_leaves_the_residual(backend, rng):
    w, ids, residual = Sample.random(rng, (2, 9, 64)), np.array([[1, -1]]), rng.standard_normal((1, 2, 9), np.float32)
    result = backend.check(w, random_x(rng, (1, 1, 64), "float16"), ids=ids, residual=residual)
    np.testing.assert_array_equal(result[0, 1], residual[0, 1])


# Few enough for one launch, too many slots for one, and enough tokens to share their experts.
@pytest.mark.parametrize(("tokens", "slots"), [(1, 1), (1, 8), (2, 2), (1, 40), (70, 3)])
@pytest.mark.parametrize("x_has_slots", [False, True])
@pytest.mark.parametrize("x_type", X_TYPES)
def test_expert_weights(backend, rng, tokens, slots, x_has_slots, x_type):
    w = Sample.random(rng, (6, 41, 576), rng.uniform(1e-4, 2e-4, (6, 1)).astype(np.float32))
    x = random_x(rng, (tokens, slots if x_has_slots else 1, 576), x_type)
    ids, factors = rng.integers(-1, 6, (tokens, slots)), rng.standard_normal((tokens, slots)).astype(FLOATS[slots % 3])
    extras = {"bias": rng.random((6, 41), np.float32), "residual": rng.random((tokens, 41), np.float32)}
    assert backend.check(w, x, ids=ids, factors=factors, **extras).shape == (tokens, 41)


@pytest.mark.parametrize("leading", [(), (2, 3)], ids=str)
@pytest.mark.parametrize("layout", ["rows", "blocked"])
def test_expert_weights_with_other_leading_axes(backend, rng, leading, layout):
    ids, factors = rng.integers(4, size=(*leading, 2)), rng.random((*leading, 2), np.float32)
    w, x = Sample.random(rng, (4, 20, 128)), random_x(rng, (*leading, 1, 128), "float16")
    backend.check(w, x, ids=ids, factors=factors, layout=layout)


def test_a_negative_id_adds_nothing_whatever_its_weight(backend):
    ids, factors = np.array([[0, -1], [-1, -1]]), np.array([[2, np.nan], [np.inf, 1]], np.float32)
    result = backend.check(ones((1, 3, 64)), np.ones((2, 1, 64), np.float32), ids=ids, factors=factors)
    assert result.tolist() == [[128] * 3, [0] * 3]


def test_slots_are_summed_in_order_and_rounded_once(backend):
    """In float16 each term would overflow. In another order, float32 would lose the last one."""
    ids, factors = np.zeros((1, 3), int), np.array([[2.0**30, -(2.0**30), 1]], np.float32)
    result = backend.check(
        ones((1, 2, 64)), np.ones((1, 1, 64), np.float16), ids=ids, factors=factors, dtype=np.float16
    )
    assert result.tolist() == [[64, 64]]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["direct", "cp_async", "gemm"])
def test_an_id_past_the_last_expert_spoils_only_its_token(kernel):
    ids, factors = put(np.array([[0, 2], [1, 0]]), "cuda"), put(np.ones((2, 2), np.float32), "cuda")
    w, x = ones((2, 3, 64)).tensor().to("cuda"), put(np.ones((2, 1, 64), np.float32), "cuda")
    y = nvfp4.gemv(w, x, experts=ids, expert_weights=factors, kernel=kernel)
    np.testing.assert_array_equal(y.numpy(), [[np.nan] * 3, [128] * 3])


def test_a_layer_passes_them_on_and_host_operands_are_copied(device, rng):
    w, x, ids = Sample.random(rng, (3, 8, 64)), random_x(rng, (2, 1, 64), "float32"), np.array([[2, 1], [0, 0]])
    factors, out = rng.random((2, 2), np.float32), rng.random((2, 8), np.float32)
    expected = expect_gemv(w, x, ids=ids).summed_over(ids, factors).plus(out)
    nvfp4.Linear(w.tensor()).to(device)(x, experts=ids, expert_weights=factors, residual=out, out=out)
    assert_meets(expected, out)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "nodes"), [(1, 1), (20, 4), (200, 6)])
def test_a_sum_over_experts_can_be_captured_and_its_bits_repeat(gpu, rng, tokens, nodes):
    """Several tokens take memory, two launches, and the memory's release. For the GEMM, many take two more."""
    w, x = Sample.random(rng, (8, 300, 1024), 1e-4), random_x(rng, (tokens, 4, 1024), "bfloat16")
    ids, factors = rng.integers(8, size=(tokens, 4), dtype=np.int32), rng.random((tokens, 4), np.float32)
    stream, outs = _driver.Stream(gpu), poison(20, tokens, 300, device="cuda")
    operands = w.tensor().to("cuda"), put(x, "cuda")
    options = {"experts": put(ids, "cuda"), "expert_weights": put(factors, "cuda"), "stream": stream}
    for repeat in range(19):
        nvfp4.gemv(*operands, **options, out=outs[repeat])
    graph = _driver.Graph(gpu, stream.handle, lambda: nvfp4.gemv(*operands, **options, out=outs[19]))
    assert graph.nodes == nodes
    graph.replay()
    results = outs.numpy()
    assert_meets(expect_gemv(w, x, ids=ids).summed_over(ids, factors), results[0])
    assert (results == results[0]).all()

    _driver.fill_words(gpu, options["experts"]._view.pointer, 5, ids.size, stream.handle)
    graph.replay()
    assert_meets(expect_gemv(w, x, ids=np.full_like(ids, 5)).summed_over(ids, factors), outs[19])
