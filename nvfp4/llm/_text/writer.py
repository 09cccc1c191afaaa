"""Turns an answer's ids into text as they arrive."""

import bisect
import codecs
import collections
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._sampling import Choice
from .byte_level import BYTE_OF_LETTER
from .thoughts import Thought
from .tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_CHARACTER = 4  # This is in bytes of UTF-8.


class Token(NamedTuple):
    id: int
    text: str  # This is empty if the token only begins a character, which then comes with a later token.
    logprob: float  # This is the model's own, before any penalty, temperature or filter.
    top: list[tuple[int, float]]  # These are the likeliest ids with their logprobs, also before any of those.

    def __hash__(self) -> int:
        return hash(self.id)


Token.__module__ = "nvfp4.llm"


class _TokenWithoutText(Token):
    reason: str

    @property
    def text(self) -> str:
        raise ValueError(f"this token has no text: {self.reason}")


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """Returns the bytes that a token adds in the middle of a text. For a special token, returns its spelling."""
    spelling = tokenizer.spelling(token_id) or ""
    if token_id in tokenizer.special_ids or not spelling:
        return spelling.encode()
    return _bytes_after(tokenizer, tokenizer.word_ids, token_id, spelling)


def _bytes_after(tokenizer: Tokenizer, previous: list[int], token_id: int, spelling: str) -> bytes:
    if tokenizer.is_byte_level:
        # An added token may be spelled as plain text.
        is_in_bytes = all(letter in BYTE_OF_LETTER for letter in spelling)
        return bytes(BYTE_OF_LETTER[letter] for letter in spelling) if is_in_bytes else spelling.encode()
    byte = tokenizer.has_byte_fallback and _BYTE_TOKEN.fullmatch(spelling)
    # At the start of a text, the tokenizer's decoder decides whether a space is kept.
    if byte and (previous or byte[1] != "20"):
        return bytes.fromhex(byte[1])
    return tokenizer.decode([*previous, token_id])[len(tokenizer.decode(previous)) :].encode()


class Detokenizer:
    """Decodes ids incrementally, in constant time for each token. Bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # This holds the last id that had text, which decides whether the next token keeps its leading space.
        self._previous: list[int] = []
        # The prompt may end partway through a character, so its last few tokens are decoded first.
        last = itertools.islice(filter(self._spelling, reversed(prompt)), _LONGEST_CHARACTER)
        for token_id in reversed(list(last)):
            self.step(token_id)

    @property
    def is_within_a_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def step(self, token_id: int) -> str:
        """Consumes a token, and returns the characters that it completes."""
        if not (spelling := self._spelling(token_id)):
            return ""
        text = self._utf8.decode(_bytes_after(self._tokenizer, self._previous, token_id, spelling))
        self._previous = [token_id]
        return text

    def token_bytes(self, token_id: int) -> bytes:
        return token_bytes(self._tokenizer, token_id)

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _spelling(self, token_id: int) -> str | None:
        return None if token_id in self._tokenizer.special_ids else self._tokenizer.spelling(token_id)


Emit = Callable[[Token], None]


class TokenWriter:
    """Turns the sampler's choices into `Token`s without text, for a model that has no usable tokenizer.

    `reason` says why the tokenizer could not be read. Ids need no tokenizer, so it is raised only when a token's `text`
    is accessed. Without a `reason`, `text` is empty.
    """

    has_stopped = False

    def __init__(self, reason: str | None = None) -> None:
        self._reason = reason

    def write(self, choice: Choice, emit: Emit) -> None:
        token = Token(choice.id, "", choice.logprob, list(choice.top))
        if self._reason:
            token = _TokenWithoutText(*token)
            token.reason = self._reason
        emit(token)

    def finish(self, emit: Emit) -> None:
        """Emits any tokens that were held back. This class holds none."""


class TextWriter(TokenWriter):
    """Turns the sampler's choices into `Token`s with text, and ends the answer at a stop string.

    Tokens are held back while they end partway through a character, or while their text may be the start of a stop
    string. A token with no text belongs to the next character, so none of a stop string's bytes is ever emitted. The
    tokens of a `thought` are not searched for stop strings.
    """

    def __init__(self, detokenizer: Detokenizer, stop: Sequence[str] = (), thought: Thought | None = None) -> None:
        self._detokenizer, self._stop, self._thought = detokenizer, sorted(stop), thought
        self._held = collections.deque[Token]()
        # The held tokens' text is `_cleared_length` characters that are in no stop string, and then `_maybe_stop`.
        self._cleared_length = 0
        self._maybe_stop = ""

    def write(self, choice: Choice, emit: Emit) -> None:
        text = self._detokenizer.step(choice.id)
        self._held.append(Token(choice.id, text, choice.logprob, list(choice.top)))
        if self._thought and not self._thought.advance(self._detokenizer.token_bytes(choice.id)):
            self._cleared_length += len(self._maybe_stop) + len(text)
            self._maybe_stop = ""
        else:
            self._scan(text)
        if self.has_stopped or not (self._maybe_stop or self._detokenizer.is_within_a_character):
            return self._flush(emit)
        # The last token is held back, so that `finish` can attach any incomplete character to it.
        while len(self._held) > 1 and max(len(self._held[0].text), 1) <= self._cleared_length:
            self._cleared_length -= len(self._held[0].text)
            emit(self._held.popleft())

    def finish(self, emit: Emit) -> None:
        if self._held:
            rest, last = self._detokenizer.finish(), self._held.pop()
            self._held.append(last._replace(text=last.text + rest))
            self._scan(rest)
            self._flush(emit)

    def _scan(self, new: str) -> None:
        text = self._maybe_stop + new
        matches = [at for each in self._stop if (at := text.find(each)) >= 0]
        starts = (at for at in range(len(text)) if self._begins_a_stop(text[at:]))
        cleared = min(matches) if matches else next(starts, len(text))
        self.has_stopped = bool(matches)
        self._cleared_length += cleared
        self._maybe_stop = text[cleared:]

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect.bisect_left(self._stop, text)
        return at < len(self._stop) and self._stop[at].startswith(text)

    def _flush(self, emit: Emit) -> None:
        """Emits the held tokens. If a stop string matched, the token where it starts is cut and the rest dropped."""
        for token in self._held:
            if not self.has_stopped:
                emit(token)
            elif self._cleared_length > 0:
                emit(token._replace(text=token.text[: self._cleared_length]))
                self._cleared_length -= len(token.text)
        self._held.clear()
        self._cleared_length = 0
