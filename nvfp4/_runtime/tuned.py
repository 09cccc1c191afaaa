"""Stores the configurations that `nvfp4 tune` found, in one file for each kind of GPU."""

import dataclasses
import hashlib
import json
import os
import re
import tempfile
import warnings
from pathlib import Path

from .._driver import Device
from .._plan.kernels import DESIGNS, Config
from . import caches, cubins


def cache_path(device: Device) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("NVFP4_CACHE_DIR") or user_cache / "nvfp4")
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', device.name.lower())}-{device.sm_count}.json"


def made_for(device: Device) -> dict[str, object]:
    """Identifies the chip and the build of the cubins. Stored timings are valid only while this is unchanged."""
    chip = cubins.chip_of(device)
    digest = hashlib.sha256()
    for cubin in sorted((cubins.CUBINS / chip.target).glob("*.cubin")):
        digest.update(cubin.read_bytes())
    return {**dataclasses.asdict(chip), "build": digest.hexdigest()}


@caches.memoize(64)
def winners(device: Device) -> dict[str, Config]:
    """Returns the tuned configurations by `key_of`. A file that is stale or damaged is ignored, with a warning."""
    path = cache_path(device)
    try:
        stored = json.loads(path.read_bytes())
        if stored["made_for"] == made_for(device):
            return {key: DESIGNS[entry["cubin"]].restore(entry) for key, entry in stored["winners"].items()}
        fault = "was made for another chip or another build"
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        fault = f"is damaged ({error!r})"
    warnings.warn(f"ignoring {path}, which {fault}; run `nvfp4 tune` again, or delete it", stacklevel=1)
    return {}


def save(device: Device, found: dict[str, Config]) -> Path:
    """Merges `found` into this GPU's file, and returns the file's path."""
    caches.reset()
    merged = {key: config.stored() for key, config in (winners(device) | found).items()}
    path = cache_path(device)
    write_whole(path, json.dumps({"made_for": made_for(device), "winners": merged}, indent=1))
    caches.reset()
    return path


def write_whole(path: Path, text: str) -> None:
    """Replaces a file's contents atomically, so that a reader never sees half of them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(text)
        draft.replace(path)
