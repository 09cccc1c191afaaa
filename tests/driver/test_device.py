"""A GPU that cannot be used is a clear error."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

import nvfp4
from nvfp4._driver import device as driver_device
from nvfp4._runtime.cubins import chip_of


def test_no_driver(monkeypatch):
    def missing():
        raise RuntimeError("libcuda.so.1 was not found")

    monkeypatch.setattr(driver_device, "driver", SimpleNamespace(cuDriverGetVersion=missing))
    with pytest.raises(nvfp4.CudaError, match="no NVIDIA driver was found"):
        driver_device._initialize.__wrapped__()


def test_a_driver_that_is_too_old(monkeypatch):
    monkeypatch.setattr(driver_device, "driver", SimpleNamespace(cuDriverGetVersion=lambda: (0, 12080)))
    with pytest.raises(nvfp4.CudaError, match=r"too old: it supports CUDA 12\.8"):
        driver_device._initialize.__wrapped__()


def test_a_chip_with_no_cubin():
    with pytest.raises(nvfp4.CudaError, match=r"no cubin for Tesla T4, whose compute capability is 7\.5"):
        chip_of.__wrapped__(SimpleNamespace(name="Tesla T4", capability=(7, 5)))


def test_no_visible_gpu_is_an_error_and_not_a_fallback(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = "import nvfp4, numpy; nvfp4.quantize(numpy.ones(16, 'f4')).to('cuda')"
    assert "nvfp4.CudaError" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
