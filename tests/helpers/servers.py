"""A real server on loopback, in a thread of the test's process."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from nvfp4._tools.serve import bind

from tests.helpers.scripted import THOUGHTS, TURNS, script, text_model
from tests.helpers.vocabularies import byte_level, user
from tests.helpers.waiting import PATIENCE

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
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
    calls = [call.function for each in messages for call in each.tool_calls or []]
    return *texts, [(each.name, json.loads(each.arguments)) for each in calls], finish_reason


def read(response):
    text = response.read().decode()
    if response.headers["content-type"] != "text/event-stream":
        return response.status, json.loads(text)
    *events, last, rest = text.split("\n\n")
    assert (last, rest) == ("data: [DONE]", "")
    return response.status, [json.loads(each.removeprefix("data: ")) for each in events]


@contextmanager
def serving(model, key=None):
    for package in "llguidance", "pydantic", "starlette", "uvicorn":
        pytest.importorskip(package)
    from nvfp4._server.app import Server

    with bind("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        listener.listen(128)
        server, port = Server(model, "toy", listener, key), listener.getsockname()[1]
        ended = thread.submit(server.run)
        try:
            running = Running(server, port, ended)
            with running.openai:
                yield running
        finally:
            server._uvicorn.config.timeout_graceful_shutdown = 1  # a failed test may have left a request open
            server.stop()


def parrot(folder, before_step=lambda batch: None, **options):
    """A model that repeats the last message, or the whole of a prompt that is no chat."""
    model = text_model(folder, byte_level(*TURNS, *THOUGHTS), TEMPLATE, **options)
    return script(model, lambda prompt: prompt.split("<|im_start|>user\n")[-1].split("<|im_end|>")[0], before_step)
