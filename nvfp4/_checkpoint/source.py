"""Finds a model, on the disk or on the Hugging Face hub."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .._core.extras import import_extra
from .folder import INDEX, absolute

# What a model needs beside its weights and config, which is copied as it is.
_COMPANIONS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template*", "additional_chat_templates/*.jinja", "generation_config.json"),
    *("*processor_config.json", "*.py", "LICENSE*", "NOTICE*"),
)


def find_model(source: str, subfolder: str = "", **download_options: Any) -> Path:
    folder = absolute(source)
    if folder.is_dir():
        return folder / subfolder
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
        raise FileNotFoundError(f"the source must be a folder or a name on the Hugging Face hub, got {source}")
    hub = import_extra("huggingface_hub", f"there is no folder {source}, and fetching it from the Hugging Face hub")
    try:
        wanted = [str(Path(subfolder, each)) for each in ("config.json", INDEX, "model*.safetensors", *_COMPANIONS)]
        return Path(hub.snapshot_download(source, allow_patterns=wanted, **download_options), subfolder)
    except Exception as error:  # whose classes depend on its version and on its HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"there is no folder {source}, and the Hugging Face hub did not give it: {reason}") from error


def companions(folder: Path) -> dict[str, Path]:
    """By their names within the folder."""
    paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
    named = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in named.items() if any(fnmatchcase(name, each) for each in _COMPANIONS)}
