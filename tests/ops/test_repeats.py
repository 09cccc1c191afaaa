"""A repeated call skips its checks, so it must be told from every call that only looks like it."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import _driver
from nvfp4._core.operands import ROLES, Operands
from nvfp4._ops import repeats
from nvfp4._ops.call import Call
from nvfp4._ops.dispatch import Dispatch
from nvfp4._ops.gemv import _run
from nvfp4._runtime import caches
from nvfp4._tools.reference.products import Sample, expect_gated, expect_gemv

from tests.helpers.products import assert_meets, ones, poison

pytestmark = pytest.mark.gpu


def test_a_repeat_only_launches(gpu, monkeypatch):
    w, x = ones((4, 64)).tensor().to("cuda"), nvfp4.to_device(np.ones(64, np.float32))
    out = nvfp4.to_device(np.zeros(4, np.float32))
    for _ in range(2):
        nvfp4.gemv(w, x, out=out)
    monkeypatch.delattr(Call, "fill_out")
    _driver.fill_words(gpu, x._view.pointer, int(np.float32(3).view("u4")), 64, _driver.LEGACY_STREAM)
    assert nvfp4.gemv(w, x, out=out).numpy().tolist() == [192] * 4


@pytest.mark.parametrize("library", ["own", "torch", "cupy"])
@pytest.mark.parametrize("tokens", [0, 1, 40], ids=["plain", "experts", "experts in two launches"])
def test_a_repeat_without_out_follows_x_and_makes_a_new_result(library, tokens, rng, monkeypatch):
    def upload(values):
        array = nvfp4.to_device(values)
        return array if library == "own" else pytest.importorskip(library).from_dlpack(array)

    sample = Sample.random(rng, (4, 24, 128) if tokens else (24, 128), 1e-3)
    w, xs = sample.tensor().to("cuda"), rng.standard_normal((4, tokens or 1, 3, 128), np.float32)
    ids, topk_weights = rng.integers(4, size=(tokens, 3)), rng.random((tokens, 3), np.float32)
    routing = {"experts": upload(ids), "expert_weights": upload(topk_weights)} if tokens else {}
    inputs = [upload(x) for x in xs]
    results = [nvfp4.gemv(w, x, **routing) for x in inputs[:2]]
    monkeypatch.delattr(Call, "make_result")
    results += [nvfp4.gemv(w, x, **routing) for x in inputs[2:]]
    for x, y in zip(xs, results, strict=True):
        assert type(y) is type(inputs[0])
        expected = expect_gemv(sample, x, ids=ids).summed_over(ids, topk_weights) if tokens else expect_gemv(sample, x)
        assert_meets(expected, nvfp4.to_device(y))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("for_each_row", [False, True])
def test_a_repeat_without_out_follows_every_operand(tokens, for_each_row, rng, monkeypatch):
    def sample():
        return Sample.random(rng, (24, 128), np.float32(rng.random(24)) if for_each_row else rng.random())

    for turn in range(4):
        if turn == 2:
            monkeypatch.delattr(Dispatch, "run")
        gate, up, x = sample(), sample(), rng.standard_normal((tokens, 128), np.float32) / 1000
        bias, residual = rng.standard_normal(24, np.float32), rng.standard_normal((tokens, 24), np.float32)
        w, other = gate.tensor().to("cuda"), up.tensor().to("cuda")
        gx, gbias, gresidual = map(nvfp4.to_device, (x, bias, residual))
        assert_meets(expect_gemv(gate, x, bias).plus(residual), nvfp4.gemv(w, gx, bias=gbias, residual=gresidual))
        assert_meets(expect_gated(gate, up, x), nvfp4.gated_gemv(w, other, gx))
        assert_meets(expect_gemv(gate, up.values()), nvfp4.gemv(w, other, dtype="float32", stream=0))
        np.testing.assert_allclose(w.dequantize(stream=0).numpy(), gate.values(), rtol=2**-22)


@pytest.mark.parametrize("library", ["own", "torch"])
def test_calls_without_out_that_only_look_alike(library, rng):
    samples = [Sample.random(rng, (8, 64), 1e-3) for _ in range(2)]
    w, other = (sample.tensor().to("cuda") for sample in samples)
    x, bias = np.float32(rng.random((2, 128))), np.float32(rng.random(8))
    gx, gbias = map(nvfp4.to_device, (x, bias))
    if library == "torch":
        gx, gbias = map(pytest.importorskip("torch").from_dlpack, (gx, gbias))

    def check(expected, y, dtype=np.float32):
        y = nvfp4.to_device(y)
        assert y.dtype == dtype
        assert_meets(expected, y)

    for _ in range(3):
        for part in np.s_[:, :64], np.s_[:, 1:65], np.s_[:, ::2], np.s_[:1, :64], np.s_[:, 64:]:
            check(expect_gemv(samples[0], x[part]), nvfp4.gemv(w, gx[part]))
        check(expect_gemv(samples[0], x[part]), nvfp4.gemv(w, gx[part], dtype="float16"), np.float16)
        check(expect_gemv(samples[1], x[part]), nvfp4.gemv(other, gx[part]))
        check(expect_gemv(samples[0], x[part], bias), nvfp4.gemv(w, gx[part], bias=gbias))
        check(expect_gated(*samples, x[part]), nvfp4.gated_gemv(w, other, gx[part]))


def test_calls_that_differ_in_one_operand(rng):
    samples = [Sample.random(rng, (2, 8, 64), 1e-3) for _ in range(2)]
    w, other = (sample.tensor().to("cuda") for sample in samples)
    x, bias, ids = np.float32(rng.random((2, 128))), np.float32(rng.random(8)), np.array([1, 0])
    gx, gbias, gids, out = map(nvfp4.to_device, (x, bias, ids, poison(2, 8)))
    for _ in range(3):
        for part in np.s_[:, :64], np.s_[:, ::2], np.s_[:, 64:]:
            assert_meets(expect_gemv(samples[0], x[part]), nvfp4.gemv(w, gx[part], out=out))
        assert_meets(expect_gemv(samples[1], x[part]), nvfp4.gemv(other, gx[part], out=out))
        assert_meets(expect_gemv(samples[0], x[part], bias), nvfp4.gemv(w, gx[part], bias=gbias, out=out))
        assert_meets(expect_gemv(samples[0], x[part], ids=ids), nvfp4.gemv(w, gx[part], experts=gids, out=out))
        assert_meets(expect_gated(*samples, x[part]), nvfp4.gated_gemv(w, other, gx[part], out=out))


@pytest.mark.parametrize("role", ROLES, ids=lambda role: role.name)
def test_every_operand_is_in_the_key(role, monkeypatch):
    """Alike in all but their addresses. It goes by the table of operands, so it covers a new one unasked."""
    keys = []
    monkeypatch.setattr(repeats, "run_again", lambda key, _: not keys.append(key))

    def operand(role):
        """Copied twice, since a kind of array has fingerprints only once it has been read."""
        return (
            ones((4, 64)).tensor().to("cuda")
            if role.weights
            else nvfp4.to_device(nvfp4.to_device(np.ones(64, np.float32)))
        )

    first = Operands._make(map(operand, ROLES))
    second = first._replace(**{role.name: operand(role)})
    for given in first, first, second:
        _run(given, None, None, None, None)
    assert keys[0] == keys[1] != keys[2]


def test_a_torch_tensor_that_changes_in_place_is_checked_again():
    torch = pytest.importorskip("torch")
    w, x, out = ones((4, 64)).tensor().to("cuda"), torch.ones(64, device="cuda"), torch.zeros(4, device="cuda")
    for _ in range(3):
        nvfp4.gemv(w, x, out=out)
    with pytest.raises(ValueError, match="out must have shape"):
        nvfp4.gemv(w, x, out=out.resize_(3))
    with pytest.raises(ValueError, match="out must be writable"):
        nvfp4.gemv(w, x, out=out.resize_(4).requires_grad_())


def test_the_memory_of_calls_is_bounded(monkeypatch):
    caches.reset()
    monkeypatch.setattr(repeats._seen, "capacity", 8)
    w, x = ones((1, 64)).tensor().to("cuda"), nvfp4.to_device(np.ones(64, np.float32))
    out = nvfp4.to_device(np.zeros((50, 1), np.float32))
    for row in range(50):
        nvfp4.gemv(w, x, out=out[row])
    assert (out.numpy() == 64).all()
    assert 0 < len(repeats._seen) <= 8
