"""A model's NVFP4 weights on a GPU. All matrices of one shape are in one stack.

Then a few tensor maps reach them all, and can be a kernel's parameters. A map in global memory would need a fence that
takes longer than a small layer.
"""

import collections
import math
from collections.abc import Iterator

from ... import _driver
from ..._core.formats import BLOCK_COLUMNS, UINT8, Shape, ceil_div
from ..._core.packed import Packed
from ..._core.view import WIDEST_LOAD, View, contiguous_strides
from ..._plan.launch import TensorMap
from ..._runtime.cubins import chip_of
from ..._runtime.transfer import allocate, copy_into, copy_to
from .._weights import Weight
from .phases import TILE_COLUMNS
from .resident_params import BAND_ROWS, BOX_TILES

_TILE_BYTES = TILE_COLUMNS // 2


def row_pitches(columns: int) -> tuple[int, int]:
    """Of codes, which suit the widest loads, and of scales, which suit a tensor map."""
    return WIDEST_LOAD * ceil_div(columns // 2, WIDEST_LOAD), 16 * ceil_div(columns // BLOCK_COLUMNS, 16)


class Stacks:
    def __init__(self, weights: list[Weight], device: _driver.Device) -> None:
        self._device, counts = device, collections.Counter[Shape]()
        self.first_matrix: dict[Weight, int] = {}
        for w in weights:
            self.first_matrix[w] = counts[w.shape[-2:]]
            counts[w.shape[-2:]] += math.prod(w.shape[:-2])
        self._stacks = {shape: self._allocate(count, *shape) for shape, count in counts.items()}

    def _allocate(self, count: int, rows: int, columns: int) -> tuple[View, View]:
        def view(length: int, pitch: int, spare: int = 0) -> View:
            memory = allocate((count * rows * pitch + spare,), UINT8, self._device.ordinal)
            return memory.restride((count, rows, length), contiguous_strides((count, rows, pitch), 1))

        # A row's last tile of codes may reach into the next row, or past the last. Its scales there are zeros.
        codes, scales = row_pitches(columns)
        return view(columns // 2, codes, spare=-codes % _TILE_BYTES), view(columns // BLOCK_COLUMNS, scales)

    def upload(self, weight: Weight) -> Packed:
        w, first = weight.read()._packed, self.first_matrix[weight]
        place = slice(first, first + w.shape[0]) if len(w.shape) == 3 else first
        codes, scales = (view[place] for view in self._stacks[w.shape[-2:]])
        copy_into(codes, w.codes)
        copy_into(scales, w.scales)
        scale = w.global_scale
        scale = copy_to(scale.unbroadcast(), self._device.ordinal) if isinstance(scale, View) else scale
        return Packed(codes, scales, scale, blocked=False)

    def number_of(self, weight: Weight) -> int:
        """Of its stack."""
        return list(self._stacks).index(weight.shape[-2:])

    def tensor_maps(self) -> Iterator[bytes]:
        """Of each stack's codes, and of its scales."""
        for codes, scales in self._stacks.values():
            tiles = ceil_div(codes.shape[-1], _TILE_BYTES)
            yield self._map(codes, min(codes.shape[-1], _TILE_BYTES), tiles, (_TILE_BYTES, BAND_ROWS, BOX_TILES, 1))
            yield self._map(scales, scales.shape[-1], 1, (BOX_TILES * TILE_COLUMNS // BLOCK_COLUMNS, BAND_ROWS, 1, 1))

    def _map(self, view: View, length: int, tiles: int, box: Shape) -> bytes:
        shape, strides = (length, view.shape[1], tiles, view.shape[0]), (view.strides[1], _TILE_BYTES, view.strides[0])
        tiling = TensorMap.of(shape, strides, box, chip_of(self._device))
        return _driver.encode_tensor_map(self._device, view.pointer, *tiling)
