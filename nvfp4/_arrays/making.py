"""Makes and fills GPU arrays, for programs without a framework."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _driver
from .._core.checks import refuse_overlap, refuse_self_overlap
from .._core.formats import any_dtype, require_dtype
from .._core.view import View, device_name
from .._runtime.transfer import allocate, copy_into, copy_to, enqueue_copy, parse_device
from .device_array import DeviceArray
from .dlpack import EXPORTABLE
from .libraries import Sources, library_of, read_out
from .ordering import choose_stream, run_ordered


def empty(shape: int | Iterable[int], dtype: Any, device: str = "cuda") -> DeviceArray:
    """A GPU array whose values are not set."""
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape cannot have a negative size, got {sizes}")
    resolved = any_dtype(dtype)
    require_dtype("the array", resolved, EXPORTABLE)
    return DeviceArray(allocate(sizes, resolved, _parse_gpu(device)))


def to_device(array: Any, /, device: str = "cuda", *, out: Any = None, stream: Any = None) -> Any:
    """Copies any array to a GPU: into `out`, which has its shape and dtype, or else into a new `DeviceArray`.

    It returns when the copy is finished. With `stream`, it only puts the copy on that stream.
    """
    library = library_of("array", array)
    source = library.read(array)
    require_dtype("array", source.dtype, EXPORTABLE)
    if out is None and stream is None:
        return DeviceArray(copy_to(source, _parse_gpu(device)))
    if out is None:
        out = empty(source.shape, source.dtype, device)
    sources: Sources = [] if source.device is None else [(library, array)]
    target = read_out(out, sources)
    _check_target(target, source, device)
    assert target.device is not None
    if source.device not in (None, target.device):
        if stream is not None:
            raise ValueError(f"a copy on a stream must stay on one GPU, got cuda:{source.device} and {target.device}")
        source, sources = copy_to(source, None), sources[1:]
    if not target.is_same_as(source):
        refuse_overlap(target, [source])
    if stream is None and source.device is not None:
        copy_into(target, source)  # which waits for whatever may be writing the source
        return out
    handle, chooser = choose_stream(stream, sources, target.device)
    run_ordered(
        functools.partial(enqueue_copy, target, source), handle, chooser, sources, target.device, (target, source)
    )
    if stream is None:
        _driver.synchronize(_driver.get_device(target.device), handle)
    return out


to_device.__module__ = "nvfp4"  # as the pickles of a DeviceArray name it


def assign(out: DeviceArray, value: Any) -> None:
    """Python's numbers and lists take the dtype of `out`, and host values broadcast to its shape."""
    if type(value) in (bool, int, float, list, tuple):
        if out.dtype.kind in "biu" and np.asarray(value).dtype.kind == "f":
            raise TypeError(f"an array of {out.dtype} cannot be given {value!r}")
        value = np.asarray(value, out.dtype)
    source = library_of("the value", value).read(value)
    to_device(source.broadcast_to("the value", out.shape).as_numpy() if source.device is None else value, out=out)


def _parse_gpu(device: str) -> int:
    ordinal = parse_device(device)
    if ordinal is None:
        raise ValueError(f'device must be "cuda" or "cuda:N", got {device!r}')
    return ordinal


def _check_target(target: View, source: View, device: str) -> None:
    if target.device is None or (device != "cuda" and _parse_gpu(device) != target.device):
        raise ValueError(f"out must be on {device}, got an array on {device_name(target.device)}")
    require_dtype("an array copied into out", source.dtype, (target.dtype,))
    if source.shape != target.shape:
        raise ValueError(f"an array copied into out must have its shape, {target.shape}, got {source.shape}")
    refuse_self_overlap(target.layout)
