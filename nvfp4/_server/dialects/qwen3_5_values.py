"""Finds where a value ends in Qwen3.5's form, which has no escapes.

A value may quote the very tags that end one, and a model may leave a tag out. So a tag counts only if what follows it
fits, and the text waits while that is in doubt:

- Within a call that the value quotes, no tag counts, unless the quote is never closed.
- The next parameter's tag counts at once where the template would write it so. Otherwise it counts only if the tool
  has that parameter, and the rest of the call does not show it to be quoted.
- The end of the call counts, unless a later end has no call of its own to close.

Where the text can be read in two ways, one of which would run a quoted call, the call is left unfinished.
"""

import enum
import re
from collections.abc import Callable

from .cursor import Cursor, Markers, TextWasCut, Waits
from .dialect import Calls, Outcome
from .qwen3 import CALL, END_CALL, skip_to_closing_tag
from .schemas import Parameters

FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
_FUNCTION_TAGS, _PARAMETER_TAGS = Markers((FUNCTION, END_FUNCTION)), Markers((FUNCTION, PARAMETER, END_PARAMETER))
_ALL_TAGS = Markers((FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER))
_NAME = re.compile(r"[^<>\n]*")
_BEFORE_AN_END = re.compile(r"(</parameter>|<function=[^<>\n]+>)\s*\Z")
_MOST_UNCLOSED = 16  # At most this many unclosed quotes in one call are scanned to its end, which bounds the work.
_LOOK_BACK = 200  # This is more characters than a tag with a tool's name has.
# This many characters of the calls after a call are held back, in case they turn out to be quoted in it.
_MOST_HELD = 1000

Ending = str | Outcome  # This is the next parameter's name, or how the call ended.


class _Next(enum.Enum):
    END = enum.auto()
    CALL = enum.auto()
    TEXT = enum.auto()


def read_tag(cursor: Cursor, opening: str) -> Waits[str | None]:
    """Moves past a tag such as <function=NAME> and returns the name, or returns None if none comes next."""
    start = cursor.at
    if (
        (yield from cursor.accept(opening))
        and (name := (yield from cursor.run(_NAME)))
        and (yield from cursor.accept(">"))
    ):
        return name
    cursor.at = start
    return None


def accept_end(cursor: Cursor) -> Waits[int]:
    """Moves past </function> and </tool_call>, and returns how many of the two were there."""
    count = 0
    for tag in END_FUNCTION, END_CALL:
        start = cursor.at
        yield from cursor.skip_spaces()
        if (yield from cursor.accept(tag)):
            count += 1
        else:
            cursor.at = start
    return count


class ValueReader:
    """Reads the values of one call."""

    def __init__(self, cursor: Cursor, calls: Calls, parameters: Parameters) -> None:
        self._cursor, self._calls, self._parameters = cursor, calls, parameters
        self._seen: set[str] = set()
        self._lasts_until = 0  # The call is known not to end before this position.
        self._unclosed_quotes = 0
        self._is_block = False  # This says whether the current value starts on its own line.
        self._open_calls = self._open_parameters = 0  # These count the tags that it quotes and has not yet closed.

    def read(self, key: str, add: Callable[[str], None]) -> Waits[Ending]:
        """Reads the value after a parameter's tag, passes it to `add` in pieces, and returns what ended it."""
        cursor = self._cursor
        self._seen.add(key)
        self._is_block = yield from cursor.accept("\n")
        self._open_calls = self._open_parameters = 0
        added = cursor.at

        def add_up_to(stop: int) -> None:
            """Passes on the text up to `stop`, except a last newline, which may belong to the closing tag."""
            nonlocal added
            if piece := cursor.slice(added, stop).removesuffix("\n"):
                added += len(piece)
                add(piece)

        try:
            while tag := (yield from cursor.until(_ALL_TAGS, lambda _: add_up_to(cursor.at))):
                start = cursor.at
                if (ending := (yield from self._ending(tag))) is not None:
                    return ending
                cursor.at = max(cursor.at, start + len(tag))
                add_up_to(cursor.at)
        except TextWasCut:
            if self._open_calls:
                add_up_to(cursor.length)
            raise
        return Outcome.UNFINISHED

    def _ending(self, tag: str) -> Waits[Ending | None]:
        """Returns how the tag at the cursor ends the value, or None, with the cursor where the value goes on."""
        cursor, start = self._cursor, self._cursor.at
        if tag == FUNCTION:
            if (yield from _starts_a_call(cursor)) and self._unclosed_quotes < _MOST_UNCLOSED:
                self._open_calls += 1
            return None
        if self._open_calls and tag == PARAMETER:
            return None
        if self._open_calls:
            after = yield from self._what_follows_the_quote()
            if after is _Next.CALL:
                return Outcome.UNFINISHED
            if after is _Next.TEXT:
                self._open_calls -= 1
                return None
            self._open_calls, self._open_parameters = 0, 1
            self._unclosed_quotes += 1
            self._calls.has_open_quote = True
            cursor.at = start
        is_closed = yield from cursor.accept(END_PARAMETER)
        gap = yield from cursor.skip_spaces()
        ending: Ending | None
        if (key := (yield from read_tag(cursor, PARAMETER))) is None:
            ending = yield from self._end_of_call(start, is_closed)
        else:
            ending = key if (yield from self._is_next_parameter(key, start, is_closed, gap)) else None
        if ending is None:
            cursor.at = start
            if tag == END_PARAMETER:
                self._open_parameters = max(self._open_parameters - 1, 0)
            elif (yield from self._opened_parameter()) is not None:
                self._open_parameters += 1
        return ending

    def _opened_parameter(self) -> Waits[str | None]:
        """Moves past a parameter's tag, and returns its name if it is laid out as this value's own tag was."""
        name = yield from read_tag(self._cursor, PARAMETER)
        return name if not self._is_block or (yield from self._cursor.sees("\n")) else None

    def _what_follows_the_quote(self) -> Waits[_Next]:
        """Moves past the end of the innermost quoted call and any calls just after it, and returns what follows them.

        TEXT means that they were all quoted. END means that the answer stops at the first end, which was therefore the
        real call's. CALL means that calls follow up to the answer's end, which is ambiguous.
        """
        cursor = self._cursor
        if not (yield from _skip_to_unmatched_end(cursor)):
            return _Next.END
        end = cursor.at
        if (after := (yield from _what_follows(cursor))) is _Next.CALL and not self._calls.is_in_thought:
            while after is _Next.CALL and (yield from _skip_call(cursor)):
                end, after = cursor.at, (yield from _what_follows(cursor))
            after = _Next.TEXT if after is _Next.TEXT else _Next.CALL
        cursor.at = end
        return _Next.TEXT if after is _Next.CALL and self._calls.is_in_thought else after

    def _is_next_parameter(self, key: str, start: int, is_closed: bool, gap: str) -> Waits[bool]:
        cursor = self._cursor
        if key in self._seen:
            return False
        is_in_place = self._is_in_place(start)
        ends_its_line = not self._is_block or (yield from cursor.sees("\n"))
        is_as_written = is_closed and is_in_place and ends_its_line and ("\n" in gap or not self._is_block)
        if is_as_written and not self._open_parameters:
            return True
        is_allowed = key in self._parameters.names or (is_as_written and self._parameters.takes_other_names)
        if not (is_allowed and (is_closed or (is_in_place and ends_its_line))):
            return False
        after = cursor.at
        is_quoted = yield from self._is_quoted_parameter(key)
        cursor.at = after
        return not is_quoted

    def _is_quoted_parameter(self, key: str) -> Waits[bool]:
        """Returns whether the rest of the call names this parameter again, or closes more parameters than it opens."""
        cursor, depth = self._cursor, 1
        while tag := (yield from cursor.until(_PARAMETER_TAGS)):
            start = cursor.at
            if tag == FUNCTION:
                if (yield from _starts_a_call(cursor)):
                    yield from _skip_to_unmatched_end(cursor)
            elif tag == PARAMETER:
                if (name := (yield from self._opened_parameter())) == key and self._is_in_place(start):
                    return True
                depth += 0 if name is None else 1
            else:
                depth -= 1 if self._is_in_place(start) else 0
                cursor.at += len(tag)
                if depth < 0 or (yield from accept_end(cursor)):
                    return depth < 0
            cursor.at = max(cursor.at, start + len(tag))
        return False

    def _is_in_place(self, position: int) -> bool:
        """Returns whether a tag at `position` can end the value, which must start a line if the value did."""
        return not self._is_block or self._cursor.slice(position - 1, position) == "\n"

    def _end_of_call(self, start: int, is_closed: bool) -> Waits[Outcome | None]:
        cursor, calls = self._cursor, self._calls
        if start < self._lasts_until:
            return None
        tags = (yield from accept_end(cursor)) + (1 if is_closed else 0)
        end, after = cursor.at, _Next.END
        try:
            after = yield from _what_follows(cursor)
            if after is not _Next.END and tags < 2:
                return None
            if after is not _Next.END and not calls.is_in_thought and not calls.is_rest_balanced:
                if after is _Next.TEXT and (yield from _has_a_stray_tag(cursor)):
                    return None
                limit = cursor.at + _MOST_HELD if after is _Next.CALL else None
                if (yield from _skip_to_unmatched_end(cursor, limit)):
                    self._lasts_until = end + cursor.slice(end, cursor.at).rfind(END_PARAMETER)
                    return Outcome.UNFINISHED if after is _Next.CALL else None
                calls.is_rest_balanced = limit is None
        except TextWasCut:
            if tags < 2 or after is _Next.TEXT:
                raise
        cursor.at = end
        return Outcome.WHOLE


def _starts_a_call(cursor: Cursor) -> Waits[bool]:
    """Returns whether the "<function=" at the cursor continues as a call does, and moves past its tag."""
    if (yield from read_tag(cursor, FUNCTION)) is None:
        cursor.at += len(FUNCTION)
        return False
    end = cursor.at
    yield from cursor.skip_spaces()
    is_a_call = (yield from cursor.sees(PARAMETER)) or (yield from cursor.sees(END_FUNCTION))
    cursor.at = end
    return is_a_call


def _what_follows(cursor: Cursor) -> Waits[_Next]:
    """Moves past any spaces, and says what comes after the end of a call."""
    yield from cursor.skip_spaces()
    start = cursor.at
    if not (yield from cursor.peek()):
        return _Next.END
    is_wrapped = yield from cursor.accept(CALL)
    yield from cursor.skip_spaces()
    is_a_call = is_wrapped and (yield from cursor.sees("{"))
    is_a_call = is_a_call or ((yield from cursor.sees(FUNCTION)) and _is_where_a_call_starts(cursor))
    cursor.at = start
    return _Next.CALL if is_a_call else _Next.TEXT


def _is_where_a_call_starts(cursor: Cursor) -> bool:
    before = cursor.slice(cursor.at - _LOOK_BACK, cursor.at)
    return before.endswith("\n") or before.rstrip().endswith(CALL)


def _has_a_stray_tag(cursor: Cursor) -> Waits[bool]:
    """Moves to the next tag, and returns whether it is stray: one that does not start a new call."""
    tag = yield from cursor.until(_ALL_TAGS)
    return tag is not None and not (tag == FUNCTION and _is_where_a_call_starts(cursor))


def _skip_call(cursor: Cursor) -> Waits[bool]:
    """Moves past the call that comes next, and returns whether it has an end."""
    yield from cursor.accept(CALL)
    yield from cursor.skip_spaces()
    if (yield from cursor.accept(FUNCTION)):
        return (yield from _skip_to_unmatched_end(cursor))
    yield from skip_to_closing_tag(cursor)
    return True


def _skip_to_unmatched_end(cursor: Cursor, limit: int | None = None) -> Waits[bool]:
    """Moves past the first end of a call that did not start after the cursor, and returns whether there is one."""
    depth = 0
    while tag := (yield from cursor.until(_FUNCTION_TAGS, limit=limit)):
        if tag == FUNCTION:
            depth += 1 if (yield from _starts_a_call(cursor)) else 0
            continue
        # A </function> with no other tag beside it is only text, such as an XML file's.
        follows_a_tag = _BEFORE_AN_END.search(cursor.slice(cursor.at - _LOOK_BACK, cursor.at))
        if (yield from accept_end(cursor)) == 2 or follows_a_tag:
            if not depth:
                return True
            depth -= 1
    return False
