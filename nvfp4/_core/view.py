"""Views of strided memory, on the host or on a GPU."""

import functools
import math
import operator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from .formats import DType, NDArray, Shape

WIDEST_LOAD = 32  # bytes; no kernel cares about more alignment than this


def device_name(device: int | None) -> str:
    return "cpu" if device is None else f"cuda:{device}"


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything about an array except its address.

    Layouts are made by `intern_layout`, so that caches can compare them by identity.
    """

    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    device: int | None  # a GPU's ordinal, or None for the host
    misalignment: int  # the address, modulo WIDEST_LOAD

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """The offsets of the array's lowest byte and of one past its highest, from its first element."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.dtype.itemsize

    def is_contiguous(self, from_axis: int = 0) -> bool:
        packed = contiguous_strides(self.shape, self.dtype.itemsize)
        return 0 in self.shape or all(
            self.shape[i] == 1 or self.strides[i] == packed[i] for i in range(from_axis, len(self.shape))
        )


intern_layout = functools.lru_cache(maxsize=4096)(Layout)


def broadcast_strides(name: str, shape: Shape, strides: Shape, target: Shape) -> Shape:
    """Returns an array's strides when it is broadcast to `target`. If it cannot be, the error calls it `name`."""
    added = len(target) - len(shape)
    if added < 0 or any(size not in (1, wanted) for size, wanted in zip(shape, target[added:], strict=True)):
        raise ValueError(f"{name} must broadcast to shape {target}, got shape {shape}")
    return (0,) * added + tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def normalize_index(key: Any, shape: Shape) -> list[int | range | None]:
    """Expands a numpy basic index to an int or a range for each axis, and None for each new axis."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    named = [item for item in items if item is not None and item is not Ellipsis]
    unnamed = len(shape) - len(named)
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexError(f"the index {key!r} does not fit shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * unnamed

    sizes = iter(shape)
    index: list[int | range | None] = []
    for item in items:
        if item is None:
            index.append(None)
        elif isinstance(item, slice):
            index.append(range(next(sizes))[item])
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            size = next(sizes)
            if not -size <= item < size:
                raise IndexError(f"index {item} is out of range for an axis of length {size}")
            index.append(operator.index(item) % size)
        else:
            raise TypeError(f"views take integers, slices, None and ..., got {type(item).__name__}")
    return index


class View:
    """An array in memory: its address, its layout, and the `owner` that keeps the memory alive."""

    __slots__ = ("device", "layout", "owner", "pointer", "readonly")

    def __init__(
        self,
        pointer: int,
        shape: Shape,
        strides: Shape,
        dtype: DType,
        device: int | None,
        readonly: bool,
        owner: object,
    ) -> None:
        self.pointer, self.device = pointer, device
        self.layout = intern_layout(shape, strides, dtype, device, pointer % WIDEST_LOAD)
        self.readonly = readonly
        self.owner = owner

    def __reduce__(self) -> NoReturn:
        raise TypeError("a view is an address, which would mean nothing in a copy or a pickle")

    @staticmethod
    def of_numpy(array: NDArray) -> "View":
        return View(array.ctypes.data, array.shape, array.strides, array.dtype, None, not array.flags.writeable, array)

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def views(self) -> tuple["View"]:
        """This view alone. `Packed` has the same attribute, so that one loop can handle both."""
        return (self,)

    @property
    def addresses(self) -> tuple[int]:
        return (self.pointer,)

    def restride(self, shape: Shape, strides: Shape, offset: int = 0, dtype: DType | None = None) -> "View":
        """Returns a view of the same memory with another shape and strides, starting `offset` bytes further on."""
        dtype = self.dtype if dtype is None else dtype
        return View(self.pointer + offset, shape, strides, dtype, self.device, self.readonly, self.owner)

    def reshape(self, shape: Shape) -> "View":
        """Returns a view with another shape, by numpy's rules. Raises ValueError if that would need a copy."""
        reshaped = np.reshape(self._as_opaque_array(), shape, copy=False)
        return self.restride(reshaped.shape, reshaped.strides)

    def frozen(self) -> "View":
        """Returns a read-only view of the same memory."""
        return View(self.pointer, self.shape, self.strides, self.dtype, self.device, True, self.owner)

    def broadcast_to(self, name: str, shape: Shape) -> "View":
        return self.restride(shape, broadcast_strides(name, self.shape, self.strides, shape))

    def unbroadcast(self) -> "View":
        """Returns a view in which each broadcast axis, whose stride is 0, is cut to length 1."""
        shape = tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self.restride(shape, self.strides)

    def transpose(self, *axes: int) -> "View":
        """Returns a view with these axes in this order. An axis that is left out is taken at index 0."""
        return self.restride(tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes))

    def select(self, index: list[int | range | None]) -> "View":
        """Returns the view that an index from `normalize_index` selects. Axes past the index's end are kept whole."""
        shape, strides, offset, axis = [], [], 0, 0
        for item in index:
            if item is None:
                shape.append(1)
                strides.append(0)
                continue
            if isinstance(item, range):
                shape.append(len(item))
                strides.append(item.step * self.strides[axis])
            offset += (item.start if isinstance(item, range) else item) * self.strides[axis]
            axis += 1
        return self.restride((*shape, *self.shape[axis:]), (*strides, *self.strides[axis:]), offset)

    def __getitem__(self, key: Any) -> "View":
        return self.select(normalize_index(key, self.shape))

    def as_numpy(self) -> NDArray:
        """Returns this view, which must be of host memory, as a numpy array without a copy."""
        assert self.device is None
        return self._as_opaque_array().view(self.dtype)

    def is_same_as(self, other: object) -> bool:
        """Returns whether `other` is a view with every element at the same address, and with the same dtype."""
        if not isinstance(other, View):
            return False
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        alike = all(getattr(self, name) == getattr(other, name) for name in ("pointer", "device", "shape", "dtype"))
        return alike and all(size == 1 or ours == theirs for size, ours, theirs in steps)

    def shares_memory(self, other: "View") -> bool:
        """Returns whether the views have a byte in common, which two that only interleave do not.

        The test is exact and slow, so compare spans first where time matters.
        """
        return self.device == other.device and bool(np.shares_memory(self._as_opaque_array(), other._as_opaque_array()))

    def _as_opaque_array(self) -> NDArray:
        """Returns an ndarray of untyped items at the same addresses. If they are on a GPU, it must never be read."""
        interface = {
            "version": 3,
            "data": (self.pointer or WIDEST_LOAD, self.readonly),  # an empty array may have no address
            "shape": self.shape,
            "strides": self.strides,
            "typestr": (item := f"|V{self.dtype.itemsize}"),
            "descr": [("", item)],  # this is optional, but numpy 2.1.0 crashes without it
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))
