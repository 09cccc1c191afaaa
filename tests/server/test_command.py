"""`nvfp4 serve` as a process."""

import http.client
import json
import re
import select
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import Mock

import pytest

from nvfp4._tools.cli import main
from nvfp4._tools.commands.serve import bind

from tests.helpers import ROOT
from tests.helpers.scripted import text_model
from tests.helpers.servers import CHAT, read
from tests.helpers.vocabularies import user
from tests.helpers.waiting import PATIENCE, wait_until

for package in "llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn":
    pytest.importorskip(package)

PROGRAM = """
import resource, signal, sys, threading
import nvfp4
from nvfp4._server import server
from nvfp4._tools.cli import main
from nvfp4.llm._cpu.runner import CpuRunner

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.

def fail(*_):
    raise nvfp4.CudaError("an illegal address")

if sys.argv[1] == "faulty":
    CpuRunner.run = fail
if sys.argv[1] == "hasty":
    server.SECONDS_TO_FINISH = 0.1
if sys.argv[1] == "few files":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    CpuRunner.run = lambda *_: threading.Event().wait()
status = main(sys.argv[2:])
print(sorted({"torch", "jax", "cupy", "transformers"} & sys.modules.keys()))
sys.exit(status)
"""


@contextmanager
def started(folder, *options, kind="sound"):
    """The process, a connection to it, and the line that it says to try."""
    text_model(folder)
    command = [sys.executable, "-c", PROGRAM, kind, "serve", folder, "--port=0", "--device=cpu", "--context=400"]
    command += options
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"context of 400, at http://127.0.0.1:(\d+)/v1", process.stdout.readline())[1]
            with closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=PATIENCE)) as connection:
                yield process, connection, shlex.split(process.stdout.readline())
        finally:
            process.kill()


def test_sigterm_lets_a_request_finish_and_each_has_a_line_in_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFP4_API_KEY", "secret")
    key = {"Authorization": "Bearer secret"}
    with started(tmp_path) as (process, connection, (_, _, url, _, header, _, example)):
        assert (url.endswith(CHAT), header) == (True, "Authorization: Bearer $NVFP4_API_KEY")
        for headers, status in ({}, 401), (key, 200):
            connection.request("POST", CHAT, example, headers)
            assert read(connection.getresponse())[0] == status
        body = {"messages": [user("Hi")], "stop_ids": [], "stream": True, "stream_options": {"include_usage": True}}
        connection.request("POST", CHAT, json.dumps(body), key)
        response = connection.getresponse()
        process.send_signal(signal.SIGTERM)
        assert read(response)[1][-1]["usage"]["total_tokens"] == 400
        out, log = process.communicate(timeout=PATIENCE)
    assert (out, process.returncode) == ("[]\n", 0)
    assert re.findall(f"POST {CHAT} (...)", log) == ["401", "200", "200"]
    assert re.search(r"200: read 14, cached 0, wrote 386, first token [\d.]+ s, total [\d.]+ s\n", log)


def half_sent(connection):
    """A request whose body never ends. The server has it once /health, which comes after it, is answered."""
    connection.request("POST", CHAT, b"{", {"Content-Length": "99"})
    assert status_of_health(connection.port) == 200


def status_of_health(port):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as other:
        other.request("GET", "/health")
        return other.getresponse().status


def test_the_wait_for_open_requests_is_bounded_and_named(tmp_path):
    with started(tmp_path, "--quiet", kind="hasty") as (process, connection, _):
        half_sent(connection)
        process.send_signal(signal.SIGTERM)
        assert read(connection.getresponse())[0] == 503
        assert "1 open requests have 0.1 s to finish" in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 0


def test_ctrl_c_says_that_it_stops_and_prints_no_traceback(tmp_path):
    with started(tmp_path, "--quiet") as (process, connection, _):
        assert status_of_health(connection.port) == 200
        process.send_signal(signal.SIGINT)
        assert "stopping: 0 open requests" in process.communicate(timeout=PATIENCE)[1].splitlines()[-1]
        assert process.returncode == 130


def test_a_second_signal_ends_it_at_once(tmp_path):
    with started(tmp_path, "--quiet") as (process, connection, _):
        half_sent(connection)
        process.send_signal(signal.SIGINT)
        assert any("have 30 s to finish. A second signal stops at once" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait(PATIENCE)) == ("", 130)


def test_a_crowd_gets_429s_before_the_process_runs_out_of_files(tmp_path):
    with started(tmp_path, "--quiet", kind="few files") as (process, connection, (*_, example)), ExitStack() as stack:
        crowd = [
            stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", connection.port))) for _ in range(330)
        ]
        for each in crowd:
            each.request("POST", CHAT, example)
        assert status_of_health(connection.port) == 200

        def answered():
            ready = select.select([each.sock for each in crowd], [], [], 0)[0]
            return [each for each in crowd if each.sock in ready]

        wait_until(lambda: len(answered()) >= 330 - 64)
        assert {read(each.getresponse())[0] for each in answered()} == {429}
        process.kill()
        assert len(process.stderr.readlines()) < 9


def test_a_name_a_template_and_its_options(tmp_path):
    (tmp_path / "mine").write_bytes(b"\xef\xbb\xbf{{ word }}\r\n{{ messages[0].content }}\r\n")
    options = '--name=a/"b\n', f"--chat-template={tmp_path}/mine", '--template-options={"word": "qqq"}'
    with started(tmp_path, *options) as (_, connection, _):
        for more, count in ({}, 5), ({"chat_template_kwargs": {"word": "q"}}, 3):
            connection.request("POST", CHAT, json.dumps({"messages": [user("z")], "max_tokens": 1, **more}))
            body = read(connection.getresponse())[1]
            assert (body["model"], body["usage"]["prompt_tokens"]) == ('a/"b\\n', count)


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"nvfp4 \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_a_fault_ends_the_process(tmp_path):
    with started(tmp_path, "--quiet", kind="faulty") as (process, connection, (*_, example)):
        connection.request("POST", CHAT, example)
        assert read(connection.getresponse())[0] == 500
        *loading, last = process.communicate(timeout=PATIENCE)[1].splitlines()
        assert (last, process.returncode) == ("nvfp4 serve: an illegal address", 1)
        assert [each.split()[2] for each in loading] == ["reading", "reading"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host=0.0.0.0"], "needs a key"),
        (["--host="], "needs a key"),
        (["--host=0.0.0.0", "--api-key="], "not empty"),
        (["--port=65536"], "cannot listen on port 65536"),
        (["--port=TAKEN"], "already in use"),
    ],
)
def test_a_bad_address_is_refused_before_the_model_is_read(options, words, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("NVFP4_API_KEY", raising=False)
    with bind("127.0.0.1", 0) as taken:
        given = [each.replace("TAKEN", str(taken.getsockname()[1])) for each in options]
        assert main(["serve", str(tmp_path), *given]) == 1
    assert words in capsys.readouterr().err


def test_a_missing_package_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", str(tmp_path)]) == 1
    assert re.search("pip install .*llguidance prometheus-client pydantic starlette uvicorn", capsys.readouterr().err)


@pytest.mark.parametrize(("options", "cache"), [([], sys.maxsize), (["--cache", "2GB"], 2 * 10**9)])
def test_the_cache_may_fill_the_device_unless_it_is_given_a_size(options, cache, tmp_path, monkeypatch):
    loading = Mock(side_effect=ValueError("far enough"))
    monkeypatch.setattr("nvfp4._tools.commands.serve.Model", loading)
    assert main(["serve", str(tmp_path), "--port=0", "--kv-bits=8", *options]) == 1
    assert (loading.call_args.kwargs["cache"], loading.call_args.kwargs["kv_bits"]) == (cache, 8)
