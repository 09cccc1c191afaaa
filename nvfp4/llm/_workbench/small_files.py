"""What a checkpoint's configs and tokenizer say, so that a command can refuse a model before it downloads weights."""

from pathlib import Path
from typing import Any, Protocol

from ..._checkpoint.folder import read_config
from ..._checkpoint.source import ModelSource
from .._families import check_config
from .._loading import check_small_files
from .._text.tokenizer import Tokenizer
from .._text.tokenizer_files import has_tokenizer


class TextEncoder(Protocol):
    """The part of a checkpoint's tokenizer that the tools may use. Unlike `Model.encode`, it takes any length."""

    @property
    def start_ids(self) -> list[int]:
        """The ids that come before every text: a BOS, or none."""

    def encode(self, text: str) -> list[int]:
        """Returns the text's ids, which begin with `start_ids`."""

    def spelling(self, token_id: int) -> str | None:
        """Returns the token as the vocabulary spells it, or None if the tokenizer has no such id."""


def read_tokenizer(folder: Path) -> TextEncoder | None:
    """Returns the checkpoint's tokenizer, or None if it has none."""
    return Tokenizer(folder, read_config(folder)) if has_tokenizer(folder) else None


def check_runnable(config: dict[str, Any]) -> None:
    """Raises ValueError if the decoder would refuse a model with this config.json, whatever its weights."""
    check_config(config)


def checked_vocabulary_size(source: ModelSource) -> int:
    """Returns the size of the model's vocabulary, after raising any error that `Model` would for its configs alone."""
    return check_small_files(source)
