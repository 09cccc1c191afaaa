"""Reads a checkpoint's JSON."""

import json
from pathlib import Path
from typing import Any

from .headers import refuse_lfs_pointer

_MOST_BYTES = 100_000_000  # This is also safetensors' limit for a header. The largest models' index is a quarter of it.


def parse_json(text: str | bytes, source: str) -> dict[str, Any]:
    """Parses a JSON object. For bytes, `json` detects the encoding, with or without a byte-order mark."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{source} must be a JSON object, got {type(value).__name__}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit for a JSON file is {_MOST_BYTES:,}")
    text = path.read_bytes()
    refuse_lfs_pointer(path, text)
    return parse_json(text, str(path))
