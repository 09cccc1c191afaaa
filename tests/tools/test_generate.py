"""`nvfp4 generate`."""

import io
import os
import re
import resource
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import nvfp4
from nvfp4._tools.cli import main
from nvfp4.llm import Model, Token, _model, _weights
from nvfp4.llm._cpu import CpuRunner
from nvfp4.llm._gpu.runner import GpuRunner

from tests.helpers import ROOT
from tests.helpers.models import Toy, byte_tokenizer
from tests.helpers.vocabularies import user

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}a:"


@pytest.fixture
def folder(tmp_path):
    toy = Toy(vocab_size=260, max_position_embeddings=2**17)
    toy.values["lm_head.weight"][90:] = 0  # so that it answers in ASCII, which comes back as the same ids
    byte_tokenizer(toy.save(tmp_path, "compressed-tensors"), chat_template=TEMPLATE)
    return str(tmp_path)


def answer(folder, device, prompt, **options):
    return (
        "".join(token.text for token in Model(folder, device=device).generate(prompt, max_tokens=12, **options)) + "\n"
    )


def test_the_answer_alone_goes_to_stdout(folder, device, capsys, monkeypatch):
    sampling = {"temperature": 2, "top_k": 9, "top_p": 0.9, "seed": 3}
    monkeypatch.setattr(sys, "stdin", io.StringIO("piped\n"))
    for arguments, prompt, options in (
        (["hi"], [user("hi")], {}),
        (["--raw", "hi"], "hi", {}),
        (["--raw", "--", "-hi"], "-hi", {}),
        ([], [user("piped")], {}),
        (["hi", *(f"--{name.replace('_', '-')}={value}" for name, value in sampling.items())], [user("hi")], sampling),
    ):
        assert main(["generate", folder, "--device", device, "--max-tokens", "12", *arguments]) == 0
        out, err = capsys.readouterr()
        assert out == answer(folder, device, prompt, **options)
        assert [part for part in (f"on {device}", "tokens a second", "limit of 12") if part not in err] == []


def test_it_says_when_the_context_is_full(folder, capsys):
    assert main(["generate", folder, "hi", "--context", "10"]) == 0
    assert "the context of 10 tokens is full" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "empty"), (["hi", "--top-p", "2"], "top_p must be"), (["hi", "--context", "3"], "context holds 3")],
)
def test_errors_are_one_line(folder, capsys, arguments, message):
    assert main(["generate", folder, *arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, message in err.splitlines()[-1]) == ("", True)


def piped(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "latin-1", newline="\n"))


@pytest.mark.parametrize("data", [b"\xc3\xa9\r\nb\r\n", b"\xef\xbb\xbf\xc3\xa9\nb\n", b"\xc3\xa9\rb"])
def test_stdin_as_windows_saves_it_is_the_same_prompt(folder, data, capsys, monkeypatch):
    piped(monkeypatch, data)
    assert main(["generate", folder, "--device", "cpu", "--max-tokens", "12", "--raw"]) == 0
    out, err = capsys.readouterr()
    assert (out, "5 tokens read" in err) == (answer(folder, "cpu", "é\nb"), True)


@pytest.mark.parametrize(
    "data", [b"caf\xe9", "hi".encode("utf-16"), "hi".encode("utf-16-le"), b"\xff" * 10**5], ids=len
)
def test_stdin_that_is_not_text_is_refused_before_loading(data, capsys, monkeypatch):
    pytest.importorskip("tokenizers")
    piped(monkeypatch, data)
    assert main(["generate", "/nowhere"]) == 1
    assert "stdin is not UTF-8 text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "message"),
    [(None, "stdin is longer than the limit of 8,388,608 characters"), (2**23, "the context holds 8192")],
    ids=["endless", "at the limit"],
)
def test_huge_stdin_is_refused_within_3_gb(folder, size, message):
    command = [sys.executable, "-m", "nvfp4", "generate", folder, "--device", "cpu", "--context", "8192", "--raw"]
    source = Path(folder, "prompt.txt") if size else Path("/dev/zero")
    if size:
        source.write_text("a" * size + "\n")
    with source.open() as stdin:
        done = subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each of which takes address space
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9,) * 2),
            stdin=stdin,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert ("loaded on" in done.stderr) == bool(size)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_control_characters_escaped(folder, is_terminal, capsys, monkeypatch):
    texts = ["\x1b", "]52;c;QQ==\x07", "\x1b[2J\x9b\r\x08\x7f", "\n\té\u200d\xa0"]
    monkeypatch.setattr(Model, "_generate", lambda *_, **__: (Token(0, each, 0) for each in texts))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert main(["generate", folder, "hi", "--device", "cpu"]) == 0
    escaped = r"\x1b]52;c;QQ==\x07\x1b[2J\x9b\r\x08\x7f" + texts[-1]
    assert capsys.readouterr().out == (escaped if is_terminal else "".join(texts)) + "\n"


@pytest.mark.parametrize(
    ("template", "message"), [("{{ raise_exception('\x1b[2J') }}", r"failed: \x1b[2J"), ("", "is empty")]
)
def test_a_template_that_fails_is_an_error_and_is_quoted_safely(folder, template, message, capsys):
    Path(folder, "chat_template.jinja").write_text(template)
    assert main(["generate", folder, "hi", "--device", "cpu", "--max-tokens", "1"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("package", ["tokenizers", "jinja2"])
def test_a_missing_package_names_the_whole_extra_before_any_work(package, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["generate", "/nowhere", "hi"]) == 1
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["llm"]
    named = capsys.readouterr().err.split("pip install")[1].split()
    assert sorted(named) == sorted(re.match(r"[\w-]+", each)[0] for each in extra)


def test_the_producer_and_the_revision_reach_the_reader(folder, monkeypatch):
    asked = {}
    monkeypatch.setattr(_model, "find_model", lambda path, **options: asked.update(options) or Path(path))
    monkeypatch.setattr(_weights, "load", lambda path, **options: asked.update(options) or nvfp4.load(path))
    assert main(["generate", folder, "hi", "--max-tokens", "1", "--revision", "v2", "--producer", "modelopt"]) == 0
    assert asked == {"revision": "v2", "producer": "modelopt"}


def test_a_conversation_reads_each_message_once(folder, device, capsys, monkeypatch):
    first = answer(folder, device, [user("one")])
    second = answer(folder, device, [user("one"), {"role": "assistant", "content": first[:-1]}, user("two")])
    terminal, runner, calls = (
        io.StringIO(f"one\n\n{'long' * 99}\ntwo\n"),
        CpuRunner if device == "cpu" else GpuRunner,
        [],
    )
    terminal.isatty, generate = lambda: True, runner.generate
    monkeypatch.setattr(sys, "stdin", terminal)
    monkeypatch.setattr(runner, "generate", lambda *given: calls.append((len(given[1]), given[2])) or generate(*given))
    assert main(["generate", folder, "--device", device, "--max-tokens", "12", "--context", "99"]) == 0
    out, err = capsys.readouterr()
    # A GPU has rounded the cache another way than for one long prompt, which may tip a later token.
    assert out.startswith(first + second[: None if device == "cpu" else 4])
    assert "the context holds 99" in err
    assert calls == [(8, 0), (29, 19)]


@pytest.mark.parametrize(("end", "status"), [("pipe", 0), ("interrupt", 130)])
def test_it_ends_cleanly(folder, device, end, status):
    command = [sys.executable, "-m", "nvfp4", "generate", folder, "hi", "--device", device]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=ROOT, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes
    ) as process:
        assert process.stdout.read(3)
        process.stdout.close() if end == "pipe" else process.send_signal(signal.SIGINT)
        assert process.wait(60) == status
        assert len(process.stderr.read().splitlines()) == 1
