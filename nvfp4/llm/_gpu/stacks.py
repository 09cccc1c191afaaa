"""Stores a model's matrices on a GPU, with all those of one format and shape in one stack.

A few tensor maps then cover them all, and can be passed as a kernel's parameters. A tensor map in global memory would
need a fence that takes longer than a small layer.
"""

import collections
import itertools
import math
from collections.abc import Iterator

from ... import _driver
from ..._core.formats import BLOCK_COLUMNS, NVFP4, UINT8, Shape
from ..._core.packed import Packed
from ..._core.sizes import ceil_div, round_up
from ..._core.view import WIDEST_LOAD, View, contiguous_strides
from ..._plan.launch import TensorMap
from ..._runtime.cubins import chip_of
from ..._runtime.transfer import allocate, copy_into, copy_to, fill
from .._weights import Weight
from .resident_params import BOX_ROWS, BOX_TILES, TILE_ROW_BYTES

_SCALES_BOX = BOX_TILES * TILE_ROW_BYTES * 2 // BLOCK_COLUMNS


def row_bytes(w: Weight) -> tuple[int, int]:
    """Returns the bytes of codes in a row, and the bytes of block scales, which are 0 except in NVFP4."""
    scales = w.shape[-1] // BLOCK_COLUMNS if w.format is NVFP4 else 0
    return w.nbytes // math.prod(w.shape[:-1]) - scales, scales


def row_pitches(w: Weight) -> tuple[int, int]:
    """Returns the row strides, in bytes, of the codes and of the scales on the GPU.

    A row's last tile of NVFP4 codes may reach into the next row, since its scales there are zeros. Rows of other
    formats are padded with zeros to whole tiles.
    """
    codes, scales = row_bytes(w)
    unit = WIDEST_LOAD if w.format is NVFP4 else TILE_ROW_BYTES
    return round_up(codes, unit), round_up(scales, 16)


class Stack:
    def __init__(self, like: Weight, count: int, device: _driver.Device) -> None:
        self._device, self._shape = device, (count, like.shape[-2])
        (codes, scales), pitches = row_bytes(like), row_pitches(like)
        self._codes = self._allocate(codes, pitches[0], spare=-pitches[0] % TILE_ROW_BYTES)
        self._scales = self._allocate(scales, pitches[1]) if scales else None

    def _allocate(self, length: int, pitch: int, spare: int = 0) -> View:
        memory = allocate((math.prod(self._shape) * pitch + spare,), UINT8, self._device.ordinal)
        if pitch > length:
            fill(memory, 0)
        return memory.restride((*self._shape, length), contiguous_strides((*self._shape, pitch), 1))

    def upload(self, weight: Weight, first: int) -> Packed | View:
        """Copies a weight into the stack, starting at matrix number `first`, and returns its place there.

        The view of a dense matrix has its rows padded to a multiple of 16 values.
        """
        values = weight.read()
        place = slice(first, first + weight.shape[0]) if len(weight.shape) == 3 else first
        codes, scales = self._codes[place], self._scales and self._scales[place]
        if not weight.is_packed:
            copy_into(codes, View.of_numpy(values.view(UINT8)))
            shape = *weight.shape[:-1], round_up(weight.shape[-1], 16)
            strides = *codes.strides[:-1], values.itemsize
            return View(codes.pointer, shape, strides, values.dtype, codes.device, False, codes)
        w = values._packed
        copy_into(codes, w.codes)
        if scales:
            copy_into(scales, w.scales)
        scale = w.global_scale
        scale = copy_to(scale.unbroadcast(), self._device.ordinal) if isinstance(scale, View) else scale
        return Packed(codes, scales, scale, blocked=False)

    def tensor_maps(self) -> bytes:
        """Returns the encoded tensor map of the codes, followed by that of the scales, or by zeros if it has none."""
        length = self._codes.shape[-1]
        tiles, box = ceil_div(length, TILE_ROW_BYTES), (TILE_ROW_BYTES, BOX_ROWS, BOX_TILES, 1)
        codes = self._map(self._codes, min(length, TILE_ROW_BYTES), tiles, box)
        if not self._scales:
            return codes + bytes(len(codes))
        return codes + self._map(self._scales, self._scales.shape[-1], 1, (_SCALES_BOX, BOX_ROWS, 1, 1))

    def _map(self, view: View, length: int, tiles: int, box: Shape) -> bytes:
        shape = length, view.shape[1], tiles, view.shape[0]
        tiling = TensorMap.of(shape, (view.strides[1], TILE_ROW_BYTES, view.strides[0]), box, chip_of(self._device))
        return _driver.encode_tensor_map(self._device, view.pointer, *tiling.geometry)


def _by_format_and_shape(weights: list[Weight]) -> list[list[Weight]]:
    groups = collections.defaultdict[tuple[str, Shape], list[Weight]](list)
    for w in weights:
        groups[w.format.name, w.shape[-2:]].append(w)
    return list(groups.values())


def stack_sizes(weights: list[Weight]) -> Iterator[int]:
    """Yields an upper bound on the bytes of each allocation that `Stacks` makes for these matrices."""
    for members in _by_format_and_shape(weights):
        rows, (codes, scales) = sum(math.prod(w.shape[:-1]) for w in members), row_pitches(members[0])
        yield from (rows * codes + TILE_ROW_BYTES, rows * scales)


class Stacks:
    def __init__(self, weights: list[Weight], device: _driver.Device) -> None:
        # This gives each weight's stack, and the index of its first matrix in that stack.
        self.places: dict[Weight, tuple[Stack, int]] = {}
        for members in _by_format_and_shape(weights):
            *firsts, count = itertools.accumulate((math.prod(w.shape[:-2]) for w in members), initial=0)
            stack = Stack(members[0], count, device)
            self.places |= {w: (stack, first) for w, first in zip(members, firsts, strict=True)}

    def upload(self, weight: Weight) -> Packed | View:
        stack, first = self.places[weight]
        return stack.upload(weight, first)
