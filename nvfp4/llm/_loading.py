"""Finds a checkpoint, and turns it into a program. Only an MTP head's weights are read yet, to check them."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._checkpoint.folder import read_config
from .._checkpoint.source import find_model
from .._core.extras import LLM_PACKAGES, MissingExtra, missing_extra
from ._families import build_program
from ._program import Program
from ._weights import Checkpoint, UnusableMtpHead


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
    checkpoint = functools.cache(functools.partial(Checkpoint, folder, device, producer, quantize=quantize))
    return Loaded(folder, config, _program(config, checkpoint, drafts))


def _program(config: dict[str, Any], checkpoint: Callable[[], Checkpoint], drafts: int | None) -> Program:
    """An MTP head cannot change an answer, so one that cannot be used is left out, unless `drafts` asks for drafts."""
    try:
        program = build_program(config, checkpoint, wants_mtp=drafts != 0)
        if program.mtp and drafts is None:  # Otherwise a bad value is an error once it is used.
            checkpoint().check_mtp_values()
        return program
    except UnusableMtpHead as error:
        if drafts:
            raise ValueError(f"its MTP head cannot be used, and drafts=0 runs without it: {error}") from error
        program = build_program(config, checkpoint, wants_mtp=False)
        warnings.warn(f"the model runs without its MTP head, and drafts by prompt lookup: {error}", stacklevel=4)
        return program
