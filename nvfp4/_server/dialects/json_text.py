"""Copies arguments that are written as JSON, piece by piece, and reads a call that is a JSON object."""

import json
import re
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from .cursor import Cursor, Waits
from .dialect import Calls, Outcome
from .lark import Lark, Tool, either, text

Write = Callable[[str], object]
ReadOther = Callable[[Cursor, Write], Waits[bool]]

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Some templates write these in Python's spelling.
_ARGUMENTS = "arguments", "parameters"
_KEYS = {*_ARGUMENTS, "name", "type", "id"}
_PLAIN, _WORD = re.compile(r'[^"\\\x00-\x1f]*'), re.compile(r'[^][{},:"<]*')
_NOT_JSON = object()


def parse(source: str) -> Any:
    """Raises ValueError for anything but strict JSON."""
    return from_json(source, allow_inf_nan=False, cache_strings=False)


def escaped(piece: str) -> str:
    return json.dumps(piece, ensure_ascii=False)[1:-1]


def copy_arguments(cursor: Cursor, write: Write, read_other: ReadOther | None = None) -> Waits[bool]:
    """Copies the object at the cursor, except its last brace, which the caller writes once the call is certain.

    Returns whether the object is valid. `read_other` reads a string that starts with "<", for a dialect that has those.
    """
    pieces, written = list[str](), 0

    def take(piece: str) -> None:
        """Writes a piece, but holds back the opening brace until a key comes, and any brace that may be the last."""
        nonlocal written
        pieces.append(piece)
        if piece != "}" and (written or '"' in piece):
            write("".join(pieces[written:]))
            written = len(pieces)

    is_closed = yield from _copy_value(cursor, take, read_other)
    if not (is_closed and isinstance(_parsed("".join(pieces)), dict)):
        return False
    write("".join(pieces[written:-1]))
    return True


def read_json_call(cursor: Cursor, calls: Calls, *, is_marked: bool = True) -> Waits[Outcome]:
    """Reads {"name": N, "arguments": A}, with its keys in any order.

    If no opener marks it, it counts as a call only if it has a known tool's name and arguments.
    """
    failure = Outcome.MALFORMED if is_marked else Outcome.NO_CALL
    fields: dict[str, Any] = {}
    has_streamed = False
    cursor.at += len("{")
    while True:
        key = yield from _read_value(cursor)
        if not (isinstance(key, str) and (is_marked or key in _KEYS) and (yield from _accept_sign(cursor, ":"))):
            return failure
        name = fields.get("name")
        if key in _ARGUMENTS and isinstance(name, str) and not has_streamed and (yield from cursor.sees("{")):
            if not (is_marked or calls.knows(name)):
                return failure
            calls.start(name)
            failure, has_streamed = Outcome.UNFINISHED, True
            if not (yield from copy_arguments(cursor, calls.write)):
                return failure
        elif (value := (yield from _read_value(cursor))) is _NOT_JSON:
            return failure
        else:
            fields[key] = value
        if not (yield from _accept_sign(cursor, ",")):
            break
    # Models often leave out the call's own last brace. Any other text there means that a string ended too early.
    if not ((yield from cursor.accept("}")) or (yield from cursor.sees("</")) or not (yield from cursor.peek())):
        return failure
    if has_streamed:
        calls.write("}")
        return Outcome.WHOLE
    name, given = fields.get("name"), [fields[key] for key in _ARGUMENTS if key in fields]
    arguments = given[0] if given else {}
    arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict) and (is_marked or (given and calls.knows(name)))):
        return failure
    calls.start(name)
    calls.write(json.dumps(arguments, ensure_ascii=False))
    return Outcome.WHOLE


def json_call_rule(lark: Lark, tools: list[Tool], key: str = "arguments") -> str:
    """Returns the rule for a call as a JSON object, without its closing brace.

    It is spelled in JSON's own lexemes, since the lexer would prefer a longer one, and so rule out a JSON answer.
    """
    options = []
    for tool in tools:
        head = "{", '"name"', ": ", text(tool.name), ", ", text(key), ": "
        options.append(f"{' '.join(map(text, head))} {lark.json_arguments(tool)}")
    return lark.rule(either(options))


def _accept_sign(cursor: Cursor, sign: str) -> Waits[bool]:
    yield from cursor.skip_spaces()
    if is_there := (yield from cursor.accept(sign)):
        yield from cursor.skip_spaces()
    return is_there


def _parsed(source: str) -> Any:
    try:
        return parse(source)
    except ValueError:
        return _NOT_JSON


def _read_value(cursor: Cursor) -> Waits[Any]:
    pieces: list[str] = []
    yield from cursor.skip_spaces()
    return _parsed("".join(pieces)) if (yield from _copy_value(cursor, pieces.append, None)) else _NOT_JSON


def _copy_value(cursor: Cursor, write: Write, read_other: ReadOther | None) -> Waits[bool]:
    """Copies a value and returns whether it was closed. It tracks only brackets and strings, and `parse` validates."""
    depth = 0
    while letter := (yield from cursor.peek()):
        if letter in "{[}],:":
            cursor.at += 1
            if letter in "{[":
                depth += 1
            elif letter in "}]":
                depth -= 1
            write(letter)
        elif letter == '"':
            if not (yield from _copy_string(cursor, write)):
                return False
        elif letter == "<":
            if not (read_other and (yield from read_other(cursor, write))):
                return False
        else:
            word = yield from cursor.run(_WORD)
            if word.strip() and depth and (yield from cursor.sees(":")):  # This is a key without quotes.
                write(text(word.strip()))
            else:
                write(word.replace(word.strip(), PYTHON_WORDS.get(word.strip(), word.strip())))
        if depth <= 0:
            return True
    return False


def _copy_string(cursor: Cursor, write: Write) -> Waits[bool]:
    """Copies a string, and repairs two unambiguous mistakes: a raw newline or tab, and an escape that JSON lacks."""
    cursor.at += 1
    write('"')
    while True:
        yield from cursor.run(_PLAIN, write)
        if not (letter := (yield from cursor.peek())):
            return False
        cursor.at += 1
        if letter == '"':
            write('"')
            return True
        following = (yield from cursor.peek()) if letter == "\\" else ""
        if following and following in "\"\\/bfnrtu'":
            cursor.at += 1
            write("'" if following == "'" else letter + following)
        else:
            write(escaped(letter))
