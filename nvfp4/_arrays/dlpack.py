"""Reads and writes DLPack capsules."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from .._core.formats import BFLOAT16, E4M3, UINT8, DType, Shape
from .._core.view import View, contiguous_strides

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLPack's device types
NO_ORDERING = -1  # passed as `stream`, it tells the producer not to synchronise

_READ_ONLY, _COPIED, _PADDED = 1, 2, 4  # flags of a versioned capsule
_FP4 = 17  # DLPack's type code for e2m1
_TYPE_CODES: dict[DType, int] = {
    **{np.dtype(f"i{size}"): 0 for size in (1, 2, 4, 8)},
    **{np.dtype(f"u{size}"): 1 for size in (1, 2, 4, 8)},
    **{np.dtype(f"f{size}"): 2 for size in (2, 4, 8)},
    BFLOAT16: 4,
    np.dtype(bool): 6,
    E4M3: 10,
    np.dtype(ml_dtypes.float8_e4m3fnuz): 11,
    np.dtype(ml_dtypes.float8_e5m2): 12,
}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _TYPE_CODES.items()} | {(_FP4, 4, 2): UINT8}
EXPORTABLE = tuple(_TYPE_CODES)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _open(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    """Returns a capsule's tensor, and its versioned header or None for a capsule from before DLPack 1.0."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), None
    if name != b"dltensor_versioned":
        raise TypeError(f"__dlpack__ must return an unused DLPack capsule, got one named {name!r}")
    header = _Versioned.from_address(_capsule_pointer(capsule, name))
    if header.major != 1:
        raise TypeError(f"only DLPack 1.x can be read, got version {header.major}.{header.minor}")
    return header.tensor, header


def request_capsule(array: Any, stream: int) -> Any:
    """Returns a DLPack capsule of `array`.

    If the array is on a GPU, its producer makes `stream` wait for the data. That is a handle as DLPack defines them, or
    NO_ORDERING.
    """
    device_type = int(array.__dlpack_device__()[0])
    if device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise ValueError(f"arrays must be on the CPU or a CUDA GPU, got DLPack device type {device_type}")
    ordering = {"stream": stream} if device_type in (CUDA, CUDA_MANAGED) else {}
    try:
        return array.__dlpack__(max_version=(1, 1), **ordering)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**ordering)


def read_capsule(capsule: Any) -> View:
    """Returns a view of a capsule's memory, with packed FP4 read as bytes.

    The view owns the capsule, so dropping the view ends the export.
    """
    tensor, header = _open(capsule)
    flags = header.flags if header else 0
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape, 1)
    kind = tensor.type_code, tensor.bits, tensor.lanes
    if kind == (_FP4, 4, 1):
        dtype = UINT8
        shape, strides = _fp4_as_bytes(shape, strides, padded=bool(flags & _PADDED))
    elif kind in _DTYPES:
        dtype = _DTYPES[kind]
    else:
        raise TypeError(f"cannot read an array whose DLPack type (code, bits, lanes) is {kind}")
    device = tensor.device_id if tensor.device_type in (CUDA, CUDA_MANAGED) else None
    strides = tuple(stride * dtype.itemsize for stride in strides)
    readonly = bool(flags & (_READ_ONLY | _COPIED))  # a write to a copy would be lost
    return View(tensor.data + tensor.byte_offset, shape, strides, dtype, device, readonly, capsule)


def exports_copies(array: Any) -> bool:
    """Returns whether each DLPack export of `array` is a fresh copy.

    Not every producer that copies sets the flag that says so. But two copies that are alive at once have different
    addresses.
    """
    first, second = (read_capsule(request_capsule(array, NO_ORDERING)) for _ in range(2))
    return first.nbytes > 0 and first.pointer != second.pointer


def _fp4_as_bytes(shape: Shape, strides: Shape, *, padded: bool) -> tuple[Shape, Shape]:
    """Converts a shape and strides that count FP4 values to ones that count bytes."""
    steps = [stride for size, stride in zip(shape[:-1], strides[:-1], strict=True) if size > 1]
    if padded or not shape or strides[-1] != 1 or any(count % 2 for count in (shape[-1], *steps)):
        raise ValueError(f"FP4 values must be packed two to a byte along rows, got shape {shape}, strides {strides}")
    return (*shape[:-1], shape[-1] // 2), (*(stride // 2 for stride in strides[:-1]), 1)


def make_capsule(view: View, *, versioned: bool, copied: bool = False) -> Any:
    """Returns a DLPack capsule of `view`, which keeps the view alive.

    numpy exports a dummy array of the same rank, and its capsule is then rewritten to describe `view`. That leaves the
    deleter to numpy. One written in Python could not run while an exception is being raised, or after the interpreter
    has shut down.
    """
    if view.dtype not in _TYPE_CODES:
        raise BufferError(f"DLPack has no type for {view.dtype}")
    rank = len(view.shape)
    # The dummy is never read. It must not be contiguous, or numpy might allocate no strides for us to overwrite.
    interface = {"version": 3, "data": (1, False), "typestr": "|u1", "shape": (2,) * rank, "strides": (0,) * rank}
    stand_in = np.asarray(SimpleNamespace(__array_interface__=interface, view=view))
    capsule = stand_in.__dlpack__(max_version=(1, 0)) if versioned else stand_in.__dlpack__()

    tensor, header = _open(capsule)
    tensor.data, tensor.byte_offset = view.pointer, 0
    tensor.device_type, tensor.device_id = capsule_device(view)
    tensor.type_code, tensor.bits = _TYPE_CODES[view.dtype], 8 * view.dtype.itemsize
    for axis in range(rank):
        tensor.shape[axis], tensor.strides[axis] = view.shape[axis], view.strides[axis] // view.dtype.itemsize
    if header:
        header.flags = (_READ_ONLY if view.readonly else 0) | (_COPIED if copied else 0)
    return capsule


def capsule_device(view: View) -> tuple[int, int]:
    return (CPU, 0) if view.device is None else (CUDA, view.device)


class Export:
    """Wraps a view for another library's `from_dlpack`. It does not synchronise with any stream."""

    def __init__(self, view: View, *, copied: bool = False) -> None:
        self._view, self._copied = view, copied

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: Any) -> Any:
        return make_capsule(self._view, versioned=max_version is not None and max_version[0] >= 1, copied=self._copied)

    def __dlpack_device__(self) -> tuple[int, int]:
        return capsule_device(self._view)
