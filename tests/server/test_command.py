"""`nvfp4 serve` as a process."""

import http.client
import json
import re
import shlex
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from nvfp4._tools.cli import main
from nvfp4._tools.serve import bind

from tests.helpers import ROOT
from tests.helpers.scripted import text_model
from tests.helpers.servers import CHAT, read
from tests.helpers.vocabularies import user
from tests.helpers.waiting import PATIENCE

for package in "llguidance", "pydantic", "starlette", "uvicorn":
    pytest.importorskip(package)

PROGRAM = """
import sys
import nvfp4
from nvfp4._tools.cli import main
from nvfp4.llm._cpu.runner import CpuRunner

def fail(*_):
    raise nvfp4.CudaError("an illegal address")

if sys.argv[1] == "faulty":
    CpuRunner.run = fail
status = main(sys.argv[2:])
print(sorted({"torch", "jax", "cupy", "transformers"} & sys.modules.keys()))
sys.exit(status)
"""


@contextmanager
def started(folder, kind="sound"):
    """The process, a connection to it, and the line that it says to try."""
    text_model(folder)
    command = [sys.executable, "-c", PROGRAM, kind, "serve", folder, "--port=0", "--device=cpu", "--context=400"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"context of 400, at http://127.0.0.1:(\d+)/v1", process.stdout.readline())[1]
            with closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=PATIENCE)) as connection:
                yield process, connection, shlex.split(process.stdout.readline())
        finally:
            process.kill()


def test_sigterm_lets_a_request_finish_and_nothing_is_logged(tmp_path, monkeypatch):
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
        assert (process.communicate(timeout=PATIENCE), process.returncode) == (("[]\n", ""), 0)


def test_a_fault_ends_the_process(tmp_path):
    with started(tmp_path, "faulty") as (process, connection, (*_, example)):
        connection.request("POST", CHAT, example)
        assert read(connection.getresponse())[0] == 500
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == (
            "nvfp4 serve: an illegal address\n",
            1,
        )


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
        taken.listen()
        given = [each.replace("TAKEN", str(taken.getsockname()[1])) for each in options]
        assert main(["serve", str(tmp_path), *given]) == 1
    assert words in capsys.readouterr().err


def test_a_missing_package_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", str(tmp_path)]) == 1
    assert re.search("pip install .*llguidance pydantic starlette uvicorn", capsys.readouterr().err)
