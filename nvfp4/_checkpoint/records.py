"""Finds a checkpoint's quantisation settings ("records"), in any of the places where producers put them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .folder import Contents, find_file
from .json_files import parse_json, read_json

# A config can have these keys at any depth.
RECORD_KEYS = ("quantization_config", "compression_config", "quantization")
_RECORD_FILES = ("quantization_config.json", "quantize_config.json")
CONFIG_FILES = ("config.json", *_RECORD_FILES)  # Any of these files can record a rotation.
# ModelOpt's own file cannot hide a rotation, since its run-time steps all show in the tensors.
MODELOPT_FILE = "hf_quant_config.json"


@dataclass(frozen=True)
class Record:
    source: str
    settings: dict[str, Any]

    @cached_property
    def at_any_depth(self) -> list[tuple[str, Any]]:
        """Returns (key, value) for every nested setting whose value is truthy.

        Keys with a dot are layers' names, and are left out. So are the contents of "transform_config" and
        "algo_config", which steps.py reads for itself.
        """
        found: list[tuple[str, Any]] = []
        waiting: list[Any] = [self.settings]
        while waiting:
            value = waiting.pop()
            if isinstance(value, list):
                waiting += value
            elif isinstance(value, dict):
                items = sorted(value.items())
                found += [(key, item) for key, item in items if item and "." not in key]
                waiting += [item for key, item in items if key not in ("transform_config", "algo_config")]
        return found


def records_in(config: dict[str, Any], source: str) -> Iterator[Record]:
    for holder in nested_configs(config):
        yield from (Record(source, holder[key]) for key in RECORD_KEYS if isinstance(holder.get(key), dict))


def nested_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a config and every config nested in it, such as its `text_config`."""
    waiting = [config]
    while waiting:
        yield (holder := waiting.pop())
        waiting += [value for key, value in holder.items() if isinstance(value, dict) and key not in RECORD_KEYS]


def read_records(contents: Contents, *, forgiving: bool) -> list[Record]:
    records = read_record_files(contents.folder, forgiving=forgiving)
    # A bad value can be ignored, since the key alone already puts the layout in doubt.
    with suppress(KeyError, ValueError):
        records.append(Record("the header", parse_json(contents.metadata["quantization_config"], "the header")))
    return records


def read_record_files(folder: Path, *, forgiving: bool) -> list[Record]:
    """Returns the records in a folder's config files.

    A file that cannot be read may hide a rotation, so it is an error unless `forgiving`, which callers set when the
    user has given `producer=`.
    """
    records: list[Record] = []
    for name in *CONFIG_FILES, MODELOPT_FILE:
        if (path := find_file(folder, name)) is None:
            continue
        try:
            settings = read_json(path)
        except ValueError as error:
            if forgiving or name == MODELOPT_FILE:
                continue
            raise ValueError(f"{error}; to load without what it may record, pass producer=") from None
        records += [Record(path.name, settings)] if name in _RECORD_FILES else records_in(settings, path.name)
    return records
