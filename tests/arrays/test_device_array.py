"""What a loop with no framework needs: arrays that are made, filled and reshaped, on streams."""

import numpy as np
import pytest

import nvfp4
from nvfp4 import _driver
from nvfp4._core.view import View, contiguous_strides

from tests.helpers.products import BFLOAT16, poison

GPU = pytest.mark.gpu


def unbacked(shape, dtype="float32"):
    """Its memory is never touched."""
    dtype = np.dtype(dtype)
    return nvfp4.DeviceArray(View(4096, shape, contiguous_strides(shape, dtype.itemsize), dtype, 0, False, None))


def test_reshape_is_a_view_or_an_error():
    a = unbacked((4, 6))
    assert a.reshape(-1).shape == a.reshape((24,)).shape == (24,)
    assert a[:, :4].reshape(4, 2, 2).__cuda_array_interface__["strides"] == (24, 8, 4)
    with pytest.raises(ValueError, match="copy"):
        a[:, :4].reshape(16)
    with pytest.raises(ValueError, match="24"):
        a.reshape(5, 5)


def test_the_cuda_array_interface():
    wanted = {"version": 3, "data": (4096 + 24, False), "shape": (6,), "strides": None, "typestr": "<f4", "stream": 1}
    assert unbacked((4, 6))[1].__cuda_array_interface__ == wanted
    assert unbacked((4,), BFLOAT16).__cuda_array_interface__["typestr"] == "<V2"
    assert not hasattr(unbacked((4,), "float8_e4m3fn"), "__cuda_array_interface__")


@pytest.mark.parametrize(
    ("work", "error", "message"),
    [
        (lambda: nvfp4.empty((2, -1), "float32"), ValueError, "negative"),
        (lambda: nvfp4.empty(2, "complex64"), TypeError, "complex64"),
        (lambda: nvfp4.empty(2, "float32", device="cpu"), ValueError, "cuda"),
        (lambda: nvfp4.to_device(np.ones(3), out=np.ones(3)), ValueError, "on cpu"),
        (lambda: nvfp4.to_device(np.ones(3), out=unbacked((3,))), TypeError, "float32, got float64"),
        (lambda: nvfp4.to_device(np.ones(2, "f4"), out=unbacked((3,))), ValueError, r"\(3,\), got \(2,\)"),
        (lambda: nvfp4.to_device(unbacked((4,))[:3], out=unbacked((4,))[1:]), ValueError, "overlap"),
        (lambda: unbacked((3,), "int32").__setitem__(0, 1.5), TypeError, "1.5"),
        (lambda: unbacked((3,)).__setitem__(..., [1, 2]), ValueError, "broadcast"),
        (lambda: nvfp4.quantize(np.ones(16, "f4"), stream=0), ValueError, "stream"),
        (lambda: nvfp4.quantize(np.ones(16, "f4")).dequantize(stream=0), ValueError, "stream"),
    ],
)
def test_bad_input(work, error, message):
    with pytest.raises(error, match=message):
        work()


@GPU
def test_assignment_writes_only_its_part(rng):
    a, wanted = nvfp4.empty((5, 7), BFLOAT16), np.empty((5, 7), BFLOAT16)
    column, rows = rng.standard_normal(5).astype(BFLOAT16), rng.standard_normal((7, 2)).astype(BFLOAT16).T
    for key, value in (..., 3), (np.s_[:, 2], column), (np.s_[3:], rows), ((0, 0), 2.5), (np.s_[1, ::-3], [1, 2, 4]):
        a[key] = wanted[key] = value
    a[2], wanted[2] = a[4], wanted[4]
    assert a.reshape(-1).numpy().tobytes() == wanted.tobytes()


@GPU
def test_a_layers_own_arrays_cannot_be_assigned():
    with pytest.raises(ValueError, match="writable"):
        nvfp4.quantize(np.ones(16, "f4")).to("cuda").codes[0] = 1


@GPU
@pytest.mark.parametrize("key", [..., np.s_[:, :64]])
def test_copies_and_conversions_keep_their_places_on_a_stream(gpu, rng, key):
    stream, slow = _driver.Stream(gpu), _driver.Allocation(gpu, 2**30)
    dense, copy, out = (poison(8, 128, device="cuda")[key] for _ in range(3))
    values = rng.standard_normal(dense.shape).astype(np.float32)
    wanted = nvfp4.quantize(values).dequantize()
    _driver.fill_words(gpu, slow.pointer, 0, 2**28, stream.handle)
    assert nvfp4.to_device(values, out=dense, stream=stream) is dense
    values[...] = np.nan
    nvfp4.to_device(dense, out=copy, stream=stream)
    w = nvfp4.quantize(copy, stream=stream)
    w.dequantize(out=out, stream=stream)
    assert (out.numpy() == wanted).all()


@GPU
def test_only_a_copy_within_the_gpu_can_be_captured(gpu):
    stream, a, b = _driver.Stream(gpu), poison(4, device="cuda"), poison(4, device="cuda")
    nvfp4.to_device(a, out=b, stream=stream)

    def enqueue():
        nvfp4.to_device(a, out=b, stream=stream)
        with pytest.raises(ValueError, match="captured"):
            nvfp4.to_device(np.ones(4, "f4"), out=a, stream=stream)

    graph = _driver.Graph(gpu, stream.handle, enqueue)
    a[:] = [1, 2, 3, 4]
    graph.replay()
    assert b.numpy().tolist() == [1, 2, 3, 4]


@GPU
def test_cupy_shares_memory_through_the_cuda_array_interface():
    cupy = pytest.importorskip("cupy")
    a = nvfp4.to_device(np.zeros((2, 3), np.int32))
    cupy.asarray(a[:, 1])[...] = 7
    assert a.numpy().tolist() == [[0, 7, 0]] * 2
