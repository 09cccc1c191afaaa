"""The queue, clients that leave or stall, failures, and a soak."""

import gc
import json
import logging
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import nvfp4
from nvfp4._driver import OutOfGpuMemory

from tests.helpers.memory import resident_bytes
from tests.helpers.servers import CHAT, COMPLETIONS, MESSAGES, RESPONSES, parrot, read, serving
from tests.helpers.vocabularies import user
from tests.helpers.waiting import PATIENCE, wait_until

ENDLESS = {"messages": [user("a")], "stop_ids": []}
FAULT = "cuEventSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS"


def content(server, text):
    return server.chat(text).choices[0].message.content


def slowly(batch):
    threading.Event().wait(0.001)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_its_pages(stream, tmp_path):
    model = parrot(tmp_path, slowly, context=2**24)
    with serving(model) as server:
        with closing(server.send(CHAT, ENDLESS | {"n": 3, "stream": stream})):
            wait_until(lambda: model._engine.cache.held >= 3)
            assert (content(server, "Hi"), server.server.open_answers) == ("Hi", 3)
        wait_until(lambda: not (server.server.open_answers or model._engine._open or model._engine.cache.held))


def test_a_full_queue_is_a_429_until_someone_leaves(tmp_path):
    may_step = threading.Event()
    with serving(parrot(tmp_path, lambda _: may_step.wait(PATIENCE))) as server, ExitStack() as stack:
        body = {"prompt": "a", "n": 256}
        first, *rest = (stack.enter_context(closing(server.send(COMPLETIONS, body))) for _ in range(4))
        wait_until(lambda: server.server.open_answers == 1024)
        with closing(server.send(COMPLETIONS, {"prompt": "a"})) as connection:
            status, error = read(response := connection.getresponse())
        assert (status, error["error"]["type"], response.headers["retry-after"]) == (429, "rate_limit_error", "1")
        assert server.ask("/health")[0] == 200
        first.close()  # while the model is still in its first step
        wait_until(lambda: server.server.open_answers == 768)
        may_step.set()
        assert content(server, "Hi") == "Hi"
        for each in rest:
            assert [choice["text"] for choice in read(each.getresponse())[1]["choices"]] == ["a"] * 256


def test_a_client_that_stalls_holds_up_nobody_and_stops_its_own_steps(tmp_path):
    model = parrot(tmp_path, context=2**24)
    with serving(model) as server, ExitStack() as stack:
        stack.enter_context(closing(server.send(CHAT, b"{", {"Content-Length": "100"})))
        reader = stack.enter_context(closing(server.send(CHAT, ENDLESS | {"stream": True, "logprobs": True})))
        reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        wait_until(
            lambda: any(each.flow.write_paused for each in list(server.server._uvicorn.server_state.connections))
        )
        (stalled,) = model._engine._open
        wait_until(lambda: not stalled.is_awaited)
        assert content(server, "Hi") == "Hi"
        assert not stalled.is_finished


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OutOfGpuMemory("full"), 503),
        (MemoryError("full"), 503),
        (ValueError("private words"), 500),
    ],
)
def test_a_failure_that_is_no_fault_ends_only_its_request(error, status, tmp_path, caplog):
    def fail_if_long(batch):
        if len(batch[0].sequence.ids) > 20:
            raise error

    with serving(parrot(tmp_path, fail_if_long)) as server:
        logging.getLogger("uvicorn.error").addHandler(caplog.handler)
        try:
            body = {"messages": [user("qqqqqqqqqq")]}
            whole, (_, events) = server.ask(CHAT, body), server.ask(CHAT, body | {"stream": True})
        finally:
            logging.getLogger("uvicorn.error").removeHandler(caplog.handler)
        assert (whole, content(server, "Hi")) == ((status, events[-1]), "Hi")
    assert str(error) in events[-1]["error"]["message"]
    assert ("ValueError" in caplog.text, "private" in caplog.text, "qqq" in caplog.text) == (
        status == 500,
        False,
        False,
    )


def test_a_fault_fails_every_open_request_and_ends_the_server(tmp_path):
    has_failed = threading.Event()

    def fail_once(batch):
        if server.server.open_answers == 101 and not has_failed.is_set():  # more than one step holds
            has_failed.set()
            raise nvfp4.CudaError(FAULT)
        slowly(batch)

    with serving(parrot(tmp_path, fail_once, context=2**24)) as server, ExitStack() as stack:
        streamed = stack.enter_context(closing(server.send(CHAT, ENDLESS | {"n": 100, "stream": True}))).getresponse()
        status, body = server.ask(CHAT, ENDLESS)
        assert (status, read(streamed)[1][-1]) == (500, body)
        assert "the GPU has failed" in body["error"]["message"]
        with pytest.raises(nvfp4.CudaError, match=FAULT):
            server.ended.result(PATIENCE)


def test_a_model_that_has_stopped_fails_health_and_ends_the_server(tmp_path):
    model = parrot(tmp_path)
    with serving(model) as server:
        model._engine.cache.trim = lambda: sys.exit("a panic")
        model._engine._inbox.put(None)
        wait_until(lambda: model.failure)
        assert server.ask("/health")[0] == 500
        with pytest.raises(RuntimeError, match="a panic"):
            server.ended.result(PATIENCE)


def test_a_request_for_many_answers_leaves_places_for_others(tmp_path):
    model = parrot(tmp_path, slowly, context=2**24)
    with serving(model) as server, closing(server.send(CHAT, ENDLESS | {"n": 200})):
        wait_until(lambda: model.activity.running >= 32)
        assert (content(server, "Hi"), server.server.open_answers) == ("Hi", 200)


@pytest.mark.parametrize(
    ("path", "body", "is_heartbeat"),
    [
        (CHAT, {"messages": [user("Hi")]}, lambda event: event["choices"][0]["delta"] == {}),
        (COMPLETIONS, {"prompt": "Hi"}, lambda event: event["choices"][0]["text"] == ""),
        (RESPONSES, {"input": "Hi"}, lambda event: event["type"] == "response.in_progress"),
        (MESSAGES, {"messages": [user("Hi")]}, lambda event: event["type"] == "ping"),
    ],
)
@pytest.mark.parametrize("stage", ["encoding", "prefill"])
def test_a_stream_is_not_silent_while_it_waits(path, body, is_heartbeat, stage, tmp_path, monkeypatch):
    may_go_on, events = threading.Event(), []
    model = parrot(tmp_path, lambda _: may_go_on.wait(PATIENCE))
    with serving(model) as server:
        monkeypatch.setattr("nvfp4._server.stream.LONGEST_SILENCE", 0.01)
        if stage == "encoding":
            encode = model.encode
            model.encode = lambda *given, **more: may_go_on.wait(PATIENCE) and encode(*given, **more)
        with closing(server.send(path, body | {"stream": True})) as connection:
            for line in connection.getresponse():
                events += [json.loads(line[6:])] if line.startswith(b"data: {") else []
                if not may_go_on.is_set() and sum(map(is_heartbeat, events)) == 3:
                    assert '"Hi"' not in json.dumps(events)
                    may_go_on.set()
    assert may_go_on.is_set()
    assert '"Hi"' in json.dumps(events)


def soak_request(server, number):
    text, kind = f"{number} the sky", number % 14
    chat = {"messages": [user(text)]}
    if kind == 0:
        with closing(server.send(CHAT, ENDLESS | {"stream": number % 28 == 0, "n": 2})) as connection:
            if number % 56 == 0:
                connection.getresponse().read(300)
    elif kind == 1:
        bad = b'{"messages": [', chat | {"top_p": 7}, chat | {"json_schema": {"type": text}}, chat | {text: 1}
        assert server.ask(CHAT, bad[number // 14 % 4])[0] == 400
    elif kind in (2, 3):
        _, events = server.ask(CHAT, chat | {"stream": True, "stop": " sky"})
        assert "".join(each["choices"][0]["delta"].get("content", "") for each in events) == f"{number} the"
    elif kind in (4, 5):
        _, body = server.ask(COMPLETIONS, {"prompt": [text, "Hi"], "logprobs": 1})
        assert [each["text"] for each in body["choices"]] == [text, "Hi"]
    elif kind == 6:
        _, body = server.ask(CHAT, {"messages": [user(f"[{number}] and")], "json_schema": {"const": [number]}})
        assert body["choices"][0]["message"]["content"] == f"[{number}]"
    elif kind == 7:
        call = json.dumps({"name": "f", "parameters": {"a": number}})
        _, body = server.ask(
            CHAT, {"messages": [user(call)], "tools": [{"type": "function", "function": {"name": "f"}}]}
        )
        assert body["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == f'{{"a": {number}}}'
    elif kind == 8:
        _, events = server.ask(RESPONSES, {"input": text, "stream": True})
        assert events[-1]["response"]["output"][0]["content"][0]["text"] == text
    elif kind == 9:
        assert server.ask(MESSAGES, chat)[1]["content"] == [{"type": "text", "text": text}]
    elif kind == 10:
        _, events = server.ask(MESSAGES, chat | {"stream": True, "stop_sequences": [" sky"]})
        assert "".join(each.get("delta", {}).get("text", "") for each in events) == f"{number} the"
    elif kind == 11:
        path, body = (MESSAGES, ENDLESS) if number // 14 % 2 else (RESPONSES, {"input": text, "ignore_eos": True})
        with closing(server.send(path, body | {"stream": True})) as connection:
            connection.getresponse().read(300)
    else:
        _, body = server.ask(CHAT, chat | {"n": 2})
        assert [each["message"]["content"] for each in body["choices"]] == [text] * 2


def test_a_soak_leaves_memory_flat_and_every_answer_right(tmp_path, monkeypatch):
    model = parrot(tmp_path)
    for name in "_CONVERSATION_BYTES", "_ITEM_BYTES":  # so that the stores are full from the start
        monkeypatch.setattr(f"nvfp4._server.served.{name}", 9999)

    def memory_after(numbers):
        list(clients.map(lambda number: soak_request(server, number), numbers))
        state = server.server._uvicorn.server_state
        wait_until(lambda: not (state.connections or state.tasks or model._engine._open))
        assert (server.server.open_answers, model._engine.cache.held) == (0, 0)
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes()

    with serving(model) as server, ThreadPoolExecutor(8) as clients:
        before, after = memory_after(range(500)), memory_after(range(500, 2000))
    assert after[0] - before[0] < 1500  # one object for each request would be too many
    assert after[1] - before[1] < 20e6
