"""POST /v1/messages and /v1/messages/count_tokens. A thought, a text and each call become a block."""

from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar, Literal

from pydantic_core import from_json

from ...llm import PromptTooLong
from ..errors import ApiError, Json
from ..events import Arguments, CallStart, End, Event, Text, Thought, Usage
from ..record import Record
from ..served import Served
from ..turn import Turn, Update
from .bodies import Body
from .messages_body import MessagesBody
from .reply import Choice, Reply, new_id

# Clients send a thought back only if it has a signature. A client may write any chat anyway, so none is checked.
_SIGNATURE = "bnZmcDQ="
_STOP_REASONS = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}


class Message(Reply):
    body: MessagesBody
    body_type: ClassVar[type[Body]] = MessagesBody

    def __init__(self, served: Served, body: Any, record: Record) -> None:
        super().__init__(served, body, record)
        self._has_begun, self._index = False, -1
        self._block: str | None = None  # This is the type of the open block, if any.
        self.note_hosted_tools(body.hosted_tools)

    def prepare(self) -> list[Callable[[], Choice]]:
        turn = Turn(self.served, self.body.chat(), self.answers)
        return [lambda: self._events(turn.open())]

    def heartbeat(self) -> list[Json]:
        return [*self._begin(), {"type": "ping"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.for_anthropic()]

    def whole(self, events: list[Json]) -> Json:
        first, *middle, last, _ = events
        blocks: list[tuple[Json, dict[str, list[str]]]] = []  # Each block comes with its deltas' pieces, by field.
        for event in middle:
            if event["type"] == "content_block_start":
                blocks.append((event["content_block"], {}))
            elif event["type"] == "content_block_delta":
                (name,) = event["delta"].keys() - {"type"}
                blocks[-1][1].setdefault(name, []).append(event["delta"][name])
        content = [block | {name: "".join(each) for name, each in pieces.items()} for block, pieces in blocks]
        for block in content:
            if "partial_json" in block:
                block["input"] = _input_so_far(block.pop("partial_json"))
        return first["message"] | last["delta"] | {"content": content, "usage": last["usage"]}

    async def _events(self, updates: AsyncIterator[Update]) -> Choice:
        async for update in updates:
            yield [*self._begin(), *(each for event in update.events for each in self._write(event))]

    def _write(self, event: Event) -> list[Json]:
        match event:
            case Thought(text):
                opening = [] if self._block == "thinking" else self._open("thinking", thinking="", signature="")
                return [*opening, self._delta("thinking_delta", thinking=text)]
            case Text(text):
                opening = [] if self._block == "text" else self._open("text", text="")
                return [*opening, self._delta("text_delta", text=text)]
            case CallStart(call_id, name):
                return self._open("tool_use", id=call_id, name=name, input={})
            case Arguments(text):
                return [self._delta("input_json_delta", partial_json=text)]
            case End(reason, stop_string, usage):
                self.ended.add(0)
                stop = {"stop_reason": "stop_sequence" if stop_string else _STOP_REASONS[reason]}
                last = {"type": "message_delta", "delta": stop | {"stop_sequence": stop_string}, "usage": _usage(usage)}
                return [*self._close(), last, {"type": "message_stop"}]

    def _begin(self) -> list[Json]:
        """Returns the message_start event the first time, and nothing afterwards.

        It is put off until the first token if possible, since only then is the number of cached tokens known.
        """
        if self._has_begun:
            return []
        self._has_begun = True
        message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.served.name}
        rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(self.answers.usage)}
        return [{"type": "message_start", "message": message | rest}]

    def _open(self, kind: str, **fields: Any) -> list[Json]:
        events = self._close()
        self._block, self._index = kind, self._index + 1
        return [
            *events,
            {"type": "content_block_start", "index": self._index, "content_block": {"type": kind, **fields}},
        ]

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _close(self) -> list[Json]:
        block, self._block = self._block, None
        signature = [self._delta("signature_delta", signature=_SIGNATURE)] if block == "thinking" else []
        return [*signature, {"type": "content_block_stop", "index": self._index}] if block else []


class _CountBody(MessagesBody):
    stream: Literal[False] = False

    @property
    def answers(self) -> int:
        return 0


class TokenCount(Message):
    body_type = _CountBody
    _count = 0

    def prepare(self) -> list[Callable[[], Choice]]:
        """Counts the prompt's tokens, even if it is too long, since clients ask in order to learn whether it fits."""
        try:
            self._count = len(self.served.prompts.encode(self.body.chat()))
        except PromptTooLong as error:
            if not error.is_exact:
                raise
            self._count = error.tokens
        return []

    def whole(self, events: list[Json]) -> Json:
        return {"input_tokens": self._count}


def _usage(usage: Usage) -> Json:
    counts = {"input_tokens": usage.prompt - usage.cached, "output_tokens": usage.generated}
    return counts | {"cache_read_input_tokens": usage.cached, "cache_creation_input_tokens": 0}


def _input_so_far(arguments: str) -> Json:
    """Parses a call's arguments. If they are unfinished, it keeps the complete values, as Anthropic's SDK does."""
    try:
        return from_json(arguments, allow_partial=True, allow_inf_nan=False, cache_strings=False)
    except ValueError:
        return {}
