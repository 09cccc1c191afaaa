"""Reads an answer's text while it is still arriving.

A parser is a generator that yields whenever it needs more text, so it reads as if all of the text were there, and its
result cannot depend on where the tokens ended. To look ahead, it reads on and then sets `at` back.
"""

import bisect
import io
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_T = TypeVar("_T")
Waits = Generator[None, None, _T]

_WINDOW = 2048  # This many characters are searched at a time, which is more than any marker or stop string has.
_SPACES = re.compile(r"\s*")


class TextWasCut(Exception):
    """More text was needed, but the answer had reached its limit of tokens."""


class Markers:
    """Searches for a set of strings, in text that may end partway through one."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._sorted = sorted(set(markers))
        self._longest = max(map(len, self._sorted), default=0)
        self._first_letters = {each[0] for each in self._sorted}

    def search(self, text: str, *, is_last: bool) -> tuple[int, str | None]:
        """Returns how many characters are sure to come before any marker, and the marker if one follows them."""
        matches = [(at, each) for each in self._sorted if (at := text.find(each)) >= 0]
        found, marker = min(matches, default=(len(text), None))
        if not is_last:
            for at in range(max(len(text) - self._longest + 1, 0), found):
                if text[at] in self._first_letters and self._starts_a_marker(text[at:]):
                    return at, None
        return found, marker

    def _starts_a_marker(self, text: str) -> bool:
        at = bisect.bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)


class Cursor:
    """Holds the text so far and a position in it. A method that waits for text raises TextWasCut if it was cut off."""

    def __init__(self) -> None:
        self._text = io.StringIO(newline="")  # Unlike a str, this grows without being copied.
        self.at = self.length = 0
        self.is_over = self.is_cut = False

    def append(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def slice(self, start: int, stop: int) -> str:
        self._text.seek(start := max(start, 0))
        return self._text.read(max(stop - start, 0))

    def peek(self) -> Waits[str]:
        """Returns the next character, or an empty string at the end of the answer."""
        while self.at == self.length and (yield from self._more()):
            pass
        return self.slice(self.at, self.at + 1)

    def sees(self, literal: str) -> Waits[bool]:
        while (text := self.slice(self.at, self.at + len(literal))) != literal:
            if not (literal.startswith(text) and (yield from self._more())):
                return False
        return True

    def accept(self, literal: str) -> Waits[bool]:
        """Moves past the literal if it comes next."""
        if is_there := (yield from self.sees(literal)):
            self.at += len(literal)
        return is_there

    def run(self, letters: re.Pattern[str], take: Callable[[str], object] | None = None) -> Waits[str]:
        """Moves past a run of characters, such as `[a-z]*`, and returns it. `take` gets it in pieces as they come."""
        start = self.at
        while (yield from self.peek()):
            window = self.slice(self.at, self.at + _WINDOW)
            piece = match[0] if (match := letters.match(window)) else ""
            self.at += len(piece)
            if take and piece:
                take(piece)
            if len(piece) < len(window):
                break
        return self.slice(start, self.at)

    def skip_spaces(self) -> Waits[str]:
        return self.run(_SPACES)

    def until(
        self, markers: Markers, take: Callable[[str], object] | None = None, limit: int | None = None
    ) -> Waits[str | None]:
        """Moves to the start of the next marker and returns it, or None at the end of the answer or past `limit`.

        `take` gets the text that is passed over, in pieces as they come.
        """
        while True:
            window = self.slice(self.at, self.at + _WINDOW)
            has_all = self.at + len(window) == self.length
            length, marker = markers.search(window, is_last=has_all and self.is_over and not self.is_cut)
            self.at += length
            if take and length:
                take(window[:length])
            if limit is not None and self.at > limit:
                return None
            if marker or (has_all and not (yield from self._more())):
                return marker

    def _more(self) -> Waits[bool]:
        """Waits until more text arrives or the answer ends. Returns False only if the answer had already ended."""
        if self.is_cut:
            raise TextWasCut
        if self.is_over:
            return False
        yield
        return True
