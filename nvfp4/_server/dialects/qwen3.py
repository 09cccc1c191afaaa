"""Handles the calls of Qwen2.5, Qwen3 and the many templates like theirs.

<tool_call>
{"name": NAME, "arguments": {...}}
</tool_call>
"""

import json
import re

from ..errors import Json
from .cursor import Cursor, Markers, Waits
from .dialect import Calls, Dialect, Outcome
from .json_text import json_call_rule, read_json_call
from .lark import Lark, Tool

CALL, END_CALL = "<tool_call>", "</tool_call>"
_TAGS = Markers((CALL, END_CALL))


class Qwen3(Dialect):
    opener, markers = CALL, (CALL, END_CALL)

    def matches_template(self) -> bool:
        return CALL in self.shown

    def read(self, cursor: Cursor, calls: Calls) -> Waits[Outcome]:
        yield from cursor.accept(CALL)
        yield from cursor.skip_spaces()
        start = cursor.at
        if not (yield from cursor.sees("{")):
            return Outcome.NO_CALL
        if (outcome := (yield from read_json_call(cursor, calls))) is Outcome.MALFORMED:
            cursor.at = start
            yield from skip_to_closing_tag(cursor)
        elif outcome is Outcome.WHOLE:
            yield from cursor.skip_spaces()
            yield from cursor.accept("}")  # Tolerate one closing brace too many.
            yield from cursor.skip_spaces()
            yield from cursor.accept(END_CALL)
        return outcome

    def rule_after_opener(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        return tagged_calls(lark, f'{json_call_rule(lark, tools)} "}}"', is_parallel)

    def fit(self, messages: list[Json]) -> list[Json]:
        """Writes calls into the content if the template asks for this form but leaves them out, as SmolLM3's does."""
        if not self.matches_template() or re.search(r"\bkey\b", self.shown):
            return messages
        return [_with_calls_in_content(each) if each.get("tool_calls") else each for each in messages]


def _with_calls_in_content(message: Json) -> Json:
    functions = (each["function"] for each in message["tool_calls"])
    texts = (
        json.dumps({"name": each["name"], "arguments": each["arguments"]}, ensure_ascii=False) for each in functions
    )
    parts = [message["content"], *(f"{CALL}\n{text}\n{END_CALL}" for text in texts)]
    return message | {"content": "\n".join(filter(None, parts)), "tool_calls": []}


def tagged_calls(lark: Lark, call: str, is_parallel: bool) -> str:
    """Returns the rule for what follows the first <tool_call>. Some templates end the last call with a newline."""
    closed = lark.rule(rf'"\n" ({call}) "\n" {lark.marker(END_CALL)}')
    return rf'{closed} ("\n" {lark.marker(CALL)} {closed})* "\n"?' if is_parallel else closed


def skip_to_closing_tag(cursor: Cursor) -> Waits[None]:
    """Moves past the </tool_call> that closes the call that the cursor is in, and so past any calls that it quotes."""
    depth = 1
    while depth and (tag := (yield from cursor.until(_TAGS))):
        cursor.at += len(tag)
        depth += 1 if tag == CALL else -1
