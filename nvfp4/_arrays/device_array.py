"""The GPU array for programs without a framework."""

from typing import Any

from .. import _driver
from .._core.formats import DType, NDArray, Shape
from .._core.view import View, device_name
from .._runtime.transfer import copy_to
from . import dlpack


class DeviceArray:
    """An array in GPU memory. `to_device` makes one, `numpy` reads it, and DLPack exports it."""

    __module__ = "nvfp4"
    __slots__ = ("__weakref__", "_view")

    def __init__(self, view: View, /) -> None:
        if not isinstance(view, View):
            raise TypeError("a DeviceArray is made by nvfp4.to_device(array)")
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
        return copy_to(self._view, None).as_numpy()

    def __getitem__(self, key: Any) -> "DeviceArray":
        """A view, by numpy's basic indexing."""
        return DeviceArray(self._view[key])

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
        """Waits for the GPU unless `stream` is -1, because any stream or graph may be writing this."""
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
        """Copies and pickles hold the values."""
        from .libraries import to_device  # which imports this module

        return to_device, (self.numpy(), self.device), {"readonly": self._view.readonly}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["readonly"]:  # a layer's own bias, which needs no ordering
            self._view = self._view.frozen()

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"
