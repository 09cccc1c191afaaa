"""Handles the calls of Gemma 4, whose keys have no quotes and whose strings have no escapes.

<|tool_call>call:NAME{key:<|"|>text<|"|>,count:42}<tool_call|>
"""

import functools
import json
import re
from typing import Any

from .cursor import Cursor, Markers, Waits
from .dialect import Calls, Dialect, Outcome
from .json_text import Write, copy_arguments, escaped
from .lark import ANY_TEXT, Lark, Tool, either, text
from .schemas import Inexpressible

_CALL, _END_CALL, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_KEY = "[a-zA-Z0-9_.$-]+"
_QUOTES, _NAME = Markers([_QUOTE]), re.compile(r"[\w.:/-]*")


class Gemma(Dialect):
    opener, markers = _CALL, (_CALL, _END_CALL, _QUOTE)

    def matches_template(self) -> bool:
        return f"{_CALL}call:" in self.shown

    def read(self, cursor: Cursor, calls: Calls) -> Waits[Outcome]:
        name = (yield from cursor.run(_NAME)) if (yield from cursor.accept(f"{_CALL}call:")) else ""
        if not (name and (yield from cursor.sees("{"))):
            return Outcome.NO_CALL
        calls.start(name)
        if not (yield from copy_arguments(cursor, calls.write, _copy_string)):
            return Outcome.UNFINISHED
        yield from cursor.accept(_END_CALL)
        end = cursor.at
        yield from cursor.skip_spaces()
        # A quote mark in the text after a call means that one of its strings had not really ended.
        if not (calls.is_in_thought or (yield from cursor.sees(_CALL))) and (yield from cursor.until(_QUOTES)):
            return Outcome.UNFINISHED
        cursor.at = end
        calls.write("}")
        return Outcome.WHOLE

    def rule_after_opener(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        calls = either([f"{text(f'call:{each.name}')} {_arguments(lark, each)}" for each in tools])
        call = lark.rule(f"{calls} {lark.marker(_END_CALL)}")
        return f"{call} ({lark.marker(_CALL)} {call})*" if is_parallel else call


def _copy_string(cursor: Cursor, write: Write) -> Waits[bool]:
    """Copies a string as JSON.

    A quote mark ends it only before one of `,}]:`, and not inside a string that it quotes.
    """
    if not (yield from cursor.accept(_QUOTE)):
        return False
    write('"')
    depth = 0
    while (yield from cursor.until(_QUOTES, lambda piece: write(escaped(piece)))):
        before = cursor.slice(cursor.at - 1, cursor.at)
        cursor.at += len(_QUOTE)
        if (yield from cursor.peek()) in (",", "}", "]", ":"):
            if not depth:
                write('"')
                return True
            depth -= 1
        elif before in ":[,":
            depth += 1
        write(escaped(_QUOTE))
    return False


def _arguments(lark: Lark, tool: Tool) -> str:
    """Returns the rule for a tool's arguments.

    If this form cannot express the schema, they are forced as JSON, which is parsed too. Lists and objects always are.
    """
    try:
        return f'"{{" {lark.parameters(tool, functools.partial(_pair, lark, tool), ",")} "}}"'
    except Inexpressible:
        return lark.json_arguments(tool)


def _pair(lark: Lark, tool: Tool, name: str | None, schema: Any) -> str:
    if name is not None and not re.fullmatch(_KEY, name):
        raise Inexpressible
    key = lark.other_name(tool, f"{_KEY}:", "{}:") if name is None else text(f"{name}:")
    value, quote = lark.value(tool, schema), lark.marker(_QUOTE)
    options = []
    for each in value.strings:
        body = lark.terminal(f"{lark.string(tool, each)} & ~({ANY_TEXT} {text(_QUOTE)} {ANY_TEXT})")
        options.append(
            f"{quote} {body} {quote}" if _QUOTE in lark.special_ids else f"{quote} {lark.lazy(f'{body} {quote}')}"
        )
    for literal in value.literals:
        options.append(f"{quote} {text(literal)} {quote}" if isinstance(literal, str) else text(json.dumps(literal)))
    if others := value.others + [each for each in value.strings if "type" not in each]:
        options.append(lark.json_value(tool, others))
    options += ['"None"'] if any(each["type"] == "null" for each in value.others) else []
    return f"{key} {either(options)}"
