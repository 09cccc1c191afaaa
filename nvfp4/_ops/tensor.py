"""The public tensors."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .. import _cpu
from .._arrays.libraries import FINGERPRINTERS, NUMPY, OWN, Sources, library_of, read_out
from .._arrays.library import Fingerprint, Library
from .._core.checks import check_out, refuse_overlap
from .._core.formats import FLOAT32, DType, Format, Shape, float_dtype
from .._core.packed import Packed, wrap_fp8, wrap_nvfp4
from .._core.view import View, device_name
from .._runtime import convert
from .._runtime.transfer import copy_packed, parse_device
from . import repeats
from .dispatch import Dispatch


class PackedTensor:
    """The base of `Tensor` and `FP8Tensor`, which differ only in that `Tensor` has block scales."""

    __slots__ = (
        "__weakref__",
        "_fingerprint",
        "_given",
        "_guards",
        "_is_constant",
        "_library",
        "_sources",
        "_unguarded",
    )

    _unguarded: Packed  # to use its addresses, go through `_packed`, which runs the guards first
    _guards: list[Callable[[], None]]  # each raises if the memory of one wrapped array has moved
    _fingerprint: Fingerprint
    _library: Library  # the array library that the codes came from, and that exports and results belong to
    _given: dict[str, Any]  # the arrays that the constructor was given, by name; empty for views and copies
    _sources: Sources  # the arrays whose libraries a GPU call must be ordered with
    _is_constant: bool  # whether nvfp4 owns the memory and nothing writes it, now or later

    def _wrap(self, check: Callable[..., Packed], global_scale: Any, **arrays: Any) -> None:
        """Initialises this tensor over the caller's arrays, without a copy.

        `check` is called with the views of `arrays` and then the global scale. It validates them and returns a
        `Packed`.
        """
        sources: Sources = []
        views = [read_held(name, array, sources) for name, array in arrays.items()]
        scale = read_global_scale(global_scale, views[0].device, sources)
        self._hold(check(*views, scale), sources[0][0], sources, is_constant=False)
        self._given = {**arrays, "global_scale": global_scale}
        guards = (library.guard(name, held) for name, (library, held) in zip(self._given, sources, strict=False))
        self._guards = [guard for guard in guards if guard]

    def _hold(self, packed: Packed, library: Library, sources: Sources, is_constant: bool) -> None:
        self._unguarded, self._library, self._sources = packed, library, sources
        self._is_constant, self._given, self._guards = is_constant, {}, []
        self._fingerprint = packed.addresses, (packed.layout, is_constant, library, *[each for each, _ in sources])

    @property
    def _packed(self) -> Packed:
        self._checked_fingerprint()
        return self._unguarded

    @property
    def _format(self) -> Format:
        return self._unguarded.format

    def _checked_fingerprint(self) -> Fingerprint:
        """Returns the fingerprint, or raises if wrapped memory has moved. Call it before using any address."""
        for guard in self._guards:
            guard()
        return self._fingerprint

    @property
    def shape(self) -> Shape:
        """The tensor's shape, counted in values and not in bytes."""
        return self._unguarded.shape

    @property
    def device(self) -> str:
        return device_name(self._unguarded.device)

    @property
    def nbytes(self) -> int:
        """The total size in bytes of the codes, any block scales and any array of global scales."""
        return sum(view.nbytes for view in self._unguarded.views)

    @property
    def codes(self) -> Any:
        return self._export("codes", self._unguarded.codes)

    @property
    def global_scale(self) -> Any:
        scale = self._unguarded.global_scale
        return self._export("global_scale", scale) if isinstance(scale, View) else scale

    def _export(self, name: str, view: View) -> Any:
        if self._given:
            return self._given[name]
        self._checked_fingerprint()
        return self._library.alias(view) if self._guards else self._library.export(view)

    def to(self, device: str) -> Self:
        """Returns an immutable tensor on "cpu", "cuda" or "cuda:N".

        Any copy is complete on return. A tensor that wraps the caller's memory is always copied.
        """
        ordinal = parse_device(device)
        if self._is_constant and ordinal == self._packed.device:
            return self
        return owning(copy_packed(self._packed, ordinal))

    def dequantize(self, *, dtype: Any = None, out: Any = None, stream: Any = None) -> Any:
        """Returns `code * (scale * global_scale)`, computed in float32.

        The result is rounded to the dtype of `out`, or else to `dtype`, which is float32 by default.
        """
        wanted = FLOAT32 if dtype is None else float_dtype(dtype)
        if out is None:
            return self._make_dense(wanted, stream)
        packed, sources = self._packed, list(self._sources)
        target = read_out(out, sources)
        check_out(target.layout, self.shape, packed.device)
        refuse_overlap(target, packed.views)
        Dispatch(packed.device, sources, stream).run(_cpu.dequantize, convert.dequantize, packed, target)
        return out

    def _make_dense(self, dtype: DType, stream: Any) -> Any:
        """Dequantises into a new array, by way of `repeats` if a tensor of this kind has done so before."""
        addresses, kind = self._checked_fingerprint()
        packed = self._unguarded
        key = "dequantize", kind, stream is None, dtype
        if (result := repeats.make_again(key, stream, [addresses])) is not None:
            return result
        dispatch = Dispatch(packed.device, self._sources, stream)
        target = dispatch.empty(self._library, self.shape, dtype)
        if dispatch.run(_cpu.dequantize, convert.dequantize, packed, target) and target.nbytes:
            repeats.remember(key, dispatch.repeat(convert.prepare_dequantize(packed, target), target, self._library))
        return self._library.result(target)

    def __getitem__(self, key: Any) -> Self:
        """Returns a view, by numpy's basic indexing with step 1. Columns must be cut at multiples of 16."""
        view = tensor_of(self._packed[key], self._library, self._sources, is_constant=self._is_constant)
        view._guards = self._guards
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        # The default pickling would store raw addresses, so this stores a host copy of the values.
        host = self.to("cpu")
        scales, layout = (host.scales, host.scale_layout) if isinstance(host, Tensor) else (None, "rows")
        return rebuild, (host.codes, scales, host.global_scale, layout, self.device)


class Tensor(PackedTensor):
    """NVFP4 values: `e2m1(code) * e4m3(scale) * global_scale`. Wraps the given arrays without a copy.

    codes: `[..., K/2]` bytes, with the even column in the low nibble.
    scales: `[..., K/16]` as uint8 or e4m3; or with `scale_layout="blocked"`, each matrix's padded 128×4 buffer.
    global_scale: a number, or a float32 array that broadcasts to `shape[:-1]`.
    """

    __module__ = "nvfp4"
    __slots__ = ()

    def __init__(self, codes: Any, scales: Any, global_scale: Any = 1.0, *, scale_layout: str = "rows") -> None:
        self._wrap(functools.partial(wrap_nvfp4, scale_layout=scale_layout), global_scale, codes=codes, scales=scales)

    @property
    def scale_layout(self) -> str:
        return "blocked" if self._unguarded.blocked else "rows"

    @property
    def scales(self) -> Any:
        assert self._unguarded.scales is not None
        return self._export("scales", self._unguarded.scales)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, device={self.device!r}, scale_layout={self.scale_layout!r})"


class FP8Tensor(PackedTensor):
    """FP8 weights: `e4m3(code) * global_scale`. Wraps the given arrays without a copy.

    codes: `[..., K]` as e4m3 or uint8, with K a multiple of 16.
    global_scale: a number, or a float32 array that broadcasts to `shape[:-1]`.
    """

    __module__ = "nvfp4"
    __slots__ = ()

    def __init__(self, codes: Any, global_scale: Any = 1.0) -> None:
        self._wrap(wrap_fp8, global_scale, codes=codes)

    def __repr__(self) -> str:
        return f"FP8Tensor(shape={self.shape}, device={self.device!r})"


FINGERPRINTERS[Tensor] = FINGERPRINTERS[FP8Tensor] = PackedTensor._checked_fingerprint


def tensor_of(packed: Packed, library: Library, sources: Sources, *, is_constant: bool = False) -> Any:
    """Returns a `Tensor` or an `FP8Tensor`, according to the format, over views that are already checked."""
    tensor = object.__new__(Tensor if packed.format.has_scales else FP8Tensor)
    tensor._hold(packed, library, sources, is_constant)
    return tensor


def owning(packed: Packed) -> Any:
    """Returns a constant tensor over memory that nvfp4 allocated and that nothing will write again."""
    return tensor_of(packed, NUMPY if packed.device is None else OWN, [], is_constant=True)


def from_arrays(codes: Any, scales: Any, global_scale: Any, scale_layout: str = "rows") -> PackedTensor:
    if scales is None:
        return FP8Tensor(codes, global_scale)
    return Tensor(codes, scales, global_scale, scale_layout=scale_layout)


def require_weights(name: str, given: Any, hint: str = "") -> None:
    if not isinstance(given, PackedTensor):
        raise TypeError(f"{name} must be an nvfp4.Tensor or FP8Tensor, got {type(given).__name__}{hint}")


def rebuild(codes: Any, scales: Any, global_scale: Any, scale_layout: str, device: str) -> PackedTensor:
    return from_arrays(codes, scales, global_scale, scale_layout).to(device)


# Stored pickles refer to `rebuild` by this name, which nvfp4/_tensor.py provides.
rebuild.__module__, rebuild.__qualname__ = "nvfp4._tensor", "_rebuild"


def read_held(name: str, array: Any, sources: Sources) -> View:
    """Returns a view of an array that will be kept for longer than one call, and adds the array to `sources`."""
    library = library_of(name, array)
    held = library.hold(array)
    sources.append((library, held))
    return library.read(held)


def read_global_scale(scale: Any, device: int | None, sources: Sources) -> View | float:
    """Returns a view of a global scale that is an array, or else the number rounded to float32."""
    # Checkpoint readers return a scalar as a 0-d numpy array, so accept one even for a tensor on a GPU.
    if isinstance(scale, np.ndarray) and scale.ndim == 0 and scale.dtype == FLOAT32 and device is not None:
        scale = scale[()]
    if not isinstance(scale, numbers.Real):
        return read_held("global_scale", scale, sources)
    if not abs(float(scale)) <= float(np.finfo(np.float32).max):
        raise ValueError(f"global_scale must be finite in float32, got {scale}")
    return float(np.float32(float(scale)))
