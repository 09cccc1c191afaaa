"""POST /v1/responses. An answer's thought, its text and each of its calls become an output item."""

import json
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from ..errors import ApiError, Json
from ..events import Arguments, CallStart, End, Event, Text, Thought
from ..record import Record
from ..served import Served
from ..turn import Turn, Update
from .bodies import arguments_of
from .reply import Choice, Reply, new_id
from .responses_body import Callee, ResponsesBody

# This maps each type of item to the stem of its events' types, and the field in which they give its whole text.
_EVENTS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_INPUT_START = re.compile(r'\{\s*"input"\s*:\s*"')
_SURROGATE_PAIR = r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"
# This matches the start of a JSON string's text, up to its end or to an escape that is not a whole character.
_WHOLE_CHARACTERS = re.compile(rf'(?i)(?:[^"\\]|\\[^u]|\\u(?!d[89a-f])[0-9a-f]{{4}}|{_SURROGATE_PAIR})*+')


class ModelResponse(Reply):
    body: ResponsesBody
    body_type = ResponsesBody

    def __init__(self, served: Served, body: Any, record: Record) -> None:
        super().__init__(served, body, record)
        self._id, self._created = new_id("resp_"), int(time.time())
        self._sequence = 0  # This is the number of the next event.
        self._input, self._output = list[Json](), list[Json]()
        self._callees: dict[str, Callee] = {}
        self._item: Json | None = None  # This is the open output item, if any.
        self._pieces, self._custom_input = list[str](), _CustomInput()
        self.note_hosted_tools(body.hosted_tools)

    def prepare(self) -> list[Callable[[], Choice]]:
        self._input = self.body.items(self.served)
        chat, self._callees = self.body.chat(self._input)
        turn = Turn(self.served, chat, self.answers)
        return [lambda: self._events(turn.open())]

    def heartbeat(self) -> list[Json]:
        return self._begin() or [self._event("in_progress", response=self._response("in_progress"))]

    def failure(self, error: ApiError) -> list[Json]:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        failed = self._response("failed", error={"code": code, "message": error.message})
        return [*self._begin(), self._event("failed", response=failed)]

    def whole(self, events: list[Json]) -> Json:
        return events[-1]["response"]

    async def _events(self, updates: AsyncIterator[Update]) -> Choice:
        async for update in updates:
            yield [*self._begin(), *(each for event in update.events for each in self._write(event))]

    def _write(self, event: Event) -> list[Json]:
        match event:
            case Thought(text):
                return [*self._continue("reasoning", "rs_", summary=[], content=[]), *self._add(text)]
            case Text(text):
                return [*self._continue("message", "msg_", role="assistant", content=[]), *self._add(text)]
            case CallStart(call_id, name):
                self._custom_input = _CustomInput()
                callee = self._callees[name]
                fields = {"call_id": call_id, "name": callee.name}
                if callee.namespace:
                    fields["namespace"] = callee.namespace
                if callee.is_custom:
                    return [*self._close(), *self._open("custom_tool_call", "ctc_", input="", **fields)]
                return [*self._close(), *self._open("function_call", "fc_", arguments="", **fields)]
            case Arguments(text):
                assert self._item
                return self._add(self._custom_input.add(text) if "input" in self._item else text)
            case End():
                return self._end(event)

    def _begin(self) -> list[Json]:
        kinds = () if self._sequence else ("created", "in_progress")
        return [self._event(each, response=self._response("in_progress")) for each in kinds]

    def _continue(self, kind: str, prefix: str, **fields: Any) -> list[Json]:
        is_open = self._item is not None and self._item["type"] == kind
        return [] if is_open else [*self._close(), *self._open(kind, prefix, **fields)]

    def _open(self, kind: str, prefix: str, **fields: Any) -> list[Json]:
        item = self._item = {"id": new_id(prefix), "type": kind, "status": "in_progress", **fields}
        self._pieces = []
        events = [self._event("output_item.added", output_index=len(self._output), item=item)]
        return [*events, self._item_event("content_part.added", part=_part(item, ""))] if "content" in item else events

    def _add(self, piece: str) -> list[Json]:
        assert self._item
        self._pieces.append(piece)
        return [self._item_event(f"{_EVENTS[self._item['type']][0]}.delta", delta=piece)] if piece else []

    def _close(self, status: str = "completed") -> list[Json]:
        if (item := self._item) is None:
            return []
        events = self._add(self._custom_input.rest()) if "input" in item else []
        stem, field = _EVENTS[item["type"]]
        text = "".join(self._pieces)
        item = item | {"status": status} | ({"content": [_part(item, text)]} if "content" in item else {field: text})
        # A client runs a call as soon as it is done, and a custom call's input does not show that it was cut short.
        if status == "completed" or "input" not in item:
            events.append(self._item_event(f"{stem}.done", **{field: text}))
            if "content" in item:
                events.append(self._item_event("content_part.done", part=item["content"][0]))
            events.append(self._event("output_item.done", output_index=len(self._output), item=item))
        self._output.append(item)
        self._item = None
        return events

    def _end(self, end: End) -> list[Json]:
        status = "incomplete" if end.reason == "length" else "completed"
        prompt, cached, generated, thought = end.usage
        events = self._close(status)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": prompt + generated,
        }
        details = {"reason": "max_output_tokens"} if end.reason == "length" else None
        response = self._response(status, output=self._output, usage=usage, incomplete_details=details)
        if self.body.store:
            self.served.conversations.put(self._id, self._input + self._output)
            for item in self._output:
                self.served.items.put(item["id"], item)
        self.ended.add(0)
        return [*events, self._event(status, response=response)]

    def _event(self, kind: str, **fields: Any) -> Json:
        self._sequence += 1
        return {"type": f"response.{kind}", "sequence_number": self._sequence - 1, **fields}

    def _item_event(self, kind: str, **fields: Any) -> Json:
        assert self._item
        if "content" in self._item:
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _response(self, status: str, **fields: Any) -> Json:
        body, given = self.body, self.body.model_extra or {}
        echoed = "instructions", "previous_response_id", "store", "max_output_tokens", "tool_choice"
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.served.name,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "tools": body.own_tools,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            **{name: getattr(body, name) for name in echoed},
            **{name: given.get(name) for name in ("temperature", "top_p", "metadata")},
            **fields,
        }


def _part(item: Json, text: str) -> Json:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class _CustomInput:
    """Extracts TEXT, as it streams, from the arguments of a custom tool's call, which are {"input": TEXT}."""

    def __init__(self) -> None:
        self._pending, self._has_started, self._has_ended = "", False, False

    def add(self, piece: str) -> str:
        if self._has_ended:
            return ""
        self._pending += piece
        if not self._has_started:
            if not (start := _INPUT_START.match(self._pending)):
                return ""
            self._pending, self._has_started = self._pending[start.end() :], True
        whole = match[0] if (match := _WHOLE_CHARACTERS.match(self._pending)) else ""
        self._pending = self._pending[len(whole) :]
        self._has_ended = self._pending.startswith('"')
        return json.loads(f'"{whole}"')

    def rest(self) -> str:
        """Returns the input of a call whose arguments did not start with "input", and otherwise "".

        A single string argument under another name is taken as the input. Anything else is passed on as JSON.
        """
        if self._has_started:
            return ""
        with suppress(ValueError):
            (value,) = arguments_of(self._pending).values()
            if isinstance(value, str):
                return value
        return self._pending
