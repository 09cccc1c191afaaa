"""Turns an answer's ids into text as they arrive."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ._sampling import Choice
from ._tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_CHARACTER = 4  # in bytes of UTF-8

# A byte-level vocabulary spells a visible byte as its Latin-1 letter, and the others with the letters from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE)))
}


class Token(NamedTuple):
    id: int
    text: str  # empty if it only begins a character, which then comes with a later token
    logprob: float  # the model's own, before temperature, top-k and top-p


Token.__module__ = "nvfp4.llm"


class _TokenWithoutText(Token):
    reason: str

    @property
    def text(self) -> str:
        raise ValueError(f"this token has no text: {self.reason}")


class Detokenizer:
    """Takes constant time for each token. Bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous: list[int] = []  # the last id that had text, which decides whether the next has its space
        # The prompt may end within a character.
        last = itertools.islice(filter(self._spelling, reversed(prompt)), _LONGEST_CHARACTER)
        for token_id in reversed(list(last)):
            self.step(token_id)

    @property
    def is_within_a_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def step(self, token_id: int) -> str:
        """The characters whose last byte this token has."""
        if not (spelling := self._spelling(token_id)):
            return ""
        text = self._utf8.decode(self._bytes(token_id, spelling))
        self._previous = [token_id]
        return text

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _spelling(self, token_id: int) -> str | None:
        return None if token_id in self._tokenizer.special_ids else self._tokenizer.spelling(token_id)

    def _bytes(self, token_id: int, spelling: str) -> bytes:
        tokenizer = self._tokenizer
        if tokenizer.is_byte_level:
            is_in_bytes = all(letter in _BYTE_OF_LETTER for letter in spelling)  # an added token need not be
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling) if is_in_bytes else spelling.encode()
        byte = tokenizer.has_byte_fallback and _BYTE_TOKEN.fullmatch(spelling)
        if byte and (self._previous or byte[1] != "20"):  # a first space is the decoder's to keep or drop
            return bytes.fromhex(byte[1])
        return tokenizer.decode([*self._previous, token_id])[len(tokenizer.decode(self._previous)) :].encode()


def with_text(choices: Iterable[Choice], detokenizer: Detokenizer) -> Iterator[Token]:
    """A token that ends within a character waits for the next, so that the last can bring what is left over."""
    held = None
    for choice in choices:
        if held:
            yield held
        held = Token(choice.id, detokenizer.step(choice.id), choice.logprob)
        if not detokenizer.is_within_a_character:
            yield held
            held = None
    if held:
        yield held._replace(text=held.text + detokenizer.finish())


def without_text(choices: Iterable[Choice], reason: str) -> Iterator[Token]:
    """Ids need no tokenizer, so one that cannot be read is an error only for whoever takes `text`."""
    for choice in choices:
        token = _TokenWithoutText(choice.id, None, choice.logprob)  # type: ignore[arg-type]
        token.reason = reason
        yield token
