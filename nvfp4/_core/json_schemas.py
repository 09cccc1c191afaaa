"""Rewrites JSON schemas so that llguidance can compile them. The decoder and the server both use this."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# This limits the entries in one `properties`, `anyOf` or `oneOf`. The time to compute a token mask grows with the
# square of their number.
MOST_CHOICES = 2048
_LARGEST_BOUND, _LARGEST_COUNT = 2**62, 2**31 - 1
# The keywords of _NAMED_SCHEMAS map names to schemas, and those of _DATA hold values that are not schemas.
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples"}


def map_schemas(change: Callable[[Schema], Schema], schema: Any) -> Any:
    """Applies `change` to a schema and to every schema within it, but not to data such as a `const`."""
    if isinstance(schema, list):
        return [map_schemas(change, each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            inner[key] = {name: map_schemas(change, each) for name, each in value.items()}
        else:
            inner[key] = value if key in _DATA else map_schemas(change, value)
    return change(inner)


def within_limits(schema: Any) -> Any:
    """Returns the schema with numeric bounds that are too large for llguidance, such as an int64's, clamped.

    Raises ValueError if any part of it has more than MOST_CHOICES properties or alternatives.
    """
    return map_schemas(_narrowed, schema)


def _narrowed(schema: Schema) -> Schema:
    for key in "properties", "anyOf", "oneOf":
        if isinstance(choices := schema.get(key), dict | list) and len(choices) > MOST_CHOICES:
            raise ValueError(f"a schema has {len(choices):,} in one {key}, and the limit is {MOST_CHOICES:,}")
    narrowed = dict(schema)
    for key, value in schema.items():
        if not isinstance(value, int | float):
            continue
        if key in ("maximum", "exclusiveMaximum"):
            narrowed[key] = min(value, _LARGEST_BOUND)
        elif key in ("minimum", "exclusiveMinimum"):
            narrowed[key] = max(value, -_LARGEST_BOUND)
        elif key in ("maxLength", "maxItems", "maxProperties"):
            narrowed[key] = min(value, _LARGEST_COUNT)
    return narrowed
