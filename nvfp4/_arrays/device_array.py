"""The GPU array for programs without a framework."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _driver
from .._core.formats import BFLOAT16, DType, NDArray, Shape, any_dtype, require_dtype
from .._core.view import View, device_name
from .._runtime.transfer import allocate, copy_to, download
from . import dlpack
from .copying import copy_array, parse_gpu, read_source
from .libraries import library_of


class DeviceArray:
    """An array in GPU memory. `to_device` or `empty` makes one, `numpy` reads it, and DLPack exports it."""

    __module__ = "nvfp4"
    __slots__ = ("__weakref__", "_view")

    def __init__(self, view: View, /) -> None:
        if not isinstance(view, View):
            raise TypeError("a DeviceArray is made by nvfp4.to_device(array) or nvfp4.empty(shape, dtype)")
        self._view = view

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def device(self) -> str:
        return device_name(self._view.device)

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    def numpy(self) -> NDArray:
        """Waits for the GPU's work on every stream, and returns a copy on the host."""
        return download(self._view)

    def __getitem__(self, key: Any) -> "DeviceArray":
        """Returns a view, by numpy's basic indexing."""
        return DeviceArray(self._view[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        """Copies `value` into `self[key]` on the legacy stream, and returns when the copy is complete.

        Python numbers and lists are converted to this array's dtype, and values on the host are broadcast.
        """
        out = self[key]
        if type(value) in (bool, int, float, list, tuple):
            if out.dtype.kind in "biu" and np.asarray(value).dtype.kind == "f":
                raise TypeError(f"an array of {out.dtype} cannot be given {value!r}")
            value = np.asarray(value, out.dtype)
        source = library_of("the value", value).read(value)
        to_device(source.broadcast_to("the value", out.shape).as_numpy() if source.device is None else value, out=out)

    def reshape(self, *shape: Any) -> "DeviceArray":
        """Returns a view with another shape, by numpy's rules. A shape that would need a copy is an error."""
        return DeviceArray(self._view.reshape(shape[0] if len(shape) == 1 else shape))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Describes the array without waiting for the GPU. It tells the consumer to wait for the legacy stream."""
        view = self._view
        if view.dtype != BFLOAT16 and view.dtype.isbuiltin != 1:
            raise AttributeError(f"__cuda_array_interface__ has no type for {view.dtype}; use DLPack")
        return {
            "version": 3,
            "data": (view.pointer if view.nbytes else 0, view.readonly),
            "shape": view.shape,
            "strides": None if view.layout.is_contiguous() else view.strides,
            "typestr": view.dtype.str,
            "stream": _driver.LEGACY_STREAM,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        raise TypeError("a DeviceArray is not copied to the host unasked; call its .numpy()")

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the array. Unless `stream` is -1 it first waits for the GPU, where anything may be writing it."""
        ordinal = self._view.device
        assert ordinal is not None
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"a DeviceArray on {self.device} cannot be exported to DLPack device {dl_device}")
        if stream != dlpack.NO_ORDERING:
            _driver.get_device(ordinal).synchronize()
        view = copy_to(self._view, ordinal) if copy else self._view
        return dlpack.Export(view, copied=bool(copy)).__dlpack__(max_version=max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.capsule_device(self._view)

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes copies and pickles hold the array's values, and not its address."""
        return to_device, (self.numpy(), self.device), {"readonly": self._view.readonly}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["readonly"]:  # a layer's own bias stays read-only, so that it still needs no ordering
            self._view = self._view.frozen()

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


def empty(shape: int | Iterable[int], dtype: Any, device: str = "cuda") -> DeviceArray:
    """Returns a new GPU array whose values are not initialised."""
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape cannot have a negative size, got {sizes}")
    resolved = any_dtype(dtype)
    require_dtype("the array", resolved, dlpack.EXPORTABLE)
    return DeviceArray(allocate(sizes, resolved, parse_gpu(device)))


def to_device(array: Any, /, device: str = "cuda", *, out: Any = None, stream: Any = None) -> Any:
    """Copies any array to a GPU: into `out`, which must have its shape and dtype, or else into a new `DeviceArray`.

    It returns when the copy is complete. With `stream`, it only enqueues the copy on that stream.
    """
    source = read_source(array)
    if out is None and stream is None:
        return DeviceArray(copy_to(source, parse_gpu(device)))
    if out is None:
        out = empty(source.shape, source.dtype, device)
    copy_array(out, array, source, device, stream)
    return out


to_device.__module__ = "nvfp4"  # pickles of a DeviceArray refer to it as nvfp4.to_device
