"""Interprets the JSON schema of a tool's parameters.

The schema has not been validated, so any part may be malformed.
"""

import functools
from typing import Any
from urllib.parse import unquote

from pydantic_core import SchemaError, SchemaValidator, core_schema

from ..._core.json_schemas import Schema, map_schemas

ALL_KINDS = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_NOTES = {"title", "description", "default", "examples", "$schema", "$id", "$comment", "$defs", "definitions"}
_MOST_VISITS, _DEEPEST = 8192, 64  # These limit the work of unfolding one schema.


class Inexpressible(Exception):
    """Says that a schema has a constraint that a dialect's own form cannot express."""


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def literals_of(schema: Schema) -> list[Any] | None:
    """Returns the values of a schema's `const` or `enum` that suit its type, or None if it has neither."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return None
    kinds = {"integer", "number"} if schema.get("type") == "number" else {schema.get("type")}
    return [each for each in values if "type" not in schema or kind_of(each) in kinds]


def properties_of(schema: Schema, key: str = "properties") -> Schema:
    return found if isinstance(found := schema.get(key), dict) else {}


def other_properties(schema: Schema) -> Any:
    """Returns the schema for undeclared properties. By default, a schema that declares some allows no others."""
    return True if "patternProperties" in schema else schema.get("additionalProperties", not properties_of(schema))


class Parameters:
    """Wraps the schema of one tool's arguments."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @functools.cached_property
    def objects(self) -> list[Schema]:
        """Returns the root's alternatives, or one that allows anything if the schema is too complex to unfold."""
        try:
            return self.alternatives(self.schema)
        except Inexpressible:
            return [{}]

    @functools.cached_property
    def names(self) -> set[str]:
        return {name for each in self.objects for name in properties_of(each)}

    @property
    def takes_other_names(self) -> bool:
        return any(other_properties(each) is not False for each in self.objects)

    def schemas_of(self, name: str) -> list[Schema]:
        """Returns the alternative schemas for one parameter's value."""
        schemas = []
        for each in self.objects:
            if name in properties_of(each):
                schemas.append(each["properties"][name])
            elif name not in self.names:
                patterns = properties_of(each, "patternProperties")
                matches = [schema for pattern, schema in patterns.items() if _matches(pattern, name)]
                schemas += matches or [each.get("additionalProperties", True)]
        try:
            return self.alternatives({"anyOf": schemas})
        except Inexpressible:
            return []

    def alternatives(self, schema: Any) -> list[Schema]:
        """Unfolds references, unions and intersections, into schemas that each have at most one type.

        Keywords of an intersection that cannot be merged stay under `allOf`.
        """
        visits = 0

        def unfold(schema: Any, depth: int) -> list[Schema]:
            nonlocal visits
            if not isinstance(schema, dict):
                return [] if schema is False else [{}]
            own = {key: value for key, value in schema.items() if key not in _NOTES}
            factors = [[self._resolve(own.pop("$ref"))]] if "$ref" in own else []
            factors += [[each] for each in _listed(own.pop("allOf", []))]
            factors += [_listed(own.pop(key)) for key in ("anyOf", "oneOf") if key in own]
            nulls = [{"type": "null"}] if own.pop("nullable", False) else []
            kinds = _listed(own.pop("type")) if "type" in own else []
            results = [own | {"type": str(kind)} for kind in kinds] or [own]
            for factor in factors:
                if (visits := visits + len(factor)) > _MOST_VISITS or depth > _DEEPEST:
                    raise Inexpressible
                options = [option for each in factor for option in unfold(each, depth + 1)]
                if (visits := visits + len(results) * len(options)) > _MOST_VISITS:
                    raise Inexpressible
                results = [both for a in results for b in options if (both := _merged(a, b)) is not None]
            return results + nulls

        return unfold(schema, 0)

    def standalone(self, schema: Schema) -> Schema:
        """Returns a part of the schema as a schema of its own, with the parts that it refers to under `$defs`."""
        references: dict[str, int] = {}
        pending: list[str] = []

        def renamed(part: Schema) -> Schema:
            part = {key: value for key, value in part.items() if key not in _NOTES}
            if not (isinstance(reference := part.get("$ref"), str) and reference.startswith("#")):
                return part
            if reference not in references:
                references[reference] = len(references)
                pending.append(reference)
            return part | {"$ref": f"#/$defs/{references[reference]}"}

        result, definitions = map_schemas(renamed, schema), {}
        while pending:
            reference = pending.pop()
            definitions[str(references[reference])] = map_schemas(renamed, self._resolve(reference))
        return result | {"$defs": definitions} if definitions else result

    def _resolve(self, reference: Any) -> Any:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            raise Inexpressible
        found: Any = self.schema
        try:
            for step in unquote(reference).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise Inexpressible from None
        return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merged(a: Schema, b: Schema) -> Schema | None:
    """Returns the intersection of two unfolded schemas, or None if their types conflict."""
    both = a | b
    for key in a.keys() & b.keys():
        if a[key] == b[key]:
            continue
        if key == "type":
            if {a[key], b[key]} != {"integer", "number"}:
                return None
            both[key] = "integer"
        elif key == "properties":
            first, second = properties_of(a), properties_of(b)
            shared = {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
            both[key] = first | second | shared
        elif key == "required":
            both[key] = _listed(a[key]) + _listed(b[key])
        elif key != "allOf":
            both.setdefault("allOf", [])
    if "allOf" in both:
        both["allOf"] = [a, b]
    return both


def _matches(pattern: str, name: str) -> bool:
    """Matches a client's pattern with pydantic's linear-time engine, since Python's could take exponential time."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(name)
    except SchemaError:
        return False
