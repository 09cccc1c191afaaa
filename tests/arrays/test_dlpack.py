"""Capsules, read and written. Producers here are numpy arrays behind a bare `__dlpack__`."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import nvfp4
from nvfp4._arrays import dlpack
from nvfp4._core.view import View
from nvfp4._tools.reference.products import Sample, expect_gemv

from tests.helpers.frameworks import Bare, Copying
from tests.helpers.products import BFLOAT16, assert_meets


class Unversioned(Bare):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


def setting(**fields):
    def edit(tensor, header):
        for name, value in fields.items():
            setattr(header if name in ("major", "flags") else tensor, name, value)

    return edit


def as_fp4_values(tensor, header):
    """How JAX describes codes: its shape and strides count values."""
    tensor.type_code, tensor.bits = 17, 4
    tensor.shape[1] *= 2
    tensor.strides[0] *= 2


@pytest.fixture
def w(rng):
    return Sample.random(rng, (9, 64), 0.01)


@pytest.fixture
def x(rng):
    return rng.standard_normal((3, 64), np.float32)


@pytest.mark.parametrize("producer", [Bare, Unversioned])
def test_every_operand_may_be_a_bare_producer(producer, w, x, rng):
    bias, out = rng.standard_normal(9, np.float32), np.full((3, 18), np.nan, np.float32)
    weight = nvfp4.Tensor(producer(w.codes), producer(w.scales), producer(np.array(w.global_scale, np.float32)))
    target = producer(out[:, ::2])
    assert nvfp4.gemv(weight, producer(x[::-1]), bias=producer(bias), out=target) is target
    assert_meets(expect_gemv(w, x[::-1], bias), out[:, ::2])
    assert np.isnan(out[:, 1::2]).all()


def test_a_byte_offset_is_added_and_missing_strides_mean_contiguous(w, x):
    def edit(tensor, header):
        tensor.data, tensor.byte_offset = tensor.data - 40, 40
        tensor.strides = ctypes.POINTER(ctypes.c_int64)()

    assert_meets(expect_gemv(w, x), nvfp4.gemv(w.tensor(), Bare(x, edit)))


@pytest.mark.parametrize("edit", [setting(type_code=17, bits=4, lanes=2), as_fp4_values], ids=["pairs", "values"])
def test_fp4_is_read_in_both_spellings(edit, w, x):
    codes = np.pad(w.codes, ((0, 0), (0, 3)))[:, :32]
    weight = nvfp4.Tensor(Bare(codes, edit), Bare(w.scales, setting(type_code=10)), w.global_scale)
    assert_meets(expect_gemv(w, x), nvfp4.gemv(weight, x))


def test_fp4_with_a_byte_to_each_value_is_refused(w):
    padded = Bare(np.zeros((9, 64), np.uint8), setting(type_code=17, bits=4, flags=4))
    with pytest.raises(ValueError, match="packed two to a byte"):
        nvfp4.Tensor(padded, w.scales)


@pytest.mark.parametrize(
    ("edit", "message"), [(setting(major=2), r"only DLPack 1\.x"), (setting(type_code=5), r"is \(5, 32, 1\)")]
)
def test_unknown_versions_and_types_are_refused(edit, message, w, x):
    with pytest.raises(TypeError, match=message):
        nvfp4.gemv(w.tensor(), Bare(x, edit))


def test_other_kinds_of_device_are_refused(w, x):
    producer = Bare(x)
    producer.__dlpack_device__ = lambda: (10, 0)
    with pytest.raises(ValueError, match="device type 10"):
        nvfp4.gemv(w.tensor(), producer)


@pytest.mark.parametrize("flags", [1, 2], ids=["read-only", "copied"])
def test_an_out_whose_writes_would_be_wrong_or_lost_is_refused(flags, w, x):
    with pytest.raises(ValueError, match="must be writable"):
        nvfp4.gemv(w.tensor(), x, out=Bare(np.zeros((3, 9), np.float32), setting(flags=flags)))


def test_an_out_that_exports_copies_is_refused_though_it_does_not_say_so(w, x):
    with pytest.raises(ValueError, match="every DLPack export is a fresh copy"):
        nvfp4.gemv(w.tensor(), x, out=Copying(np.zeros((3, 9), np.float32), np.copy))


def test_an_import_ends_with_the_tensor(w):
    codes = w.codes.copy()
    alive, weight = weakref.ref(codes), nvfp4.Tensor(Bare(codes), w.scales)
    del codes
    assert alive() is not None
    del weight
    assert alive() is None


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("index", [(1, 2, ...), (1,), (), (slice(None, None, -1), slice(1, None, 2)), (slice(0),)])
def test_an_export_describes_its_view(index, versioned):
    array = np.arange(24).astype(BFLOAT16).reshape(4, 6)[index]
    view = View.of_numpy(array)
    read = dlpack.read_capsule(dlpack.make_capsule(view.frozen(), versioned=versioned))
    assert (read.pointer, read.shape, read.strides, read.dtype) == (view.pointer, array.shape, array.strides, BFLOAT16)
    assert read.readonly == versioned  # the older capsule has no flags


@pytest.mark.parametrize("consume", [np.from_dlpack, lambda export: export.__dlpack__()], ids=["used", "unused"])
def test_an_export_keeps_its_memory_until_it_is_dropped(consume):
    array = np.arange(12.0).reshape(3, 4)
    alive, consumer = weakref.ref(array), consume(dlpack.Export(View.of_numpy(array)))
    del array
    gc.collect()
    assert alive() is not None
    del consumer
    assert alive() is None


@pytest.mark.gpu
def test_a_device_array_is_exported_in_place_unless_a_copy_is_asked_for(x):
    array = nvfp4.to_device(x)[1:, ::2]
    for copy in False, True:
        capsule = array.__dlpack__(max_version=(1, 0), copy=copy)
        assert dlpack._open(capsule)[1].flags == 2 * copy
        view = dlpack.read_capsule(capsule)
        assert (view.pointer != array._view.pointer) == copy
        np.testing.assert_array_equal(nvfp4.DeviceArray(view).numpy(), x[1:, ::2])
    with pytest.raises(BufferError, match="cannot be exported"):
        array.__dlpack__(dl_device=(dlpack.CPU, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("producer", [Bare, Unversioned])
def test_a_bare_producer_on_a_gpu_gives_a_device_array(producer, w, x):
    codes, scales, vectors = (producer(nvfp4.to_device(array)) for array in (w.codes, w.scales, x))
    y = nvfp4.gemv(nvfp4.Tensor(codes, scales, w.global_scale), vectors)
    assert isinstance(y, nvfp4.DeviceArray)
    assert_meets(expect_gemv(w, x), y)
