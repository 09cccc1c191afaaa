"""Turns an answer's text into events as it comes, wherever its tokens end.

An answer is a thought, if it has one, and then content with calls among it. The blank lines around a thought, and the
blanks before a call, belong to the markup.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from ..events import Arguments, CallStart, End, Event, Text, Thought
from .cursor import Cursor, Markers, TextWasCut, Waits
from .dialect import Calls, Dialect, Outcome
from .schemas import Parameters

_NEWLINES, _NOTHING = re.compile("\n*"), Markers(())


class _Ended(Exception):
    """Ends the answer here, whatever the model goes on to write."""

    def __init__(self, reason: Literal["stop", "length"], stop_string: str | None = None) -> None:
        self.reason, self.stop_string = reason, stop_string


class Parser:
    """Parses one answer. Its last event is an End, which may come before the text ends.

    is_thinking: whether the prompt has opened a thought.
    stop: strings that end the answer where its content has them. A thought or a call may have them freely.
    """

    def __init__(
        self,
        dialects: Sequence[Dialect],
        tools: Mapping[str, Parameters],
        thought_markers: tuple[str, str],
        *,
        is_thinking: bool = False,
        is_parallel: bool = True,
        stop: Sequence[str] = (),
    ) -> None:
        self._dialects = dialects if tools else []
        self._tools, self._is_parallel = tools, is_parallel
        self._thought_start, self._thought_end = thought_markers
        self._openers = [it for each in self._dialects for it in (each.opener, each.line_opener) if it]
        self._cursor, self._stops, self._events = Cursor(), Markers(stop), list[Event]()
        self._is_thinking, self._has_content = is_thinking, False
        self._calls = Calls(tools, self._emit_call, is_parallel=is_parallel, is_in_thought=False)
        self._words_end = 0  # The content so far ends here, not counting trailing whitespace.
        self._part_start = 0  # The current thought or stretch of content starts here.
        self._fences, self._fences_counted = 0, 0
        self.is_in_call = False
        self.settled = 0  # All text before this position has been emitted in events, or is markup.
        self.thought_length = 0  # This includes the thought's markers.
        self._steps = self._read()

    def feed(self, text: str) -> list[Event]:
        self._cursor.append(text)
        next(self._steps, None)
        events, self._events = self._events, []
        return _merged(events) if len(events) > 1 else events

    def finish(self, *, is_cut: bool) -> list[Event]:
        """Returns the last events. `is_cut` means that the answer hit its token limit before the end of its turn."""
        self._cursor.is_over, self._cursor.is_cut = True, is_cut
        return self.feed("")

    def _read(self) -> Waits[None]:
        cursor = self._cursor
        try:
            try:
                yield from self._read_thought()
                yield from self._read_content()
            except TextWasCut:
                pass
            if self._is_thinking:
                self._emit_thought(cursor.length)
            elif self._calls.count:
                self._emit_text(self.settled + len(cursor.slice(self.settled, cursor.length).rstrip()), is_last=True)
            else:
                self._emit_text(cursor.length, is_last=True)
            self.settled = cursor.length
            raise _Ended("length" if cursor.is_cut else "stop")
        except _Ended as end:
            has_calls = end.reason == "stop" and self._calls.count
            self._events.append(End("calls") if has_calls else End(end.reason, end.stop_string))

    # The thought

    def _read_thought(self) -> Waits[None]:
        cursor = self._cursor
        if not self._is_thinking:
            yield from cursor.skip_spaces()
            if not (yield from cursor.accept(self._thought_start)):
                cursor.at = 0
                return
            self._is_thinking = True
        yield from self._skip_newlines()
        markers = Markers([self._thought_end, *self._openers])
        while marker := (yield from cursor.until(markers, self._take_thought)):
            if marker == self._thought_end:
                self._emit_thought(self.settled + len(cursor.slice(self.settled, cursor.at).rstrip("\n")))
                cursor.at += len(marker)
                self._is_thinking, self.thought_length = False, cursor.at
                return (yield from self._skip_newlines())
            start = cursor.at
            yield from self._read_calls_in_thought(marker)
            if cursor.at == start:
                cursor.at += len(marker)

    def _read_calls_in_thought(self, opener: str) -> Waits[None]:
        """Reads calls inside a thought. They count only if they end the turn, and are otherwise just its text."""
        cursor, start, events = self._cursor, self._cursor.at, list[Event]()
        calls = Calls(self._tools, events.append, is_parallel=self._is_parallel, is_in_thought=True)
        ends_turn = False
        try:
            while (outcome := (yield from self._read_call(opener, calls))) is Outcome.WHOLE:
                yield from cursor.skip_spaces()
                if ends_turn := not (yield from cursor.peek()):
                    break
                opener = yield from self._opener_at_cursor()
        except TextWasCut:
            # What follows may be a value that was cut short, so nothing in it is a call.
            self._dialects = []
            cursor.at = cursor.length
            outcome = Outcome.UNFINISHED
        # A call that was only mentioned, and never finished, swallows the thought's end marker, and may seem to be
        # closed by a later, real call.
        thought_end = cursor.slice(start, cursor.at).find(self._thought_end)
        if thought_end >= 0 and (calls.has_open_quote or outcome in (Outcome.UNFINISHED, Outcome.MALFORMED)):
            cursor.at = start + thought_end
        elif ends_turn and not calls.unknown_count:
            self._emit_thought(self.settled + len(cursor.slice(self.settled, start).rstrip("\n")))
            self._events += events
            self._calls, self.settled = calls, cursor.length
            raise _Ended("stop")

    def _opener_at_cursor(self) -> Waits[str]:
        for opener in self._openers:
            if (yield from self._cursor.sees(opener)):
                return opener
        return self._thought_end  # No dialect has this opener.

    def _skip_newlines(self) -> Waits[None]:
        def skip(_: str) -> None:
            self.settled = self._cursor.at

        skip("")
        yield from self._cursor.run(_NEWLINES, skip)
        self._part_start = self._fences_counted = self._cursor.at
        self._fences = 0

    def _take_thought(self, piece: str) -> None:
        if words := piece.rstrip("\n"):
            self._emit_thought(self._cursor.at - len(piece) + len(words))

    def _emit_thought(self, stop: int) -> None:
        if stop > self.settled:
            self._events.append(Thought(self._cursor.slice(self.settled, stop)))
            self.settled = self.thought_length = stop

    # The content

    def _read_content(self) -> Waits[None]:
        cursor = self._cursor
        if self._is_thinking:
            return
        yield from self._read_call_in_content("")
        openers = Markers(self._openers)
        while opener := (yield from cursor.until(openers if self._dialects else _NOTHING, self._take_content)):
            yield from self._read_call_in_content(opener)

    def _read_call_in_content(self, opener: str) -> Waits[None]:
        cursor, calls, start = self._cursor, self._calls, self._cursor.at
        count, unknown_count = calls.count, calls.unknown_count
        try:
            outcome = yield from self._read_call(opener, calls)
        except TextWasCut:
            if calls.count > count or (opener and calls.unknown_count == unknown_count):
                self._emit_text(self._words_end, is_last=True)
                self.settled = cursor.length  # The markup of a call that was cut off is not content.
            raise
        if outcome is Outcome.UNFINISHED and calls.count > count:
            self.settled = cursor.length
            raise _Ended("length")
        if outcome is Outcome.UNFINISHED:
            self._dialects = []
        if calls.count == count or calls.unknown_count > unknown_count:
            cursor.at = max(cursor.at, start + len(opener))
            if calls.count > count:
                self.settled = max(self.settled, start)
            return self._take_content(cursor.slice(start, cursor.at))
        self.settled = self._part_start = self._fences_counted = cursor.at
        if not self._is_parallel:
            raise _Ended("stop")
        if not self._has_content:
            yield from cursor.skip_spaces()
            self.settled = cursor.at

    def _take_content(self, piece: str) -> None:
        if words := piece.rstrip(" \n") if self._tools else piece:
            self._words_end = self._cursor.at - len(piece) + len(words)
            self._emit_text(self._words_end, is_last=False)

    def _emit_text(self, stop: int, *, is_last: bool) -> None:
        """Emits content up to `stop`. Unless `is_last`, text that may be the start of a stop string is held back."""
        text = self._cursor.slice(self.settled, stop)
        length, stop_string = self._stops.search(text, is_last=is_last)
        if length:
            self._events.append(Text(text[:length]))
            self.settled, self._has_content = self.settled + length, True
        if stop_string:
            raise _Ended("stop", stop_string)

    def _emit_call(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._emit_text(self._words_end, is_last=True)
        self._events.append(event)

    # Calls, in either the thought or the content

    def _read_call(self, opener: str, calls: Calls) -> Waits[Outcome]:
        """Tries each dialect that has this opener. The cursor stays where it is if there is no call."""
        cursor, start = self._cursor, self._cursor.at
        for dialect in self._dialects:
            if opener == dialect.opener or (opener and opener == dialect.line_opener and self._starts_a_line()):
                self.is_in_call = True
                outcome = yield from dialect.read(cursor, calls)
                self.is_in_call = False
                if outcome is not Outcome.NO_CALL:
                    return outcome
                cursor.at = start
        return Outcome.NO_CALL

    def _starts_a_line(self) -> bool:
        """Returns whether the cursor starts a line outside any fenced code block, where a call is just an example."""
        cursor = self._cursor
        self._fences += cursor.slice(self._fences_counted, cursor.at).count("```")
        self._fences_counted = cursor.at
        return self._fences % 2 == 0 and (
            cursor.at == self._part_start or cursor.slice(cursor.at - 1, cursor.at) == "\n"
        )


def _merged(events: list[Event]) -> list[Event]:
    """Joins neighbouring pieces of one kind, since each event costs a client's time."""
    merged: list[Event] = []
    for kind, run in itertools.groupby(events, type):
        alike = list(run)
        merged += [kind("".join(str(each[0]) for each in alike))] if kind in (Thought, Text, Arguments) else alike
    return merged
