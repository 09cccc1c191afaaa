"""Between text and ids: a checkpoint's tokenizer and chat template. Each is loaded when it is first needed."""

import functools
import importlib.util
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .._checkpoint.folder import find_file
from .._checkpoint.json_files import read_json
from .._core.extras import import_extra
from ._sampling import Choice

Message = Mapping[str, Any]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Token(NamedTuple):
    id: int
    text: str  # empty if it only begins a character, which then comes with a later token
    logprob: float  # the model's own, before temperature, top-k and top-p


Token.__module__ = "nvfp4.llm"


class Text:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def _find(self, name: str) -> Path | None:
        return self._folder and find_file(self._folder, name)

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self._find(name)) else {}

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not (path := self._find("tokenizer.json")):
            raise ValueError(f"{self._folder} has no tokenizer.json, so a prompt must be token ids")
        tokenizers = import_extra("tokenizers", "text")
        text = json.dumps(read_json(path) | {"truncation": None, "padding": None})
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # as from version 1 on
        except Exception as error:  # before which it raises nothing more exact
            raise ValueError(f"{path} is not a tokenizer that can be read: {error}") from None

    @functools.cached_property
    def template(self) -> str | None:
        if path := self._find("chat_template.jinja"):
            return path.read_text(encoding="utf-8")
        template = (self._json("chat_template.json") or self._json("tokenizer_config.json")).get("chat_template")
        if isinstance(template, list):
            return next((each["template"] for each in template if each["name"] == "default"), None)
        return template

    def encode(self, prompt: str | Sequence[Message]) -> list[int]:
        """A template writes its own special tokens."""
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        text.encode()  # which explains a lone surrogate better than the tokenizer would
        return self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids

    def _render(self, messages: Sequence[Message]) -> str:
        if not self.template:
            raise ValueError(f"{self._folder} has no chat template, so a prompt must be a string or token ids")
        for message in messages:
            if not (isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}):
                raise ValueError(f'each message must be a dict with a "role" and a "content", got {message!r:.100}')
        import_extra("jinja2", "a chat template")
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # What transformers gives a template. Its `generation` blocks only mark text for training.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        source = re.sub(
            r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), self.template
        )
        special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in (self._json("special_tokens_map.json") | self._json("tokenizer_config.json")).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        try:
            template = jinja.from_string(source)
            return template.render(special, messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template of {self._folder} failed: {error}") from error

    def tokens(self, choices: Iterable[Choice]) -> Iterator[Token]:
        """A token whose text may yet change is held back for a step, so that the last can bring what is left."""
        if not (self._find("tokenizer.json") and importlib.util.find_spec("tokenizers")):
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
            is_whole = tokenizer.decode([choice.id]) and not _BYTE_TOKEN.fullmatch(tokenizer.id_to_token(choice.id))
            if is_whole and not text.endswith("\ufffd"):
                token, shown, pending, held = held, pending, [], None
                yield token
        if held:
            yield held


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
