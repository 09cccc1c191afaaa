"""FP8 layers that users stored with a release open in every later one. stored-v1-fp8 is never written again."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import nvfp4

STORED = Path(__file__).with_name("stored-v1-fp8")
EXPECTED = np.load(STORED / "expected.npz")


def assert_gives(name, got):
    wanted = EXPECTED[name].astype(np.float32)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, equal_nan=False, strict=True)


def unpickle(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def assert_is_the_stored_layer(model, device):
    import torch

    assert isinstance(model[0].weight, nvfp4.FP8Tensor)
    assert_gives("linear", model(torch.from_numpy(EXPECTED["x"]).to(device)).cpu().numpy())


def test_a_pickled_tensor(device):
    tensor = unpickle("tensor").to(device)
    assert isinstance(tensor, nvfp4.FP8Tensor)
    assert_gives("tensor", nvfp4.gemv(tensor, EXPECTED["x"]))


def test_a_pickled_layer(device):
    layer = unpickle("linear").to(device)
    assert isinstance(layer.weight, nvfp4.FP8Tensor)
    assert_gives("linear", layer(EXPECTED["x"]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["modelopt", "compressed-tensors"])
def test_a_saved_checkpoint(format, device):
    layers = nvfp4.load(STORED / format)
    assert (list(layers), list(layers.tensors)) == (["0"], [])
    assert isinstance(layers["0"].weight, nvfp4.FP8Tensor)
    assert_gives("linear", layers["0"].to(device)(EXPECTED["x"]))


def test_a_pickled_torch_model(device):
    torch = pytest.importorskip("torch")
    assert_is_the_stored_layer(torch.load(STORED / "module.pt", weights_only=False).to(device), device)


def test_a_state_dict(device):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    from nvfp4.torch import swap_linears

    model = torch.nn.Sequential(torch.nn.Linear(32, 16)).to(device)
    swap_linears(model, nvfp4.load(STORED / "modelopt"))
    for tensor in model.state_dict().values():
        tensor.view(torch.uint8).zero_()  # so that only the state dict can give the right results
    assert not model(torch.from_numpy(EXPECTED["x"]).to(device)).any()
    model.load_state_dict(load_file(STORED / "state_dict.safetensors"))
    assert_is_the_stored_layer(model, device)
