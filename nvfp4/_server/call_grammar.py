"""Grammars that force a tool call, in the form that the model's template writes. `calls` lists the forms."""

import json
from contextlib import suppress
from typing import Any

from ..llm import Model
from .calls import MARKERS, Schemas
from .errors import Json

# As a template's `tojson` spaces it, so that a call which is sent back has the same tokens.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment"}
_DEFINITIONS = "$defs", "definitions"
_ANY_TEXT = "/(?s:.*)/"

_TOOL = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"key": 1}}}
_CHAT: list[Json] = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "1", "tool_call_id": _CALL["id"], "name": "probe"},
]


class CallGrammar:
    """It learns the form from a chat with a call. A template that shows none gets JSON in <tool_call>."""

    def __init__(self, model: Model) -> None:
        ids = []
        with suppress(ValueError):  # a request that has tools gets the reason
            ids = model.encode(_CHAT, tools=[{"type": "function", "function": _TOOL}])
        shown = b"".join(map(model.token_bytes, ids)).decode(errors="replace")
        # No text in a grammar matches a special token.
        special = {model.token_bytes(each): f"<[{each}]>" for each in set(ids) if not model.decode([each])}
        self._markers = {each: special.get(each.encode(), _text(each)) for each in MARKERS}
        self._is_xml, self._is_mistral = "<function=probe>" in shown, "[TOOL_CALLS]" in shown
        self._is_named, self._has_id = self._is_mistral and "[ARGS]" in shown, "[CALL_ID]" in shown
        self._is_bare = '"parameters": {"key"' in shown and "<tool_call>" not in shown

    def forced(self, schemas: Schemas, *, is_parallel: bool) -> str:
        return "start: calls\n" + self._rules(schemas, is_parallel)

    def or_json(self, schemas: Schemas, answer: Json, *, is_parallel: bool) -> str:
        return f"start: calls | {_json(answer)}\n" + self._rules(schemas, is_parallel)

    def or_text(self, schemas: Schemas, *, is_parallel: bool) -> str:
        if self._is_bare:
            start = r"start: calls | /\s*[^{\s](?s:.*)/"
        elif self._opener.startswith("<["):
            start = f"start: {_ANY_TEXT} calls?"
        else:
            start = f"start: {_ANY_TEXT} | opening opened\nopening[lazy]: {_ANY_TEXT} {self._opener}"
        return f"{start}\n{self._rules(schemas, is_parallel)}"

    @property
    def _opener(self) -> str:
        return "" if self._is_bare else self._markers["[TOOL_CALLS]" if self._is_mistral else "<tool_call>"]

    def _rules(self, schemas: Schemas, is_parallel: bool) -> str:
        if self._is_bare:  # Llama's templates take one call at a time
            opened = "call"
        elif self._is_named:
            opened = "call" + f" ({self._opener} call)*" * is_parallel
        elif self._is_mistral:
            opened = '" "? "[" call' + ' (", " call)*' * is_parallel + ' "]"'
        else:
            closed = rf'"\n" call "\n" {self._markers["</tool_call>"]}'
            opened = closed + rf' ("\n" {self._opener} {closed})*' * is_parallel
        calls = " | ".join(self._call(name, schema | {"type": "object"}) for name, schema in schemas.items())
        value = rf'value[lazy]: {_ANY_TEXT} "\n</parameter>"'
        return f"calls: {self._opener} opened\nopened: {opened}\ncall: {calls}\n{value}"

    def _call(self, name: str, schema: Json) -> str:
        if self._is_named:
            call_id = f"{self._markers['[CALL_ID]']} /[a-zA-Z0-9]{{9}}/" * self._has_id
            return f"{_text(name)} {call_id} {self._markers['[ARGS]']} {_json(schema)}"
        if self._is_xml and (parameters := _xml_parameters(schema)) is not None:
            return rf'{_text(f"<function={name}>")} "\n" {parameters} "</function>"'
        # In JSON's own lexemes, since a longer one would win, and rule out a JSON answer that starts alike.
        start = "{", '"name"', ": ", _text(name), ", ", '"parameters"' if self._is_bare else '"arguments"', ": "
        return f'{" ".join(map(_text, start))} {_json(schema)} "}}"'


def _xml_parameters(schema: Json) -> str | None:
    """None if that form cannot keep to the schema, which JSON then does."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if (
        schema.keys() - {"type", "properties", "required", "additionalProperties", *_NOTES, *_DEFINITIONS}
        or not (isinstance(properties, dict) and isinstance(required, list))
        or any(not isinstance(each, str) or each not in properties for each in required)
        or schema.get("additionalProperties", not properties) is not False
    ):
        return None
    definitions, rules = {key: schema[key] for key in _DEFINITIONS if key in schema}, []
    for name, each in properties.items():
        if not (name and {*"<>\n"}.isdisjoint(name) and (value := _xml_value(each, definitions))):
            return None
        rules.append(rf'({_text(f"<parameter={name}>")} "\n" {value} "\n")' + "?" * (name not in required))
    return " ".join(rules)


def _xml_value(schema: Any, definitions: Json) -> str | None:
    """With its closing tag. A string has no quotes there, so `%json` cannot keep it to a pattern or a length."""
    kind, closer = schema.get("type") if isinstance(schema, dict) else None, r'"\n</parameter>"'
    if kind in ("integer", "number", "boolean", "array", "object"):
        references = json.dumps(schema).count('"$ref"')
        is_self_contained = references == sum(json.dumps(schema).count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)
        return f"{_json(schema | definitions if references else schema)} {closer}" if is_self_contained else None
    if kind != "string" or schema.keys() - {"type", "enum", *_NOTES}:
        return None
    if "enum" not in schema:
        return "value"
    words = schema["enum"]
    are_words = isinstance(words, list) and words and all(isinstance(each, str) and each for each in words)
    return f"({' | '.join(map(_text, words))}) {closer}" if are_words else None


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Json) -> str:
    return f"%json {json.dumps(schema | _SPACING, ensure_ascii=False)}"
