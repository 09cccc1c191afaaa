"""The adapter for torch's tensors. torch is never imported here: the caller's copy is found in sys.modules."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .._core.formats import UINT8, DType, Shape, any_dtype
from .._core.view import WIDEST_LOAD, Layout, View, contiguous_strides
from .._driver import LEGACY_STREAM
from .._runtime.caches import memoize
from . import dlpack
from .library import Fingerprint, Library, Maker


class Torch(Library):
    """Reads tensors through their attributes, which is several times quicker than their __dlpack__."""

    def check_type(self, name: str, kind: Any) -> None:
        # Subclasses that override dispatch, such as DTensor and FakeTensor, give a null address.
        if kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            raise TypeError(f"{name} must be a torch tensor with memory of its own, got a {kind.__name__}")

    def read(self, array: Any) -> View:
        self._refuse_tracing()
        view = self._view(array)
        reach = view.layout.span[1]
        held = array.untyped_storage().nbytes()
        if reach and held < reach + array.storage_offset() * view.dtype.itemsize:
            raise ValueError(f"a tensor's storage must hold it, got one of shape {view.shape} over {held} bytes")
        return view

    def _view(self, array: Any) -> View:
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
        dtype = UINT8 if str(torch_dtype) == "torch.float4_e2m1fn_x2" else any_dtype(torch_dtype)
        return dtype, tuple(stride * dtype.itemsize for stride in strides)

    @functools.cached_property
    def _count_modes(self) -> Callable[[], int]:
        """A function that counts the active torch function modes, of which make_fx always pushes one.

        It is private to torch, but far quicker than asking make_fx whether it is tracing.
        """
        return getattr(sys.modules["torch"]._C, "_len_torch_function_stack", lambda: 1)

    def _refuse_tracing(self) -> None:
        proxies = sys.modules.get("torch.fx.experimental.proxy_tensor") if self._count_modes() else None
        if sys.modules["torch"]._C._is_tracing() or (proxies and proxies.get_proxy_mode()):
            raise TypeError("a trace would not record this call, which torch cannot see; use nvfp4.torch.Linear there")

    def fingerprint(self, array: Any) -> Fingerprint:
        # This finds make_fx. Under torch.jit.trace sizes are fresh tensors, so no call there looks like a repeat.
        if self._count_modes():
            self._refuse_tracing()
        address = array.data_ptr()
        return (address,), (
            address % WIDEST_LOAD,
            array.get_device(),
            array.shape,
            array.stride(),
            array.dtype,
            array.untyped_storage().nbytes(),
            array.storage_offset(),
            array.requires_grad,
            array.is_neg(),
        )

    def hold(self, array: Any) -> Any:
        return array.detach()

    def guard(self, name: str, held: Any) -> Callable[[], None]:
        storage = held.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()

        def check() -> None:
            if storage.data_ptr() != address or storage.nbytes() < size:
                raise ValueError(
                    f"the memory of {name} has moved or shrunk since this Tensor wrapped it, as share_memory_ and "
                    "resize_ make it do; wrap it again"
                )

        return check

    @functools.cached_property
    def _current_handle(self) -> Callable[[int], int]:
        """A function that returns a GPU's current stream.

        It is torch's private one if that exists, which is far quicker.
        """
        torch = sys.modules["torch"]
        return getattr(
            torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
        )

    def current_stream(self, device: int) -> int:
        return self._current_handle(device) or LEGACY_STREAM

    def is_permanent_stream(self, stream: int, device: int) -> bool:
        """Returns whether the stream is from torch's pool, whose streams are never destroyed.

        torch gives those ids of its own, while an external stream's id is its handle.
        """
        return bool(sys.modules["torch"].cuda.current_stream(device).stream_id != stream)

    def empty(self, shape: Shape, dtype: DType, device: int | None, stream: int) -> View:
        torch = sys.modules["torch"]
        if device is None or stream == self.current_stream(device):
            return self._view(torch.empty(shape, dtype=self._dtype(dtype), device="cpu" if device is None else device))
        with torch.cuda.stream(self._stream(stream, device)):  # the allocator reuses memory in stream order
            return self._view(torch.empty(shape, dtype=self._dtype(dtype), device=device))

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

    def maker(self, layout: Layout, is_current: bool) -> Maker:
        if not is_current:
            return super().maker(layout, is_current)
        torch = sys.modules["torch"]
        shape = layout.shape
        strides = contiguous_strides(layout.shape, 1)
        dtype = self._dtype(layout.dtype)
        device = torch.device("cuda", layout.device)

        def make(_: int) -> tuple[int, Any]:
            result = torch.empty_strided(shape, strides, dtype=dtype, device=device)  # torch.empty takes longer
            return result.data_ptr(), result

        return make

    def export(self, view: View) -> Any:
        return sys.modules["torch"].from_dlpack(dlpack.make_capsule(view, versioned=False))

    def alias(self, view: View) -> Any:
        if not isinstance(view.owner, sys.modules["torch"].Tensor):
            return self.export(view)
        storage = view.owner.untyped_storage()
        size = view.dtype.itemsize
        offset = (view.pointer - storage.data_ptr()) // size
        strides = [stride // size for stride in view.strides]
        return view.owner.new_empty(0, dtype=self._dtype(view.dtype)).set_(storage, offset, view.shape, strides)
