"""What an answer consists of, in no API's terms. A response, streamed or whole, is written from these alone."""

from typing import Literal, NamedTuple


class Thought(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str


class CallStart(NamedTuple):
    id: str
    name: str


class Arguments(NamedTuple):
    """A piece of the JSON of the arguments of the call that started last."""

    text: str


class Usage(NamedTuple):
    """Counts of tokens. Those that were cached are among those read, and the thought's are among those written."""

    read: int = 0
    cached: int = 0
    written: int = 0
    thought: int = 0


class End(NamedTuple):
    """The reason is "length" also when the last call is unfinished, since no client may run such a call."""

    reason: Literal["stop", "calls", "length"]
    stop_string: str | None = None
    usage: Usage = Usage()


Event = Thought | Text | CallStart | Arguments | End
