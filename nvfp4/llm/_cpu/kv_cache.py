"""Reads and writes one attention layer's keys and values in a sequence's pages."""

import math
from collections.abc import Iterator

import numpy as np

from ..._core.formats import FLOAT32, NDArray
from .._cache.layout import CacheLayout
from .._program import Attention


class KvCache:
    """The axes of its arrays are [keys or values, KV head, position, column]."""

    def __init__(self, op: Attention, layout: CacheLayout, pages: list[NDArray]) -> None:
        self._pages, self._offset = layout.pages_of(op.cache, pages), layout.places[op.cache].offset
        self._page_tokens, self._shape = layout.page_tokens, (2, op.kv_heads, layout.page_tokens, op.head_size)

    def write(self, start: int, new: NDArray) -> None:
        for page, in_page, in_range in self._pieces(start, start + new.shape[2]):
            self._values(page)[:, :, in_page] = new[:, :, in_range]

    def read(self, start: int, stop: int) -> NDArray:
        return np.concatenate([self._values(page)[:, :, in_page] for page, in_page, _ in self._pieces(start, stop)], 2)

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
        return np.frombuffer(page.data, FLOAT32, math.prod(self._shape), self._offset).reshape(self._shape)
