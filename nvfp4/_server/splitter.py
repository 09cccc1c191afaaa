"""Splits an answer's text into reasoning, content and tool calls as it comes, wherever its tokens end.

start → [thought] → first words → content → calls
"""

import re
from collections.abc import Callable

from .calls import BARE_STARTS, OPENERS, Schemas, read_calls
from .errors import Json

THINK, END_THINK = "<think>", "</think>"


class _Markers:
    """The blanks before a marker go with it."""

    def __init__(self, markers: tuple[str, ...], blanks: str) -> None:
        starts = (re.escape(each[:length]) for each in markers for length in range(len(each)))
        self._whole, self._start = re.compile("|".join(map(re.escape, markers))), re.compile(rf"({'|'.join(starts)})\Z")
        self._blanks = blanks

    def split(self, text: str, is_last: bool) -> tuple[str, str, bool]:
        """The text that is before any marker, the rest, and whether that has a whole one."""
        whole = self._whole.search(text)
        if is_last and not whole:
            return text, "", False
        found = whole or self._start.search(text)
        sure = text[: found.start() if found else None].rstrip(self._blanks)
        return sure, text[len(sure) :], bool(whole)


_END_OF_THOUGHT, _START_OF_CALLS = _Markers((END_THINK,), "\n"), _Markers(OPENERS, " \n")


class Splitter:
    """`schemas` is empty if there are no tools. All that follows the start of a call is held until the end, since only
    then is it known to parse.
    """

    def __init__(self, schemas: Schemas, *, is_thinking: bool) -> None:
        self._schemas, self._held, self._call_texts = schemas, "", list[str]()
        self._read: Callable[[Json, bool], None] = self._thought if is_thinking else self._start
        self._has_reasoning = self._has_content = self._follows_a_thought = False

    def feed(self, text: str, *, is_last: bool = False) -> Json:
        """The fields of a delta."""
        delta: Json = {}
        self._held += text
        while True:
            (read := self._read)(delta, is_last)
            if self._read == read:
                return {name: value for name, value in delta.items() if value}

    def _start(self, delta: Json, is_last: bool) -> None:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held, self._read = text.removeprefix(THINK), self._thought
        elif is_last or not THINK.startswith(text):
            self._read = self._first_words

    def _thought(self, delta: Json, is_last: bool) -> None:
        text = self._held if self._has_reasoning else self._held.lstrip("\n")
        delta["reasoning_content"], self._held, is_over = _END_OF_THOUGHT.split(text, is_last)
        self._has_reasoning |= bool(delta["reasoning_content"])
        if is_over:
            self._held = self._held.partition(END_THINK)[2]
            self._read, self._follows_a_thought = self._first_words, True

    def _first_words(self, delta: Json, is_last: bool) -> None:
        if self._follows_a_thought:
            self._held = self._held.lstrip("\n")
        text = "".join(self._held.split())
        if self._schemas and text.startswith(BARE_STARTS):
            self._read = self._calls
        elif is_last or not (any(each.startswith(text) for each in BARE_STARTS) if self._schemas else not self._held):
            self._read = self._content

    def _content(self, delta: Json, is_last: bool) -> None:
        if not self._schemas:
            delta["content"], self._held = self._held, ""
            return
        delta["content"], self._held, has_call = _START_OF_CALLS.split(self._held, is_last)
        self._has_content |= bool(delta["content"])
        if has_call:
            self._read = self._calls

    def _calls(self, delta: Json, is_last: bool) -> None:
        self._call_texts.append(self._held)
        self._held = ""
        if is_last:
            rest, delta["tool_calls"] = read_calls("".join(self._call_texts), self._schemas)
            is_first = delta["tool_calls"] and not self._has_content
            delta["content"] = delta.get("content", "") + (rest.lstrip() if is_first else rest)
