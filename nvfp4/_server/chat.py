"""A request for the next turn of a chat, in no API's terms."""

from dataclasses import dataclass, field
from typing import Literal

from .errors import Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass
class Chat:
    """The messages and the tools have the shapes that templates take, which are those of Chat Completions."""

    messages: list[Json]
    options: Json  # for `generate`
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # the only ones that may be called, though the model is shown all
    is_parallel: bool = True  # whether there may be several calls
    schema: Json | None = None  # that the content must follow
    effort: Effort | None = None
    thinks: bool | None = None  # None leaves it to the effort, or else to the template
    template_options: Json = field(default_factory=dict)
    is_continued: bool = False  # whether the answer goes on from the last message, and is not a turn of its own

    def continue_if_unfinished(self) -> None:
        """A last message from the assistant is the start of its answer, unless it is empty or has calls."""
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
