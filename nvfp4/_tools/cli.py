"""The entry point of `nvfp4`: runs a command, and turns its errors into one line and an exit status."""

import argparse
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .._core.host_memory import memory_limit
from .._driver import CudaError
from .arguments import parse
from .benchmarks.errors import WrongResult
from .commands import bench, check, compare, generate, inspect, quantize, serve, tune
from .commands.shapes import workloads_of
from .terminal import printable, tolerate_any_locale

_MODEL_OPTIONS = "device", "context", "revision", "producer", "tokenizer", "quantize", "drafts", "cache", "kv_bits"
_ANSWER_OPTIONS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "tools", "template_options"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "json_schema"),
)


def main(argv: Sequence[str] | None = None) -> int:
    tolerate_any_locale()
    arguments = parse(argv)

    def report(message: object, *_: object, **__: object) -> None:
        print(f"nvfp4 {arguments.command}: {printable(str(message))}", file=sys.stderr)

    try:
        with warnings.catch_warnings(), _logging_to_stderr(arguments.command):
            warnings.showwarning = report
            status = _run(arguments)
        print(end="", flush=True)  # Flushing here makes a closed pipe raise where it is handled.
        return status
    except BrokenPipeError:
        # The reader closed the pipe. Unless stdout is redirected, Python complains at exit that it cannot flush it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # Cutting an answer short is normal, but a check whose verdict nobody saw must not look as if it passed.
        return 0 if arguments.command == "generate" else 128 + signal.SIGPIPE
    except (ValueError, OSError, CudaError, WrongResult) as error:
        report(error)
    except MemoryError as error:
        report(f"out of memory, of which this process may use {memory_limit() / 1e9:.1f} GB: {error}")
    except KeyboardInterrupt:
        return 130
    return 1


@contextmanager
def _logging_to_stderr(command: str) -> Iterator[None]:
    """Sends the package's log to stderr. Progress and requests show only for `serve`, and `generate` in a terminal."""
    logger, handler = logging.getLogger("nvfp4"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    level = logger.level
    logger.addHandler(handler)
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    shows_progress = command == "serve" or (command == "generate" and is_terminal)
    logger.setLevel(logging.INFO if shows_progress else logging.WARNING)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _run(arguments: argparse.Namespace) -> int:
    def named(*names: str) -> dict[str, Any]:
        return {name: getattr(arguments, name) for name in names}

    match arguments.command:
        case "check":
            return 0 if check.run(arguments.cases) else 1
        case "inspect":
            inspect.run(arguments.path, arguments.producer)
        case "quantize":
            quantize.run(**named("source", "target", "format", "skip", "method"), text_path=arguments.text)
        case "compare":
            compare.run((arguments.a, arguments.b), arguments.text, arguments.device, arguments.kv_bits)
        case "generate":
            options = named(*_ANSWER_OPTIONS) | {"logit_bias": dict(arguments.logit_bias)}
            others = named("system", "raw", "no_graphs")
            generate.run(arguments.path, arguments.prompt, named(*_MODEL_OPTIONS), options, **others)
        case "serve":
            others = named("host", "port", "api_key", "name", "template_options", "quiet")
            serve.run(arguments.path, named(*_MODEL_OPTIONS, "chat_template"), **others)
        case "tune":
            tune.run(workloads_of(arguments))
        case "bench":
            bench.run(arguments)
        case unknown:
            raise AssertionError(f"the command {unknown} is parsed but never run")
    return 0
