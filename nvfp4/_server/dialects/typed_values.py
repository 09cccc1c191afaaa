"""Writes a value as JSON, where the model wrote it as bare text. Only the schema tells the string "1" from 1."""

import ast
import json
from collections.abc import Callable

from ..._core.json_schemas import Schema
from .json_text import PYTHON_WORDS, escaped, parse
from .schemas import ALL_KINDS, kind_of, literals_of

# Text with more characters than this is taken as a string if its schema allows, unless it is a list or an object.
_LONGEST_SCALAR = 64
_LONGEST_HELD = 1000  # A list or an object is held back up to this many characters, so that it can still be repaired.
_OF_STRINGS = {"minLength", "maxLength", "pattern", "format"}


class TypedValue:
    """Takes a value's text in pieces, and passes it on as soon as its type is known."""

    def __init__(self, schemas: list[Schema], write: Callable[[str], None]) -> None:
        self._write = write
        self._kinds, self._words = set[str](), set[str]()
        for schema in schemas or [{}]:
            if (literals := literals_of(schema)) is not None:
                self._kinds.update(map(kind_of, literals))
                self._words.update(each for each in literals if isinstance(each, str))
            elif (kind := schema.get("type", "").lower()) in ALL_KINDS:
                self._kinds.add(kind)
            elif kind == "str" or schema.keys() & _OF_STRINGS:
                self._kinds.add("string")
            else:
                self._kinds |= ALL_KINDS
        if "number" in self._kinds:
            self._kinds.add("integer")
        self._pieces: list[str] = []
        self._head = ""  # This is the start of the text, which decides how it streams.
        self._streams_as: str | None = None

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        if self._streams_as is None:
            self._head = (self._head + piece)[: _LONGEST_HELD + 1]
            if (kind := self._kind_to_stream()) is None:
                return
            self._streams_as, piece = kind, "".join(self._pieces)
            if kind == "string":
                self._write('"')
        self._write(escaped(piece) if self._streams_as == "string" else piece)

    def finish(self) -> bool:
        """Writes the rest of the value, and returns whether it is valid JSON."""
        whole = "".join(self._pieces)
        if self._streams_as == "json":
            return _as_json(whole) is not None
        self._write('"' if self._streams_as == "string" else self._typed(whole))
        return True

    def _kind_to_stream(self) -> str | None:
        if self._kinds == {"string"}:
            return "string"
        if "string" in self._kinds:
            may_be_nested = self._head[:1] in ("{", "[") and self._kinds & {"array", "object"}
            return "string" if len(self._head) > _LONGEST_SCALAR and not may_be_nested else None
        if len(self._head) > _LONGEST_HELD:
            return "json" if self._head.lstrip()[:1] in ("{", "[") else "string"
        return None

    def _typed(self, whole: str) -> str:
        """Returns the value as JSON. One that suits none of its types stays a string, for the tool to reject."""
        source, string = _as_json(PYTHON_WORDS.get(whole.strip(), whole)), f'"{escaped(whole)}"'
        if "string" not in self._kinds:
            return source or _from_python(whole) or string
        if source is None or whole in self._words:
            return string
        kind = kind_of(value := parse(source))
        # No template writes the number 3.1 as 3.10, so that text is a string wherever it may be one.
        is_as_written = kind in ("array", "object") or whole in PYTHON_WORDS or json.dumps(value) == whole
        return source if kind != "string" and kind in self._kinds and is_as_written else string


def _as_json(source: str) -> str | None:
    try:
        parse(source)
    except ValueError:
        return None
    return source.strip()


def _from_python(source: str) -> str | None:
    """Converts a list or an object from Python's syntax, which models also write, to JSON. Returns None otherwise."""
    try:
        value = ast.literal_eval(source.strip()) if source.lstrip()[:1] in ("{", "[") else None
        return _as_json(json.dumps(value, ensure_ascii=False)) if isinstance(value, dict | list) else None
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
