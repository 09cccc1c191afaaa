"""Defines what Chat Completions and Completions share: a response is a list of choices, which streams as chunks."""

import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ..errors import ApiError, Json, refusal
from ..record import Record
from ..served import Served
from .bodies import MOST_ANSWERS, OPENAI_IGNORED, Body, Part
from .reply import Reply, new_id

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class _Schema(Part):
    schema_: Json = Field(alias="schema")


class _ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class _StreamOptions(Part):
    include_usage: bool = False


class ChoicesBody(Body):
    ignored = OPENAI_IGNORED | {"prediction"}
    neutral: ClassVar[Json] = {
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        "functions": [],
        "verbosity": "medium",
    }

    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat()
    json_schema: Json | None = None

    @property
    def answers(self) -> int:
        return self.n

    def answer_schema(self) -> Json | None:
        form = self.response_format
        if form.type == "text":
            return self.json_schema
        if self.json_schema is not None:
            raise refusal("json_schema", "cannot be given with response_format")
        if form.type == "json_object":
            return {"type": "object"}
        if form.json_schema is None:
            raise refusal("response_format.json_schema", "is missing")
        return form.json_schema.schema_


class Choices(Reply):
    body: ChoicesBody
    names_its_events = False
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, served: Served, body: Any, record: Record) -> None:
        super().__init__(served, body, record)
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": served.name}
        self._tail = {"usage": None} if body.stream_options.include_usage else {}

    @abstractmethod
    def joined(self, parts: list[Json]) -> Json:
        """Merges the streamed parts of one choice."""

    @abstractmethod
    def empty_part(self, index: int) -> Json:
        """Returns a part that adds nothing to a choice."""

    def chunk(self, part: Json) -> Json:
        if part["finish_reason"]:
            self.ended.add(part["index"])
        return {**self._head, "object": self.chunk_object, "choices": [part], **self._tail}

    def heartbeat(self) -> list[Json]:
        index = next((each for each in range(self.body.answers) if each not in self.ended), 0)
        return [self.chunk(self.empty_part(index))]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.for_openai()]

    def end(self) -> list[Json]:
        last = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return [last] if self.body.stream_options.include_usage else []

    def whole(self, events: list[Json]) -> Json:
        parts: list[list[Json]] = [[] for _ in range(self.body.answers)]
        for part in (part for each in events for part in each["choices"]):
            parts[part["index"]].append(part)
        choices = list(map(self.joined, parts))
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        prompt, cached, generated, _ = self.answers.usage
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
