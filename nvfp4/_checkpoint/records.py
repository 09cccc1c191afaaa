"""What a checkpoint records of its quantisation, in any of the places where producers put it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .folder import Contents, find_file
from .json_files import parse_json, read_json

RECORD_KEYS = ("quantization_config", "compression_config", "quantization")  # of a config, at any depth
_RECORD_FILES = ("quantization_config.json", "quantize_config.json")
CONFIG_FILES = ("config.json", *_RECORD_FILES)  # any of which can hide a rotation
MODELOPT_FILE = "hf_quant_config.json"  # which cannot, since ModelOpt's further steps all show in the tensors


@dataclass(frozen=True)
class Record:
    source: str
    settings: dict[str, Any]

    @cached_property
    def at_any_depth(self) -> list[tuple[str, Any]]:
        """Every key that is set to something. One with a dot is a layer's name, and is left out.

        So is the inside of the two settings that steps.py reads for itself.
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
    """Itself, and such as its `text_config`."""
    waiting = [config]
    while waiting:
        yield (holder := waiting.pop())
        waiting += [value for key, value in holder.items() if isinstance(value, dict) and key not in RECORD_KEYS]


def read_records(contents: Contents, *, forgiving: bool) -> list[Record]:
    records = read_record_files(contents.folder, forgiving=forgiving)
    with suppress(KeyError, ValueError):  # that the header has this key at all is already a reason for doubt
        records.append(Record("the header", parse_json(contents.metadata["quantization_config"], "the header")))
    return records


def read_record_files(folder: Path, *, forgiving: bool) -> list[Record]:
    """A file that cannot be read may hide a rotation, so it is an error unless the user has vouched for the layers."""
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
