"""This program renders a chat template. template.py runs it as a child process, so it imports nothing from nvfp4.

A template is code from a checkpoint. jinja2's sandbox keeps it from reaching the system, and this process's limits keep
it from taking all time or memory. Each line of stdin is a request, and gets a reply on a line of stdout. Both are JSON.

Only the template may write control tokens, but its output does not show which text came from the messages. So the chat
is rendered a second time, with a placeholder (a "mask") for each character of the messages, tools and options that
could start or end a control token. The control tokens that remain in that output are the template's own.
"""

import functools
import json
import re
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Some templates build a control token from a role, as in "<|" + role + "|>".
_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"}
_MASKS = range(0x20000, 0x2A6E0)  # Masks are rare ideographs, which no filter strips, escapes or changes in case.


class _Generation(Extension):
    """Accepts the `{% generation %}` tag, which marks text for training, and just renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(4)
def _compile(source: str) -> tuple[Template, set[str], set[str]]:
    """Compiles a template with the filters and globals that transformers provides.

    Returns the template, the words that it may look up or compare with, and the names of the variables that it reads.
    """
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals |= {"raise_exception": _raise, "strftime_now": time.strftime}
    tree = jinja.parse(source)
    words = {node.attr for node in tree.find_all(nodes.Getattr)} | {node.value for node in tree.find_all(nodes.Const)}
    variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    return jinja.from_string(tree), {word for word in words if str(word).isidentifier()} | _ROLES, variables


class _Masks:
    """Masks characters by replacing them with placeholders that occur nowhere in the request."""

    def __init__(self, request: dict[str, Any], words: set[str]) -> None:
        tokens = sorted(request["control_tokens"], key=len, reverse=True)
        self.tokens = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._words, self._spellings = words.difference(tokens), "\0".join(tokens)
        used = set(json.dumps(request, ensure_ascii=False))
        self._free = (mask for mask in map(chr, _MASKS) if mask not in used)
        self._masks: dict[str, str] = {}
        edges = {token.strip()[at] for token in tokens if token.strip() for at in (0, -1)}
        self._edges = {ord(each): self._mask(each) for each in edges}

    def _mask(self, character: str) -> str:
        if character not in self._masks:
            self._masks[character] = next(self._free, None) or _raise("the messages have too many distinct characters")
        return self._masks[character]

    def mask_whole_tokens(self, text: str) -> str:
        return self.tokens.sub(lambda token: self._mask(token[0][0]) + token[0][1:], text)

    def mask_parts(self, text: str) -> str:
        """Masks anything that could be part of a control token.

        The template may join such parts to each other, or to its own text. Words that it compares with are left alone.
        """
        if text in self._words:
            return text
        if (inner := text.strip()) and inner in self._spellings:
            return text.replace(inner, self._mask(inner[0]) + inner[1:].translate(self._edges))
        return self.mask_whole_tokens(text.translate(self._edges))

    def unmask(self, text: str) -> str:
        """Restores the masked characters, including those whose mask `tojson` wrote as an escape."""
        for character, mask in self._masks.items():
            text = text.replace(mask, character).replace(json.dumps(mask)[1:-1], json.dumps(character)[1:-1])
        return text


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(change, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


def _bounded(parts: Iterator[str], most: int) -> Iterator[str]:
    total = 0
    for part in parts:
        if (total := total + len(part)) > most:
            raise ValueError(f"it wrote more than the limit of {most:,} characters, which is too long for the context")
        yield part


def _render(request: dict[str, Any], most_characters: int) -> list[str]:
    """Returns the rendered chat as pieces that alternate between text and control tokens, starting with text."""
    template, words, variables = _compile(request["template"])
    if request["inputs"]["tools"] and "tools" not in variables:
        raise ValueError("it never uses tools, so the model would not see them")
    masks = _Masks(request, words)

    def pieces(change: Callable[[str], str]) -> list[str]:
        inputs = {name: _map_strings(change, value) for name, value in request["inputs"].items()}
        return masks.tokens.split("".join(_bounded(template.generate(request["variables"] | inputs), most_characters)))

    # A template may look for text that a mask would hide, such as "</think>". So use the rendering with the fewest
    # masks whose control tokens are the same as those of the fully masked one.
    plain, masked = pieces(str), pieces(masks.mask_parts)
    if plain[1::2] == masked[1::2]:
        return plain
    fewer = pieces(masks.mask_whole_tokens)
    return [masks.unmask(piece) for piece in (fewer if fewer[1::2] == masked[1::2] else masked)]


def _serve(seconds: int, most_bytes: int, most_characters: int) -> None:
    limits = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
    most_bytes = min([most_bytes, *limits])
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    # SIGPROF's default action ends the process, even within one long operation on integers.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply: dict[str, Any] = {"pieces": _render(json.loads(line), most_characters)}
        except MemoryError:
            reply = {"error": f"it needs more than the limit of {most_bytes >> 20:,} MiB of memory"}
        except Exception as error:  # A template is a program, and can raise anything.
            reply = {"error": str(error)[:1000]}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
