"""Defines a request for the next turn of a chat, independently of any API."""

from dataclasses import dataclass, field
from typing import Literal

from .errors import Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass
class Chat:
    """Holds one such request. Its messages and tools have the shapes of Chat Completions, which templates take."""

    messages: list[Json]
    options: Json  # These are passed to `generate`.
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # Only these may be called, though the model is shown all the tools.
    is_parallel: bool = True  # This allows several calls in one answer.
    schema: Json | None = None  # The answer's content must follow this JSON schema.
    effort: Effort | None = None
    thinks: bool | None = None  # None leaves it to the effort, or else to the template.
    template_options: Json = field(default_factory=dict)
    is_continued: bool = False  # If set, the answer continues the last message instead of starting a new turn.

    def continue_if_unfinished(self) -> None:
        """Treats a last message from the assistant as the start of the answer, unless it is empty or has calls."""
        last = self.messages[-1]
        if last["role"] == "assistant" and not last.get("tool_calls"):
            self.is_continued = bool(last["content"])
            if not self.is_continued and len(self.messages) > 1:
                self.messages.pop()


def function_tool(name: str, description: str | None, parameters: Json | None, *, is_strict: bool) -> Json:
    function = {"name": name, "description": description or "", "parameters": parameters or no_parameters()}
    return {"type": "function", "function": function | {"strict": True} if is_strict else function}


def function_call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def no_parameters() -> Json:
    return {"type": "object", "properties": {}, "additionalProperties": False}
