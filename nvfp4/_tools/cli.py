"""The `nvfp4` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .._driver import CudaError
from . import (
    bench,
    check,
    compare,
    decode_step,
    draft_speed,
    generate,
    generation_speed,
    inspect,
    quantize_model,
    serve,
    tune,
)
from .arguments import parse
from .host import memory_limit, printable, tolerate_any_locale
from .shapes import workloads_of
from .workload import WrongResult


def main(argv: Sequence[str] | None = None) -> int:
    tolerate_any_locale()
    arguments = parse(argv)

    def report(message: object, *_: object, **__: object) -> None:
        print(f"nvfp4 {arguments.command}: {printable(str(message))}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = report
            return _run(arguments)
    except (ValueError, OSError, CudaError, WrongResult) as error:
        report(error)
    except MemoryError as error:
        report(f"out of memory, of which this process may use {memory_limit() / 1e9:.1f} GB: {error}")
    except KeyboardInterrupt:
        return 130
    return 1


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "check":
        return 0 if check.run(arguments.cases) else 1
    if arguments.command == "inspect":
        inspect.run(arguments.path, arguments.producer)
    elif arguments.command == "quantize":
        quantize_model.run(
            arguments.source, arguments.target, arguments.format, arguments.skip, arguments.method, arguments.text
        )
    elif arguments.command == "compare":
        compare.run((arguments.a, arguments.b), arguments.text, arguments.device)
    elif arguments.command == "generate":
        _generate(arguments)
    elif arguments.command == "serve":
        address = {name: getattr(arguments, name) for name in ("host", "port", "api_key")}
        serve.run(arguments.path, _model_options(arguments), **address)
    elif arguments.command == "tune":
        tune.run(workloads_of(arguments))
    elif arguments.generate or arguments.drafts:
        others = arguments.shapes, arguments.fp8, arguments.gated, arguments.experts, arguments.dtype, arguments.kernel
        if arguments.model is None or any(others) or arguments.tokens != 1:
            flag = "--generate" if arguments.generate else "--drafts"
            raise ValueError(f"{flag} needs --model, and takes no other option but --json")
        (generation_speed if arguments.generate else draft_speed).run(arguments.model, as_json=arguments.json)
    elif arguments.model is None:
        bench.run(workloads_of(arguments), arguments.kernel, as_json=arguments.json)
    elif arguments.shapes or arguments.fp8 or arguments.gated or arguments.experts or arguments.dtype == "nvfp4":
        raise ValueError("--model sets its own shapes, and takes only dense activations")
    else:
        x_type = arguments.dtype or "bfloat16"
        decode_step.run(arguments.model, arguments.tokens, x_type, arguments.kernel, as_json=arguments.json)
    return 0


def _model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("device", "context", "revision", "producer", "drafts")}


def _generate(arguments: argparse.Namespace) -> None:
    def named(*names: str) -> dict[str, Any]:
        return {name: getattr(arguments, name) for name in names}

    options = named("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "tools", "template_options")
    options |= named("repetition_penalty", "presence_penalty", "frequency_penalty", "json_schema")
    options["logit_bias"] = dict(arguments.logit_bias)
    model_options = _model_options(arguments)
    generate.run(arguments.path, arguments.prompt, model_options, options, **named("system", "raw", "no_graphs"))
