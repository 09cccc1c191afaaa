"""The torch layers with FP8 weights."""

import copy
import pickle

import numpy as np
import pytest

import nvfp4
from nvfp4._core.formats import FP8, NVFP4
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.checkpoint_files import assert_holds
from tests.helpers.frameworks import Torch
from tests.helpers.products import assert_meets

torch = pytest.importorskip("torch")

from nvfp4.torch import Experts, Linear, _Stack  # noqa: E402

from tests.helpers.experts import dense_experts  # noqa: E402


def random_weights(rng, *shape, format=FP8):
    scales = Sample.unit_scale(shape[-1], format) * rng.uniform(0.5, 2, shape[:-1])
    return Sample.random(rng, shape, scales.astype(np.float32), format)


def check(w, layer, rng, tokens=3):
    x = rng.standard_normal((tokens, w.shape[-1])).astype(np.float32)
    device = next(layer.buffers()).device
    assert_meets(expect_gemv(w, x), layer(torch.from_numpy(x).to(device)).cpu().numpy())


@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_a_layer(rng, device, tokens):
    w = random_weights(rng, 300, 256)
    layer = Linear(w.tensor(), device=Torch(device).device)
    for _ in range(3):  # so that it is a repeat
        check(w, layer, rng, tokens)
    assert isinstance(layer.weight, nvfp4.FP8Tensor)
    assert (layer.weight.shape, layer.weight.dtype, layer.scales) == ((300, 256), torch.float32, None)
    with pytest.raises(ValueError, match="256 features"):
        layer(torch.zeros(512, device=layer.codes.device))


def test_copies_and_state_dicts(rng, device):
    w, other = random_weights(rng, 20, 48), random_weights(rng, 20, 48)
    layer = Linear(w.tensor()).to(Torch(device).device).half()
    for same in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        check(w, same, rng)
    state = Linear(other.tensor()).state_dict()
    assert (list(state), state["codes"].dtype) == (["codes", "global_scale"], torch.float8_e4m3fn)
    layer.load_state_dict(state)
    check(other, layer, rng)
    layer.load_state_dict(Linear(w.tensor()).state_dict() | {"codes": torch.from_numpy(w.codes)})
    check(w, layer, rng)
    with pytest.raises(RuntimeError, match="scales"):
        layer.load_state_dict(Linear(Sample.random(rng, (20, 96), other.global_scale).tensor()).state_dict())


def test_it_compiles_and_has_a_derivative(rng, device):
    w = random_weights(rng, 20, 48)
    layer = Linear(w.tensor(), device=Torch(device).device)
    check(w, torch.compile(layer, fullgraph=True, backend="aot_eager"), rng)
    check(w, torch.export.export(layer, (torch.zeros(3, 48, device=layer.codes.device),)).module(), rng)
    x = torch.zeros(2, 48, device=layer.codes.device, requires_grad=True)
    layer(x).sum().backward()
    np.testing.assert_allclose(x.grad.cpu(), np.broadcast_to(w.values().sum(0), (2, 48)), atol=1e-5)


@pytest.mark.parametrize("scales", [(), (4,), (1, 4), (4, 1), (4, 4)])
def test_a_state_dict_is_a_checkpoint(rng, tmp_path, scales):
    """With as many experts as rows, only broadcasting says what a scale is for."""
    from safetensors.torch import save_file

    w = Sample.random(rng, (4, 4, 16), rng.uniform(1, 2, scales).astype(np.float32), FP8)
    save_file(_Stack(w.tensor(), "cpu").state_dict(prefix="p."), tmp_path / "model.safetensors")
    assert_holds(nvfp4.load(tmp_path)["p"], w)


@pytest.mark.parametrize("gate_format", [FP8, NVFP4], ids=["alike", "mixed"])
def test_experts(rng, device, gate_format):
    samples = [random_weights(rng, 4, 32, 64, format=gate_format), random_weights(rng, 4, 32, 64)]
    samples.append(random_weights(rng, 4, 64, 32))
    module = Experts(*(each.tensor() for each in samples), device=Torch(device).device)
    x, topk_weights = (torch.from_numpy(rng.standard_normal((5, width))) for width in (64, 2))
    ids = torch.from_numpy(rng.integers(4, size=(5, 2)))
    wanted = dense_experts([torch.from_numpy(each.values()) for each in samples], x, ids, topk_weights)
    y = module(*(each.to(Torch(device).device) for each in (x.float(), ids, topk_weights.float())))
    assert ((y.cpu() - wanted).norm(dim=1) < 1e-4 * wanted.norm(dim=1)).all()
