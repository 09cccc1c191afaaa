"""One safetensors file: its header, and its tensors as read-only memory maps."""

import json
import math
import mmap
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._core.formats import BFLOAT16, FLOAT16, FLOAT32, UINT8, NDArray, Shape

FLOAT_DTYPES = {"F16": FLOAT16, "BF16": BFLOAT16, "F32": FLOAT32}
_DTYPES = {"U8": UINT8, "F8_E4M3": UINT8, **FLOAT_DTYPES}

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_LENGTH_BYTES = 8  # the file starts with the length of its header


@dataclass(frozen=True)
class StoredTensor:
    shard: "Shard"
    name: str
    dtype: str  # as safetensors spells it
    shape: Shape
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def map(self) -> NDArray:
        """Block scales come as bytes."""
        return np.frombuffer(self.shard.map(), _DTYPES[self.dtype], self.size, self.offset).reshape(self.shape)


class Shard:
    def __init__(self, path: Path) -> None:
        refuse_by_suffix(path)
        self.path = path
        self._version = _version(path)
        self._mapped: weakref.ref[mmap.mmap] | None = None

        with path.open("rb") as file:
            _validate(path, start=file.read(64))
            file.seek(0)
            # The library can neither map e4m3 tensors nor say where they are.
            header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            data = file.tell()
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.tensors = {
            name: StoredTensor(self, name, entry["dtype"], tuple(entry["shape"]), data + entry["data_offsets"][0])
            for name, entry in header.items()
        }

    def map(self) -> mmap.mmap:
        """A map holds a file descriptor, so the file's arrays share one, and it goes with the last of them."""
        if _version(self.path) != self._version:
            raise ValueError(f"{self.path} has changed since it was opened; load the checkpoint again")
        mapped = None if self._mapped is None else self._mapped()
        if mapped is None:
            with self.path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapped = weakref.ref(mapped)
        return mapped


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def refuse_by_suffix(path: Path) -> None:
    if path.suffix.lower() == ".gguf":
        raise _gguf_error(path)
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise ValueError(f"{path} is named as a pickle, which can run code and is never opened; use safetensors")


def _gguf_error(path: Path) -> ValueError:
    return ValueError(f"{path} is a GGUF file, which is not supported; use the model's safetensors checkpoint")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")


def _validate(path: Path, start: bytes) -> None:
    """After this, the header is well formed and its tensors fill the file exactly."""
    import safetensors

    refuse_lfs_pointer(path, start)
    if start.startswith(b"GGUF"):
        raise _gguf_error(path)
    try:
        with safetensors.safe_open(path, framework="np"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file ({error})") from None
