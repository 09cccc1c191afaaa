"""Finds the files of a checkpoint, and the file that holds each tensor."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from .headers import PICKLE_SUFFIXES, refuse_pickle
from .json_files import read_json
from .names import Owners
from .shard import Shard, StoredTensor

INDEX = "model.safetensors.index.json"
_INDEX_SUFFIX = ".safetensors.index.json"
_NUMBERED_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.(?:safetensors|gguf))", re.IGNORECASE)


@dataclass(frozen=True)
class Contents:
    folder: Path
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]  # This merges every file's header, since a layer's metadata can be in any of them.
    # This maps each optional tensor that the index names but that cannot be read to the reason.
    lost: dict[str, str] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def absolute(path: str | os.PathLike[str]) -> Path:
    """Makes a path absolute without resolving links, since the rest of a checkpoint lies beside the link."""
    return Path(path if os.path.lexists(path) else os.path.expanduser(path)).absolute()


def find_file(folder: Path, name: str) -> Path | None:
    """Returns the file `name` in `folder`, or None. Case is ignored, since a copy from another system may change it."""
    if not folder.is_dir():  # The hub's cache has no folder for a model until it has one of its files.
        return None
    candidates = [folder / name] if (folder / name).is_file() else _files(folder, name)
    return next((path for path in candidates if path.name.lower() == name and path.is_file()), None)


def read_config(folder: Path) -> dict[str, Any]:
    path = find_file(folder, "config.json")
    return read_json(path) if path else {}


def read_headers(path: Path, is_optional: Callable[[str], bool] = lambda name: False) -> Contents:
    """Reads the headers of the checkpoint at `path`, which is a folder, an index or a file of weights.

    Given one shard of several, it reads them all: any other may hold a layer's bias, or a reason to skip the layer. A
    tensor that an index names must exist, unless `is_optional` accepts its name.
    """
    if path.is_dir():
        chosen = _choose_file(path)
        if chosen is None:
            return open_files(_weight_files(path))
        path = chosen
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file or folder at {path}")
    if path.suffix.lower() == ".json":
        return _open_indexed(path, is_optional)
    refuse_pickle(path)
    for index in _files(path.parent, _INDEX_SUFFIX):
        try:
            names_it = path in read_index(index).values()
        except ValueError:
            # A model.safetensors is a whole checkpoint, so a bad index beside it does not matter.
            if path.name.lower() != "model.safetensors":
                raise
            names_it = False
        if names_it:
            return _open_indexed(index, is_optional)
    return open_files([path])


def _files(folder: Path, *suffixes: str) -> list[Path]:
    """Lists the files with these suffixes, except hidden ones such as the `._` files that macOS writes."""
    names = (name for name in os.listdir(folder) if name.lower().endswith(suffixes) and not name.startswith("."))
    return [folder / name for name in sorted(names)]


def _choose_file(folder: Path) -> Path | None:
    """Returns the weights file or index that transformers would choose, or None if the folder has no such file."""
    named = None
    with suppress(ValueError):  # A bad config is reported later, when its quantisation settings are read.
        named = read_config(folder).get("transformers_weights")
    if isinstance(named, str):
        return _inside_folder(folder / "config.json", named)
    if usual := find_file(folder, "model.safetensors") or find_file(folder, INDEX):
        return usual
    indexes = _files(folder, _INDEX_SUFFIX)
    if len(indexes) > 1:
        raise ValueError(f"{folder} has several indexes; pass one of {', '.join(index.name for index in indexes)}")
    return indexes[0] if indexes else None


def wanted_files(folder: Path) -> list[str]:
    """Returns the names of the files that `read_headers` would open, as far as those already downloaded tell."""
    chosen = _choose_file(folder) if folder.is_dir() else None
    if chosen is None:
        return []
    files = {chosen}
    if chosen.suffix.lower() == ".json":
        if chosen.is_file():
            files |= set(read_index(chosen).values())
    else:
        with suppress(ValueError):  # A bad index is reported later, when the weights are opened.
            named = [set(read_index(index).values()) for index in _files(folder, _INDEX_SUFFIX)]
            files = next((shards for shards in named if chosen in shards), files)
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _weight_files(folder: Path) -> list[Path]:
    if files := _files(folder, ".safetensors") or _files(folder, ".gguf"):
        return files
    for other in _files(folder, *PICKLE_SUFFIXES):
        refuse_pickle(other)
    raise FileNotFoundError(f"{folder} holds no .safetensors file, and no .gguf file")


def read_index(index: Path) -> dict[str, Path]:
    names = read_json(index).get("weight_map")
    if not (isinstance(names, dict) and names and all(isinstance(file, str) for file in names.values())):
        raise ValueError(f'{index} must have a "weight_map" from tensor names to file names')
    paths = {file: _inside_folder(index, file) for file in set(names.values())}
    return {name: paths[file] for name, file in names.items()}


def _inside_folder(index: Path, file: str) -> Path:
    """Returns the path of a file that `index` names, and raises if it is outside the index's folder.

    The file itself may be a link, as in a Hugging Face cache.
    """
    folder, relative = index.parent, PurePosixPath(file)
    plain = relative.name and not (relative.is_absolute() or ".." in relative.parts or re.search(r"[\\:\0]", file))
    if not (plain and (folder / relative).parent.resolve().is_relative_to(folder.resolve())):
        raise ValueError(f"{index} may only name files inside its own folder, got {file!r}")
    return folder / relative


def _open_indexed(index: Path, is_optional: Callable[[str], bool]) -> Contents:
    places = read_index(index)
    shards: dict[Path, Shard] = {}
    errors: dict[Path, Exception] = {}
    for path in sorted(set(places.values())):
        try:
            shards[path] = _open_shard(path)
        except (FileNotFoundError, ValueError) as error:
            errors[path] = error
    lost = {}
    for name, path in places.items():
        if path in errors or name not in shards[path].tensors:
            cause = errors.get(path) or ValueError(f"{path} lacks the tensor {name}, which {index.name} places there")
            if not is_optional(name):
                raise cause
            lost[name] = str(cause)
    tensors = [tensor for shard in shards.values() for tensor in shard.tensors.values()]
    contents = _merge(index.parent, list(shards.values()), _without_leftovers(tensors, places, len(lost)))
    contents.lost.update(lost)
    return contents


def _without_leftovers(tensors: list[StoredTensor], places: dict[str, Path], lost: int) -> list[StoredTensor]:
    """Drops stale tensors: copies that the index places in another shard, and parts of layers that are elsewhere.

    Any other tensor that the index leaves out is kept.
    """
    # Usually nothing is stale. Searching is slow, since a model with experts can have over 100,000 tensors.
    if len(tensors) + lost == len(places):
        return tensors

    owners, files_of_layer = Owners(places), defaultdict(set)
    for name, path in places.items():
        for layer, _ in owners.of(name):
            files_of_layer[layer].add(path)

    def counts(tensor: StoredTensor) -> bool:
        if tensor.name in places:
            return places[tensor.name] == tensor.shard.path
        layers = owners.of(tensor.name)
        return not layers or any(tensor.shard.path in files_of_layer[layer] for layer, _ in layers)

    return list(filter(counts, tensors))


def open_files(paths: list[Path]) -> Contents:
    """Opens these files, and the other files of any numbered series that they belong to."""
    shards = {path: _open_shard(path) for path in paths}
    numbered = filter(None, (_NUMBERED_SHARD.fullmatch(path.name) for path in paths))
    for stem, digits, ending, count in sorted(
        {(match[1], len(match[2]), match[3], int(match[4])) for match in numbered}
    ):
        first = 0 if paths[0].with_name(f"{stem}{0:0{digits}}{ending}").exists() else 1
        for number in range(first, first + count):
            sibling = paths[0].with_name(f"{stem}{number:0{digits}}{ending}")
            shards[sibling] = shards.get(sibling) or _open_shard(sibling)
    for shard in shards.values():
        splits = shard.metadata.get("split.count", "1")
        if shard.is_gguf and splits.isdecimal() and int(splits) > len(shards):
            raise FileNotFoundError(f"{shard.path} is one of {splits} files, whose names must end -N-of-M.gguf")
    tensors = [tensor for shard in shards.values() for tensor in shard.tensors.values()]
    return _merge(paths[0].parent, list(shards.values()), tensors)


def _open_shard(path: Path) -> Shard:
    if not path.is_file():
        raise FileNotFoundError(f"the checkpoint's file {path} is missing")
    return Shard(path)


def _merge(folder: Path, shards: list[Shard], tensors: list[StoredTensor]) -> Contents:
    contents = Contents(folder, {}, {key: value for shard in shards for key, value in shard.metadata.items()})
    for tensor in tensors:
        if (first := contents.tensors.setdefault(tensor.name, tensor)) is not tensor:
            raise ValueError(
                f"the tensor {tensor.name} is in both {first.shard.path} and {tensor.shard.path}, "
                "and no index chooses between them; pass one file"
            )
    return contents
