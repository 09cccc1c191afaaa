"""Finds a checkpoint, and turns it into a program. No weight is read yet."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from .._checkpoint.folder import read_config
from .._checkpoint.source import find_model
from .._core.extras import LLM_PACKAGES, MissingExtra, missing_extra
from ._families import build_program
from ._program import Program
from ._weights import Checkpoint


class Loaded(NamedTuple):
    folder: Path
    config: dict[str, Any]
    program: Program


def load_model(
    path: str, device: str, *, revision: str | None, producer: str | None, quantize: bool, drafts: int | None
) -> Loaded:
    """The arguments are those of `Model`."""
    try:
        folder = find_model(path, revision=revision)
    except MissingExtra as error:  # whoever needs the hub here will need the tokenizer next
        purpose = f"there is no folder {path}, and a model from the Hugging Face hub"
        raise missing_extra(LLM_PACKAGES, purpose, error.name) from error
    if not (config := read_config(folder)):
        raise ValueError(f"{folder} has no config.json, which says what model it holds")
    checkpoint = functools.partial(Checkpoint, folder, device, producer, quantize=quantize)
    return Loaded(folder, config, build_program(config, checkpoint, wants_mtp=drafts != 0))
