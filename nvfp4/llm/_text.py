"""Between text and ids: a checkpoint's tokenizer and chat template. Each is loaded when it is first needed."""

import functools
import importlib.util
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ._sampling import Choice
from ._template import MOST_CHARACTERS, Message, Template, plain_messages, read_template
from ._tokenizer import Tokenizer
from ._tokenizer_files import has_tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Token(NamedTuple):
    id: int
    text: str  # empty if it only begins a character, which then comes with a later token
    logprob: float  # the model's own, before temperature, top-k and top-p


Token.__module__ = "nvfp4.llm"


class Text:
    """`folder` is None for a model that is in no file."""

    def __init__(self, folder: Path | None, model_config: dict[str, Any]) -> None:
        self._folder, self._model_config = folder, model_config

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self._folder is None:
            raise ValueError("this model has no tokenizer, so a prompt must be token ids")
        return Tokenizer(self._folder, self._model_config)

    @functools.cached_property
    def template(self) -> Template | None:
        if self._folder is None or (source := read_template(self._folder)) is None:
            return None
        return Template(source, self._folder)

    def encode(self, prompt: str | Sequence[Message], context: int) -> list[int]:
        if isinstance(prompt, str):
            _check_characters(prompt, context)
            return self.tokenizer.encode(prompt)
        if not self.template:
            raise ValueError(f"{self._folder} has no chat template, so a prompt must be a string or token ids")
        _check_characters(messages := _to_json(plain_messages(prompt)), context)
        control_tokens = self.tokenizer.control_tokens(self.template.source)
        inputs = {"messages": json.loads(messages), "tools": None, "documents": None}
        variables = {**self.tokenizer.named_tokens, "add_generation_prompt": True}
        pieces = self.template.render(inputs, variables, control_tokens)
        return self.tokenizer.encode_chat(pieces, control_tokens)

    def tokens(self, choices: Iterable[Choice]) -> Iterator[Token]:
        """A token whose text may yet change is held back for a step, so that the last can bring what is left."""
        if not (self._folder and has_tokenizer(self._folder) and importlib.util.find_spec("tokenizers")):
            yield from (Token(choice.id, "", choice.logprob) for choice in choices)
            return
        # The ids of the last piece of text stay, since they decide whether a space comes before the next.
        tokenizer, shown, pending, held = self.tokenizer, list[int](), list[int](), None
        for choice in choices:
            if held:
                yield held._replace(text="")
            pending.append(choice.id)
            text = tokenizer.decode(shown + pending)[len(tokenizer.decode(shown)) :]
            held = Token(choice.id, text, choice.logprob)
            is_whole = tokenizer.decode([choice.id]) and not _BYTE_TOKEN.fullmatch(tokenizer.spelling(choice.id) or "")
            if is_whole and not text.endswith("\ufffd"):
                token, shown, pending, held = held, pending, [], None
                yield token
        if held:
            yield held


def _check_characters(text: str, context: int) -> None:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(
            f"the prompt is longer than the limit of {MOST_CHARACTERS:,} characters, "
            f"and the context holds {context} tokens"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the prompt is not text: it has {text[error.start]!a}, a lone surrogate or a byte that is not UTF-8"
        ) from None


def _to_json(messages: list[dict[str, Any]]) -> str:
    def as_dict(value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"got {type(value).__name__}")
        return dict(value)

    try:
        return json.dumps(messages, ensure_ascii=False, default=as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"messages may hold only strings, numbers, lists and dicts: {error}") from None
