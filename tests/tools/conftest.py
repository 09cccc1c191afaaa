import pytest

from nvfp4._tools.commands import quantize


@pytest.fixture
def quantize_device(device, monkeypatch):
    """`nvfp4 quantize` takes a GPU where there is one, so for the CPU this hides it."""
    if device == "cpu":
        monkeypatch.setattr(quantize, "_has_gpu", lambda: False)
    return device
