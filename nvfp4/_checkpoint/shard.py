"""Opens one file of a checkpoint, and gives its tensors as read-only memory maps."""

import math
import mmap
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._core.formats import UINT8, NDArray, Shape
from .headers import DTYPES, read_header


@dataclass(frozen=True)
class StoredTensor:
    shard: "Shard"
    name: str
    dtype: str  # This is the file's own name for the dtype, such as "BF16".
    shape: Shape
    offset: int
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_fp8(self) -> bool:
        """Returns whether the tensor is in any 8-bit float type. Such values mean nothing without a scale."""
        return self.dtype.startswith("F8_")

    def map(self) -> NDArray:
        """Returns the tensor as a read-only view of the memory-mapped file.

        A dtype that numpy lacks comes as the bytes of each row, or as flat bytes if rows end partway through a byte.
        """
        data = np.frombuffer(self.shard.map(), UINT8, self.nbytes, self.offset)
        if self.dtype in DTYPES:
            return data.view(DTYPES[self.dtype]).reshape(self.shape)
        rows = math.prod(self.shape[:-1])
        return data.reshape(*self.shape[:-1], -1) if rows and self.nbytes % rows == 0 else data

    def read(self, rows: range | None = None) -> NDArray:
        """Returns a copy of the tensor, or of some `rows` with all the leading axes flattened.

        Unlike `map`, this keeps none of the file mapped.
        """
        if self.dtype not in DTYPES:
            raise ValueError(f"{self.name} is {self.dtype}, which cannot be copied")
        self.shard.check_unchanged()
        dtype = DTYPES[self.dtype]
        shape = self.shape if rows is None else (len(rows), self.shape[-1])
        offset = self.offset + (rows.start * shape[-1] * dtype.itemsize if rows else 0)
        data = np.fromfile(self.shard.path, UINT8, math.prod(shape) * dtype.itemsize, offset=offset)
        return data.view(dtype).reshape(shape)


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = _version(path)
        self._mapped: weakref.ref[mmap.mmap] | None = None
        self.is_gguf, self.metadata, entries = read_header(path)
        self.tensors = {name: StoredTensor(self, name, *entry) for name, entry in entries.items()}

    def check_unchanged(self) -> None:
        if _version(self.path) != self._version:
            raise ValueError(f"{self.path} has changed since it was opened; load the checkpoint again")

    def map(self) -> mmap.mmap:
        """Returns the file's memory map.

        A map holds a file descriptor, so all of the file's arrays share one, which is closed when the last is dropped.
        """
        self.check_unchanged()
        mapped = None if self._mapped is None else self._mapped()
        if mapped is None:
            with self.path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapped = weakref.ref(mapped)
        return mapped


def concatenated_bytes(tensors: list[StoredTensor]) -> NDArray:
    """Returns the bytes of these tensors, concatenated into a new array."""
    maps = {shard: shard.map() for shard in {tensor.shard for tensor in tensors}}
    return np.concatenate([np.frombuffer(maps[each.shard], UINT8, each.nbytes, each.offset) for each in tensors])


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
