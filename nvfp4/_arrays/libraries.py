"""Adapters for numpy, DeviceArray, CuPy and JAX, and the lookup from an array to its library.

No framework is imported here, and nor is DeviceArray, which imports this module. Each is found in sys.modules.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._core.formats import DType, Shape
from .._core.view import WIDEST_LOAD, View
from .._driver import LEGACY_STREAM
from . import dlpack
from .library import ABSENT, UNKNOWN, Fingerprint, Library
from .torch_tensors import Torch


class _Numpy(Library):
    def read(self, array: Any) -> View:
        return View.of_numpy(np.asarray(array))


class _Own(Library):
    def read(self, array: Any) -> View:
        return array._view

    def fingerprint(self, array: Any) -> Fingerprint:
        view = array._view
        return (view.pointer,), (view.layout, view.readonly)

    def current_stream(self, device: int) -> int:
        return LEGACY_STREAM


class _Cupy(Library):
    """CuPy's arrays, which are read through their attributes because their __dlpack__ does not support FP8."""

    def read(self, array: Any) -> View:
        return View(array.data.ptr, array.shape, array.strides, array.dtype, array.device.id, False, array)

    def fingerprint(self, array: Any) -> Fingerprint:
        data = array.data
        return (data.ptr,), (data.ptr % WIDEST_LOAD, data.device_id, array.shape, array.strides, array.dtype)

    def current_stream(self, device: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(device).ptr or LEGACY_STREAM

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
    """JAX's arrays. JAX does not expose its streams, so the host waits both before and after each call."""

    def check_type(self, name: str, kind: type) -> None:
        if issubclass(kind, sys.modules["jax"].core.Tracer):
            raise TypeError(f"{name} must be a concrete array, got a {kind.__name__}; call nvfp4 outside jit and vmap")

    def read(self, array: Any) -> View:
        return dlpack.read_capsule(array.block_until_ready().__dlpack__()).frozen()

    def result(self, view: View) -> Any:
        # JAX's CPU backend copies memory that lacks the alignment it wants, which does no harm here.
        return sys.modules["jax"].dlpack.from_dlpack(dlpack.Export(view))


NUMPY, OWN, TORCH, JAX, DLPACK = _Numpy(), _Own(), Torch(), _Jax(), Library()
_CLASSES = (
    ("nvfp4", "DeviceArray", OWN),
    ("torch", "Tensor", TORCH),
    ("cupy", "ndarray", _Cupy()),
    ("jax", "Array", JAX),
)
_library_of_type: dict[type, Library] = {}
# This maps each class of operand that has been seen to the function that takes its fingerprint.
FINGERPRINTERS: dict[type, Callable[[Any], Fingerprint]] = {}

# The arrays that a call must be ordered with, because their owners may be writing them or may free them. Each comes
# with its library, and those of x come first.
Sources = list[tuple[Library, Any]]


def library_of(name: str, array: Any) -> Library:
    """Returns the library that `array` belongs to. If there is none, the TypeError calls the array `name`."""
    library = _library_of_type.get(type(array))
    if library is not None:
        return library
    if isinstance(array, np.ndarray | np.generic):
        library = NUMPY
    for module, class_name, owner in _CLASSES:
        if isinstance(array, getattr(sys.modules.get(module), class_name, ())):
            library = owner
    if library is not None:
        library.check_type(name, type(array))
        _library_of_type[type(array)] = library
        FINGERPRINTERS[type(array)] = library.fingerprint
        return library
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return DLPACK
    raise TypeError(f"{name} must be a numpy array or support DLPack, got {type(array).__name__}")


def read_out(out: Any, sources: Sources) -> View:
    """Returns a view of `out`, after checking that it can be written in place, and adds it to `sources`."""
    library = library_of("out", out)
    if library is JAX:
        raise TypeError("out cannot be a JAX array, which is immutable; use the returned array")
    view = library.read(out)
    if view.readonly:
        raise ValueError("out must be writable, got an array that is read-only or requires grad")
    if library is DLPACK and dlpack.exports_copies(out):
        raise ValueError("out must be written in place, got an array whose every DLPack export is a fresh copy")
    sources.append((library, out))
    return view


def _unknown(_: Any) -> Fingerprint:
    return UNKNOWN


def fingerprints(operands: Iterable[Any]) -> list[Fingerprint]:
    """Returns each operand's fingerprint: ABSENT for None, and UNKNOWN if its class is new or is not an array's."""
    return [ABSENT if each is None else FINGERPRINTERS.get(type(each), _unknown)(each) for each in operands]
