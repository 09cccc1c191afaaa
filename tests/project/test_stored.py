"""What users stored with a release opens in every later one. The files in stored-v1 are never written again."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import nvfp4
import nvfp4.llm

from tests.helpers.models import assert_logits

STORED = Path(__file__).with_name("stored-v1")
EXPECTED = np.load(STORED / "expected.npz")
MODEL = STORED / "qwen3-moe"
OF_MODEL = np.load(MODEL / "expected.npz")


def assert_gives(name, got, rows=None):
    np.testing.assert_allclose(got, EXPECTED[name][:, :rows], rtol=1e-5, atol=1e-5, equal_nan=False, strict=True)


def unpickle(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def test_a_pickled_tensor(device):
    assert_gives("tensor", nvfp4.gemv(unpickle("tensor").to(device), EXPECTED["x"]))


def test_a_pickled_layer(device):
    assert_gives("linear", unpickle("linear").to(device)(EXPECTED["x"]))


def test_new_pickles_name_only_what_the_old_ones_do():
    """Any further name would have to be kept for ever too."""

    def names(data):
        words = [value for _, value, _ in pickletools.genops(data) if isinstance(value, str)]
        return {word for word in words if word.startswith(("nvfp4", "_"))}

    assert names(pickle.dumps(unpickle("linear"))) == names((STORED / "linear.pickle").read_bytes())


def test_a_pickled_torch_model(device):
    torch = pytest.importorskip("torch")
    model = torch.load(STORED / "module.pt", weights_only=False).to(device)
    assert_gives("module", model(torch.from_numpy(EXPECTED["x"]).to(device)).cpu().numpy())


def test_a_state_dict(device):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    from nvfp4.torch import swap_linears

    layers = torch.nn.Linear(64, 32), torch.nn.SiLU(), torch.nn.Linear(32, 8, bias=False)
    model = torch.nn.Sequential(*layers).to(device)
    swap_linears(model)
    model.load_state_dict(load_file(STORED / "state_dict.safetensors"))
    assert_gives("module", model(torch.from_numpy(EXPECTED["x"]).to(device)).cpu().numpy())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["modelopt", "compressed-tensors"])
def test_a_saved_checkpoint(format):
    """Of those rows of the pickled layer that share a global scale."""
    layers = nvfp4.load(STORED / format)
    assert_gives("linear", layers["layer"](EXPECTED["x"]), rows=8)
    assert layers["layer"].input_scale == pytest.approx(unpickle("linear").input_scale)
    assert (layers.tensors["norm.weight"].tolist(), layers.config["hidden_size"]) == ([0, 1, 2, 3], 64)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("folder", ["modelopt", "compressed-tensors"])
def test_a_quantised_model_in_the_decoder(folder, device):
    assert_logits(nvfp4.llm.Model(MODEL / folder, device=device), OF_MODEL["tokens"], OF_MODEL["logits"])


@pytest.mark.parametrize("folder", ["modelopt", "compressed-tensors", "save_pretrained"])
def test_a_model_in_transformers(folder, device):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from nvfp4.torch import from_pretrained

    model = from_pretrained(MODEL / folder, dtype=torch.float32).to(device)
    with torch.no_grad():
        logits = model(torch.from_numpy(OF_MODEL["tokens"])[None].to(device)).logits[0]
    np.testing.assert_allclose(logits.cpu().numpy(), OF_MODEL["logits"], atol=1e-4, strict=True)


def test_pickled_experts(device):
    torch = pytest.importorskip("torch")
    experts = torch.load(MODEL / "experts.pt", weights_only=False).to(device)
    got = experts(*(torch.from_numpy(OF_MODEL[name]).to(device) for name in ("x", "ids", "p")))
    np.testing.assert_allclose(got.cpu().numpy(), OF_MODEL["experts"], rtol=1e-5, atol=1e-5, strict=True)
