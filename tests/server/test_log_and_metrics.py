"""The log and the metrics tell what happened, and hold no one's text."""

import logging
from contextlib import closing

import pytest

from tests.helpers.servers import CHAT, COMPLETIONS, MESSAGES, RESPONSES, parrot, serving
from tests.helpers.vocabularies import user
from tests.helpers.waiting import wait_until

parser = pytest.importorskip("prometheus_client.parser")

SECRET = "Secret\n\x1b[2J"
CHAT_BODY = {"messages": [user(SECRET)]}


def metrics_text(server):
    with closing(server.send("/metrics")) as connection:
        return connection.getresponse().read().decode()


def samples(server):
    families = parser.text_string_to_metric_families(metrics_text(server))
    return {(it.name.removeprefix("nvfp4_"), *it.labels.values()): it.value for each in families for it in each.samples}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, CHAT_BODY, "200: read 24, cached 0, wrote 11, first token"),
        (COMPLETIONS, {"prompt": SECRET, "stream": True}, "200: read 11, cached 0, wrote 11"),
        (RESPONSES, {"input": SECRET, "tools": [{"type": "web_search"}]}, "left out the hosted tools web_search"),
        (CHAT, CHAT_BODY | {"best_of": SECRET}, "best_of is not supported"),
        (CHAT, CHAT_BODY | {SECRET: 1}, "(not shown) is not supported"),
        (CHAT, CHAT_BODY | {"top_p": SECRET}, "top_p has a bad value"),
        (CHAT, CHAT_BODY | {"logit_bias": {SECRET: 1}}, "refused the prompt or an option"),
        (CHAT, CHAT_BODY | {"json_schema": {"type": SECRET}}, "a schema cannot be enforced"),
        (CHAT, CHAT_BODY | {"reasoning": {"Secret": 1}}, "reasoning.(not shown)"),
        (CHAT, {"messages": [{"role": SECRET, "content": [{"type": SECRET}]}]}, "messages.0.role"),
        (CHAT, {"messages": [user([{"type": SECRET}])]}, "only text is supported"),
        (CHAT, {"messages": [user(SECRET * 999)]}, "prompt is too long"),
        (CHAT, SECRET.encode(), "not JSON"),
        (RESPONSES, {"input": "a", "previous_response_id": SECRET}, "previous_response_id is unknown"),
        (RESPONSES, {"input": [{"type": SECRET}]}, "input.0 has the type"),
        (MESSAGES, {"messages": [user([{"type": SECRET}])]}, "messages.0.content.0"),
        ("/v1/embeddings", {}, "POST /v1/embeddings 404"),
        ("/Secret%0A", None, "GET (not shown) 404"),
        (f"{RESPONSES}/resp_{'5e' * 16}/cancel", {}, f"POST {RESPONSES}/resp_{{id}}/cancel 404"),
        ("/v1/models/Secret", None, "GET /v1/models/{id:path} 404"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_each_request_has_one_line_with_no_text_of_its_own(server, path, body, words, caplog):
    def lines():
        return [each for each in caplog.messages if "/metrics" not in each]

    with caplog.at_level(logging.INFO, "nvfp4.requests"):
        server.ask(path, body)
        wait_until(lines)
    (line,) = lines()
    assert (words in line, line.isprintable(), "Secret" in line + metrics_text(server)) == (True, True, False), line


def test_the_metrics_count_requests_tokens_and_the_cache(tmp_path):
    name = 'a"\\\n{b}'
    with serving(parrot(tmp_path, context=2**24), name=name) as server:
        for _ in range(2):
            server.chat("q" * 300, max_tokens=4)
        server.ask(CHAT, {})
        wait_until(lambda: ("requests_total", CHAT, "400") in samples(server))
        found = samples(server)
        counted = "prompt_tokens_total", "cached_tokens_total", "generated_tokens_total", "accepted_draft_tokens_total"
        counted += "time_to_first_token_seconds_count", "time_between_tokens_seconds_count"
        assert [found[each,] for each in counted] == [626, 256, 8, 0, 2, 6]
        assert (found["requests_total", CHAT, "200"], found["model_info", "cpu", name]) == (2, 1)
        assert found["cache_kept_bytes",] > found["cache_used_bytes",] == found["requests_running",] == 0
        with closing(server.send(CHAT, {"messages": [user("a")], "stop_ids": [], "n": 40})):
            wait_until(lambda: samples(server)["requests_running",] == 32)
            found = samples(server)
            assert (found["requests_waiting",], found["cache_used_bytes",] > 0) == (8, True)


def test_accepted_drafts_are_counted(fixtures):
    from nvfp4.llm import Model

    model = Model(fixtures / "models" / "qwen3.5", device="cpu", drafts=3)
    answer = model.generate([user("Write close.")], temperature=0, max_tokens=30)
    with serving(model) as server:
        server.chat("Write close.", temperature=0, max_tokens=30)
        assert samples(server)["accepted_draft_tokens_total",] == len(list(answer)) - answer.steps > 9
