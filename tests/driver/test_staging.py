"""The driver is never given a mapped file to upload, which the stand-in refuses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nvfp4
from nvfp4._runtime.transfer import download
from nvfp4.llm import Model

from tests.helpers.models import MOE, Toy
from tests.helpers.stand_in import standing_in

MIB = 1 << 20


@pytest.fixture(params=["GB10", "H100", pytest.param("real", marks=pytest.mark.gpu)])
def _any_gpu(request):
    if request.param == "real":
        yield
    else:
        with standing_in(request.param):
            yield


def mapped(path, nbytes):
    np.random.default_rng(nbytes).integers(256, size=nbytes, dtype=np.uint8).tofile(path)
    return np.memmap(path, mode="r")


@pytest.mark.usefixtures("_any_gpu")
def test_arrays_of_any_size_arrive_whole_from_several_threads(tmp_path):
    arrays = [mapped(tmp_path / str(size), size) for size in (1, 4097, 4 * MIB, 8 * MIB + 1, 37 * MIB - 3)]
    with ThreadPoolExecutor(len(arrays)) as threads:
        for array, on_gpu in zip(arrays, threads.map(nvfp4.to_device, arrays), strict=True):
            assert np.array_equal(on_gpu.numpy(), array)


@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.parametrize("stream", [None, 0])
def test_a_copy_into_an_array(stream, tmp_path):
    array = mapped(tmp_path / "file", 5000)
    assert np.array_equal(nvfp4.to_device(array, out=nvfp4.empty((5000,), np.uint8), stream=stream).numpy(), array)


@pytest.mark.usefixtures("_any_gpu")
def test_a_checkpoints_layers(tmp_path):
    for layer in nvfp4.load(Toy(hidden_size=128, intermediate_size=256).save(tmp_path)).values():
        back = layer.weight.to("cuda").to("cpu")
        assert np.array_equal(back.codes, layer.weight.codes)
        assert np.array_equal(back.scales, layer.weight.scales)


@pytest.mark.usefixtures("_any_gpu")
@pytest.mark.parametrize("features", [{}, MOE, {"quantised": "nothing"}], ids=["dense", "experts", "16-bit"])
def test_a_model(features, tmp_path):
    toy = Toy(hidden_size=128, **features)
    runner = Model(toy.save(tmp_path), device="cuda")._runner
    table = runner._memory.weights[runner._program.body[0].table]
    assert np.array_equal(download(table), toy.values["model.embed_tokens.weight"])


def test_a_tensor_whose_rows_are_padded_is_not_on_the_gpu_twice():
    codes, scales = np.zeros((2**17, 1032), np.uint8), np.zeros((2**17, 129), np.uint8)
    with standing_in("H100", most_copied_bytes=0) as gpu:
        w = nvfp4.Tensor(codes, scales).to("cuda")
        assert gpu.memory.free - gpu.memory.least_free < w.nbytes / 4


@pytest.mark.gpu
def test_padded_rows_arrive_whole_in_pieces(tmp_path):
    codes, scales = (mapped(tmp_path / str(width), 40_001 * width).reshape(-1, width) for width in (1032, 129))
    back = nvfp4.Tensor(codes, scales).to("cuda").to("cpu")
    assert np.array_equal(back.codes, codes)
    assert np.array_equal(back.scales, scales)
