"""The Responses API, through the openai package and against its types."""

import json

import pytest

from tests.helpers.agents import CALLING, WEATHER
from tests.helpers.dialects import xml_call
from tests.helpers.servers import RESPONSES
from tests.helpers.vocabularies import user

types = pytest.importorskip("openai.types.responses")
EVENT = pytest.importorskip("pydantic").TypeAdapter(types.ResponseStreamEvent)

TOOL = {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(each) for key, each in value.items() if key not in ("id", "call_id", "created_at")}
    return list(map(without_ids, value)) if isinstance(value, list) else value


def respond(agent, **body):
    """The response, which must be valid, the same whole and streamed, and what its stream's deltas add up to."""
    agent.server.ask(RESPONSES, body)  # so that the next two find the same cache
    (status, whole), (_, events) = (agent.server.ask(RESPONSES, body | {"stream": it}) for it in (False, True))
    assert status == 200, whole
    types.Response.model_validate(whole)
    for event in events:
        EVENT.validate_python(event)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert (events[0]["type"], without_ids(events[-1]["response"])) == ("response.created", without_ids(whole))
    for at, item in enumerate(events[-1]["response"]["output"]):
        own = [each for each in events if each.get("output_index") == at]
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert (own[0]["type"], own[0]["item"]["id"]) == ("response.output_item.added", item["id"])
        assert "".join(each.get("delta", "") for each in own) == text
        assert own[-1].get("item") == (None if "input" in item and item["status"] == "incomplete" else item)
    return whole


@pytest.mark.parametrize("way", ["items", "references", "previous"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_openai_package_finishes_a_tool_loop_and_finds_the_cache(agent, is_streamed, way):
    def ask(**options):
        options |= {"model": "any", "tools": [TOOL], "instructions": f"{way} {is_streamed} " * 30}
        if not is_streamed:
            return agent.server.openai.responses.create(**options)
        with agent.server.openai.responses.stream(**options) as stream:
            return stream.get_final_response()

    first = ask(input="Weather?")
    thought, message, call = first.output
    assert (thought.content[0].text, message.content[0].text) == ("I need it.", "Looking.")
    assert (call.name, json.loads(call.arguments), first.status) == ("weather", {"city": "Paris é"}, "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    if way == "previous":
        second = ask(input=[result], previous_response_id=first.id)
    else:
        items = first.output if way == "items" else [{"type": "item_reference", "id": it.id} for it in first.output]
        second = ask(input=[user("Weather?"), *items, result])
    assert (second.output[0].content[0].text, second.output_text) == ("I have it.", "It is sunny.")
    assert agent.prompts[-1].startswith(f"{agent.prompts[-2]}{CALLING}<|im_end|>\n<|im_start|>tool\nsunny")
    assert second.usage.input_tokens_details.cached_tokens == first.usage.input_tokens // 128 * 128 > 0


def test_a_thought_a_text_and_a_call_are_items_and_the_usage_counts_them(agent):
    response = respond(agent, input="Hi", tools=[TOOL], metadata={"a": "b"}, temperature=0)
    assert [each["type"] for each in response["output"]] == ["reasoning", "message", "function_call"]
    usage = response["usage"]
    assert usage["output_tokens"] == len(agent.model.encode(CALLING))
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(agent.model.encode("I need it.\n</think>"))


def test_a_cut_call_is_incomplete(agent):
    response = respond(agent, input="Hi", tools=[TOOL], max_output_tokens=len(agent.model.encode(CALLING)) - 29)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (response["output"][-1]["status"], response["output"][-1]["arguments"]) == ("incomplete", '{"city": "Par')


def test_a_custom_tool_is_a_function_of_one_string(agent):
    text = '*** "é🙂\\\n\tb' * 9
    agent.text = f"</think>{xml_call('patch', input=text)}"
    (call,) = respond(agent, input="Hi", tools=[PATCH], tool_choice={"type": "custom", "name": "patch"})["output"]
    assert (call["type"], call["input"], "start: X" in agent.prompts[-1]) == ("custom_tool_call", text, True)
    (cut,) = respond(agent, input="Hi", tools=[PATCH], max_output_tokens=80)["output"]
    assert (cut["status"], text.startswith(cut["input"]), len(cut["input"]) > 9) == ("incomplete", True, True)
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "done"}
    respond(agent, input=[user("Hi"), call, result], tools=[PATCH])
    assert f"{xml_call('patch', input=text)}<|im_end|>\n<|im_start|>tool\ndone" in agent.prompts[-1]


@pytest.mark.parametrize("half", [r"\udc00", r"\ud800\u0041", r"\ud800b"])
def test_a_custom_call_with_half_of_a_surrogate_pair_is_incomplete(agent, half):
    agent.text = f'</think><tool_call>\n{{"name": "patch", "arguments": {{"input": "a{half}"}}}}\n</tool_call>'
    (call,) = respond(agent, input="Hi", tools=[PATCH])["output"]
    assert (call["status"], call["input"]) == ("incomplete", "a")


@pytest.mark.parametrize(("others", "name"), [([], "weather"), ([TOOL], "sky.weather")])
def test_a_namespaces_functions_are_tools_and_hosted_ones_are_left_out(agent, others, name):
    tools = [
        {"type": "namespace", "name": "sky", "description": "Up.", "tools": [TOOL]},
        {"type": "web_search"},
        *others,
    ]
    agent.text = f"</think>{xml_call(name, city='a')}"
    (call,) = respond(agent, input="Hi", tools=tools)["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    respond(agent, input=[user("Hi"), call], tools=tools)
    assert [each in agent.prompts[-1] for each in ("Up.", f"<function={name}>", "web_search")] == [True, True, False]


def test_a_format_is_enforced(agent):
    agent.text = 'Hm.</think>{"city": "a"} and more'
    form = {"type": "json_schema", "name": "a", "schema": WEATHER}
    assert respond(agent, input="Hi", text={"format": form})["output"][1]["content"][0]["text"] == '{"city": "a"}'


def test_nothing_is_kept_without_store_and_an_unknown_id_gets_openais_error(agent):
    response = respond(agent, input="Hi", store=False)
    status, body = agent.server.ask(RESPONSES, {"input": "Hi", "previous_response_id": response["id"]})
    assert (status, body["error"]["code"]) == (400, "previous_response_not_found")
    status, body = agent.server.ask(RESPONSES, {"input": [{"id": (item_id := response["output"][0]["id"])}]})
    assert (status, f"Item with id '{item_id}' not found" in body["error"]["message"]) == (404, True)


def test_the_store_gives_up_what_was_used_least_recently():
    from nvfp4._server.store import Store

    store = Store(3000)
    for key in "abcd":
        store.get("a")
        store.put(key, key * 700)
    assert [key for key in "abcd" if store.get(key) == key * 700] == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": None}, "input is missing"),
        ({"input": [user([{"type": "input_image"}])]}, "input.0.content: has a part of type input_image"),
        ({"input": [{"type": "computer_call"}]}, "input.0 has the type computer_call"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input.0.call_id"),
        ({"tools": [{"type": "local_shell"}]}, "tools.0.type"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tool_choice": {"type": "function", "name": "a"}}, "not in tools"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_what_is_not_supported_is_refused_by_name(agent, fields, words):
    status, body = agent.server.ask(RESPONSES, {"input": "Hi", "stream": True} | fields)
    assert (status, words in body["error"]["message"]) == (400, True), body


def test_a_failure_in_a_stream_is_its_last_event(agent):
    agent.text = 5  # which the script cannot encode
    _, events = agent.server.ask(RESPONSES, {"input": "Hi", "stream": True})
    assert EVENT.validate_python(events[-1]).response.error.code == "server_error"
