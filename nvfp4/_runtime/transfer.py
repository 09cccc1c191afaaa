"""Allocates memory as views, and copies between views on the host and on GPUs."""

import math
import re

import numpy as np

from .. import _driver
from .._core.formats import BLOCK_COLUMNS, UINT8, DType, Format, NDArray, Shape
from .._core.packed import Packed
from .._core.sizes import round_up, runs
from .._core.view import WIDEST_LOAD, View, contiguous_strides
from .copy import strided_copy

_PIECE_BYTES = 16 << 20
_SHORTEST_PADDED_ROW = 128  # in columns; a shorter row is not padded, since it would be mostly padding


def parse_device(name: str) -> int | None:
    """Returns a GPU's ordinal, or None for "cpu". A `torch.device` is accepted too, since it prints the same way."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))
    if not match:
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", got {name!r}')
    if match[0] == "cpu":
        return None
    return _driver.get_device(_driver.current_ordinal() if match[1] is None else int(match[1])).ordinal


def allocate(shape: Shape, dtype: DType, device: int | None) -> View:
    if device is None:
        return View.of_numpy(np.empty(shape, dtype))
    memory = _driver.Allocation(_driver.get_device(device), math.prod(shape) * dtype.itemsize)
    return View(memory.pointer, shape, contiguous_strides(shape, dtype.itemsize), dtype, device, False, memory)


def allocate_codes(shape: Shape, format: Format, device: int | None) -> View:
    return _allocate_rows(shape, format.code_bytes(shape[-1]), WIDEST_LOAD, device)


def allocate_scales(shape: Shape, device: int | None) -> View:
    """Allocates row-major block scales for a tensor of `shape`."""
    return _allocate_rows(shape, shape[-1] // BLOCK_COLUMNS, 16, device)


def _allocate_rows(shape: Shape, length: int, alignment: int, device: int | None) -> View:
    """Allocates `length` bytes for each row of a tensor of `shape`.

    On a GPU, rows that would be misaligned for wide loads are padded to a multiple of `alignment` bytes.
    """
    *leading, columns = shape
    ragged = device is not None and columns % 64 != 0 and columns >= _SHORTEST_PADDED_ROW and math.prod(leading) > 1
    return allocate((*leading, round_up(length, alignment) if ragged else length), UINT8, device)[..., :length]


def copy_to(source: View, device: int | None) -> View:
    """Returns a contiguous copy on `device`, which is complete on return."""
    target = allocate(source.shape, source.dtype, device)
    copy_into(target, source)
    return target


def upload(array: NDArray, device: int | None) -> View:
    return copy_to(View.of_numpy(array), device)


def download(source: View) -> NDArray:
    return copy_to(source, None).as_numpy()


def fill(target: View, word: int) -> None:
    """Fills a contiguous view on a GPU with a 32-bit word, and waits until that is done."""
    assert target.device is not None
    gpu = _driver.get_device(target.device)
    _driver.fill_words(gpu, target.pointer, word, target.nbytes // 4, _driver.LEGACY_STREAM)
    _driver.synchronize(gpu, _driver.LEGACY_STREAM)


def copy_into(target: View, source: View) -> None:
    """Copies `source` to `target`, wherever they are, and waits until that is done.

    If the source is on a GPU, it first waits for all work there, since any stream may be writing it.
    """
    assert (target.shape, target.dtype) == (source.shape, source.dtype)
    if target.nbytes == 0:
        return
    if source.device is None and target.device is None:
        target.as_numpy()[...] = source.as_numpy()
    elif source.device == target.device:
        assert source.device is not None
        gpu = _driver.get_device(source.device)
        gpu.synchronize()
        strided_copy(gpu, target, source)
        _driver.synchronize(gpu, _driver.LEGACY_STREAM)
    elif not source.layout.is_contiguous():
        copy_into(target, copy_to(source, source.device))
    elif not target.layout.is_contiguous():
        # This goes by way of a contiguous copy. It works in pieces, so that a large tensor does not need twice its
        # memory.
        piece_length = max(_PIECE_BYTES * target.shape[0] // target.nbytes, 1)
        for piece in runs(target.shape[0], piece_length):
            copy_into(target[piece], copy_to(source[piece], target.device))
    elif source.device is None:
        assert target.device is not None
        _driver.upload(_driver.get_device(target.device), target.pointer, source.pointer, source.nbytes)
    elif target.device is None:
        gpu = _driver.get_device(source.device)
        gpu.synchronize()
        _driver.download(gpu, target.pointer, source.pointer, source.nbytes)
    else:
        copy_into(target, copy_to(source, None))


def enqueue_copy(target: View, source: View, stream: int) -> None:
    """Enqueues a copy to a GPU, from the same GPU or from the host, and waits for no stream."""
    assert target.device is not None
    gpu = _driver.get_device(target.device)
    if target.nbytes == 0:
        return
    if source.device == target.device:
        strided_copy(gpu, target, source, stream)
    elif _driver.is_capturing(gpu, stream):
        raise ValueError("a copy from the host cannot be captured in a graph; make it before each replay")
    else:
        if not (source.layout.is_contiguous() and _driver.is_pinned(gpu, source.pointer)):
            # Take a private copy, since the caller may change the array at once, and it may be a mapped file.
            source = copy_to(source, None)
        if target.layout.is_contiguous():
            _driver.enqueue_upload(gpu, target.pointer, source.pointer, source.nbytes, stream, owner=source)
            return
        with _driver.scratch(gpu, source.nbytes, stream) as address:
            _driver.enqueue_upload(gpu, address, source.pointer, source.nbytes, stream, owner=source)
            staged = View(address, source.shape, source.strides, source.dtype, target.device, True, None)
            strided_copy(gpu, target, staged, stream)


def copy_packed(source: Packed, device: int | None) -> Packed:
    """Returns a read-only copy on `device`, which is complete on return."""
    codes = allocate_codes(source.shape, source.format, device)
    scales = None
    copy_into(codes, source.codes)
    if given := source.scales:
        scales = allocate(given.shape, UINT8, device) if source.blocked else allocate_scales(source.shape, device)
        copy_into(scales, given)
    scale = source.global_scale
    if isinstance(scale, View):
        scale = copy_to(scale.unbroadcast(), device).frozen()
    return Packed(codes.frozen(), scales and scales.frozen(), scale, source.blocked)
