"""Reads tool calls in the forms that models write.

Qwen2.5, Qwen3   <tool_call>{"name": N, "arguments": A}</tool_call>
Qwen3.5          <tool_call><function=N><parameter=K>V</parameter></function></tool_call>
Llama 3          {"name": N, "parameters": A}, as the start of the answer
Mistral          [TOOL_CALLS][{"name": N, "arguments": A}], or [TOOL_CALLS]N[ARGS]A
"""

import json
import re
import secrets
import string
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .errors import Json

OPENERS = "<tool_call>", "[TOOL_CALLS]"
MARKERS = *OPENERS, "</tool_call>", "[ARGS]", "[CALL_ID]"  # any of which may be a special token
BARE_STARTS = '{"name"', '{"type"'

_OPENER = re.compile(r"<tool_call>\s*|\[TOOL_CALLS]\s*|\A\s*(?={)")
_CLOSER = re.compile(r"\s*(</tool_call>|\Z)")
_FUNCTION, _END_FUNCTION = re.compile(r"<function=([^<>\n]+)>\s*"), re.compile("</function>")
_NEXT_FUNCTION = re.compile(r"<tool_call>\s*<function=")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.DOTALL)
_NAMED = re.compile(r"([\w.:/-]+)(\[CALL_ID]\w+)?\[ARGS]\s*")
_NEXT_BARE = re.compile(r"\s*(;\s*)?(?={)")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as a template writes them
_decode = json.JSONDecoder().raw_decode

Schemas = Mapping[str, Json]  # of each function's parameters, by its name


def read_calls(text: str, schemas: Schemas) -> tuple[str, list[Json]]:
    """The text that is in no call, and the calls."""
    rest, calls, kept, at = [], list[Json](), 0, 0
    while opener := _OPENER.search(text, at):
        at, marker = max(opener.end(), at + 1), opener[0].strip()
        read = _tagged if marker == "<tool_call>" else _listed if marker else _bare
        with suppress(ValueError, RecursionError):
            found, at = read(text, opener.end(), schemas)
            rest.append(text[kept : opener.start()])
            calls += found
            kept = at
    content = "".join(rest) + text[kept:]
    return content.rstrip() if calls else content, calls


def _tagged(text: str, at: int, schemas: Schemas) -> tuple[list[Json], int]:
    if function := _FUNCTION.match(text, at):
        name, at, arguments = function[1], function.end(), {}
        end = following.start() if (following := _NEXT_FUNCTION.search(text, at)) else len(text)
        while parameter := _PARAMETER.match(text, at, end):
            schema = schemas.get(name, {})
            arguments[parameter[1]], at = _typed(parameter[2], _types(schema, parameter[1])), parameter.end()
        call, at = _call({"name": name, "arguments": arguments}), _match(_END_FUNCTION, text, at).end()
    else:
        value, at = _decode(text, at)
        call = _call(value)
    return [call], _match(_CLOSER, text, at).end()


def _listed(text: str, at: int, schemas: Schemas) -> tuple[list[Json], int]:
    named = _NAMED.match(text, at)
    value, at = _decode(text, named.end() if named else at)
    values = [{"name": named[1], "arguments": value}] if named else value
    if not (isinstance(values, list) and values):
        raise ValueError("not a list of calls")
    return list(map(_call, values)), at


def _bare(text: str, at: int, schemas: Schemas) -> tuple[list[Json], int]:
    """With no marker, only a tool's name and its arguments tell a call from any other JSON."""
    calls = []
    while separator := _NEXT_BARE.match(text, at):
        value, at = _decode(text, separator.end())
        calls.append(_call(value))
        if value["name"] not in schemas or value.keys() - {"type", "name"} not in ({"parameters"}, {"arguments"}):
            raise ValueError("not a call")
    return calls, at


def _call(value: Any) -> Json:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError("the arguments are not an object")
    function = {"name": value["name"], "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
    # Mistral's templates take no id but one of nine letters and digits.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": call_id, "type": "function", "function": function}


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := pattern.match(text, at)):
        raise ValueError("the call is not closed")
    return found


def _typed(text: str, types: set[str]) -> Any:
    """A string is written without quotes, so only the schema tells "1" from 1."""
    try:
        value = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else json.loads(text)
    except ValueError:
        return text
    return text if "string" in types and not (value is None and "null" in types) else value


def _types(parameters: Json, name: str) -> set[str]:
    """Those that a parameter's schema names, which no one has checked."""
    types, seen = set[str](), set[int]()
    schemas = [_within(parameters, ["properties", name])]
    while schemas:
        if isinstance(schema := schemas.pop(), list):
            schemas += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            kinds, values = schema.get("type"), schema.get("enum", [schema.get("const")])
            types.update(map(str, kinds if isinstance(kinds, list) else [kinds]))
            if isinstance(values, list) and any(isinstance(each, str) for each in values):
                types.add("string")
            schemas += [schema.get(key) for key in ("anyOf", "oneOf", "allOf")]
            if "$ref" in schema:
                schemas.append(_within(parameters, str(schema["$ref"]).split("/")[1:]))
    return types


def _within(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
