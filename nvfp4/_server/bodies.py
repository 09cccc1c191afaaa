"""What a request may say. A field that is not here is refused, since it might change the answer.

The values of `generate`'s options are left for it to check.
"""

import functools
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from .errors import ApiError, Json, refusal

MOST_ANSWERS = 256  # for one request
_MOST_MESSAGES, _MOST_TOOLS, _MOST_FIELDS = 16_384, 1024, 256
# They say who asks, or how to bill, route or store a request.
_IGNORED = {"model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# Fields that are not supported, and the value of each that changes nothing.
_NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"], "functions": [], "verbosity": "medium"}
_OPTIONS = {"temperature", "top_k", "top_p", "min_p", "stop", "logit_bias", "max_tokens"}
_OPTIONS |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}

_from_json = functools.partial(from_json, allow_inf_nan=False, cache_strings=False)  # its cache would keep prompts

_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]  # or a long list would have an error for each item
_Top = Annotated[int, Field(ge=0, le=20)]


class _Part(BaseModel):
    """A field that is null is as good as absent."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"has more than the limit of {_MOST_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}


def _text_of_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if (kind := part.get("type") if isinstance(part, dict) else None) != "text":
            raise ValueError(f"has a part of type {kind!r:.40}, and only text is supported")
        if not isinstance(part.get("text"), str):
            raise ValueError("has a part whose text is not a string")
    return "\n".join(part["text"] for part in content)


def _parsed(arguments: Any) -> Any:
    """Templates take a call's arguments as an object, and the API has them as a string."""
    return _from_json(arguments or "{}") if isinstance(arguments, str) else arguments


class _CalledFunction(_Part):
    name: str
    arguments: Annotated[Json, BeforeValidator(_parsed)] = Field(default_factory=dict)


class _Call(_Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(_Part):
    """Any other field goes to the template as it is."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text_of_parts)] = ""
    tool_calls: _List[_Call] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        for name in "function_call", "prefix", "partial":
            if (self.model_extra or {}).get(name):
                raise ValueError(f"has {name}, which is not supported")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("has no content")
        return self

    def for_template(self) -> Json:
        """Some templates take an empty list of calls for a call."""
        calls = {"tool_calls": [each.model_dump(exclude_none=True) for each in self.tool_calls]}
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content, **(calls if self.tool_calls else {}), **(self.model_extra or {})}


class Function(_Part):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    parameters: Json = Field(default_factory=lambda: {"properties": {}, "additionalProperties": False})
    strict: bool = False


class Tool(_Part):
    type: Literal["function"]
    function: Function


def _checked_tool(tool: Json) -> Json:
    """The template gets it as it came, with its fields in their order."""
    Tool.model_validate(tool)
    return tool


class _Schema(_Part):
    schema_: Json = Field(alias="schema")


class _ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class _StreamOptions(_Part):
    include_usage: bool = False


class Body(_Part):
    model_config = ConfigDict(extra="allow")

    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat()
    json_schema: Json | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop_ids: _List[int] | None = None

    @classmethod
    def parse(cls, text: bytes | bytearray) -> Self:
        try:
            body = cls.model_validate(_from_json(text))
        except ValidationError as errors:
            error = max(errors.errors(include_input=False), key=lambda each: len(each["loc"]))
            param = ".".join(str(each) for each in error["loc"] if "[" not in str(each))  # not a union's member
            reason = error["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {reason}", param=param or None) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        for name, value in (body.model_extra or {}).items():
            if name not in _OPTIONS and name not in _IGNORED and value != _NEUTRAL.get(name):
                raise refusal(name[:100], "is not supported")
        if body.answers > MOST_ANSWERS:
            raise refusal("prompt", f"and n ask for {body.answers:,} answers, and the limit is {MOST_ANSWERS}")
        return body

    @property
    def answers(self) -> int:
        return self.n

    def options(self, number: int) -> Json:
        """For `generate`, and for the answer of this number among a prompt's `n`."""
        given = {name: value for name, value in (self.model_extra or {}).items() if name in _OPTIONS}
        return given | {"seed": None if self.seed is None else (self.seed + number) % 2**64}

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


class ChatBody(Body):
    messages: Annotated[_List[Message], Field(min_length=1, max_length=_MOST_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    chat_template_kwargs: Json | None = Field(
        None, validation_alias=AliasChoices("chat_template_kwargs", "template_options")
    )
    tools: _List[Annotated[Json, AfterValidator(_checked_tool)]] = Field(default_factory=list, max_length=_MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Annotated[Json, AfterValidator(_checked_tool)] = "auto"
    parallel_tool_calls: bool = True


def _many(prompt: Any) -> Any:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_many else [prompt]


def _checked_prompt(prompt: Any) -> Any:
    if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
        raise ValueError("must be a string or a list of token ids")
    return prompt


class CompletionBody(Body):
    prompt: Annotated[_List[Annotated[Any, AfterValidator(_checked_prompt)]], BeforeValidator(_many)]
    echo: bool = False
    logprobs: _Top | None = Field(None, validation_alias=AliasChoices("logprobs", "top_logprobs"))

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)
