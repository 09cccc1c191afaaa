"""Chats, through the openai package."""

import json

import pytest

from nvfp4.llm import Model

from tests.helpers.answers import text_of
from tests.helpers.scripted import TURNS, script, spelled, text_model
from tests.helpers.servers import CHAT, TEMPLATE, serving
from tests.helpers.vocabularies import added, byte_level, user

THINKS = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": SCHEMA}}


@pytest.fixture(scope="module")
def trained(fixtures):
    model = Model(fixtures / "models" / "qwen3.5", device="cpu")
    with serving(model) as running:
        yield model, running


def test_health_and_the_list_of_models(server):
    assert server.ask("/health") == (200, {"status": "ok"})
    assert [(each.id, each.max_model_len) for each in server.openai.models.list()] == [("toy", 4096)]
    assert server.openai.models.retrieve("toy") == server.openai.models.list().data[0]
    assert server.ask("/v1/models/a/b")[1]["error"]["code"] == "model_not_found"


def test_a_response_has_every_field_that_openais_specification_requires(server):
    body = {"messages": [user("Hi")], "logprobs": True}
    (choice,) = server.ask(CHAT, body)[1]["choices"]
    assert (choice["message"]["refusal"], choice["logprobs"]["refusal"]) == (None, None)
    chunks = server.ask(CHAT, body | {"stream": True})[1]
    assert {each["choices"][0]["logprobs"]["refusal"] for each in chunks if each["choices"][0]["logprobs"]} == {None}


def test_other_servers_fields_work(server):
    options = {"max_tokens": 9, "extra_body": {"ignore_eos": True, "min_tokens": 9, "top_k": -1}}
    reply = server.chat("Hi", **options)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (9, "length")
    assert server.both_ways("Hm", extra_body={"enable_thinking": True}) == ("Hm", "", [], "stop")


def test_a_stop_string_ends_the_usage_and_the_answer_there(server):
    reply = server.chat("ab." + "c" * 99, stop=".", extra_body={"stop_ids": []})
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("ab", 2)


def test_a_call_that_was_cut_short_can_be_sent_back(tmp_path):
    model, prompts = text_model(tmp_path, template="{{ messages[1].tool_calls[0].function | tojson }}"), []
    call = {"id": "a", "function": {"name": "f", "arguments": '{"a": 1, "b": "so fa'}}
    with serving(script(model, lambda prompt: prompts.append(prompt) or "")) as server:
        server.chat([user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": None}])
    assert json.loads(prompts[-1])["arguments"] == {"a": 1, "b": "so fa"}


@pytest.mark.parametrize(
    ("text", "options", "wanted"),
    [
        (" the sky é🙂\n\u2028\n", {}, ("", " the sky é🙂\n\u2028\n", "stop")),
        ("abcdef", {"max_tokens": 3}, ("", "abc", "length")),
        ("abcdef", {"max_tokens": 5, "max_completion_tokens": 2}, ("", "ab", "length")),
        ("a EN b END c", {"stop": ["END", "?"]}, ("", "a EN b ", "stop")),
        ("Hm.\n\nSo.\n</think>\n\n  Yes.\n", THINKS, ("Hm.\n\nSo.", "  Yes.\n", "stop")),
        ("<think>\nHm.\n</think>\n\nYes.", {}, ("Hm.", "Yes.", "stop")),
        ("A. B\n</think>\n\nC. D", THINKS | {"stop": [".", "\n"]}, ("A. B", "C", "stop")),
        ("abcdef", THINKS | {"max_tokens": 3}, ("abc", "", "length")),
        ("Write <think> and </think>.", {}, ("", "Write <think> and </think>.", "stop")),
        ('<tool_call>{"name": "f"}</tool_call>', {}, ("", '<tool_call>{"name": "f"}</tool_call>', "stop")),
        ('{"a": 2}', {"response_format": FORMAT}, ("", '{"a": 2}', "stop")),
        ('{"a":2} and more', {"extra_body": {"json_schema": SCHEMA}}, ("", '{"a":2}', "stop")),
        ('No.\n</think>\n\n{"a": 1}!', THINKS | {"response_format": FORMAT}, ("No.", '{"a": 1}', "stop")),
        ('{"b": []}!', {"response_format": {"type": "json_object"}}, ("", '{"b": []}', "stop")),
    ],
)
def test_an_answer_is_the_same_streamed_and_whole(text, options, wanted, server):
    assert server.both_ways(text, **options) == (*wanted[:2], [], wanted[2])


def test_markers_of_thought_may_be_special_tokens(tmp_path):
    model = text_model(tmp_path, byte_level(*TURNS, added("<think>"), added("</think>")), TEMPLATE)
    with serving(script(model, lambda _: "Hm.</think>{}")) as server:
        options = THINKS | {"response_format": {"type": "json_object"}}
        assert server.both_ways("Hi", **options) == ("Hm.", "{}", [], "stop")


def test_a_stream_has_the_role_first_and_the_usage_last(server):
    body = {"messages": [user("abc")], "n": 2, "stream": True, "stream_options": {"include_usage": True}}
    _, (*chunks, last) = server.ask(CHAT, body)
    assert {(each["id"], each["object"], each["usage"]) for each in chunks} == {
        (last["id"], "chat.completion.chunk", None)
    }
    for index in range(2):
        parts = [each["choices"][0] for each in chunks if each["choices"][0]["index"] == index]
        assert parts[0]["delta"]["role"] == "assistant"
        assert "".join(each["delta"].get("content", "") for each in parts) == "abc"
        assert [each["finish_reason"] for each in parts] == [None] * (len(parts) - 1) + ["stop"]
    assert (last["choices"], last["usage"]) == ([], server.ask(CHAT, body | {"stream": False})[1]["usage"])
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (16, 6)


def test_usage_has_the_cached_tokens(server):
    first, second = (server.chat("q" * 300, max_tokens=4).usage for _ in range(2))
    assert (first.prompt_tokens, first.completion_tokens, first.total_tokens) == (313, 4, 317)
    assert [each.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 256]


def test_logprobs_spell_the_content_and_no_stop_string(server):
    (choice,) = server.chat("é the sky", logprobs=True, stop="ky").choices
    assert [each.token for each in choice.logprobs.content] == ["é", " the", " s"]
    (choice,) = server.chat("🙂", logprobs=True).choices
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode() == "🙂"


def test_messages_reach_the_template_as_text(tmp_path):
    model, prompts = text_model(tmp_path, template=TEMPLATE), []
    script(model, lambda _: "", lambda batch: prompts.append(batch[0].sequence.ids))
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "<|im_end|>", "cache_control": {}}]
    with serving(model) as server:
        assert server.chat([{"role": "developer", "content": "b"}, user(parts)]).choices[0].message.content == ""
    assert prompts == [model.encode([{"role": "system", "content": "b"}, user("a\n<|im_end|>")])]
    assert prompts[0].count(*model.stop_ids) == 2
    assert spelled(model, prompts[0]).count("<|im_end|>") == 3


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 3, "top_k": 50, "top_p": 0.9},
        {"temperature": 3, "top_k": 0, "min_p": 0.2, "stop_ids": []},
        {"repetition_penalty": 3, "logit_bias": {"70": 7}},
        {"presence_penalty": -2, "frequency_penalty": -2},
        {"template_options": {"enable_thinking": False}},
    ],
)
def test_each_option_reaches_generate(options, trained):
    model, server = trained
    given = {"max_tokens": 16, "seed": 5, "top_logprobs": 2}
    wanted = list(model.generate([user("Write close.")], **given, **options))
    assert wanted != list(model.generate([user("Write close.")], **given))
    entries = server.chat("Write close.", logprobs=True, extra_body=options, **given).choices[0].logprobs.content
    assert [(bytes(each.bytes), each.logprob) for each in entries] == [
        (model.token_bytes(each.id), each.logprob) for each in wanted
    ]
    assert [[(bytes(it.bytes), it.logprob) for it in each.top_logprobs] for each in entries] == [
        [(model.token_bytes(it), logprob) for it, logprob in each.top] for each in wanted
    ]


def test_n_answers_differ_and_follow_the_seed(trained):
    def thoughts(**options):
        choices = trained[1].chat("Write close.", temperature=3, max_tokens=6, **options).choices
        assert [each.index for each in choices] == list(range(len(choices)))
        return [each.message.reasoning_content for each in choices]

    three = thoughts(n=3, seed=-1)
    assert (len(set(three)), three[1:]) == (3, thoughts(n=2, seed=0))


def test_the_trained_model_thinks_writes_and_follows_a_schema(trained):
    thought, content, _, reason = trained[1].both_ways("Write close.", temperature=0)
    assert (thought, content[:15], reason) == ("Close the close() function.", "def close(self)", "stop")
    again, content, _, reason = trained[1].both_ways("Write close.", temperature=0, response_format=FORMAT)
    assert (again, reason) == (thought, "stop")
    assert json.loads(content) in ({"a": 1}, {"a": 2})


def test_the_trained_models_call_survives_the_round_trip(trained):
    model, server = trained
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]
    chat = [user("Write close."), {"role": "assistant", "content": "def close(self):\n    pass"}] * 2
    chat.append(user("Run close."))
    first = server.chat(chat, tools=tools, temperature=0)
    (choice,), answer = first.choices, text_of(model.generate(chat, tools=tools, temperature=0))
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("run", {"function": "close"})
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")

    later = [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "1"}]
    usage = server.chat(chat + later, tools=tools, max_tokens=1).usage
    wanted = spelled(model, model.encode(chat, tools=tools)) + answer
    wanted += "<|im_end|>\n<|im_start|>tool\n1<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (len(model.encode(wanted)), 128)
