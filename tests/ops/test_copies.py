"""A copy or a pickle holds values, never addresses, and nothing done to the original reaches it."""

import copy
import gc
import pickle

import numpy as np
import pytest

import nvfp4
from nvfp4._core.view import View
from nvfp4._tools.reference.products import Sample

from tests.helpers.checkpoint_files import assert_holds, modelopt, save
from tests.helpers.products import BFLOAT16, ones, poison, put, to_host


@pytest.fixture(params=["deepcopy", "pickle"])
def duplicate(request):
    return copy.deepcopy if request.param == "deepcopy" else lambda original: pickle.loads(pickle.dumps(original))


def test_a_layers_copy_outlives_it(device, duplicate):
    def layer(bias):
        return nvfp4.Linear(ones((4, 16), code=0).tensor(), bias=np.full(4, bias, np.float32)).to(device)

    original = layer(1)
    twin = duplicate(original)
    del original
    gc.collect()
    _others = [layer(7) for _ in range(4)]
    assert to_host(twin(put(np.ones(16, np.float32), device), out=poison(4, device=device))).tolist() == [1] * 4
    assert device == "cpu" or twin.bias._view.readonly


@pytest.mark.gpu
def test_a_device_arrays_copy_is_its_own(duplicate):
    array = nvfp4.to_device(np.arange(12).astype(BFLOAT16).reshape(3, 4))[:, ::2]
    twin = duplicate(array)
    nvfp4.gemv(ones((2, 16)).tensor().to("cuda"), nvfp4.to_device(np.ones((3, 16), np.float32)), out=array)
    assert (twin.dtype, twin.numpy().tolist()) == (BFLOAT16, [[0, 2], [4, 6], [8, 10]])


def test_an_address_can_never_be_copied(duplicate):
    with pytest.raises(TypeError, match="is an address"):
        duplicate(View.of_numpy(np.ones(4)))


def test_a_checkpoints_copy_opens_the_same_path(duplicate, rng, tmp_path, monkeypatch):
    w = Sample.random(rng, (4, 32), 0.5)
    save(tmp_path / "model.safetensors", modelopt("p", w))
    monkeypatch.chdir(tmp_path)
    layers = nvfp4.load("model.safetensors")
    _in_use = layers["p"]
    monkeypatch.chdir("/")
    assert_holds(duplicate(layers)["p"], w)
