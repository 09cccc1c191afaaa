"""Parses what the requests of all APIs share. An unknown field is refused, since it might change the answer."""

import functools
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from ...llm import Model
from ..errors import ApiError, Json, plain_word, refusal

MOST_ANSWERS = 256  # This limits one request.
MOST_MESSAGES, MOST_TOOLS = 16_384, 1024
# These limit the fields in one object, and the objects and lists in a body.
_MOST_FIELDS, _MOST_CONTAINERS = 256, 131_072
_OPTIONS = {"temperature", "top_k", "top_p", "min_p", "stop", "logit_bias", "max_tokens"}
_OPTIONS |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
OPENAI_IGNORED = {"model", "user", "safety_identifier", "metadata", "store", "service_tier"}
OPENAI_IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}

# pydantic's cache of strings is off, since it would keep prompts in memory.
_from_json = functools.partial(from_json, allow_inf_nan=False, cache_strings=False)

_T = TypeVar("_T")
List = Annotated[list[_T], Field(fail_fast=True)]  # Otherwise a long list could have an error for each item.
Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=20)]
TemplateOptions = Annotated[Json, Field(validation_alias=AliasChoices("chat_template_kwargs", "template_options"))]


class Part(BaseModel):
    """A part of a request, in which a null field counts as absent.

    A validator's message is logged, so it must not quote the request.
    """

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"has more than the limit of {_MOST_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def check(cls, given: Any, *where: str | int) -> Self:
        """Validates `given`, or raises an ApiError that names the field. `where` is the path to it within the body."""
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            error = max(errors.errors(include_input=False), key=lambda each: len(each["loc"]))
            steps = [str(each) for each in (*where, *error["loc"])]
            # A step with "[" names a member of a union type, not a field.
            param = ".".join(plain_word(each) for each in steps if "[" not in each)
            reason = error["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {reason}", param=param or None) from None


class Body(Part):
    """A request's body. Every API accepts all of the decoder's sampling options, which `generate` checks."""

    model_config = ConfigDict(extra="allow")
    ignored: ClassVar[Collection[str]]  # These fields say who is asking, or how to bill, route or store a request.
    neutral: ClassVar[Json] = {}  # These fields are unsupported, and accepted only with the value that changes nothing.

    stream: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop_ids: List[int] | None = None
    ignore_eos: bool = False
    min_tokens: Count = 0

    @classmethod
    def parse(cls, text: bytes | bytearray) -> Self:
        if _has_too_many_containers(text):
            raise ApiError(400, f"the body has more than the limit of {_MOST_CONTAINERS:,} objects and lists")
        try:
            given = _from_json(text)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        body = cls.check(given)
        for name, value in (body.model_extra or {}).items():
            if name not in _OPTIONS and name not in cls.ignored and value != cls.neutral.get(name):
                reason = f"{plain_word(name)} is not supported"
                raise ApiError(400, f"{name:.100} is not supported", param=name[:100], reason=reason)
        if body.answers > MOST_ANSWERS:
            raise refusal("prompt", f"and n ask for {body.answers:,} answers, and the limit is {MOST_ANSWERS}")
        return body

    @property
    def answers(self) -> int:
        return 1

    def options(self, **others: Any) -> Json:
        """Returns the options for `generate`. `others` are those that this API names differently, or None if absent."""
        options = {name: value for name, value in (self.model_extra or {}).items() if name in _OPTIONS}
        options |= {name: value for name, value in others.items() if value is not None}
        if options.get("top_k") == -1:  # Other servers use -1 for no limit.
            options["top_k"] = 0
        for name in options.keys() - {"logit_bias"}:  # logit_bias may be long, and `generate` checks it anyway.
            try:
                Model.check_options(**{name: options[name]})
            except ValueError as error:
                raise ApiError(400, str(error), param=name, reason=f"{name} has a bad value") from None
        if self.min_tokens and (options.get("stop") or self.stop_ids or not self.ignore_eos):
            raise refusal("min_tokens", "is supported only where it changes nothing: with ignore_eos, and no stops")
        if self.ignore_eos or self.stop_ids is not None:
            options["stop_ids"] = self.stop_ids or []
        return options | {"seed": self.seed}


def text_of(content: Any, kinds: Collection[str] = ("text",)) -> Any:
    """Joins a list of text parts with newlines, and refuses a part of any other type."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        if (kind := part.get("type") if isinstance(part, dict) else None) not in (*kinds, "refusal"):
            raise ValueError(f"has a part of type {plain_word(kind)}, and only text is supported")
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise ValueError("has a part whose text is not a string")
        texts.append(text)
    return "\n".join(texts)


def arguments_of(given: Any) -> Any:
    """Parses a call's arguments, which OpenAI's APIs send as a JSON string and templates take as an object.

    Partial JSON is accepted, since clients also send back calls that were cut short, and such a chat must go on.
    """
    if not isinstance(given, str):
        return given
    if _has_too_many_containers(given.encode()):
        raise ValueError(f"has more than the limit of {_MOST_CONTAINERS:,} objects and lists")
    allow_partial: Literal["trailing-strings", "off"] = "trailing-strings" if '"' in given else "off"
    return _from_json(given or "{}", allow_partial=allow_partial)


def _has_too_many_containers(text: bytes | bytearray) -> bool:
    """Returns whether JSON text has too many objects and lists, without parsing it.

    Each becomes a Python object of 30 times its size, and making millions of them would stall every request.
    """
    if text.count(b"{") + text.count(b"[") <= _MOST_CONTAINERS:
        return False
    letters = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_in_string = np.logical_xor.accumulate(letters == ord('"'))
    opens = (letters == ord("{")) | (letters == ord("["))
    return int(np.count_nonzero(opens & ~is_in_string)) > _MOST_CONTAINERS
