"""Defines the API-neutral events of an answer. Every chat response, streamed or whole, is written from these alone."""

from typing import Literal, NamedTuple


class Thought(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str


class CallStart(NamedTuple):
    id: str
    name: str


class Arguments(NamedTuple):
    """Holds a piece of the JSON arguments of the call that started last."""

    text: str


class Usage(NamedTuple):
    """Counts tokens. The cached tokens are among the prompt's, and the thought's are among those generated."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0
    thought: int = 0


class End(NamedTuple):
    """Ends an answer. The reason is also "length" if the last call is unfinished, so that no client runs it."""

    reason: Literal["stop", "calls", "length"]
    stop_string: str | None = None
    usage: Usage = Usage()


Event = Thought | Text | CallStart | Arguments | End
