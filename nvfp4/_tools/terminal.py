"""Reads text from the user, and prints text that may hold control characters."""

import io
import re
import sys
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def tolerate_any_locale() -> None:
    """Makes stdout and stderr escape a character that their encoding lacks, and not raise."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """Escapes all unprintable characters, since a name from a file may hold newlines or terminal escape sequences."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def for_stdout(text: str) -> str:
    """Escapes control characters other than newlines and tabs if stdout is a terminal, which would obey them."""
    return _CONTROL.sub(lambda found: printable(found[0]), text) if sys.stdout.isatty() else text


def read_text(stream: TextIO, name: str, max_characters: int) -> str:
    """Reads UTF-8 text with any byte order mark and line endings, and returns it without its last newline.

    It stops reading just past the limit, so an endless stream is refused too. Errors call the stream `name`.
    """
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
