"""Finds a model, on the disk or on the Hugging Face hub."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .._core.extras import import_extra
from .folder import absolute, wanted_files
from .records import CONFIG_FILES, MODELOPT_FILE

# What a model needs beside its weights and config, which is copied as it is.
_COMPANIONS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template*", "additional_chat_templates/*.jinja", "generation_config.json"),
    *("*processor_config.json", "*.py", "LICENSE*", "NOTICE*"),
)
_USUAL_WEIGHTS = "model.safetensors"


def find_model(source: str, subfolder: str = "", **download_options: Any) -> Path:
    folder = absolute(source)
    if folder.is_dir():
        return folder / subfolder
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise FileNotFoundError(f"the source must be a folder or a name on the Hugging Face hub, got {source}")
    hub = import_extra("huggingface_hub", f"there is no folder {source}, and fetching it from the Hugging Face hub")
    return _download(hub, source, subfolder, download_options)


def _download(hub: Any, name: str, subfolder: str, options: dict[str, Any]) -> Path:
    """The configs and indexes come first, and choose the weights. A repository may hold the model several times."""

    def fetch(patterns: list[str], *, are_needed: bool = True, **more: Any) -> Path:
        wanted = [str(Path(glob.escape(subfolder), each)) for each in patterns]
        try:
            return Path(hub.snapshot_download(name, allow_patterns=wanted, **more, **options), subfolder)
        except Exception as error:  # whose classes depend on its version and on its HTTP library
            if not are_needed and (cached := getattr(error, "snapshot_path", None)):
                return Path(cached, subfolder)
            reason = " ".join(str(error).split())
            raise OSError(f"there is no folder {name}, and the Hugging Face hub did not give it: {reason}") from error

    # Offline, the cache may lack files that transformers had no use for. It may not lack one that can hide a rotation.
    fetch([*map(_in_any_case, ("*.safetensors.index.json", MODELOPT_FILE)), *_COMPANIONS], are_needed=False)
    folder = fetch([*map(_in_any_case, (*CONFIG_FILES, _USUAL_WEIGHTS))])
    fetched = {_USUAL_WEIGHTS}
    while missing := set(chosen := wanted_files(folder)) - fetched:  # a config may name an index, which names shards
        folder = fetch([*map(glob.escape, sorted(missing))])
        fetched |= missing
    for pattern in () if chosen else map(_in_any_case, ("*.safetensors", "*.gguf")):
        folder = fetch([pattern], ignore_patterns=[str(Path(glob.escape(subfolder), "*", "*"))])
        if any(folder.glob(pattern)):
            break
    return folder


def _in_any_case(pattern: str) -> str:
    """As a folder's files are found."""
    return "".join(f"[{each}{each.upper()}]" if each.islower() else each for each in pattern)


def companions(folder: Path) -> dict[str, Path]:
    """By their names within the folder."""
    paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    named = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in named.items() if any(fnmatchcase(name, each) for each in _COMPANIONS)}
