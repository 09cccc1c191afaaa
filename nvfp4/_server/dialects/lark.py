"""Builds grammars in llguidance's Lark syntax, for the arguments that a tool's schema allows."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from ..._core.json_schemas import Schema, within_limits
from .schemas import Inexpressible, Parameters, literals_of, other_properties, properties_of

ANY_TEXT = "/(?s:.*)/"
# This is the spacing of a template's `tojson`, so that a call which is sent back has the same tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WITH_PARAMETER = "::_"  # After a rule's name, this gives the rule a parameter.
_MOST_IN_ANY_ORDER = 64  # A rule has this many bits with which to remember the parameters that have appeared.
_ON_ANY_VALUE = {"allOf", "not", "if"}
_ON_OBJECTS = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
_ON_OBJECTS |= {"dependentRequired", "dependentSchemas", "dependencies", "enum", "const"}
_PATTERN_PART = re.compile(r"(?s)\\.|\[\^?(?:\\.|[^\]\\])*]|.")

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_BYTE, _LABEL = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}


class Tool(NamedTuple):
    """A tool that a grammar may call. If it is not strict, keywords that cannot be enforced are ignored."""

    name: str
    parameters: Parameters
    is_strict: bool


class Value(NamedTuple):
    """Lists what one parameter may be, grouped by how a dialect has to write it."""

    literals: list[Any]
    strings: list[Schema]
    others: list[Schema]


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)


def either(options: list[str]) -> str:
    if not options:
        raise Inexpressible
    return f"({' | '.join(options)})"


class Lark:
    """Collects a grammar's rules. `special_ids` has the markers that are special tokens, which no text matches."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self.special_ids = special_ids
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        lines = [f"start: {start}"]
        for (options, body), name in self._names.items():
            # Any other rule may quote a schema's names and values, in which "%self" is only text.
            if options == _WITH_PARAMETER:
                body = body.replace("%self", name)
            lines.append(f"{name}{options}: {body}")
        return "\n".join(lines)

    def rule(self, body: str, options: str = "") -> str:
        """Returns the name of a rule with this body. In a rule with a parameter, %self stands for that name."""
        return self._names.setdefault((options, body), f"r{len(self._names)}")

    def lazy(self, terminal: str) -> str:
        """Returns a rule that ends as soon as it matches."""
        return self.rule(terminal, "[lazy]")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("", f"({body})"), f"T{len(self._names)}")

    def marker(self, spelling: str) -> str:
        return f"<[{self.special_ids[spelling]}]>" if spelling in self.special_ids else text(spelling)

    def json(self, schema: Schema, *, is_strict: bool = True) -> str:
        options = _SPACING if is_strict else _SPACING | {"lenient": True}
        source = json.dumps(within_limits(schema) | {"x-guidance": options}, ensure_ascii=False)
        return self.rule("%json " + source.replace("%", r"\u0025"))

    def json_value(self, tool: Tool, alternatives: list[Schema]) -> str:
        return self.json(tool.parameters.standalone({"anyOf": alternatives}), is_strict=tool.is_strict)

    def json_arguments(self, tool: Tool) -> str:
        """Returns a rule for a tool's arguments as a JSON object, with its keys in any order if that is expressible."""

        def pair(name: str | None, schema: Any) -> str:
            if name is None:
                raise Inexpressible
            return f'{text(text(name))} ": " {self.json_value(tool, [schema])}'

        try:
            return f'"{{" {self.parameters(tool, pair, ", ")} "}}"'
        except Inexpressible:
            return self.json(tool.parameters.schema | {"type": "object"}, is_strict=tool.is_strict)

    def parameters(self, tool: Tool, pair: Callable[[str | None, Any], str], separator: str = "") -> str:
        """Returns a rule for a tool's parameters, in any order, each at most once and with all that are required.

        `pair` returns the rule for a name and its value. It gets None for a name that the schema does not declare.
        """
        options = []
        for each in tool.parameters.alternatives(tool.parameters.schema | {"type": "object"}):
            properties, required = properties_of(each), each.get("required", [])
            if not (isinstance(required, list) and all(isinstance(name, str) for name in required)):
                raise Inexpressible
            if tool.is_strict and each.keys() & (_ON_ANY_VALUE | _ON_OBJECTS):
                raise Inexpressible
            other = other_properties(each)
            schemas = {name: properties.get(name, each.get("additionalProperties", True)) for name in required}
            schemas = {name: schema for name, schema in properties.items() if schema is not False} | schemas
            pairs = {name: self.rule(pair(name, schema)) for name, schema in schemas.items()}
            other_pair = None if other is False else self.rule(pair(None, other))
            options.append(self._in_any_order(pairs, set(required), other_pair, separator and text(separator)))
        return either(options)

    def _in_any_order(self, pairs: dict[str, str], required: set[str], other: str | None, separator: str) -> str:
        if len(pairs) > _MOST_IN_ANY_ORDER:
            if separator:
                raise Inexpressible
            ordered = [rule if name in required else f"{rule}?" for name, rule in pairs.items()]
            return " ".join([*ordered, f"{other}*"] if other else ordered)
        if not pairs:
            return f"({other} ({separator} {other})*)?" if other else '""'
        # Bit i of the rule's parameter is set once pair i has come, and the required pairs have the lowest bits.
        rules = [pairs[name] for name in sorted(pairs, key=lambda name: name not in required)]
        rest = [f"{separator} {rule} %self::set_bit({at}) %if bit_clear({at})" for at, rule in enumerate(rules)]
        rest += [f"{separator} {other} %self::_"] if other else []
        end = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        name = self.rule(" | ".join([*rest, end]), _WITH_PARAMETER)
        first = [f"{rule} {name}::{1 << at:#x}" for at, rule in enumerate(rules)]
        first += [f"{other} {name}::0x0"] if other else []
        return self.rule(" | ".join(first if required else [*first, '""']))

    def other_name(self, tool: Tool, pattern: str, spelling: str) -> str:
        """Returns a terminal for any name that the tool does not declare.

        `pattern` matches a name with its markup, and `spelling` is a format string that adds the same markup to a name.
        """
        declared = [text(spelling.format(each)) for each in sorted(tool.parameters.names)]
        return self.terminal(f"/{pattern}/ & ~{either(declared)}" if declared else f"/{pattern}/")

    def value(self, tool: Tool, schema: Any) -> Value:
        value = Value([], [], [])
        for each in tool.parameters.alternatives(schema):
            if (literals := literals_of(each)) is not None:
                value.literals.extend(literals)
            else:  # A schema with no type accepts any text.
                (value.strings if each.get("type", "string") == "string" else value.others).append(each)
        return value

    def string(self, tool: Tool, schema: Schema) -> str:
        """Returns a terminal for a string that is written without JSON's quotes and escapes."""
        schema = within_limits(schema)
        least, most, form = schema.get("minLength", 0), schema.get("maxLength", ""), str(schema.get("format", ""))
        if not (isinstance(least, int) and (most == "" or isinstance(most, int))):
            raise Inexpressible
        if tool.is_strict and (schema.keys() & _ON_ANY_VALUE or (form and form not in _FORMATS)):
            raise Inexpressible
        patterns = [f"(?s:.{{{least},{most}}})"]
        patterns += [_FORMATS[form]] if form in _FORMATS else []
        patterns += [_whole_string(str(schema["pattern"]))] if "pattern" in schema else []
        return self.terminal(" & ".join(f"/{regex_to_lark(each, 'dw')}/" for each in patterns))


def _whole_string(pattern: str) -> str:
    """Converts a schema's pattern, which may match anywhere unless anchored, to one that matches the whole string."""
    branches, depth = [list[str]()], 0
    for part in _PATTERN_PART.findall(pattern):
        depth += {"(": 1, ")": -1}.get(part, 0)
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    for parts in branches:
        parts[:] = parts[1:] if parts[:1] == ["^"] else ["(?s:.*)", *parts]
        parts[:] = parts[:-1] if parts[-1:] == ["$"] else [*parts, "(?s:.*)"]
        if "^" in parts or "$" in parts:
            raise Inexpressible
    return "|".join(map("".join, branches))
