"""Gated products and experts."""

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import RANDOM_RMS, Sample, expect_gated, expect_gemv

from tests.helpers.products import FLOATS, X_TYPES, assert_meets, ones, poison, put, random_x, to_host


def unit_weights(rng, shape):
    """Sums come out near 1, where silu bends."""
    return Sample.random(rng, shape, 1 / (RANDOM_RMS * np.sqrt(shape[-1])))


@pytest.mark.parametrize("shape", [(1, 16), (45, 320), (200, 2304)])
@pytest.mark.parametrize("vectors", [1, 6, 16])
@pytest.mark.parametrize("x_type", X_TYPES)
def test_gated(backend, rng, shape, vectors, x_type):
    backend.check(unit_weights(rng, shape), random_x(rng, (vectors, shape[1]), x_type), up=unit_weights(rng, shape))


@pytest.mark.parametrize("vectors", [1, 6, 70])
@pytest.mark.parametrize("size", [1, 6, 1e15])
def test_other_activations(backend, rng, vectors, size):
    """Larger vectors reach GELU's far tail, and then sums whose cubes overflow."""
    w, x = unit_weights(rng, (45, 320)), np.float32(size) * random_x(rng, (vectors, 320), "float32")
    backend.check(w, x, up=unit_weights(rng, w.shape), activation="gelu_tanh")
    bias, residual = (rng.standard_normal(shape).astype(np.float32) for shape in (45, (vectors, 45)))
    backend.check(w, x, bias=bias, residual=residual, activation="relu2")


def test_an_activation_is_part_of_a_repeated_call(backend, rng):
    w, x = unit_weights(rng, (45, 320)), random_x(rng, 320, "float32")
    tensor, vector, out = backend.tensor(w), backend.array(x), poison(45, device=backend.device)
    for activation in None, "relu2", None:
        for given in out, None:
            got = nvfp4.gemv(tensor, vector, activation=activation, out=given, kernel=backend.kernel)
            assert_meets(expect_gemv(w, x).activated(activation), got)


def test_an_activation_that_a_product_lacks_is_refused():
    w, x = ones((2, 64)).tensor(), np.ones(64, np.float32)
    with pytest.raises(ValueError, match="activation must be None or 'relu2', got 'silu'"):
        nvfp4.gemv(w, x, activation="silu")
    with pytest.raises(ValueError, match="activation must be 'silu' or 'gelu_tanh', got 'gelu'"):
        nvfp4.gated_gemv(w, w, x, activation="gelu")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gated_rounds_once(backend, dtype):
    """Both sums are far beyond float16, but their product is not."""
    gate, up = ones((2, 64), global_scale=2.0**12), ones((2, 64), global_scale=2.0**-30)
    np.testing.assert_array_equal(backend.check(gate, np.ones(64, np.float16), up=up, dtype=dtype), [2.0**-6] * 2)


def test_a_very_negative_gate_gives_zero(backend):
    result = backend.check(ones((2, 64)), np.full(64, -100, np.float32), up=ones((2, 64)))
    np.testing.assert_array_equal(result, [0, 0])


@pytest.mark.parametrize("vectors", [1, 5])
def test_gate_and_up_may_differ_in_layout(backend, rng, vectors):
    gate, up, x = unit_weights(rng, (150, 256)), unit_weights(rng, (150, 512)), random_x(rng, (vectors, 256), "float16")
    out = poison(vectors, 150, device=backend.device)
    tensors = backend.tensor(gate, "blocked"), backend.tensor(up)[:, 256:]
    nvfp4.gated_gemv(*tensors, backend.array(x), out=out, kernel=backend.kernel)
    assert_meets(expect_gated(gate, Sample(up.codes[:, 128:], up.scales[:, 16:], up.global_scale), x), out)


@pytest.mark.parametrize("slots_in_x", [1, 3])
@pytest.mark.parametrize("ids_type", [np.int32, np.int64])
@pytest.mark.parametrize("layout", ["rows", "blocked"])
@pytest.mark.parametrize("gated", [False, True])
def test_experts(backend, rng, slots_in_x, ids_type, layout, gated):
    w = Sample.random(rng, (5, 41, 320), rng.uniform(1e-4, 2e-4, (5, 1)).astype(np.float32))
    ids = np.array([[4, 0, 2], [2, -1, 2], [-7, 1, 3]], ids_type)
    extra = {"up": unit_weights(rng, w.shape)} if gated else {"bias": rng.random((5, 41)).astype(np.float32)}
    result = backend.check(w, random_x(rng, (3, slots_in_x, 320), "bfloat16"), ids=ids, layout=layout, **extra)
    assert not result[ids < 0].any()


ROUTINGS = {
    "even": lambda rng, shape: rng.integers(-1, 40, shape),
    "all the same": lambda rng, shape: np.full(shape, 39),
    "skewed": lambda rng, shape: np.minimum(rng.geometric(0.3, shape) - 1, 39),
    "none": lambda rng, shape: np.full(shape, -1),
}


# The last has more ids than the ring groups at a time.
@pytest.mark.parametrize("tokens", [16, 300, 2200])
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("gated", [False, True])
def test_tokens_that_share_experts(backend, rng, tokens, routing, gated):
    w, x = unit_weights(rng, (40, 36, 320)), random_x(rng, (tokens, 1, 320), "bfloat16")
    extra = {"up": unit_weights(rng, w.shape)} if gated else {"bias": rng.random((40, 36), np.float32)}
    backend.check(w, x, ids=ROUTINGS[routing](rng, (tokens, 4)), **extra)


@pytest.mark.parametrize("x_type", ["bfloat16", "float32"])
def test_a_tokens_bits_do_not_depend_on_what_the_others_chose(backend, rng, x_type):
    w, x = Sample.random(rng, (8, 70, 1024)), random_x(rng, (150, 1, 1024), x_type)
    crowded, lonely = np.zeros((150, 1), int), np.minimum(np.arange(150), 7)[:, None]
    first, second = (backend.check(w, x, ids=ids)[0] for ids in (crowded, lonely))
    np.testing.assert_array_equal(first, second)


def test_experts_that_are_not_chosen_are_not_read(backend, rng):
    w = Sample.random(rng, (3, 8, 64))
    w.scales[[0, 2]] = 0x7F
    assert np.isfinite(backend.check(w, random_x(rng, (1, 64), "nvfp4"), ids=np.array([1, 1, -1]))).all()


@pytest.mark.parametrize("too_large", [2, 2**32])
def test_an_id_past_the_last_expert(backend, too_large):
    w, x = backend.tensor(ones((2, 3, 64))), backend.array(np.ones((1, 64), np.float32))
    ids, out = backend.array(np.array([1, too_large])), backend.array(np.zeros((2, 3), np.float32))
    if backend.device == "cpu":
        with pytest.raises(IndexError, match=f"less than 2, got {too_large}"):
            nvfp4.gemv(w, x, experts=ids, out=out)
        assert not out.any()
    else:
        nvfp4.gemv(w, x, experts=ids, out=out, kernel=backend.kernel)
        np.testing.assert_array_equal(to_host(out), [[64] * 3, [np.nan] * 3])


def test_a_layer_passes_on_its_bias_and_the_keywords(device, rng):
    w, x, ids = Sample.random(rng, (3, 8, 64)), random_x(rng, (2, 1, 64), "float16"), np.array([[2], [0]])
    bias = rng.random((3, 8)).astype(np.float32)
    layer = nvfp4.Linear(w.tensor(), bias=bias, input_scale=0.5).to(device)
    assert layer.input_scale == 0.5
    assert_meets(expect_gemv(w, x, bias, ids), layer(put(x, device), experts=put(ids, device), dtype=np.float32))
