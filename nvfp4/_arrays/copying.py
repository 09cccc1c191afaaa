"""Copies an array of any library into a GPU array of any library."""

import functools
from typing import Any

from .. import _driver
from .._core.checks import refuse_overlap, refuse_self_overlap
from .._core.formats import require_dtype
from .._core.view import View, device_name
from .._runtime.transfer import copy_into, copy_to, enqueue_copy, parse_device
from .dlpack import EXPORTABLE
from .libraries import Sources, library_of, read_out
from .ordering import choose_stream, run_ordered


def read_source(array: Any) -> View:
    source = library_of("array", array).read(array)
    require_dtype("array", source.dtype, EXPORTABLE)
    return source


def copy_array(out: Any, array: Any, source: View, device: str, stream: Any) -> None:
    """Copies `array`, whose view is `source`, into `out`. With no `stream`, the copy is complete on return."""
    sources: Sources = [] if source.device is None else [(library_of("array", array), array)]
    target = read_out(out, sources)
    _check_target(target, source, device)
    assert target.device is not None
    if source.device not in (None, target.device):
        if stream is not None:
            raise ValueError(
                f"a copy on a stream must stay on one GPU, got cuda:{source.device} and cuda:{target.device}"
            )
        source, sources = copy_to(source, None), sources[1:]
    if not target.is_same_as(source):
        refuse_overlap(target, [source])
    if stream is None and source.device is not None:
        copy_into(target, source)  # this waits for whatever may be writing the source
        return
    handle, stream_owner = choose_stream(stream, sources, target.device)
    run_ordered(
        functools.partial(enqueue_copy, target, source), handle, stream_owner, sources, target.device, (target, source)
    )
    if stream is None:
        _driver.synchronize(_driver.get_device(target.device), handle)


def parse_gpu(device: str) -> int:
    ordinal = parse_device(device)
    if ordinal is None:
        raise ValueError(f'device must be "cuda" or "cuda:N", got {device!r}')
    return ordinal


def _check_target(target: View, source: View, device: str) -> None:
    if target.device is None or (device != "cuda" and parse_gpu(device) != target.device):
        raise ValueError(f"out must be on {device}, got an array on {device_name(target.device)}")
    require_dtype("an array copied into out", source.dtype, (target.dtype,))
    if source.shape != target.shape:
        raise ValueError(f"an array copied into out must have its shape, {target.shape}, got {source.shape}")
    refuse_self_overlap(target.layout)
