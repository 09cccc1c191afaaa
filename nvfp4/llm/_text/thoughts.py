"""Finds the markers around the thought (the reasoning) that comes before a model's answer, and tracks it."""

import re
from typing import NamedTuple

# Most families close a thought with a tag such as </think>, [/THINK] or </seed:think>, and open it without the slash.
_CLOSING_TAG = re.compile(r"(?i)[<\[◁]\|?/[\w:]{0,20}?(think|thinking|thought|reasoning)\|?[>\]▷]")


class ThoughtMarkers(NamedTuple):
    start: str
    end: str


_USUAL = ThoughtMarkers("<think>", "</think>")
_UNPAIRED = (
    ThoughtMarkers("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtMarkers("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ThoughtMarkers("<|begin_of_thought|>", "<|end_of_thought|>"),
    ThoughtMarkers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
)


def find_markers(template: str) -> ThoughtMarkers:
    """Returns the thought markers that appear in a chat template, or <think> and </think> if it has none."""
    for markers in _USUAL, *_UNPAIRED:
        if markers.end in template:
            return markers
    closing = _CLOSING_TAG.search(template)
    return ThoughtMarkers(closing[0].replace("/", ""), closing[0]) if closing else _USUAL


class Thought:
    """Follows an answer's tokens, to tell which of them belong to its thought.

    is_open: whether the prompt has opened a thought. If not, the answer's first words may open one.
    """

    def __init__(self, markers: ThoughtMarkers, *, is_open: bool) -> None:
        self.is_open, self._may_open = is_open, not is_open
        self.start, self._end = markers.start.encode(), markers.end.encode()
        self._recent = b""  # This keeps enough of the latest bytes to find a marker that spans several tokens.
        self._has_just_ended = False

    def advance(self, spelling: bytes) -> bytes:
        """Consumes a token's bytes, and returns those that are neither in the thought nor newlines just after it."""
        if self._may_open:
            self._recent = (self._recent + spelling).lstrip()
            self.is_open = self.is_open or self._recent.startswith(self.start)
            self._may_open = not self.is_open and self.start.startswith(self._recent)
            if self.is_open:
                spelling, self._recent = self._recent, b""
        if self.is_open:
            thought, end, spelling = (self._recent + spelling).partition(self._end)
            self._recent, self.is_open = thought[-len(self._end) :], not end
            self._has_just_ended = bool(end)
        if self._has_just_ended:
            spelling = spelling.lstrip(b"\n")
            self._has_just_ended = not spelling
        return spelling
