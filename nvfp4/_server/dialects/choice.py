"""Finds which dialects a model's template uses, by rendering a probe chat that has a call."""

from collections.abc import Sequence
from contextlib import suppress

from ...llm import Model, TemplateError
from ..errors import Json
from .dialect import Dialect
from .gemma import Gemma
from .llama import Llama
from .mistral import Mistral
from .qwen3 import Qwen3
from .qwen3_5 import Qwen3_5

_TOOL = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"key": 1}}}
PROBE_TOOLS = [{"type": "function", "function": _TOOL}]
PROBE_CHAT: list[Json] = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "1", "tool_call_id": _CALL["id"], "name": "probe"},
]


def find_dialects(model: Model) -> Sequence[Dialect]:
    shown = ""
    with suppress(TemplateError):  # A request that has tools will get the error.
        shown = model.render(PROBE_CHAT, tools=PROBE_TOOLS)
    return dialects_for(shown)


def dialects_for(shown: str) -> Sequence[Dialect]:
    """Returns the dialects in which to parse calls, given the rendered probe chat. Calls are forced in the first.

    A template that shows no known form gets all of them.
    """
    qwen3, qwen3_5, gemma, mistral, llama = (each(shown) for each in (Qwen3, Qwen3_5, Gemma, Mistral, Llama))
    # Models that know one of the two forms within <tool_call> often write the other.
    for dialects in [qwen3_5, qwen3], [gemma], [mistral], [qwen3, qwen3_5], [llama]:
        if dialects[0].matches_template():
            return dialects
    return [qwen3, qwen3_5, gemma, mistral, llama]
