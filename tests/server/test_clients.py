"""What real clients send is answered, and their effort reaches the template."""

import json

import pytest

from tests.helpers.agents import TEMPLATE
from tests.helpers.published import Published
from tests.helpers.scripted import THOUGHTS, TURNS, script, text_model
from tests.helpers.servers import CHAT, MESSAGES, RESPONSES, serving
from tests.helpers.vocabularies import CHATML, byte_level, user

HELLO = {"messages": [user("Hi")]}
OPEN, CLOSED = "assistant\n<think>\n", "<think>\n\n</think>\n\n"


@pytest.mark.parametrize("name", ["qwen3_8", "mistralai-Ministral-3-14B-Reasoning-2512", "llama3_1"])
def test_every_recorded_request_is_answered_but_for_an_image(name, fixtures, tmp_path):
    family, paths = Published(name, fixtures, tmp_path), sorted((fixtures / "requests").glob("*.json"))
    assert len(paths) > 40
    with serving(family.model) as server:
        for path in paths:
            request, count = json.loads(path.read_text()), len(family.prompts)
            limit = "max_output_tokens" if request["path"] == RESPONSES else "max_tokens"
            status, body = server.ask(request["path"], request["body"] | {limit: 32}, request["headers"])
            assert status == (400 if "image" in path.name else 200), (path.name, body)
            if status == 200:
                last = body[-1] if isinstance(body, list) else body
                assert (last.get("error"), last.get("type") == "response.failed") == (None, False), path.name
                assert len(family.prompts) == count + 1


@pytest.mark.parametrize(
    ("path", "body", "start", "end"),
    [
        (CHAT, HELLO, "<", OPEN),
        (CHAT, HELLO | {"reasoning_effort": "none"}, "<", CLOSED),
        (CHAT, HELLO | {"reasoning_effort": "minimal"}, "[low]", OPEN),
        (CHAT, HELLO | {"reasoning_effort": "medium"}, "[medium]", OPEN),
        (CHAT, HELLO | {"reasoning_effort": "high"}, "[xhigh]", OPEN),
        (CHAT, HELLO | {"reasoning_effort": "low", "enable_thinking": False}, "<", CLOSED),
        (CHAT, HELLO | {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "medium"}}, "[m", OPEN),
        (CHAT, HELLO | {"thinking": {"type": "disabled"}}, "<", CLOSED),
        (CHAT, HELLO | {"reasoning": {"effort": "max"}}, "[xhigh]", OPEN),
        (RESPONSES, {"input": "Hi", "reasoning": {"effort": "none"}}, "<", CLOSED),
        (RESPONSES, {"input": "Hi", "reasoning": {"effort": "low"}}, "[low]", OPEN),
        (MESSAGES, HELLO | {"thinking": {"type": "disabled"}}, "<", CLOSED),
        (MESSAGES, HELLO | {"thinking": {"type": "enabled", "budget_tokens": 8192}}, "[medium]", OPEN),
        (MESSAGES, HELLO | {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "[low]", OPEN),
    ],
)
def test_effort_becomes_the_nearest_level_that_the_template_takes(agent, path, body, start, end):
    assert agent.server.ask(path, body)[0] == 200
    assert (agent.prompts[-1][: len(start)], agent.prompts[-1][-len(end) :]) == (start, end)


@pytest.mark.parametrize(
    ("template", "effort", "end"),
    [
        (CHATML + "{{ '<think>\n' if enable_thinking }}", "high", OPEN),
        (TEMPLATE.replace("enable_thinking is false", "false"), "none", CLOSED),
        (CHATML + "{{ reasoning_effort }}", "high", "high"),
    ],
    ids=["no levels", "no switch", "any level"],
)
def test_effort_with_other_templates(template, effort, end, tmp_path):
    model, prompts = text_model(tmp_path, byte_level(*TURNS, *THOUGHTS), template), []
    with serving(script(model, lambda prompt: prompts.append(prompt) or "")) as server:
        server.chat("Hi", reasoning_effort=effort)
    assert prompts[-1].endswith(end)
