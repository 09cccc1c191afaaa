"""What differs between array libraries. None is imported here: a caller's is found in sys.modules."""

import sys
from collections.abc import Hashable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._core.formats import UINT8, DType, Shape, require_dtype
from .._core.view import View
from .._driver import LEGACY_STREAM
from .._runtime.caches import memoize
from .._runtime.transfer import allocate, copy_to, parse_device
from . import dlpack
from .device_array import DeviceArray

UNKNOWN = object()  # as a fingerprint: the array has none


class Library:
    """Any producer of DLPack, and the defaults for those below. Results are numpy arrays or DeviceArrays."""

    def check_type(self, name: str, kind: type) -> None:
        """Refuses a class of the library's arrays that has no memory to read. Called once for each class."""

    def read(self, array: Any) -> View:
        return dlpack.read_capsule(dlpack.request_capsule(array, dlpack.NO_ORDERING))

    def fingerprint(self, array: Any) -> Hashable:
        """Equal for two GPU arrays only if `read` would see no difference between them, and quicker than that."""
        return UNKNOWN

    def hold(self, array: Any) -> Any:
        """A handle on the array's present memory, whatever is later assigned to the array itself."""
        return array

    def current_stream(self, device: int) -> int | None:
        """The stream that the library's next operation would run on, if it tells."""
        return None

    def empty(self, shape: Shape, dtype: DType, device: int | None, stream: int) -> View:
        """Memory for a result that `stream` will write."""
        return allocate(shape, dtype, device)

    def result(self, view: View) -> Any:
        """What `empty` gave, as the caller's kind of array."""
        return self.export(view)

    def export(self, view: View) -> Any:
        """Any view as the caller's kind of array, without a copy."""
        return view.as_numpy() if view.device is None else DeviceArray(view)


class _Numpy(Library):
    def read(self, array: Any) -> View:
        return View.of_numpy(np.asarray(array))


class _Own(Library):
    def read(self, array: DeviceArray) -> View:
        return array._view

    def fingerprint(self, array: DeviceArray) -> Hashable:
        view = array._view
        return view.pointer, view.layout, view.readonly

    def current_stream(self, device: int) -> int:
        return LEGACY_STREAM


class _Torch(Library):
    """Reads attributes, which is several times quicker than torch's __dlpack__."""

    def check_type(self, name: str, kind: Any) -> None:
        # DTensor, FakeTensor and their like give a null address.
        if kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            raise TypeError(f"{name} must be a torch tensor with memory of its own, got a {kind.__name__}")

    def read(self, array: Any) -> View:
        dtype, strides = self._describe(array.dtype, array.stride())
        if array.is_neg():
            raise ValueError("a tensor must hold its own values, got one that is lazily negated; call .resolve_neg()")
        if array.is_cuda:
            device = array.get_device()
        elif array.is_cpu:
            device = None
        else:
            raise ValueError(f"arrays must be on the CPU or a CUDA GPU, got a tensor on {array.device}")
        return View(array.data_ptr(), tuple(array.shape), strides, dtype, device, array.requires_grad, array)

    @staticmethod
    @memoize(1024)
    def _describe(torch_dtype: Any, strides: Shape) -> tuple[DType, Shape]:
        name = str(torch_dtype).removeprefix("torch.")
        dtype = UINT8 if name == "float4_e2m1fn_x2" else np.dtype(name)
        return dtype, tuple(stride * dtype.itemsize for stride in strides)

    def fingerprint(self, array: Any) -> Hashable:
        return array.data_ptr(), array.shape, array.stride(), array.dtype, array.requires_grad, array.is_neg()

    def hold(self, array: Any) -> Any:
        return array.detach()

    def current_stream(self, device: int) -> int:
        torch = sys.modules["torch"]
        try:
            return int(torch._C._cuda_getCurrentRawStream(device))  # private, but far quicker
        except AttributeError:
            return int(torch.cuda.current_stream(device).cuda_stream)

    def empty(self, shape: Shape, dtype: DType, device: int | None, stream: int) -> View:
        torch = sys.modules["torch"]
        if device is None or stream == self.current_stream(device):
            return self.read(torch.empty(shape, dtype=self._dtype(dtype), device="cpu" if device is None else device))
        with torch.cuda.stream(self._stream(stream, device)):  # the allocator reuses memory in stream order
            return self.read(torch.empty(shape, dtype=self._dtype(dtype), device=device))

    @staticmethod
    def _stream(handle: int, device: int) -> Any:
        cuda = sys.modules["torch"].cuda
        return cuda.default_stream(device) if handle == LEGACY_STREAM else cuda.ExternalStream(handle, device)

    @staticmethod
    @memoize(64)
    def _dtype(dtype: DType) -> Any:
        return getattr(sys.modules["torch"], dtype.name)

    def result(self, view: View) -> Any:
        return view.owner

    def export(self, view: View) -> Any:
        return sys.modules["torch"].from_dlpack(dlpack.make_capsule(view, versioned=False))


class _Cupy(Library):
    """Reads attributes, because CuPy's __dlpack__ has no FP8."""

    def read(self, array: Any) -> View:
        return View(array.data.ptr, array.shape, array.strides, array.dtype, array.device.id, False, array)

    def fingerprint(self, array: Any) -> Hashable:
        return array.data.ptr, array.shape, array.strides, array.dtype

    def current_stream(self, device: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def empty(self, shape: Shape, dtype: DType, device: int | None, stream: int) -> View:
        assert device is not None
        cupy = sys.modules["cupy"]
        elsewhere = stream != self.current_stream(device)
        with cupy.cuda.Device(device), self._stream(stream) if elsewhere else nullcontext():
            return self.read(cupy.empty(shape, dtype))

    @staticmethod
    def _stream(handle: int) -> Any:
        cuda = sys.modules["cupy"].cuda
        if handle == LEGACY_STREAM:
            return cuda.Stream.null
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14, which deprecates ExternalStream
            return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
        return cuda.ExternalStream(handle)

    def result(self, view: View) -> Any:
        return view.owner

    def export(self, view: View) -> Any:
        return sys.modules["cupy"].from_dlpack(dlpack.Export(view))


class _Jax(Library):
    """JAX keeps its streams to itself, so calls wait before and after."""

    def check_type(self, name: str, kind: type) -> None:
        if issubclass(kind, sys.modules["jax"].core.Tracer):
            raise TypeError(f"{name} must be a concrete array, got a {kind.__name__}; call nvfp4 outside jit and vmap")

    def read(self, array: Any) -> View:
        return dlpack.read_capsule(array.block_until_ready().__dlpack__()).frozen()

    def result(self, view: View) -> Any:
        # Its CPU backend copies memory that is not aligned as it likes, which does no harm here.
        return sys.modules["jax"].dlpack.from_dlpack(dlpack.Export(view))


NUMPY, OWN, TORCH, JAX, DLPACK = _Numpy(), _Own(), _Torch(), _Jax(), Library()
_FRAMEWORKS = (("torch", "Tensor", TORCH), ("cupy", "ndarray", _Cupy()), ("jax", "Array", JAX))
_library_of_type: dict[type, Library] = {}

# GPU arrays that their owners may be writing or may drop, x's first.
Sources = list[tuple[Library, Any]]


def library_of(name: str, array: Any) -> Library:
    library = _library_of_type.get(type(array))
    if library is not None:
        return library
    if isinstance(array, np.ndarray | np.generic):
        library = NUMPY
    elif isinstance(array, DeviceArray):
        library = OWN
    for module, class_name, framework in _FRAMEWORKS:
        if isinstance(array, getattr(sys.modules.get(module), class_name, ())):
            library = framework
    if library is not None:
        library.check_type(name, type(array))
        _library_of_type[type(array)] = library
        return library
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return DLPACK
    raise TypeError(f"{name} must be a numpy array or support DLPack, got {type(array).__name__}")


def read_out(out: Any, sources: Sources) -> View:
    library = library_of("out", out)
    if library is JAX:
        raise TypeError("out cannot be a JAX array, which is immutable; use the returned array")
    view = library.read(out)
    if view.readonly:
        raise ValueError("out must be writable, got an array that is read-only or requires grad")
    sources.append((library, out))
    return view


def fingerprint(operand: Any) -> Hashable:
    """An array's. For a kind that has not been read yet, or is no array at all, it is UNKNOWN."""
    return _library_of_type.get(type(operand), DLPACK).fingerprint(operand)


def to_device(array: Any, /, device: str = "cuda") -> DeviceArray:
    """Copies any array to a GPU, and returns when the copy is finished."""
    source = library_of("array", array).read(array)
    require_dtype("array", source.dtype, dlpack.EXPORTABLE)
    ordinal = parse_device(device)
    if ordinal is None:
        raise ValueError(f'device must be "cuda" or "cuda:N", got {device!r}')
    return DeviceArray(copy_to(source, ordinal))
