"""`nvfp4 generate`."""

import ast
import io
import json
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
from nvfp4._checkpoint.source import ModelSource
from nvfp4._tools.cli import main
from nvfp4._tools.commands import generate
from nvfp4.llm import Model, _loading, _model, _weights
from nvfp4.llm._loading import load_model
from nvfp4.llm._text.writer import Detokenizer

from tests.helpers import ROOT
from tests.helpers.answers import text_of
from tests.helpers.models import Toy
from tests.helpers.vocabularies import byte_tokenizer, user

TEMPLATE = "{{ tools or '' }}{{ note }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}a:"


@pytest.fixture
def packages():
    for package in "tokenizers", "jinja2":
        pytest.importorskip(package)


@pytest.fixture
def folder(tmp_path, packages):
    toy = Toy(vocab_size=260, max_position_embeddings=2**17)
    toy.values["lm_head.weight"][90:] = 0  # so that it answers in ASCII, which comes back as the same ids
    byte_tokenizer(toy.save(tmp_path, "compressed-tensors"), chat_template=TEMPLATE)
    return str(tmp_path)


def answer(folder, device, prompt, **options):
    return text_of(Model(folder, device=device).generate(prompt, max_tokens=12, **options)) + "\n"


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


def test_each_option_reaches_the_model(folder, capsys, monkeypatch):
    numbers = {"min_p": 0.1, "repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 0.5}
    others = {
        "logit_bias": {5: -2.5, 6: 1},
        "stop": ["zz", "y,"],
        "tools": [{"a": "é"}],
        "template_options": {"note": 1},
    }
    (tools := Path(folder, "tools.json")).write_text(json.dumps(others["tools"], ensure_ascii=False), "utf-8")
    arguments = [each for name, value in numbers.items() for each in (f"--{name.replace('_', '-')}", str(value))]
    arguments += ["--logit-bias", "5=-2.5", "--logit-bias", "6=1", "--stop", "zz", "--stop", "y,", "--system", "be"]
    arguments += ["--tools", str(tools), "--template-options", '{"note": 1}', "--max-tokens", "12", "--device", "cpu"]
    chat = [{"role": "system", "content": "be"}, user("hi")]
    wanted, calls, real = answer(folder, "cpu", chat, **numbers, **others), [], Model.generate
    monkeypatch.setattr(
        Model, "generate", lambda *given, **more: calls.append((given[1], more)) or real(*given, **more)
    )
    assert main(["generate", folder, *arguments, "hi"]) == 0
    assert capsys.readouterr().out == wanted
    ((prompt, options),) = calls
    assert (prompt, {name: options[name] for name in numbers | others}) == (chat, numbers | others)


@pytest.mark.parametrize(
    ("arguments", "drafts", "quantize"),
    [([], None, True), (["--drafts", "0"], 0, True), (["--drafts", "3", "--no-quantize"], 3, False)],
)
def test_options_for_loading_reach_the_model(arguments, drafts, quantize, folder, monkeypatch):
    calls, load = [], Model.__init__
    monkeypatch.setattr(Model, "__init__", lambda *given, **more: calls.append(more) or load(*given, **more))
    assert main(["generate", folder, "hi", "--device", "cpu", "--max-tokens", "2", *arguments]) == 0
    assert [(each["drafts"], each["quantize"]) for each in calls] == [(drafts, quantize)]


def test_no_graphs_is_set_before_the_model_loads(folder, monkeypatch):
    monkeypatch.setenv("NVFP4_NO_GRAPHS", "0")
    seen = []
    monkeypatch.setattr(
        _model,
        "load_model",
        lambda *args, **options: seen.append(os.environ["NVFP4_NO_GRAPHS"]) or load_model(*args, **options),
    )
    for arguments in [], ["--no-graphs"]:
        assert main(["generate", folder, "hi", "--max-tokens", "2", *arguments]) == 0
    assert seen == ["0", "1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--min-p", "nan"], "min_p must be"),
        (["--stop", ""], "stop must be"),
        (["--logit-bias", "1=101"], "logit_bias must be"),
        (["--logit-bias", "1"], "a token id and a number"),
        (["--template-options", "{"], "must be JSON"),
        (["--template-options", "[]"], "template_options must be"),
        (["--tools", "/nowhere"], "No such file"),
        (["--tools", "/dev/zero"], "longer than the limit"),
        (["--raw", "--system", "a"], "--raw leaves out"),
    ],
)
def test_a_bad_option_is_refused_before_loading(arguments, message, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(["generate", "/nowhere", "hi", *arguments]))
    assert message in capsys.readouterr().err


def test_a_system_message_needs_a_template(folder, capsys):
    byte_tokenizer(Path(folder))
    assert main(["generate", folder, "hi", "--max-tokens", "1"]) == 0
    assert main(["generate", folder, "hi", "--system", "a"]) == 1
    assert "need a chat template" in capsys.readouterr().err


def test_it_uses_only_the_public_interface():
    nodes = list(ast.walk(ast.parse(Path(generate.__file__).read_text())))
    assert [it.module for it in nodes if isinstance(it, ast.ImportFrom) and "llm" in (it.module or "")] == ["llm"]
    private = [ast.unparse(it.value) for it in nodes if isinstance(it, ast.Attribute) and it.attr.startswith("_")]
    assert set(private) == {"self"}


def test_it_says_when_the_context_is_full(folder, capsys):
    assert main(["generate", folder, "hi", "--context", "10"]) == 0
    assert "the context of 10 tokens is full" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "empty"), (["hi", "--top-p", "2"], "top_p must be"), (["hi", "--context", "3"], "context holds 3")],
)
def test_an_error_is_the_last_line_of_stderr(folder, capsys, arguments, message):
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
@pytest.mark.usefixtures("packages")
def test_stdin_that_is_not_text_is_refused_before_loading(data, capsys, monkeypatch):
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
    steps = iter(texts)
    monkeypatch.setattr(Detokenizer, "step", lambda _, token_id: next(steps) if token_id == 7 else "")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert main(["generate", folder, "hi", "--device", "cpu", "--max-tokens", "4", "--logit-bias", "7=100"]) == 0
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
    monkeypatch.setattr(_loading, "ModelSource", lambda path, **options: asked.update(options) or ModelSource(path))
    monkeypatch.setattr(
        _weights, "open_layers", lambda path, producer, **_: asked.update(producer=producer) or nvfp4.load(path)
    )
    assert main(["generate", folder, "hi", "--max-tokens", "1", "--revision", "v2", "--producer", "modelopt"]) == 0
    assert asked == {"revision": "v2", "producer": "modelopt"}


def test_a_conversation_goes_on_from_its_cache(folder, device, capsys, monkeypatch):
    chat = [{"role": "system", "content": "s" * 512}, user("one")]
    first = answer(folder, device, chat)
    second = answer(folder, device, [*chat, {"role": "assistant", "content": first[:-1]}, user("two")])
    terminal = io.StringIO(f"one\n\n{'long' * 99}\ntwo\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    arguments = ["--device", device, "--max-tokens", "12", "--context", "600", "--system", chat[0]["content"]]
    assert main(["generate", folder, *arguments]) == 0
    out, err = capsys.readouterr()
    assert out == first + second
    assert "the context holds 600" in err
    assert re.findall(r"(\d+) of them cached", err) == ["0", "512"]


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
