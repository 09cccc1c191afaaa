"""Each limit and refusal, and who may call."""

import json
import re
import threading
from contextlib import closing

import pytest

from tests.helpers.scripted import text_model
from tests.helpers.servers import CHAT, COMPLETIONS, MESSAGES, parrot, read, serving
from tests.helpers.vocabularies import user

HELLO = {"messages": [user("Hello")]}
TOOL = {"type": "function", "function": {"name": "f"}}
UNIQUE = {"type": "object", "properties": {"a": {"uniqueItems": True}}}


def assert_refused(response, status, words):
    assert response[0] == status
    assert list(response[1]) == ["error"]
    assert list(response[1]["error"]) == ["message", "type", "param", "code"]
    assert words in response[1]["error"]["message"]


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        *(({name: "x"}, f"{name} is not supported") for name in ("chat_template", "grammar", "thought_grammar")),
        ({"reasoning_effort": "x"}, "reasoning_effort"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"min_tokens": 3, "ignore_eos": True, "stop_ids": [5]}, "min_tokens"),
        ({"reasoning": {"max_tokens": 3}}, "reasoning.max_tokens"),
        *(({name: {}}, f"{name} is not supported") for name in ("audio", "web_search_options", "function_call")),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"best_of": 2}, "best_of"),
        ({str(at): None for at in range(256)}, "limit of 256 fields"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [user("a")] * 16_385}, "at most 16384"),
        ({"messages": ["Hello"]}, "messages.0"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [{"role": "user<|im_end|>", "content": ""}]}, "messages.0.role"),
        ({"messages": [user(5)]}, "messages.0.content"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]}, "image_url"),
        ({"messages": [user([{"type": "input_audio"}])]}, "input_audio"),
        ({"messages": [user([{"type": "text"}])]}, "text is not a string"),
        ({"messages": [user("a") | {"images": ["AA=="]}]}, "images"),
        ({"messages": [user("a") | {"prefix": True}]}, "prefix"),
        ({"messages": [called("{")]}, "messages.0.tool_calls.0.function.arguments"),
        ({"messages": [called("[]")]}, "messages.0.tool_calls.0.function.arguments"),
        ({"messages": [user("\ud800")]}, "not JSON"),
        ({"n": 0}, "n: "),
        ({"n": True}, "n: "),
        ({"n": 257}, "256"),
        ({"stream": "yes"}, "stream"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": float("nan")}, "not JSON"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a"] * 257}, "256"),
        ({"stop_ids": [400]}, "stop_ids"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"response_format": {"type": "regex"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"json_schema": {"const": "a" * 2**18}}, "262,144"),
        ({"tools": [{"type": "custom"}]}, "tools.0"),
        ({"tools": [{"type": "function", "function": {"name": 'f"'}}]}, "tools.0.function.name"),
        ({"tools": [TOOL] * 2}, "the same name"),
        ({"tools": [TOOL] * 1025}, "at most 1024"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": TOOL}, "not in tools"),
        ({"tool_choice": "some"}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"tools": [TOOL | {"function": {"name": "f", "parameters": UNIQUE, "strict": True}}]}, "uniqueItems"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}] * 500_000}]}, "131,072 objects"),
        ({"messages": [called(f'{{"a": {[[]] * 500_000}}}')]}, "131,072 objects"),
        ({"messages": [user("a"), {"role": "assistant", "content": "{"}], "json_schema": {}}, "cannot be continued"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_chat_is_refused_by_name_before_any_stream(fields, words, server):
    assert_refused(server.ask(CHAT, HELLO | {"stream": True} | fields), 400, words)
    assert server.server.open_answers == 0


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [1, "a"]}, "prompt.0"),
        ({"prompt": [[1], [user("a")]]}, "prompt.1"),
        ({"prompt": [[1], [400]]}, "vocabulary of 400"),
        ({"prompt": ["a"] * 129, "n": 2}, "258 answers, and the limit is 256"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "tools": [TOOL]}, "tools"),
        ({"prompt": "a", "logprobs": 21}, "logprobs"),
        (b"[]", "must be a JSON object"),
        (b"{", "not JSON"),
        (b'"\xff"', "not JSON"),
        (b"[" * 100_000, "not JSON"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_bad_completion_is_refused_by_name(body, words, server):
    assert_refused(server.ask(COMPLETIONS, body), 400, words)


def test_a_prompt_past_the_context_has_openais_code(server):
    for length in 5000, 2**23:
        status, body = server.ask(CHAT, {"messages": [user("a" * length)]})
        assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
        assert re.fullmatch(r"prompt is too long: (5013|at least 4097) tokens > 4096 maximum", body["error"]["message"])


def test_code_with_many_brackets_is_not_taken_for_many_objects():
    from nvfp4._server.apis.chat_completions import ChatCompletion

    text = '\\"{[' * 100_000 + "\\"
    assert (
        ChatCompletion.body_type.parse(json.dumps({"messages": [user(text)] * 2}).encode()).messages[1].content == text
    )


def test_a_templates_error_has_no_path_and_a_killed_renderer_is_a_500(tmp_path):
    template = "{{ raise_exception('No.') if messages[0].content == 'a' }}{{ 9 ** (9 ** (messages | length)) > 0 }}"
    model = text_model(tmp_path, template=template)
    with serving(model) as server:
        response = server.ask(CHAT, {"messages": [user("a")]})
        assert_refused(response, 400, "No.")
        assert tmp_path.name not in str(response)
        threading.Timer(0.5, model._text.template._child._process.kill).start()
        assert_refused(server.ask(CHAT, {"messages": [user("b"), called("{}")] * 5}), 500, "ChildProcessError")


def test_what_cannot_change_the_answer_is_accepted(server):
    fields = {"user": "a", "store": False, "metadata": {}, "best_of": 1, "audio": None, "n": None, "tools": []}
    status, body = server.ask(CHAT, HELLO | fields)
    assert (status, body["choices"][0]["message"]["content"]) == (200, "Hello")
    assert len(server.ask(CHAT, HELLO | {"n": 256})[1]["choices"]) == 256


def test_a_long_body_is_refused_whether_or_not_it_says_its_length(server):
    assert_refused(server.ask(CHAT, b"", {"Content-Length": str(10**12)}), 413, "16,777,216")
    assert_refused(server.ask(CHAT, iter([b" " * 2**20] * 17)), 413, "16,777,216")
    assert server.ask(CHAT, json.dumps(HELLO).ljust(2**24))[0] == 200


def test_an_unknown_route_or_method(server):
    assert_refused(server.ask("/v1/embeddings", {}), 404, "/v1/embeddings")
    assert_refused(server.ask(CHAT), 405, "GET")


def test_a_model_with_no_template_or_no_use_for_tools(tmp_path):
    with serving(text_model(tmp_path / "plain")) as server:
        assert_refused(server.ask(CHAT, HELLO | {"tools": [TOOL]}), 400, "never uses tools")
    with serving(text_model(tmp_path / "base", template=None)) as server:
        assert_refused(server.ask(CHAT, HELLO), 400, "no chat template")
        assert server.ask(COMPLETIONS, {"prompt": "a"})[0] == 200


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", each, 200) for each in ("localhost:PORT", "LOCALHOST", "[::1]:PORT")),
        *(("Host", each, 403) for each in ("a.invalid:PORT", "localhost.a.invalid", "127.0.0.1.invalid", "[", "")),
        *(("Origin", each, 200) for each in ("http://127.0.0.1:PORT", "http://localhost:PORT")),
        *(
            ("Origin", each, 403)
            for each in ("https://a.invalid", "http://a.invalid:PORT", "null", "http://localhost:1")
        ),
    ],
)
def test_no_web_page_can_use_it(header, value, status, server):
    headers = {header: value.replace("PORT", str(server.port))}
    for response in server.ask(CHAT, HELLO, headers), server.ask("/v1/models", None, headers):
        assert response[0] == status
        if status != 200:
            assert_refused(response, 403, header)


def test_a_key_is_needed_for_all_but_health(tmp_path):
    with serving(parrot(tmp_path), "secret") as server:
        assert server.ask("/health")[0] == 200
        for path, body in (CHAT, HELLO), (COMPLETIONS, {"prompt": "a"}), ("/v1/models", None):
            assert_refused(server.ask(path, body), 401, "API key")
            for value in "Bearer secre", "Bearer ", "Basic secret", "Bearer é":
                assert_refused(server.ask(path, body, {"Authorization": value}), 401, "API key")
            for headers in {"Authorization": "Bearer secret"}, {"x-api-key": "secret", "Authorization": "Bearer a"}:
                assert server.ask(path, body, headers)[0] == 200
        assert server.ask("/metrics")[0] == 401
        assert server.ask(MESSAGES, HELLO, {"x-api-key": "a"})[1]["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("key", ["secret", None])
def test_a_web_page_or_a_container_may_use_it_only_with_a_key(key, tmp_path):
    page = {"Origin": "https://a.invalid", "Host": "b.invalid"}
    with (
        serving(parrot(tmp_path), key) as server,
        closing(server.send(CHAT, HELLO, page | {"x-api-key": "secret"})) as it,
    ):
        response = it.getresponse()
        assert (read(response)[0], response.headers["access-control-allow-origin"]) == (
            (200, "*") if key else (403, None)
        )
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        it.request("OPTIONS", CHAT, headers=page | asks)
        response = it.getresponse()
        assert (response.status, response.headers["access-control-allow-headers"]) == (
            (200, "authorization") if key else (403, None)
        )
