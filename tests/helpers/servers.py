"""A real server on loopback, in a thread of the test's process."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from nvfp4._tools.commands.serve import bind

from tests.helpers.scripted import THOUGHTS, TURNS, script, text_model
from tests.helpers.vocabularies import byte_level, user
from tests.helpers.waiting import PATIENCE

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}{% if enable_thinking %}{{ '<think>\n' }}{% endif %}"
)


class Running:
    def __init__(self, server, port, ended):
        self.server, self.port, self.ended = server, port, ended
        self.openai = pytest.importorskip("openai").OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=PATIENCE
        )

    @property
    def anthropic(self):
        url = f"http://127.0.0.1:{self.port}"
        return pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="none", max_retries=0, timeout=PATIENCE)

    def send(self, path, body=None, headers=None):
        """Gives the connection, without waiting for a response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        """The status, and the JSON or a stream's events."""
        with closing(self.send(path, body, headers)) as connection:
            return read(connection.getresponse())

    def chat(self, prompt, **options):
        messages = [user(prompt)] if isinstance(prompt, str) else prompt
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def both_ways(self, prompt, **options):
        """What the first choice says, which must be the same streamed and not."""
        (choice,) = self.chat(prompt, **options).choices
        chunks = [chunk.choices[0] for chunk in self.chat(prompt, stream=True, **options)]
        whole = said([choice.message], choice.finish_reason)
        assert said([each.delta for each in chunks], chunks[-1].finish_reason) == whole
        return whole


def said(messages, finish_reason):
    """Reasoning, content, calls and why it ended."""
    texts = ("".join(getattr(each, name, None) or "" for each in messages) for name in ("reasoning_content", "content"))
    calls = []
    for call in (call for each in messages for call in each.tool_calls or []):
        if call.id:
            calls.append([call.function.name, ""])
        calls[-1][1] += call.function.arguments
    return *texts, [(name, json_or_text(arguments)) for name, arguments in calls], finish_reason


def json_or_text(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def read(response):
    text = response.read().decode()
    if response.headers["content-type"] != "text/event-stream":
        return response.status, json.loads(text)
    *blocks, rest = text.split("\n\n")
    assert rest == ""
    if not text.startswith("event: "):
        assert blocks.pop() == "data: [DONE]"
        return response.status, [json.loads(each.removeprefix("data: ")) for each in blocks]
    names, events = zip(*(each.split("\ndata: ") for each in blocks), strict=True)
    events = list(map(json.loads, events))
    assert list(names) == [f"event: {each['type']}" for each in events]
    return response.status, events


@contextmanager
def serving(model, key=None, name="toy", template_options=None):
    for package in "llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn":
        pytest.importorskip(package)
    from nvfp4._server.server import Server

    with bind("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        server, port = Server(model, name, listener, key, template_options), listener.getsockname()[1]
        ended = thread.submit(server.run)
        try:
            running = Running(server, port, ended)
            with running.openai:
                yield running
        finally:
            server._uvicorn.seconds_to_finish = 0  # a failed test may have left a request open
            server.stop()


def parrot(folder, before_step=lambda batch: None, **options):
    """A model that repeats the last message, or the whole of a prompt that is no chat."""
    model = text_model(folder, byte_level(*TURNS, *THOUGHTS), TEMPLATE, **options)
    return script(model, lambda prompt: prompt.split("<|im_start|>user\n")[-1].split("<|im_end|>")[0], before_step)
