"""A table with rows for hashes of the last few tokens. It is too large for a GPU, and maybe for the host's memory.

So it stays in its files, which are mapped, and the operating system keeps as much of it in memory as there is room for.
"""

import mmap
import os
import resource
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._core.formats import FLOAT32, UINT8, DType, NDArray
from .._core.sizes import runs

_PIECE_ROWS = 2048  # One thread reads this many rows at a time.
_READERS = 8


class TablePart(NamedTuple):
    """Consecutive rows of a table, which start at this byte of a file. Their values are multiplied by `scale`."""

    path: Path
    start: int
    rows: int
    scale: float = 1


class NgramHash(NamedTuple):
    """An n-gram's hash is the XOR of its ids, each times the multiplier for its age, in 64 bits.

    The heads are in order of their n-grams' length: first all those of two ids, then of three, and so on. Each reads
    the row that is its offset, plus the hash modulo its size.
    """

    multipliers: NDArray
    sizes: NDArray
    offsets: NDArray
    eos: int  # This stands for any id before the start of the text, and for any that is at or before an earlier EOS.

    def rows(self, ngrams: NDArray) -> NDArray:
        """Returns each head's row, for n-grams whose ids start with the latest."""
        ids = ngrams.copy()
        ids[:, 1:][np.logical_or.accumulate(ids[:, 1:] == self.eos, axis=1)] = self.eos
        hashes = np.bitwise_xor.accumulate(ids * self.multipliers, axis=1)[:, 1:]
        return hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1) % self.sizes + self.offsets


class NgramTable:
    """`read` returns the values of the rows with these numbers."""

    def __init__(self, hash: NgramHash, read: Callable[[NDArray], NDArray]) -> None:
        self.hash, self._read, self.length = hash, read, len(hash.multipliers)

    def ngrams(self, ids: Sequence[int], start: int, stop: int) -> NDArray:
        """Returns the n-gram that ends at each of these positions of a text, with its latest id first."""
        earlier = self.length - 1
        own = np.array([*[self.hash.eos] * (earlier - start), *ids[max(start - earlier, 0) : stop]], np.int64)
        return own[np.add.outer(np.arange(stop - start), np.arange(earlier, -1, -1))]

    def look_up(self, ngrams: NDArray, out: NDArray) -> None:
        """Writes each n-gram's rows side by side in a row of `out`."""
        rows = self.hash.rows(ngrams)

        def read(piece: slice) -> None:
            out[piece] = self._read(rows[piece].ravel()).reshape(-1, out.shape[1])

        pieces = list(runs(len(rows), max(_PIECE_ROWS // rows.shape[1], 1)))
        if len(pieces) == 1:
            read(pieces[0])
        elif pieces:  # Most of the time goes to page faults, which threads can take at the same time.
            with ThreadPoolExecutor(min(os.cpu_count() or 1, _READERS)) as pool:
                list(pool.map(read, pieces))


class MappedRows:
    """Reads rows of `width` values from a table's parts. The constructor reads nothing."""

    def __init__(self, parts: list[TablePart], dtype: DType, width: int) -> None:
        self._dtype, self._row_bytes = dtype, width * dtype.itemsize
        maps = {path: _mapped(path) for path in {part.path for part in parts}}
        arrays = {path: np.frombuffer(each, UINT8) for path, each in maps.items()}
        # One view spans all the maps and the gaps between them, so that one call gathers rows from any files. Its
        # element i is the row that starts i bytes after the lowest map does.
        lowest = min(arrays.values(), key=lambda each: each.ctypes.data)
        span = max(each.ctypes.data + len(each) for each in arrays.values()) - lowest.ctypes.data
        self._view = as_strided(lowest[: self._row_bytes].view((np.void, self._row_bytes)), (span,), (1,))

        # These have an entry for each part.
        counts, self._maps = np.array([part.rows for part in parts]), [maps[part.path] for part in parts]
        self._ends = counts.cumsum()
        self._origins = np.array([part.start for part in parts]) - (self._ends - counts) * self._row_bytes
        self._map_starts = np.array([arrays[part.path].ctypes.data - lowest.ctypes.data for part in parts])
        scales = np.array([part.scale for part in parts], FLOAT32)
        self._scales = scales[:, None] if (scales != 1).any() else None
        self._blocks_read = _blocks_read()

    def __call__(self, rows: NDArray) -> NDArray:
        parts = self._ends.searchsorted(rows, side="right")
        starts = self._origins[parts] + rows * self._row_bytes
        before, self._blocks_read = self._blocks_read, _blocks_read()
        if self._blocks_read > before:  # The last rows came from the disk. Asking first lets it fetch these together.
            for part, start in zip(parts.tolist(), starts.tolist(), strict=True):
                in_page = start % mmap.PAGESIZE
                self._maps[part].madvise(mmap.MADV_WILLNEED, start - in_page, in_page + self._row_bytes)
        values = self._view[self._map_starts[parts] + starts].view(self._dtype).reshape(len(rows), -1)
        return values if self._scales is None else values.astype(FLOAT32) * self._scales[parts]


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)  # Otherwise each row would bring in hundreds of its neighbours.
    return mapped
