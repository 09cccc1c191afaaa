"""Reads a request of OpenAI's Responses API as a chat."""

import functools
import json
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from ..chat import Chat, Effort, function_call, function_tool
from ..errors import ApiError, Json, plain_word, refusal
from ..served import Served
from .bodies import (
    MOST_MESSAGES,
    MOST_TOOLS,
    OPENAI_IGNORED,
    Body,
    Count,
    List,
    Name,
    Part,
    TemplateOptions,
    arguments_of,
    text_of,
)

# OpenAI runs these tools on its own machines, and a client never runs them, so they can be left out.
_HOSTED = "web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search"
_MOST_REFERRED_CHARACTERS = 16 << 20
_TEXT_PARTS = "input_text", "output_text", "text", "reasoning_text", "summary_text"
_Text = Annotated[str, BeforeValidator(functools.partial(text_of, kinds=_TEXT_PARTS))]


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text


class _Reasoning(Part):
    content: _Text = ""
    summary: _Text = ""


class _Call(Part):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Annotated[Json, BeforeValidator(arguments_of)] = Field(default_factory=dict)
    input: str = ""


class _Output(Part):
    call_id: str
    output: _Text = ""


class _Reference(Part):
    id: str


class _Tool(Part):
    type: Literal["function", "custom", "namespace"]
    name: Name
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default_factory=dict)
    tools: List["_Tool"] = Field(default_factory=list)


class _Format(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(default=None, alias="schema")


class _TextOptions(Part):
    format: _Format = _Format()
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Part):
    effort: Effort | None = None
    mode: Literal["standard"] = "standard"


class _NamedTool(Part):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: List[_NamedTool]


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class Callee(NamedTuple):
    """Identifies a tool by the client's own name for it."""

    name: str
    namespace: str | None
    is_custom: bool


class ResponsesBody(Body):
    ignored = OPENAI_IGNORED | {"include", "client_metadata", "stream_options", "max_tool_calls", "truncation"}
    neutral: ClassVar[Json] = {"background": False, "top_logprobs": 0}

    input: Annotated[List[Json], BeforeValidator(_as_items), Field(max_length=2 * MOST_MESSAGES)] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: List[Json] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    template_options: TemplateOptions = Field(default_factory=dict)

    @property
    def hosted_tools(self) -> list[str]:
        return [plain_word(each["type"]) for each in self.tools if _is_hosted(each)]

    @property
    def own_tools(self) -> list[Json]:
        return [each for each in self.tools if not _is_hosted(each)]

    def items(self, served: Served) -> list[Json]:
        """Returns the whole conversation, with stored items in place of the references to them."""
        previous, size = self.previous_response_id, 0
        items = [] if previous is None else served.conversations.get(previous)
        if items is None:
            message, param = f"Previous response with id '{previous:.100}' not found.", "previous_response_id"
            raise ApiError(400, message, param=param, code="previous_response_not_found", reason=f"{param} is unknown")
        for at, item in enumerate(self.input):
            if _kind(item) == "item_reference":
                item_id = _Reference.check(item, "input", at).id
                if (item := served.items.get(item_id)) is None:
                    message = f"Item with id '{item_id:.100}' not found. Items are not kept when `store` is false."
                    raise ApiError(404, message, param="input", reason="an item_reference is unknown")
                if (size := size + len(json.dumps(item))) > _MOST_REFERRED_CHARACTERS:
                    raise refusal("input", f"refers to more than the limit of {_MOST_REFERRED_CHARACTERS:,} characters")
            items.append(item)
        if not items:
            raise refusal("input", "is missing or empty")
        return items

    def chat(self, items: list[Json]) -> tuple[Chat, dict[str, Callee]]:
        """Returns the chat, and each of its tools by the name that the model sees."""
        tools, callees = self._functions()
        names = {(each.namespace, each.name): name for name, each in callees.items()}
        messages = [] if self.instructions is None else [{"role": "system", "content": self.instructions}]
        # Errors name an item by its index in this request's input, so those of earlier responses count from below 0.
        for at, item in enumerate(items, len(self.input) - len(items)):
            _add_item(messages, item, names, at)
        form = self.text.format
        if form.type == "json_schema" and form.schema_ is None:
            raise refusal("text.format.schema", "is missing")
        chat = Chat(
            messages,
            self.options(max_tokens=self.max_output_tokens),
            tools=[] if self.tool_choice == "none" else tools,
            tool_choice="auto" if self.tool_choice in ("none", "auto") else "required",
            is_parallel=self.parallel_tool_calls,
            schema={"text": None, "json_object": {"type": "object"}, "json_schema": form.schema_}[form.type],
            effort=self.reasoning.effort,
            template_options=self.template_options,
        )
        if isinstance(self.tool_choice, dict):
            if self.tool_choice.get("type") == "allowed_tools":
                allowed = _AllowedTools.check(self.tool_choice, "tool_choice")
                chosen, chat.tool_choice = allowed.tools, allowed.mode
            else:
                chosen, chat.is_parallel = [_NamedTool.check(self.tool_choice, "tool_choice")], False
            chat.allowed_tools = [names.get((each.namespace, each.name), each.name) for each in chosen]
        return chat, callees

    def _functions(self) -> tuple[list[Json], dict[str, Callee]]:
        """Flattens the tools into functions. One in a namespace gets a prefix only if its name is not unique."""
        found: list[tuple[_Tool, _Tool | None]] = []
        for at, given in enumerate(self.tools):
            if not _is_hosted(given):
                tool = _Tool.check(given, "tools", at)
                found += [(each, tool) for each in tool.tools] if tool.type == "namespace" else [(tool, None)]
        if len(found) > MOST_TOOLS or any(tool.type == "namespace" for tool, _ in found):
            raise refusal("tools", f"must have at most {MOST_TOOLS:,} functions, and no namespace within another")
        counts, functions, callees = Counter(tool.name for tool, _ in found), [], {}
        for tool, namespace in found:
            name = f"{namespace.name}.{tool.name}" if namespace and counts[tool.name] > 1 else tool.name
            description = tool.description
            if namespace:
                about = f" {namespace.description}" if tool is namespace.tools[0] else ""
                description = f"In the namespace {namespace.name}.{about}\n\n{description}"
            parameters = _one_string(tool.format) if tool.type == "custom" else tool.parameters
            functions.append(function_tool(name, description, parameters, is_strict=tool.strict))
            callees[name] = Callee(tool.name, namespace.name if namespace else None, tool.type == "custom")
        return functions, callees


def _is_hosted(tool: Json) -> bool:
    return str(tool.get("type")).startswith(_HOSTED)


def _one_string(form: Json) -> Json:
    """Returns a custom tool's parameters, which are one string. Its grammar is shown to the model but not enforced."""
    grammar = (
        f" It must follow this {form.get('syntax')} grammar:\n{form['definition']}" if "definition" in form else ""
    )
    text = {"type": "string", "description": f"The tool's whole input, as free text.{grammar}"}
    return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}


def _kind(item: Json) -> Any:
    return item.get("type") or ("message" if "role" in item else "item_reference")


def _add_item(messages: list[Json], item: Json, names: dict[tuple[str | None, str], str], at: int) -> None:
    """Adds an item to `messages`. A turn's thought, text and calls are separate items, but become one message."""

    def assistant_turn(*, is_new: bool = False) -> Json:
        if is_new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    match kind := _kind(item):
        case "message":
            message = _Message.check(item, "input", at)
            if message.role == "assistant":
                follows_text = bool(messages and messages[-1]["content"] and "tool_calls" not in messages[-1])
                assistant_turn(is_new=follows_text)["content"] += message.content
            else:
                messages.append({"role": "user" if message.role == "user" else "system", "content": message.content})
        case "reasoning":
            reasoning = _Reasoning.check(item, "input", at)
            if thought := reasoning.content or reasoning.summary:
                turn = assistant_turn(is_new=bool(messages and "reasoning_content" in messages[-1]))
                turn["reasoning_content"] = thought
        case "function_call" | "custom_tool_call":
            call = _Call.check(item, "input", at)
            name = names.get((call.namespace, call.name), call.name)
            arguments = call.arguments if kind == "function_call" else {"input": call.input}
            assistant_turn().setdefault("tool_calls", []).append(function_call(call.call_id, name, arguments))
        case "function_call_output" | "custom_tool_call_output":
            output = _Output.check(item, "input", at)
            messages.append({"role": "tool", "tool_call_id": output.call_id, "content": output.output})
        case _:
            raise refusal(f"input.{at}", f"has the type {plain_word(kind)}, which is not supported")
