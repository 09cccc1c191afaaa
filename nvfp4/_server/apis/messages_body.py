"""Reads a request of Anthropic's Messages API as a chat."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from ..chat import Chat, Effort, function_call, function_tool
from ..errors import Json, plain_word, refusal
from .bodies import MOST_MESSAGES, MOST_TOOLS, Body, Count, List, Name, Part, TemplateOptions, text_of

# Anthropic runs these tools on its own machines, and a client never runs them, so they can be left out.
_HOSTED = "web_search_", "web_fetch_", "code_execution_", "tool_search_tool_"
# Claude Code opens its system prompt with a header in this form, which may differ each time and so spoil the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
# Each effort is paired with the smallest thinking budget that selects it.
_EFFORTS: tuple[tuple[int, Effort], ...] = (16384, "high"), (4096, "medium"), (0, "low")


def _as_blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


_Blocks = Annotated[List[Json], BeforeValidator(_as_blocks)]


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: _Blocks


class _Text(Part):
    type: Literal["text"]
    text: str


class _Thought(Part):
    thinking: str


class _ToolUse(Part):
    id: str
    name: str
    input: Json


class _ToolResult(Part):
    tool_use_id: str
    content: Annotated[str, BeforeValidator(text_of)] = ""
    is_error: bool = False


class _Tool(Part):
    type: Literal["custom"] = "custom"
    name: Name
    description: str = ""
    input_schema: Json
    strict: bool = False


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class _Format(Part):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputConfig(Part):
    model_config = ConfigDict(extra="forbid")

    effort: Effort | None = None
    format: _Format | None = None


class _Edit(Part):
    """Accepts only the one context edit that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextManagement(Part):
    edits: List[_Edit] = Field(default_factory=list)


class MessagesBody(Body):
    ignored = frozenset(
        {"model", "metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
        | {"user_profile_id", "workspace_id", "server_timeout_minutes"}
    )

    messages: Annotated[List[_Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    system: Annotated[List[_Text], BeforeValidator(_as_blocks)] = Field(default_factory=list)
    stop_sequences: List[str] | None = None
    tools: List[Json] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    context_management: _ContextManagement | None = None
    template_options: TemplateOptions = Field(default_factory=dict)

    @property
    def hosted_tools(self) -> list[str]:
        return [plain_word(each["type"]) for each in self.tools if _is_hosted(each)]

    def chat(self) -> Chat:
        system = "\n\n".join(each.text for each in self.system if not each.text.startswith(_BILLING_HEADER))
        messages = [{"role": "system", "content": system}] if system else []
        for at, message in enumerate(self.messages):
            messages += _for_template(message, at)
        tools = [_Tool.check(each, "tools", at) for at, each in enumerate(self.tools) if not _is_hosted(each)]
        functions = [function_tool(it.name, it.description, it.input_schema, is_strict=it.strict) for it in tools]
        choice = self.tool_choice
        form = self.output_config.format or self.output_format
        effort = self.output_config.effort
        if effort is None and self.thinking and (budget := self.thinking.budget_tokens) is not None:
            effort = next(level for least, level in _EFFORTS if budget >= least)
        chat = Chat(
            messages,
            self.options(stop=self.stop_sequences),
            tools=[] if choice.type == "none" else functions,
            tool_choice="required" if choice.type in ("any", "tool") else "auto",
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            is_parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=form.schema_ if form else None,
            effort=effort,
            thinks=None if self.thinking is None else self.thinking.type != "disabled",
            template_options=self.template_options,
        )
        chat.continue_if_unfinished()
        return chat


def _is_hosted(tool: Json) -> bool:
    return str(tool.get("type")).startswith(_HOSTED)


def _for_template(message: _Message, number: int) -> list[Json]:
    """Converts a message for the template, which takes each tool result as its own message, before any text."""
    texts, thoughts, calls, results = list[str](), list[str](), list[Json](), list[Json]()
    for at, block in enumerate(message.content):
        where = "messages", number, "content", at
        match message.role, block.get("type"):
            case _, "text":
                texts.append(_Text.check(block, *where).text)
            case "assistant", "thinking":
                thoughts.append(_Thought.check(block, *where).thinking)
            case "assistant", "redacted_thinking":
                pass  # Only the model that wrote it could read it.
            case "assistant", "tool_use":
                use = _ToolUse.check(block, *where)
                calls.append(function_call(use.id, use.name, use.input))
            case "user", "tool_result":
                result = _ToolResult.check(block, *where)
                content = f"Error: {result.content}" if result.is_error else result.content
                results.append({"role": "tool", "tool_call_id": result.tool_use_id, "content": content})
            case role, kind:
                reason = f"has the type {plain_word(kind)}, which is not supported in a message of the {role}"
                raise refusal(".".join(map(str, where)), reason)
    if results and not texts:
        return results
    turn: Json = {"role": message.role, "content": "\n".join(texts)}
    if any(thoughts):
        turn["reasoning_content"] = "\n".join(thoughts)
    if calls:
        turn["tool_calls"] = calls
    return [*results, turn]
