"""torch can move or shrink the memory under a tensor. That gives the same result or an error, never other numbers."""

import pickle

import numpy as np
import pytest

import nvfp4

from tests.helpers.frameworks import Torch
from tests.helpers.products import ones, poison

MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "resize_": lambda tensor: tensor.resize_(1 << 22),
    "emptied": lambda tensor: tensor.untyped_storage().resize_(0),
    "emptied, then smaller": lambda tensor: tensor.untyped_storage().resize_(0).resize_(4),
}


@pytest.fixture
def framework(device):
    return Torch(device)


@pytest.fixture
def array(framework):
    """Of torch's own memory, since what comes from numpy cannot be resized."""
    return lambda values: framework.array(values).clone()


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("moved", ["codes", "scales", "global_scale"])
def test_wrapped_memory_that_has_moved_is_refused(array, device, move, moved):
    if (move, device) == ("share_memory_", "cuda"):
        pytest.skip("which leaves GPU memory where it is")
    w = ones((4, 64))
    whole = nvfp4.Tensor(array(w.codes), array(w.scales), array(np.ones(4, np.float32)))
    view, x, out = whole[:], array(np.ones(64, np.float32)), array(poison(4))
    for tensor in whole, whole, view, view:
        assert nvfp4.gemv(tensor, x, out=out).tolist() == [64] * 4
    MOVES[move](getattr(whole, moved))
    uses = (
        lambda tensor: nvfp4.gemv(tensor, x, out=out),
        lambda tensor: nvfp4.gemv(w.tensor().to(device), tensor),
        lambda tensor: tensor.dequantize(),
        lambda tensor: tensor.to("cpu"),
        lambda tensor: tensor[1:].codes,
        lambda tensor: nvfp4.stack([tensor]),
        pickle.dumps,
    )
    for tensor in whole, view:
        for use in uses:
            with pytest.raises(ValueError, match=f"memory of {moved} has moved"):
                use(tensor)
        assert "(4, 64)" in repr(tensor)


def test_the_export_of_a_view_follows_the_memory(array):
    w = ones((4, 64))
    whole = nvfp4.Tensor(array(w.codes), array(w.scales))
    codes = whole[1:, 32:].codes
    whole.codes.resize_(1 << 22)[:128] = 7
    assert codes.tolist() == [[7] * 16] * 3


@pytest.mark.parametrize("move", ["emptied", "emptied, then smaller"])
@pytest.mark.parametrize("shrunk", ["x", "bias", "out"])
def test_an_operand_without_its_memory_is_refused(array, device, move, shrunk):
    w = ones((4, 64)).tensor().to(device)
    x, bias, out = (array(np.ones(8 + size, np.float32))[8:] for size in (64, 4, 4))
    for _ in range(3):
        assert nvfp4.gemv(w, x, bias=bias, out=out).tolist() == [65] * 4
    MOVES[move]({"x": x, "bias": bias, "out": out}[shrunk])
    with pytest.raises(ValueError, match="storage must hold it"):
        nvfp4.gemv(w, x, bias=bias, out=out)


def test_moving_what_quantize_exports_leaves_the_tensor_whole(array):
    w = nvfp4.quantize(array(np.ones((4, 64), np.float32)), global_scale=1 / 6)
    w.codes.share_memory_()
    _reuse = [array(np.zeros((4, 32), np.uint8)) for _ in range(4)]
    assert nvfp4.gemv(w, array(np.ones(64, np.float32))).tolist() == [64] * 4
