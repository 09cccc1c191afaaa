"""Handles the calls of Mistral's models, in the forms of their older and their newer templates.

[TOOL_CALLS][{"name": NAME, "arguments": {...}, "id": ID}, ...]
[TOOL_CALLS]NAME[ARGS]{...}                    with [CALL_ID]ID before [ARGS] in some
"""

import hashlib
import re

from ..errors import Json
from .cursor import Cursor, Markers, Waits
from .dialect import ID_LENGTH, ID_LETTERS, Calls, Dialect, Outcome
from .json_text import copy_arguments, json_call_rule, read_json_call
from .lark import Lark, Tool, either, text

_CALLS, _ARGS, _CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
_NAME, _ID = re.compile(r"[\w.:/-]*"), f"[a-zA-Z0-9]{{{ID_LENGTH}}}"


class Mistral(Dialect):
    opener, markers = _CALLS, (_CALLS, _ARGS, _CALL_ID)

    def matches_template(self) -> bool:
        return _CALLS in self.shown

    def read(self, cursor: Cursor, calls: Calls) -> Waits[Outcome]:
        yield from cursor.accept(_CALLS)
        yield from cursor.skip_spaces()
        is_a_list = yield from cursor.accept("[")
        outcome = yield from (_read_list if is_a_list else _read_named)(cursor, calls)
        if outcome is Outcome.MALFORMED:  # No marker closes a call, so all the remaining text may be its arguments.
            yield from cursor.until(Markers(()))
        return outcome

    def rule_after_opener(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        if _ARGS not in self.shown:
            call = lark.rule(f'{json_call_rule(lark, tools)} (", " "\\"id\\"" ": " /"{_ID}"/)? "}}"')
            return f'" "? "[" {call} (", " {call})* "]"' if is_parallel else f'" "? "[" {call} "]"'
        call_id = f"{lark.marker(_CALL_ID)} /{_ID}/" if _CALL_ID in self.shown else ""
        options = [f"{text(each.name)} {call_id} {lark.marker(_ARGS)} {lark.json_arguments(each)}" for each in tools]
        call = lark.rule(either(options))
        return f"{call} ({lark.marker(_CALLS)} {call})*" if is_parallel else call

    def fit(self, messages: list[Json]) -> list[Json]:
        """Shortens ids to nine letters and digits, and moves a thought into the content, as the templates require."""
        fitted = []
        for message in map(dict, messages):
            if "tool_calls" in message:
                message["tool_calls"] = [each | {"id": _short_id(each.get("id"))} for each in message["tool_calls"]]
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id"))
            if "[THINK]" in self.shown and (thought := message.pop("reasoning_content", None)):
                parts = {"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}
                message["content"] = list(parts)
            fitted.append(message)
        return fitted


def _read_list(cursor: Cursor, calls: Calls) -> Waits[Outcome]:
    outcome = Outcome.NO_CALL
    yield from cursor.skip_spaces()
    while (yield from cursor.sees("{")):
        if (latest := (yield from read_json_call(cursor, calls))) is not Outcome.WHOLE:
            return latest if outcome is Outcome.NO_CALL else Outcome.UNFINISHED
        outcome = latest
        yield from cursor.skip_spaces()
        if not (yield from cursor.accept(",")):
            break
        yield from cursor.skip_spaces()
    yield from cursor.accept("]")
    return outcome


def _read_named(cursor: Cursor, calls: Calls) -> Waits[Outcome]:
    name = yield from cursor.run(_NAME)
    if (yield from cursor.accept(_CALL_ID)):
        yield from cursor.run(_NAME)
    has_marker = yield from cursor.accept(_ARGS)
    yield from cursor.skip_spaces()
    if not (name and (yield from cursor.sees("{"))):
        return Outcome.MALFORMED if has_marker else Outcome.NO_CALL
    calls.start(name)
    if not (yield from copy_arguments(cursor, calls.write)):
        return Outcome.UNFINISHED
    calls.write("}")
    return Outcome.WHOLE


def _short_id(given: object) -> str:
    """Returns an id that the templates accept. Any other id is hashed, so that a chat stays the same and cached."""
    if re.fullmatch(_ID, str(given)):
        return str(given)
    digest = hashlib.sha256(str(given).encode()).digest()
    return "".join(ID_LETTERS[byte % len(ID_LETTERS)] for byte in digest[:ID_LENGTH])
