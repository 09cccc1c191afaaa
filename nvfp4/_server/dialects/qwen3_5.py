"""Handles the calls of Qwen3-Coder, Qwen3.5 and later, and Nemotron. Strings are written bare, and the rest as JSON.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import functools
import json
from typing import Any

from .cursor import Cursor, Waits
from .dialect import Calls, Dialect, Outcome
from .json_text import json_call_rule
from .lark import ANY_TEXT, Lark, Tool, either, text
from .qwen3 import CALL, END_CALL, skip_to_closing_tag, tagged_calls
from .qwen3_5_values import END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER, ValueReader, accept_end, read_tag
from .schemas import Inexpressible
from .typed_values import TypedValue

_END_VALUE = f"\n{END_PARAMETER}"
_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_QUOTED_CALL = rf"/<function=[^<>\n]+>\s*{PARAMETER}/"


class Qwen3_5(Dialect):
    opener, line_opener, markers = CALL, FUNCTION, (CALL, END_CALL)

    def matches_template(self) -> bool:
        return f"{FUNCTION}probe>" in self.shown

    def read(self, cursor: Cursor, calls: Calls) -> Waits[Outcome]:
        is_wrapped = yield from cursor.accept(CALL)
        yield from cursor.skip_spaces()
        if (name := (yield from read_tag(cursor, FUNCTION))) is None:
            return Outcome.NO_CALL
        yield from cursor.skip_spaces()
        if not (letter := (yield from cursor.peek())):
            calls.start(name)
            return Outcome.UNFINISHED
        key = yield from read_tag(cursor, PARAMETER)
        if key is None and not (yield from accept_end(cursor)):
            if not (is_wrapped and letter in "<{"):  # This is prose that mentions the tag.
                return Outcome.NO_CALL
            yield from skip_to_closing_tag(cursor)
            return Outcome.MALFORMED
        parameters = calls.start(name)
        values, before = ValueReader(cursor, calls, parameters), "{"
        while key is not None:
            calls.write(f"{before}{text(key)}: ")
            value, before = TypedValue(parameters.schemas_of(key), calls.write), ", "
            ending = yield from values.read(key, value.add)
            if ending is Outcome.UNFINISHED or not value.finish():
                return Outcome.UNFINISHED
            key = ending if isinstance(ending, str) else None
        calls.write("{}" if before == "{" else "}")
        return Outcome.WHOLE

    def rule_after_opener(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        """Returns the rule for calls.

        One whose schema this form cannot express is forced as JSON, which is parsed too.
        """
        functions, others = _functions(lark, tools)
        options = [f"{text(FUNCTION)} {functions}"] if functions else []
        options += [f'{json_call_rule(lark, others)} "}}"'] if others else []
        return tagged_calls(lark, either(options), is_parallel)

    def optional_rule(self, lark: Lark, tools: list[Tool], is_parallel: bool) -> str:
        rule = super().optional_rule(lark, tools, is_parallel)
        functions, _ = _functions(lark, tools)
        unwrapped = lark.lazy(rf"/((?s:.*)\n)?{FUNCTION}/")
        return rf'{rule} | {unwrapped} {functions} ("\n" {lark.marker(END_CALL)})?' if functions else rule


def _functions(lark: Lark, tools: list[Tool]) -> tuple[str | None, list[Tool]]:
    """Returns the rule for what follows "<function=", and the tools whose schemas it cannot express."""
    options, others = [], []
    for tool in tools:
        try:
            parameters = lark.parameters(tool, functools.partial(_parameter, lark, tool))
            options.append(rf'{text(f"{tool.name}>")} "\n" {parameters} {text(END_FUNCTION)}')
        except Inexpressible:
            others.append(tool)
    return lark.rule(either(options)) if options else None, others


def _parameter(lark: Lark, tool: Tool, name: str | None, schema: Any) -> str:
    if name is None:
        tag = lark.other_name(tool, rf"{PARAMETER}[^<>\n]+>", PARAMETER + "{}>")
    elif name and {*"<>\n"}.isdisjoint(name):
        tag = text(f"{PARAMETER}{name}>")
    else:
        raise Inexpressible
    value = lark.value(tool, schema)
    options = [_string(lark, tool, each) for each in value.strings]
    # A free string would already match every other option.
    if not any(_is_free(each) and not each.get("minLength") for each in value.strings):
        literals = value.literals + [it for each in value.others for it in _WORDS.get(each["type"], [])]
        options += [text(word + _END_VALUE) for each in literals for word in _spellings(each)]
        if others := [each for each in value.others if each["type"] not in _WORDS]:
            options.append(f"{lark.json_value(tool, others)} {text(_END_VALUE)}")
    return rf'{tag} "\n" {either(options)} "\n"'


def _spellings(value: Any) -> set[str]:
    """Returns the ways to write a literal. Some templates write True and None, and others true and null."""
    if isinstance(value, str):
        return {value}
    return {json.dumps(value, ensure_ascii=False), *([str(value)] if value is None or isinstance(value, bool) else [])}


def _is_free(schema: dict[str, Any]) -> bool:
    """Returns whether a schema accepts any string, apart from a small minimum length."""
    return not schema.keys() & {"maxLength", "pattern", "format"} and schema.get("minLength", 0) in range(20)


def _string(lark: Lark, tool: Tool, schema: dict[str, Any]) -> str:
    """Returns the rule for a string and its closing tag. A free string may quote whole calls, closing tags and all."""
    closing = text(_END_VALUE)
    body = lark.terminal(f"{lark.string(tool, schema)} & ~({ANY_TEXT} {closing} {ANY_TEXT})")
    if not _is_free(schema):
        return lark.lazy(f"{body} {closing}")
    any_body = lark.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {closing} {ANY_TEXT})")
    quote = f"{lark.lazy(f'{any_body} {_QUOTED_CALL}')} {lark.lazy(f'{ANY_TEXT} {text(END_FUNCTION)}')}"
    return lark.rule(f"{lark.lazy(f'{body} {closing}')} | ({quote})+ {lark.lazy(f'{any_body} {closing}')}")
