"""Typed access to a JSON config."""

import math
from typing import Any


class Settings(dict[str, Any]):
    """A setting that is null counts as left out. `source` names the config in errors."""

    def __init__(self, values: Any, source: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{source} must be a JSON object, got {values!r}")
        super().__init__({key: value for key, value in values.items() if value is not None})
        self.source = source

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise ValueError(f"{key} in {self.source} must be an integer of at least {least}, got {value!r}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value: Any = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"{key} in {self.source} must be a positive number, got {value!r}")
        return float(value)

    def refusal(self, key: str, hint: str = "") -> ValueError:
        return ValueError(f"{self.source} sets {key} to {self.get(key)!r}, which nvfp4.llm does not run{hint}")
