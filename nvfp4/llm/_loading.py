"""Finds a checkpoint, and turns it into a program. No weights are read here, except to check an MTP head's."""

import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .._checkpoint.methods import reason_not_to_fetch
from .._checkpoint.records import read_record_files
from .._checkpoint.selection import stores_layers_transposed
from .._checkpoint.source import ModelSource
from .._core.extras import LLM_PACKAGES, MissingExtra, missing_extra
from ._families import build_program, check_config
from ._families.wrappers import text_settings
from ._options import read_defaults
from ._program import Program
from ._settings import Unsupported
from ._text.tokenizer_files import has_tokenizer
from ._weights import Checkpoint, UnusableMtpHead


class Loaded(NamedTuple):
    folder: Path
    config: dict[str, Any]
    program: Program


def load_model(
    path: str, device: str, *, revision: str | None, producer: str | None, quantize: bool, drafts: int | None
) -> Loaded:
    """Downloads the model if need be, and builds its program. The arguments are those of `Model`."""
    source = find_source(path, revision)
    if not source.has_weights:
        check_small_files(source, producer)
        logging.getLogger("nvfp4.loading").info("fetching the weights of %s", path)
    folder, config = source.fetch_weights(), source.require_config()
    checkpoint = functools.cache(functools.partial(Checkpoint, folder, device, producer, quantize=quantize))
    with _suggesting_torch(source):
        return Loaded(folder, config, _program(config, checkpoint, drafts))


def find_source(path: str, revision: str | None = None) -> ModelSource:
    try:
        return ModelSource(path, revision=revision)
    # Whoever lacks the hub's package will need the tokenizer next, so name all of the decoder's packages.
    except MissingExtra as error:
        purpose = f"there is no folder {path}, and a model from the Hugging Face hub"
        raise missing_extra(LLM_PACKAGES, purpose, error.name) from error


def find_tokenizer(path: str | os.PathLike[str] | None) -> Path | None:
    """Returns the folder of a tokenizer that the user has named. From the hub, no weights are fetched."""
    if path is None:
        return None
    if not has_tokenizer(folder := find_source(os.fspath(path)).folder):
        raise ValueError(f"tokenizer must have a tokenizer's files, and {path} has none")
    return folder


def check_small_files(source: ModelSource, producer: str | None = None) -> int:
    """Raises whatever `Model` would raise for the configs alone, and returns the size of the vocabulary."""
    config = source.require_config()
    source.refuse_unreadable_weights(producer)
    with _suggesting_torch(source):
        vocabulary = check_config(config)
        with warnings.catch_warnings(action="ignore"):  # `Model` reads these again, and warns then.
            read_defaults(source.folder, text_settings(config)[0], vocabulary)
    return vocabulary


@contextmanager
def _suggesting_torch(source: ModelSource) -> Iterator[None]:
    """Adds advice to use nvfp4.torch to an `Unsupported` error, unless that could not read the weights either."""
    try:
        yield
    except Unsupported as error:
        records = read_record_files(source.folder, forgiving=True)
        if reason_not_to_fetch(records) or stores_layers_transposed(source.require_config()):
            raise
        first = "" if records else ", after `nvfp4 quantize` if it is in 16 bits"
        advice = f"If transformers runs this model, so does nvfp4.torch.from_pretrained{first}"
        raise Unsupported(f"{error}. {advice}") from None


def _program(config: dict[str, Any], checkpoint: Callable[[], Checkpoint], drafts: int | None) -> Program:
    """Builds the program, leaving out an unusable MTP head with a warning, since it cannot change an answer.

    If `drafts` explicitly asks for drafts, an unusable head is an error.
    """
    try:
        program = build_program(config, checkpoint, wants_mtp=drafts != 0)
        if program.mtp and drafts is None:  # If drafts were asked for, a bad value raises when it is used.
            checkpoint().check_mtp_values()
        return program
    except UnusableMtpHead as error:
        if drafts:
            raise ValueError(f"its MTP head cannot be used, and drafts=0 runs without it: {error}") from error
        program = build_program(config, checkpoint, wants_mtp=False)
        warnings.warn(f"the model runs without its MTP head, and drafts by prompt lookup: {error}", stacklevel=4)
        return program
