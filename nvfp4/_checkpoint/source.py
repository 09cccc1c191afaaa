"""Finds a model, on the disk or on the Hugging Face hub."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .._core.extras import import_extra
from .folder import absolute, read_config, wanted_files
from .methods import reason_not_to_fetch
from .producers import MLX, producer_named
from .records import CONFIG_FILES, MODELOPT_FILE, read_record_files

# A model needs these files beside its weights and config. They are copied unchanged.
_COMPANIONS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "chat_template*", "additional_chat_templates/*.jinja", "generation_config.json"),
    *("*processor_config.json", "*.py", "LICENSE*", "NOTICE*"),
)
_USUAL_WEIGHTS = "model.safetensors"


class ModelSource:
    """Locates a model, given a folder or a name on the hub.

    From the hub, only the small files are downloaded at first, since they may show that the model cannot be used.
    `folder` has those files: the configs, the indexes and the tokenizer.
    """

    def __init__(self, name: str, subfolder: str = "", **download_options: Any) -> None:
        self.name, self._subfolder, self._options = name, subfolder, download_options
        self._hub: Any = None
        if (folder := absolute(name)).is_dir():
            self.folder = folder / subfolder
            return
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise FileNotFoundError(f"the source must be a folder or a name on the Hugging Face hub, got {name}")
        purpose = f"there is no folder {name}, and fetching it from the Hugging Face hub"
        self._hub = import_extra("huggingface_hub", purpose)
        # Offline, the cache may lack files that transformers never fetched. That is allowed, except for the configs,
        # which can record a rotation.
        self._fetch([*map(_in_any_case, ("*.safetensors.index.json", MODELOPT_FILE)), *_COMPANIONS], are_needed=False)
        self._fetch([*map(_in_any_case, CONFIG_FILES)])

    @property
    def has_weights(self) -> bool:
        """Returns whether the weights are already on the disk, in a local folder or in the hub's cache."""
        if self._hub is None:
            return True
        names = wanted_files(self.folder)
        return bool(names) and all((self.folder / name).is_file() for name in names)

    def require_config(self) -> dict[str, Any]:
        if not (config := read_config(self.folder)):
            raise ValueError(f"{self.name} has no config.json, which says what model it holds")
        return config

    def refuse_unreadable_weights(self, producer: str | None = None) -> None:
        """Refuses a download whose configs show that `load` would skip its layers. `producer` is as for `load`."""
        given = producer_named(producer)
        if self.has_weights:
            return
        records = read_record_files(self.folder, forgiving=given is not None)
        # An explicit producer="mlx" overrides the mode in MLX's config.
        if given is not MLX and (reason := reason_not_to_fetch(records)):
            raise ValueError(f"the weights of {self.name} were not downloaded, since they cannot be used: {reason}")

    def fetch_weights(self, suffixes: tuple[str, ...] = (".safetensors",)) -> Path:
        """Downloads the weights if need be, and returns the folder.

        A repository may have several sets of weights, so the configs and indexes choose the files. If they choose none,
        this takes all the files that end in the first of `suffixes` that any file has.
        """
        if self._hub is None:
            return self.folder
        self._fetch([_in_any_case(_USUAL_WEIGHTS)])
        fetched = {_USUAL_WEIGHTS}
        # A config may name an index, which names shards.
        while missing := set(chosen := wanted_files(self.folder)) - fetched:
            self._fetch([*map(glob.escape, sorted(missing))])
            fetched |= missing
        if chosen:
            return self.folder
        for pattern in (_in_any_case(f"*{suffix}") for suffix in suffixes):
            self._fetch([pattern], ignore_patterns=[str(Path(glob.escape(self._subfolder), "*", "*"))])
            if any(self.folder.glob(pattern)):
                return self.folder
        raise FileNotFoundError(f"{self.name} holds no {' or '.join(suffixes)} file")

    def _fetch(self, patterns: list[str], *, are_needed: bool = True, **more: Any) -> None:
        wanted = [str(Path(glob.escape(self._subfolder), each)) for each in patterns]
        try:
            snapshot = self._hub.snapshot_download(self.name, allow_patterns=wanted, **more, **self._options)
        # The exception's class depends on the versions of huggingface_hub and its HTTP library.
        except Exception as error:
            if are_needed or not (snapshot := getattr(error, "snapshot_path", None)):
                reason = " ".join(str(error).split())
                message = f"there is no folder {self.name}, and the Hugging Face hub did not give it: {reason}"
                raise OSError(message) from error
        self.folder = Path(snapshot, self._subfolder)


def find_model(source: str, subfolder: str = "", **download_options: Any) -> Path:
    """Returns the folder of any checkpoint that `load` can open, and downloads it if need be."""
    return ModelSource(source, subfolder, **download_options).fetch_weights((".safetensors", ".gguf"))


def _in_any_case(pattern: str) -> str:
    """Returns a glob pattern that ignores case, as `find_file` does."""
    return "".join(f"[{each}{each.upper()}]" if each.islower() else each for each in pattern)


def companions(folder: Path) -> dict[str, Path]:
    """Returns the files to copy along with a model's weights, keyed by their paths within the folder."""
    paths = sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*"), *folder.glob("tokenizer-compat/*")])
    named = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in named.items() if any(fnmatchcase(name, each) for each in _COMPANIONS)}
