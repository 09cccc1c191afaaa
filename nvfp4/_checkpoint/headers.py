"""Reads the header of a safetensors or GGUF file, which says what tensors it holds and at what offsets."""

import json
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from .._core.extras import import_extra
from .._core.formats import BFLOAT16, E4M3, FLOAT16, FLOAT32, DType, Shape

FLOAT_DTYPES = {"F16": FLOAT16, "BF16": BFLOAT16, "F32": FLOAT32}
WIDE_FLOATS = (*FLOAT_DTYPES, "F64")  # These floats have 16 bits or more, so a tensor in one of them is not quantised.
DTYPES: dict[str, DType] = {
    **FLOAT_DTYPES,
    **{f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
    "F64": np.dtype(np.float64),
    "C64": np.dtype(np.complex64),
    "BOOL": np.dtype(bool),
    "F8_E4M3": E4M3,
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its header.


class Entry(NamedTuple):
    dtype: str
    shape: Shape  # This counts values, not bytes.
    offset: int
    nbytes: int


class Header(NamedTuple):
    is_gguf: bool
    metadata: dict[str, str]
    entries: dict[str, Entry]


def read_header(path: Path) -> Header:
    refuse_pickle(path)
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(path, start)
        if start.startswith(b"GGUF") or path.suffix.lower() == ".gguf":
            return _read_gguf(path)
        return _read_safetensors(path, file)


def refuse_pickle(path: Path) -> None:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise ValueError(f"{path} is named as a pickle, which can run code and is never opened; use safetensors")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")


def _read_safetensors(path: Path, file: BinaryIO) -> Header:
    """Parses the header itself, since the safetensors library validates it but does not expose tensors' offsets."""
    import safetensors

    try:
        with safetensors.safe_open(path, framework="np"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file ({error})") from None
    file.seek(0)
    header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
    metadata = header.pop("__metadata__", None) or {}
    entries = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        entries[name] = Entry(entry["dtype"], tuple(entry["shape"]), file.tell() + start, end - start)
    return Header(False, metadata, entries)


def _read_gguf(path: Path) -> Header:
    gguf = import_extra("gguf", f"{path} is a GGUF file, which")
    try:
        reader = gguf.GGUFReader(path)
        metadata = {key: _as_text(field, gguf) for key, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a GGUF file that the gguf package knows ({error})"
        ) from None
    entries = {
        tensor.name: Entry(
            tensor.tensor_type.name, tuple(tensor.shape[::-1].tolist()), tensor.data_offset, tensor.n_bytes
        )
        for tensor in reader.tensors
    }
    return Header(True, metadata, entries)


def _as_text(field: Any, gguf: Any) -> str:
    """Returns a GGUF metadata field as text. Arrays, such as the vocabulary, are long and unused, so are elided."""
    return "[...]" if field.types[0] == gguf.GGUFValueType.ARRAY else str(field.contents())
