"""The Messages API, through the anthropic package and against its types."""

import pytest

from tests.helpers.agents import CALLING, WEATHER
from tests.helpers.servers import MESSAGES
from tests.helpers.vocabularies import user

anthropic = pytest.importorskip("anthropic")
EVENT = pytest.importorskip("pydantic").TypeAdapter(anthropic.types.RawMessageStreamEvent)

TOOL = {"name": "weather", "input_schema": WEATHER}


def ask(agent, messages, *, is_streamed=False, **options):
    options = {"model": "any", "max_tokens": 999, "messages": messages} | options
    with agent.server.anthropic as client:
        if not is_streamed:
            return client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()


def said(agent, prompt, **options):
    """The blocks and why it stopped, which must be valid, and the same whole and streamed."""
    messages = [user(prompt)] if isinstance(prompt, str) else prompt
    body = {"messages": messages, "max_tokens": 999, **options}
    anthropic.types.Message.model_validate(agent.server.ask(MESSAGES, body)[1])
    for event in agent.server.ask(MESSAGES, body | {"stream": True})[1]:
        EVENT.validate_python(event)
    whole, streamed = (ask(agent, messages, is_streamed=each, **options) for each in (False, True))
    both = [
        (
            [getattr(each, {"tool_use": "input"}.get(each.type, each.type)) for each in it.content],
            it.stop_reason,
            it.usage,
        )
        for it in (whole, streamed)
    ]
    assert (both[0], whole.stop_sequence) == (both[1], streamed.stop_sequence)
    return both[0][0], whole.stop_sequence or whole.stop_reason


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_anthropic_package_finishes_a_tool_loop_and_finds_the_cache(agent, is_streamed):
    system = [{"type": "text", "text": f"{is_streamed} " * 60, "cache_control": {"type": "ephemeral"}}]
    options = {"system": system, "tools": [TOOL], "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = ask(agent, [user("Weather?")], is_streamed=is_streamed, **options)
    thought, text, call = first.content
    assert (thought.thinking, bool(thought.signature), text.text) == ("I need it.", True, "Looking.")
    assert (call.name, call.input, first.stop_reason) == ("weather", {"city": "Paris é"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    chat = [user("Weather?"), {"role": "assistant", "content": first.content}, user([result])]
    second = ask(agent, chat, is_streamed=is_streamed, **options)
    assert (second.content[0].thinking, second.content[1].text) == ("I have it.", "It is sunny.")
    assert agent.prompts[-1].startswith(f"{agent.prompts[-2]}{CALLING}<|im_end|>\n<|im_start|>tool\nsunny")
    total = len(agent.model.encode(agent.prompts[-1]))
    assert second.usage.cache_read_input_tokens == len(agent.model.encode(agent.prompts[-2])) // 128 * 128 > 0
    assert (second.usage.input_tokens + second.usage.cache_read_input_tokens, second.stop_reason) == (total, "end_turn")
    with agent.server.anthropic as client:
        assert client.messages.count_tokens(model="any", messages=chat, **options).input_tokens == total


def test_each_way_to_end(agent):
    assert said(agent, "Hi", tools=[TOOL]) == (["I need it.", "Looking.", {"city": "Paris é"}], "tool_use")
    assert said(agent, "Hi", stop_sequences=["i", "k"]) == (["I need it.", "Loo"], "k")
    cut = len(agent.model.encode(CALLING)) - 29
    assert said(agent, "Hi", tools=[TOOL], max_tokens=cut) == (["I need it.", "Looking.", {}], "max_tokens")


def test_a_forced_call_a_format_and_a_prefill(agent):
    agent.text = CALLING.replace("Looking.", "").replace("Paris é", "a")
    for choice in {"type": "any"}, {"type": "tool", "name": "weather"}:
        assert said(agent, "Hi", tools=[TOOL], tool_choice=choice) == (["I need it.", {"city": "a"}], "tool_use")
    agent.text = '{"city": "a"} and'
    options = {
        "output_config": {"format": {"type": "json_schema", "schema": WEATHER}},
        "thinking": {"type": "disabled"},
    }
    assert said(agent, "Hi", **options) == (['{"city": "a"}'], "end_turn")
    assert said(agent, [user("Hi"), {"role": "assistant", "content": "So: "}]) == ([agent.text], "end_turn")
    assert agent.prompts[-1].endswith("</think>\n\nSo: ")


def test_results_come_before_the_text_beside_them_and_an_error_says_so(agent):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    blocks = [
        {"type": "text", "text": "T"},
        {"type": "tool_result", "tool_use_id": "a", "content": "R", "is_error": True},
    ]
    system = [{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "S"}]
    ask(agent, [user("Hi"), {"role": "assistant", "content": [call]}, user(blocks)], system=system)
    assert agent.prompts[-1].startswith("<|im_start|>system\nS<|im_end|>")
    assert "tool\nError: R<|im_end|>\n<|im_start|>user\nT<|im_end|>" in agent.prompts[-1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [user([{"type": "image"}])]}, "messages.0.content.0 has the type image"),
        ({"messages": [user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}])]}, "image"),
        ({"messages": [user("a" * 2**16)]}, "prompt is too long: 65551 tokens > 65536 maximum"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits.0"),
        ({"stop_sequences": [""]}, "stop"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_refusal_has_anthropics_shape_and_names_its_cause(agent, fields, words):
    status, body = agent.server.ask(f"{MESSAGES}?beta=true", {"messages": [user("Hi")]} | fields)
    error = anthropic.types.ErrorResponse.model_validate(body).error
    assert (status, error.type, words in error.message) == (400, "invalid_request_error", True), body


def test_a_prompt_past_the_context_is_counted(agent):
    assert agent.server.ask(f"{MESSAGES}/count_tokens", {"messages": [user("a" * 2**16)]})[1] == {"input_tokens": 65551}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_failure_reaches_the_package(agent, is_streamed):
    agent.text = 5  # which the script cannot encode
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        ask(agent, [user("Hi")], is_streamed=is_streamed)
