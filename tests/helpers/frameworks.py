"""torch, CuPy and JAX behind one interface, and a producer that is none of them."""

import gc
import os

import ml_dtypes
import numpy as np
import pytest

from nvfp4._arrays import dlpack

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

STALL_CYCLES = 60_000_000  # long enough for the host to finish a test's calls first


def as_e4m3(scales):
    return scales.view(ml_dtypes.float8_e4m3fn)


class Torch:
    def __init__(self, device):
        self.module, self.device = pytest.importorskip("torch"), device
        self.kind = self.module.Tensor
        if device == "cuda" and not self.module.cuda.is_available():
            pytest.skip("this torch has no CUDA")

    def array(self, values):
        as_bytes = self.module.from_numpy(np.ascontiguousarray(values).view(np.uint8).copy())
        return as_bytes.view(getattr(self.module, values.dtype.name)).to(self.device)

    def numpy(self, array):
        as_bytes = array.cpu().contiguous().view(self.module.uint8).numpy()
        return as_bytes.view(str(array.dtype).removeprefix("torch."))

    def address(self, array):
        return array.data_ptr()

    def narrow_types(self, w):
        return self.array(w.codes).view(self.module.float4_e2m1fn_x2), self.array(as_e4m3(w.scales))

    def assign(self, target, source):
        target.copy_(source)

    def new_stream(self):
        return self.module.cuda.Stream()

    def using(self, stream):
        return self.module.cuda.stream(stream)

    def capture(self, enqueue):
        gc.collect()  # so that no earlier test's memory is freed meanwhile
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            result = enqueue()
        return result, graph.replay


class Cupy:
    device = "cuda"

    def __init__(self, device):
        self.module = pytest.importorskip("cupy", minversion="14")  # the first with bfloat16
        self.kind = self.module.ndarray

    def array(self, values):
        array = self.module.asarray(np.ascontiguousarray(values))
        self.module.cuda.get_current_stream().synchronize()
        return array

    def numpy(self, array):
        return array.get()

    def address(self, array):
        return array.data.ptr

    def narrow_types(self, w):
        """It has no packed FP4."""
        try:
            return self.array(w.codes), self.array(w.scales).view(ml_dtypes.float8_e4m3fn)
        except (TypeError, ValueError, NotImplementedError) as error:
            pytest.skip(f"this CuPy has no FP8: {error}")

    def assign(self, target, source):
        self.module.copyto(target, source)

    def new_stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def capture(self, enqueue):
        gc.collect()
        with self.new_stream() as stream:
            enqueue()  # leaves a block in this stream's pool, so that the capture need not ask the driver
            stream.synchronize()
            stream.begin_capture()
            try:
                result = enqueue()
            finally:
                graph = stream.end_capture()
        return result, graph.launch


class Jax:
    def __init__(self, device):
        self.module, self.device = pytest.importorskip("jax"), device
        self.kind = self.module.Array
        try:
            self._place = self.module.devices(device)[0]
        except RuntimeError as error:
            pytest.skip(f"this JAX has no CUDA: {error}")

    def array(self, values):
        return self.module.device_put(np.array(values), self._place)

    def numpy(self, array):
        assert array.devices() == {self._place}
        return np.array(array)

    def address(self, array):
        return array.unsafe_buffer_pointer()

    def narrow_types(self, w):
        nibbles = np.stack([w.codes & 15, w.codes >> 4], axis=-1).reshape(w.shape)
        return self.array(nibbles.view(ml_dtypes.float4_e2m1fn)), self.array(as_e4m3(w.scales))


FRAMEWORKS = {"torch": Torch, "cupy": Cupy, "jax": Jax}


def open_framework(name):
    library, _, device = name.partition("-")
    return FRAMEWORKS[library](device or "cuda")


class Copying:
    """A producer whose every export is a fresh copy, made by `copy`, and which does not say so."""

    def __init__(self, array, copy):
        self._array, self._copy = array, copy

    def __dlpack__(self, **options):
        return self._copy(self._array).__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Bare:
    """Knows nothing but DLPack. `edit(tensor, header)` may change each capsule on its way out."""

    def __init__(self, array, edit=None):
        self._array, self._edit = array, edit

    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__(**options)
        if self._edit:
            self._edit(*dlpack._open(capsule))
        return capsule

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
