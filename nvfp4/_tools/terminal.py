"""The terminal and the machine that a command runs on."""

import io
import re
import sys
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def tolerate_any_locale() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """A name from a file may hold newlines, or escapes that would command the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def for_stdout(text: str) -> str:
    """A terminal gets control characters escaped, since they would command it. Lines and tabs stay."""
    return _CONTROL.sub(lambda found: printable(found[0]), text) if sys.stdout.isatty() else text


def read_text(stream: TextIO, name: str, max_characters: int) -> str:
    """The same text however the system saved it, without its last newline. It need not end to be refused."""
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        text = stream.read(max_characters + 2).removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: it has the byte {error.object[error.start]:#04x}") from None
    if len(text) > max_characters:
        raise ValueError(f"{name} is longer than the limit of {max_characters:,} characters, whatever the context")
    if "\0" in text:
        raise ValueError(f"{name} is not UTF-8 text: it has NUL bytes, as UTF-16 and binary files do")
    return text
