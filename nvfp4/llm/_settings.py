"""Reads the settings of a JSON config, and checks their types."""

import sys
from pathlib import Path
from typing import Any, Self

from .._checkpoint.folder import find_file
from .._checkpoint.json_files import read_json

_LARGEST_SIZE = 2**24  # This is far above any model's sizes, and small enough that a product of two fits in 64 bits.


class Unsupported(ValueError):
    """Refuses a model because of a setting that may be valid, but that the decoder does not implement."""


class Settings(dict[str, Any]):
    """Holds a JSON config, in which a null setting counts as absent. `source` names the config in errors."""

    def __init__(self, values: Any, source: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{source} must be a JSON object, got {values!r:.100}")
        super().__init__({key: value for key, value in values.items() if value is not None})
        self.source = source

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        """Reads the JSON file `name` in `folder`. The settings are empty if there is no such file."""
        return cls(read_json(path) if (path := find_file(folder, name)) else {}, name)

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise self.invalid(key, f"an integer of at least {least}", value)
        if value > most:
            error = self.invalid(key, f"at most {most:,}", value)
            raise Unsupported(str(error)) if most < _LARGEST_SIZE else error  # A lower limit is the decoder's own.
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value: Any = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise self.invalid(key, "a positive number", value)
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            raise self.invalid(key, "true or false", value)
        return bool(value)

    def indices(self, key: str, limit: int = _LARGEST_SIZE) -> frozenset[int]:
        """Returns the indices below `limit` that a setting gives as one integer or a list. If absent, it gives none."""
        value = self.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(type(each) is int and 0 <= each < limit for each in values):
            raise self.invalid(key, f"an integer from 0 to {limit - 1:,}, or a list of them", value)
        return frozenset(values)

    def require(self, values: dict[str, Any]) -> None:
        """Raises `Unsupported` unless each of these settings is absent or has the given value."""
        for key, value in values.items():
            if self.get(key, value) != value:
                raise self.refusal(key)

    def invalid(self, key: str, rule: str, value: Any) -> ValueError:
        return ValueError(f"{key} in {self.source} must be {rule}, got {value!r:.100}")

    def refusal(self, key: str, hint: str = "") -> Unsupported:
        return Unsupported(f"{self.source} sets {key} to {self.get(key)!r:.200}, which nvfp4.llm does not run{hint}")
