"""Reads and writes one attention layer's keys and values in a sequence's pages."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ..._core.formats import FLOAT32, INT8, NDArray
from .._cache.layout import CacheLayout
from .._cache.spec import PerPosition
from .._program import Attention


def position_bytes(spec: PerPosition) -> int:
    return spec.position_bytes if spec.dtype == INT8 else FLOAT32.itemsize * spec.values


@functools.cache
def key_rotation(head_size: int) -> NDArray:
    """Returns the matrix that keys and queries are multiplied by for an 8-bit cache, as in ptx/decoder/int8_cache.cuh.

    It spreads a key's few large columns out, and changes no score.
    """
    block = head_size & -head_size  # This is the largest power of two that divides the head's size.
    hadamard = np.ones((1, 1))
    while len(hadamard) < block:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    return np.kron(np.eye(head_size // block), hadamard / math.sqrt(block)).astype(FLOAT32)


class KvCache:
    """One layer's cache for one sequence. The axes of its arrays are [keys or values, KV head, position, column].

    A page has the layer's values as float32, or else as int8 codes followed by a float32 scale for each row of them.
    """

    def __init__(self, op: Attention, layout: CacheLayout, pages: list[NDArray]) -> None:
        self._pages, self._offset = layout.pages_of(op.cache, pages), layout.places[op.cache].offset
        self._page_tokens, self._shape = layout.page_tokens, (2, op.kv_heads, layout.page_tokens, op.head_size)
        self._is_quantised = op.cache.dtype == INT8

    def write(self, start: int, new: NDArray) -> None:
        if self._is_quantised:
            scales = np.abs(new).max(axis=-1, keepdims=True) / 127
            new = np.rint(np.nan_to_num(new / scales))  # A NaN or an infinity survives in its row's scale.
        for page, in_page, in_range in self._pieces(start, start + new.shape[2]):
            self._values(page)[:, :, in_page] = new[:, :, in_range]
            if self._is_quantised:
                self._scales(page)[:, :, in_page] = scales[:, :, in_range]

    def read(self, start: int, stop: int) -> NDArray:
        pieces = []
        for page, in_page, _ in self._pieces(start, stop):
            values = self._values(page)[:, :, in_page]
            pieces.append(values * self._scales(page)[:, :, in_page] if self._is_quantised else values)
        return np.concatenate(pieces, axis=2)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[NDArray, slice, slice]]:
        """Yields each page that these positions touch, with where they lie in it and among themselves."""
        size = self._page_tokens
        for span_start in range(start // size * size, stop, size):
            low, high = max(start, span_start), min(stop, span_start + size)
            yield (
                self._pages[span_start // size],
                slice(low - span_start, high - span_start),
                slice(low - start, high - start),
            )

    def _values(self, page: NDArray) -> NDArray:
        dtype = INT8 if self._is_quantised else FLOAT32
        return np.frombuffer(page.data, dtype, math.prod(self._shape), self._offset).reshape(self._shape)

    def _scales(self, page: NDArray) -> NDArray:
        shape, offset = (*self._shape[:-1], 1), self._offset + math.prod(self._shape)
        return np.frombuffer(page.data, FLOAT32, math.prod(shape), offset).reshape(shape)
