"""POST /v1/chat/completions."""

import functools
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from ...llm import Token
from ..chat import Chat, Effort
from ..errors import Json, refusal
from ..events import Arguments, CallStart, End, Text, Thought
from ..record import Record
from ..served import Served
from ..turn import Turn, Update
from .bodies import MOST_MESSAGES, MOST_TOOLS, Count, List, Name, Part, TemplateOptions, TopCount, arguments_of, text_of
from .choices import Choices, ChoicesBody, finite
from .reply import Choice

# Other servers use these fields to ask for a last message to be continued, which happens here by default.
_CONTINUES = "prefix", "partial"


class _CalledFunction(Part):
    name: str
    arguments: Annotated[Json, BeforeValidator(arguments_of)] = Field(default_factory=dict)


class _Call(Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(Part):
    """A message of the chat. Any undeclared field is passed to the template unchanged."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(text_of)] = ""
    tool_calls: List[_Call] = Field(default_factory=list, max_length=MOST_TOOLS)

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        for name in ("function_call",) if self.role == "assistant" else ("function_call", *_CONTINUES):
            if (self.model_extra or {}).get(name):
                raise ValueError(f"has {name}, which is not supported")
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("has no content")
        return self

    def for_template(self) -> Json:
        """Returns the message as a dict. An empty list of calls is dropped, since some templates take it for a call."""
        calls = {"tool_calls": [each.model_dump(exclude_none=True) for each in self.tool_calls]}
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content, **(calls if self.tool_calls else {}), **(self.model_extra or {})}


class _Function(Part):
    name: Name
    parameters: Json | None = None
    strict: bool = False


class _Tool(Part):
    type: Literal["function"]
    function: _Function


def _checked_tool(tool: Json) -> Json:
    """Validates a tool and returns the original dict, so that the template sees its fields in their order."""
    _Tool.model_validate(tool)
    return tool


class _Reasoning(Part):
    """Accepts other servers' fields for switching thinking on and setting its effort."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    enabled: bool | None = None
    effort: Effort | None = None


class _Body(ChoicesBody):
    messages: Annotated[List[_Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: List[Annotated[Json, AfterValidator(_checked_tool)]] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Annotated[Json, AfterValidator(_checked_tool)] = "auto"
    parallel_tool_calls: bool = True
    template_options: TemplateOptions = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    reasoning: _Reasoning = _Reasoning()
    thinking: _Reasoning = _Reasoning()
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def chat(self) -> Chat:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true")
        switches = self.enable_thinking, self.reasoning.enabled, self.thinking.type and self.thinking.type != "disabled"
        chat = Chat(
            [each.for_template() for each in self.messages],
            self.options(max_tokens=self.max_completion_tokens, top_logprobs=self.top_logprobs),
            tools=[] if self.tool_choice == "none" else self.tools,
            is_parallel=self.parallel_tool_calls,
            schema=self.answer_schema(),
            effort=self.reasoning_effort or self.reasoning.effort,
            thinks=next((bool(each) for each in switches if each is not None), None),
            template_options=self.template_options,
        )
        if self.tool_choice not in ("none", "auto"):
            chat.tool_choice = "required"
        if isinstance(self.tool_choice, dict):
            chat.allowed_tools, chat.is_parallel = [self.tool_choice["function"]["name"]], False
        if self.add_generation_prompt is not None:
            chat.template_options = {"add_generation_prompt": self.add_generation_prompt} | chat.template_options
        if self.continue_final_message is None and "add_generation_prompt" not in chat.template_options:
            chat.continue_if_unfinished()
        else:
            chat.is_continued = bool(self.continue_final_message)
        return chat


class ChatCompletion(Choices):
    body: _Body
    body_type = _Body
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, body: _Body, record: Record) -> None:
        super().__init__(served, body, record)
        self._started: set[int] = set()  # These are the choices whose role has been sent.

    def prepare(self) -> list[Callable[[], Choice]]:
        turn = Turn(self.served, self.body.chat(), self.answers)

        def open(index: int) -> Choice:
            return self._chunks(index, turn.open(index))

        return [functools.partial(open, index) for index in range(self.body.n)]

    def empty_part(self, index: int) -> Json:
        return self._part(index, {})

    def joined(self, parts: list[Json]) -> Json:
        deltas = [each["delta"] for each in parts]
        content, thought = ("".join(each.get(name, "") for each in deltas) for name in ("content", "reasoning_content"))
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if thought:
            message["reasoning_content"] = thought
        calls: list[list[Json]] = []
        for piece in (piece for each in deltas for piece in each.get("tool_calls", ())):
            if "id" in piece:
                calls.append([piece])
            else:
                calls[-1].append(piece)
        if calls:
            message |= {"content": content or None, "tool_calls": list(map(_joined_call, calls))}
        entries = [entry for each in parts if each["logprobs"] for entry in each["logprobs"]["content"]]
        logprobs = {"content": entries, "refusal": None} if self.body.logprobs else None
        index, reason = parts[-1]["index"], parts[-1]["finish_reason"]
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}

    def _part(self, index: int, delta: Json, reason: str | None = None) -> Json:
        if index not in self._started:
            self._started.add(index)
            delta = {"role": "assistant", "content": "", **delta}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}

    async def _chunks(self, index: int, updates: AsyncIterator[Update]) -> Choice:
        calls = 0
        async for events, tokens in updates:
            parts = [] if index in self._started else [self._part(index, {})]
            for event in events:
                match event:
                    case Thought(text):
                        parts.append(self._part(index, {"reasoning_content": text}))
                    case Text(text):
                        parts.append(self._part(index, {"content": text}))
                    case CallStart(call_id, name):
                        call: Json = {"index": calls, "id": call_id, "type": "function"}
                        call["function"] = {"name": name, "arguments": ""}
                        parts.append(self._part(index, {"tool_calls": [call]}))
                        calls += 1
                    case Arguments(text):
                        call = {"index": calls - 1, "function": {"arguments": text}}
                        parts.append(self._part(index, {"tool_calls": [call]}))
                    case End(reason):
                        parts.append(self._part(index, {}, "tool_calls" if reason == "calls" else reason))
            if tokens and self.body.logprobs:
                parts = parts or [self._part(index, {})]
                parts[-1]["logprobs"] = {"content": list(map(self._logprobs, tokens)), "refusal": None}
            yield list(map(self.chunk, parts))

    def _logprobs(self, token: Token) -> Json:
        def entry(token_id: int, logprob: float, shown: str) -> Json:
            spelled = shown.encode() if shown != self.served.spelling(token_id) else self.served.token_bytes(token_id)
            return {"token": shown, "logprob": finite(logprob), "bytes": list(spelled)}

        top = [entry(each, logprob, self.served.spelling(each)) for each, logprob in token.top]
        return entry(token.id, token.logprob, self.served.shown(token)) | {"top_logprobs": top}


def _joined_call(pieces: list[Json]) -> Json:
    function = {
        "name": pieces[0]["function"]["name"],
        "arguments": "".join(it["function"]["arguments"] for it in pieces),
    }
    return {"id": pieces[0]["id"], "type": "function", "function": function}
