"""Converts between text and ids with a checkpoint's tokenizer and chat template, each loaded on first use."""

import functools
import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import PromptTooLong, TemplateError
from .grammar import Constraint, Vocabulary
from .template import MOST_CHARACTERS, Message, Template, Tool, plain_messages, read_template
from .thoughts import Thought, ThoughtMarkers, find_markers
from .tokenizer import Tokenizer
from .tokenizer_files import has_tokenizer
from .writer import Detokenizer, TextWriter, TokenWriter, token_bytes

_CHUNK_CHARACTERS = 2**16
# A prompt of up to this many characters is encoded in one go, so a refusal can give its exact number of tokens.
_ALWAYS_ENCODED = 2**19


class Text:
    """Holds one model's tokenizer and chat templates.

    `folder` is None for a model that was not loaded from files. `chat_template` overrides the folder's template, and
    `tokenizer_folder` its tokenizer. That one's template is used only if the model has none.
    """

    def __init__(
        self,
        folder: Path | None,
        model_config: dict[str, Any],
        chat_template: str | None = None,
        tokenizer_folder: Path | None = None,
    ) -> None:
        self._tokenizer_folder = tokenizer_folder or folder
        self._folder, self._model_config, self._given_template = folder, model_config, chat_template
        self._vocabulary: Vocabulary | None = None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer_folder is None:
            raise ValueError("this model has no tokenizer, so it takes and gives only token ids")
        return Tokenizer(self._tokenizer_folder, self._model_config)

    @functools.cached_property
    def template(self) -> Template | None:
        return self._read_template("default")

    @functools.cached_property
    def _tool_template(self) -> Template | None:
        return self._read_template("tool_use")

    @functools.cached_property
    def thought_markers(self) -> ThoughtMarkers:
        return find_markers(self.template.source if self.template else "")

    def encode(
        self,
        prompt: str | Sequence[Message],
        context: int,
        tools: Sequence[Tool] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        is_continued: bool = False,
    ) -> list[int]:
        """Returns the ids of a string or a chat. One far longer than `context` is refused before it is all encoded."""
        if isinstance(prompt, str):
            _check_characters(prompt, context)
            self._check_tokens(prompt, context)
            return self.tokenizer.encode(prompt)
        pieces, control_tokens = self.render(prompt, context, tools, options, is_continued=is_continued)
        self._check_tokens("".join(pieces), context)
        return self.tokenizer.encode_chat(pieces, control_tokens)

    def render(
        self,
        chat: Sequence[Message],
        context: int,
        tools: Sequence[Tool] | None,
        options: Mapping[str, Any] | None,
        *,
        is_continued: bool = False,
    ) -> tuple[list[str], frozenset[str]]:
        """Returns the chat as alternating text and control tokens, and the set of tokens that count as control tokens.

        is_continued: whether to cut the text off at the end of the last message's content, which the answer continues.
        """
        if not (template := self.template if tools is None else self._tool_template):
            raise TemplateError(
                "this model has no chat template, so a prompt must be a string or token ids, or pass chat_template="
            )
        given = {"messages": plain_messages(chat), "tools": tools, "template_options": options or {}}
        texts = [_to_json(name, value) for name, value in given.items()]
        _check_characters("".join(texts), context)
        messages, schemas, chosen = map(json.loads, texts)
        control_tokens = self.tokenizer.control_tokens(template.source)
        variables = {**self.tokenizer.named_tokens, "add_generation_prompt": not is_continued, "documents": None}
        end = _mark_the_end(messages[-1]) if is_continued else None
        pieces = template.render({**chosen, "messages": messages, "tools": schemas}, variables, control_tokens)
        if end is not None:
            pieces = _cut_at(end, pieces)
        return pieces, control_tokens

    def decode(self, ids: list[int]) -> str:
        """Returns the text of `ids`. Without a BOS they are taken to continue some text, so a leading space is kept."""
        before = [] if self.tokenizer.starts_with_bos(ids) else self.tokenizer.word_ids
        detokenizer = Detokenizer(self.tokenizer, before)
        return "".join(map(detokenizer.step, ids)) + detokenizer.finish()

    def end_ids(self, model_stop_ids: frozenset[int]) -> frozenset[int]:
        """Returns the ids that end a turn: the tokenizer's EOS, and the special tokens among config.json's stop ids.

        Often only one of those files names the end of a turn. But config.json may have kept its class's default, such
        as Llama's 2, which is "#" in a byte-level vocabulary, so its ordinary tokens do not count.
        """
        eos_id = self.tokenizer.eos_id
        return (model_stop_ids & self.tokenizer.special_ids).union(() if eos_id is None else [eos_id])

    def writer(self, prompt: Sequence[int], stop: Sequence[str] = (), *, is_chat: bool = False) -> TokenWriter:
        """Returns the writer that turns the ids generated after `prompt` into `Token`s.

        In a chat, stop strings are not looked for in the thought, unless one of them contains the thought's end marker.
        """
        if not stop and (self._tokenizer_folder is None or not has_tokenizer(self._tokenizer_folder)):
            return TokenWriter()
        try:
            spares_thought = is_chat and stop and not any(self.thought_markers.end in each for each in stop)
            thought = self._thought_after(prompt) if spares_thought else None
            return TextWriter(Detokenizer(self.tokenizer, prompt), stop, thought)
        except ValueError as error:
            if stop:
                raise ValueError(f"stop strings need a tokenizer: {error}") from error
            return TokenWriter(str(error))

    def token_bytes(self, token_id: int) -> bytes:
        return token_bytes(self.tokenizer, token_id)

    def ends_with(self, ids: Sequence[int], marker: str) -> bool:
        """Returns whether the text of `ids` ends with `marker`, ignoring a few tokens of trailing whitespace."""
        return b"".join(map(self.token_bytes, ids[-2 * len(marker) :])).rstrip().endswith(marker.encode())

    def constraint(
        self, source: str, thought_source: str | None, prompt: Sequence[int], stop_ids: Collection[int], vocabulary: int
    ) -> Constraint:
        """Returns a constraint for the answer to `prompt`.

        The model may think first if its template mentions thoughts, and the prompt does not end by closing one.
        """
        if self._vocabulary is None:
            self._vocabulary = Vocabulary(list(map(self.token_bytes, range(vocabulary))), self.tokenizer.special_ids)
        end, thought = self.thought_markers.end, self._thought_after(prompt)
        may_think = self.template is not None and end in self.template.source and not self.ends_with(prompt, end)
        return Constraint(
            self._vocabulary, source, stop_ids, thought, may_think=may_think, thought_source=thought_source
        )

    def _thought_after(self, prompt: Sequence[int]) -> Thought:
        return Thought(self.thought_markers, is_open=self.ends_with(prompt, self.thought_markers.start))

    def _read_template(self, name: str) -> Template | None:
        if self._given_template is not None:
            return Template(self._given_template)
        sources = (read_template(folder, name) for folder in (self._folder, self._tokenizer_folder) if folder)
        return next((Template(source) for source in sources if source), None)

    def _check_tokens(self, text: str, context: int) -> None:
        """Counts a long text's tokens a chunk at a time, and raises as soon as they clearly exceed the context.

        Cutting text into chunks can add a few tokens, so this leaves a margin. The caller checks the exact count.
        """
        if len(text) <= _ALWAYS_ENCODED:
            return
        count = 0
        for end in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
            count += self.tokenizer.count(text[end - _CHUNK_CHARACTERS : end])
            if count > 1.1 * context + 100:
                raise PromptTooLong(
                    f"the prompt has more than {context} tokens, and the context holds {context}", count
                )


def _mark_the_end(message: dict[str, Any]) -> str:
    """Appends a random word to a message's text and returns it, so that the text's end can be found once rendered."""
    content, mark = message.get("content"), secrets.token_hex(16)
    part, key = (content[-1], "text") if isinstance(content, list) and content else (message, "content")
    if message.get("tool_calls") or not (isinstance(part, dict) and isinstance(part.get(key), str)):
        raise ValueError("the last message must end with text, and have no tool calls, to be continued")
    part[key] += mark
    return mark


def _cut_at(mark: str, pieces: list[str]) -> list[str]:
    for at, piece in enumerate(pieces):
        if mark in piece:
            return [*pieces[:at], piece.partition(mark)[0]]
    raise TemplateError("the chat template of this model does not write the last message, so it cannot be continued")


def _check_characters(text: str, context: int) -> None:
    if len(text) > MOST_CHARACTERS:
        raise PromptTooLong(
            f"the prompt is longer than the limit of {MOST_CHARACTERS:,} characters, "
            f"and the context holds {context} tokens",
            context + 1,
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the prompt is not text: it has {text[error.start]!a}, a lone surrogate or a byte that is not UTF-8"
        ) from None


def _to_json(name: str, given: Any) -> str:
    def as_dict(value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"got {type(value).__name__}")
        return dict(value)

    try:
        return json.dumps(given, ensure_ascii=False, allow_nan=False, default=as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} may hold only strings, numbers, lists and dicts: {error}") from None
