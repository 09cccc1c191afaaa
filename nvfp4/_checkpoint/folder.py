"""Finds the files of a checkpoint, and the file that holds each tensor."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from .shard import PICKLE_SUFFIXES, Shard, StoredTensor, refuse_by_suffix, refuse_lfs_pointer

_INDEX_SUFFIX = ".safetensors.index.json"
_NUMBERED_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


@dataclass(frozen=True)
class Contents:
    folder: Path
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]  # of every header, since a layer's can be in any of them


def read_headers(path: Path) -> Contents:
    """For one shard of several, reads them all: any other may hold a layer's bias, or a reason to skip it."""
    if path.is_dir():
        index = _choose_index(path)
        return _open_indexed(index) if index else _open_files(_weight_files(path))
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file or folder at {path}")
    if path.suffix == ".json":
        return _open_indexed(path)
    refuse_by_suffix(path)
    for index in _files(path.parent, _INDEX_SUFFIX):
        if path in _read_index(index).values():
            return _open_indexed(index)
    return _open_files([path])


def parse_json(text: str | bytes, source: str) -> dict[str, Any]:
    """Given bytes, `json` finds their encoding, with or without a byte-order mark."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source} must be a JSON object, got {type(value).__name__}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    text = path.read_bytes()
    refuse_lfs_pointer(path, text)
    return parse_json(text, str(path))


def _files(folder: Path, *suffixes: str) -> list[Path]:
    """Leaves out hidden files, such as the `._` companions that macOS writes."""
    return sorted(path for path in folder.iterdir() if path.name.endswith(suffixes) and not path.name.startswith("."))


def _choose_index(folder: Path) -> Path | None:
    indexes, usual = _files(folder, _INDEX_SUFFIX), folder / f"model{_INDEX_SUFFIX}"
    if usual in indexes:
        return usual
    if len(indexes) > 1:
        raise ValueError(f"{folder} has several indexes; pass one of {', '.join(index.name for index in indexes)}")
    return indexes[0] if indexes else None


def _weight_files(folder: Path) -> list[Path]:
    if files := _files(folder, ".safetensors"):
        return files
    for other in _files(folder, ".gguf") + _files(folder, *PICKLE_SUFFIXES):
        refuse_by_suffix(other)
    raise FileNotFoundError(f"{folder} holds no .safetensors file")


def _read_index(index: Path) -> dict[str, Path]:
    names = read_json(index).get("weight_map")
    if not (isinstance(names, dict) and names and all(isinstance(file, str) for file in names.values())):
        raise ValueError(f'{index} must have a "weight_map" from tensor names to file names')
    paths = {file: _inside_folder(index, file) for file in set(names.values())}
    return {name: paths[file] for name, file in names.items()}


def _inside_folder(index: Path, file: str) -> Path:
    """The file itself may be a link, as in a Hugging Face cache."""
    folder, relative = index.parent, PurePosixPath(file)
    plain = relative.name and not (relative.is_absolute() or ".." in relative.parts or re.search(r"[\\:\0]", file))
    if not (plain and (folder / relative).parent.resolve().is_relative_to(folder.resolve())):
        raise ValueError(f"{index} may only name files inside its own folder, got {file!r}")
    return folder / relative


def _open_indexed(index: Path) -> Contents:
    places = _read_index(index)
    shards = {path: _open_shard(path) for path in sorted(set(places.values()))}
    for name, path in places.items():
        if name not in shards[path].tensors:
            raise ValueError(f"{path} lacks the tensor {name}, which {index.name} places there")
    return _merge(index.parent, list(shards.values()), places)


def _open_files(paths: list[Path]) -> Contents:
    shards = {path: _open_shard(path) for path in paths}
    for path in paths:
        if match := _NUMBERED_SHARD.fullmatch(path.name):
            stem, own, count = match.groups()
            first = 0 if path.with_name(f"{stem}-{0:0{len(own)}}-of-{count}.safetensors").exists() else 1
            for number in range(first, first + int(count)):
                sibling = path.with_name(f"{stem}-{number:0{len(own)}}-of-{count}.safetensors")
                shards[sibling] = shards.get(sibling) or _open_shard(sibling)
    return _merge(paths[0].parent, list(shards.values()), {})


def _open_shard(path: Path) -> Shard:
    if not path.is_file():
        raise FileNotFoundError(f"the checkpoint's file {path} is missing")
    return Shard(path)


def _merge(folder: Path, shards: list[Shard], places: dict[str, Path]) -> Contents:
    """An index settles which file a repeated name is read from. Tensors that it leaves out still count."""
    contents = Contents(folder, {}, {})
    for shard in shards:
        contents.metadata.update(shard.metadata)
        for name, tensor in shard.tensors.items():
            if places.get(name, shard.path) != shard.path:
                continue
            if name in contents.tensors:
                raise ValueError(
                    f"the tensor {name} is in both {contents.tensors[name].shard.path} and {shard.path}, "
                    "and no index chooses between them; pass one file"
                )
            contents.tensors[name] = tensor
    return contents
