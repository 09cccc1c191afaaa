"""The arguments and options of every `nvfp4` command."""

import argparse
import importlib.metadata
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._checkpoint.producers import PRODUCERS
from .._checkpoint.writer import FORMATS
from .._plan.kernels import KERNELS
from ..llm import Model
from .commands.quantize import METHODS
from .commands.shapes import THREE_SHAPES
from .random_models.configs import CONFIGS, model_name
from .reference.cases import X_TYPES
from .terminal import printable, read_text


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses the command line, and picks up a PROMPT after an option, which argparse misses before Python 3.12.7."""
    arguments, rest = _parser().parse_known_args(argv)
    rest_is_a_prompt = (len(rest) == 1 and not rest[0].startswith("-")) or (len(rest) == 2 and rest[0] == "--")
    if arguments.command == "generate" and arguments.prompt is None and rest_is_a_prompt:
        arguments.prompt = rest[-1]
        return arguments
    return _parser().parse_args(argv) if rest else arguments


class _Version(argparse.Action):
    """Looks the version up only when asked, unlike argparse's action, since an uninstalled checkout has none."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"nvfp4 {importlib.metadata.version('nvfp4')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nvfp4", description="Exact NVFP4 GEMV at the speed of GPU memory.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)

    reading = argparse.ArgumentParser(add_help=False)
    reading.add_argument("--producer", type=str.lower, choices=PRODUCERS, help="for a checkpoint that does not say")

    shapes = argparse.ArgumentParser(add_help=False, parents=[reading])
    shapes.add_argument(
        "shapes",
        nargs="*",
        metavar="M,K[,L] | PATH",
        help=f"L matrices of M rows and K columns, or a checkpoint's layers (default: {' '.join(THREE_SHAPES)})",
    )
    shapes.add_argument("--tokens", type=_positive, default=1, help="vectors for each matrix (default: 1)")
    shapes.add_argument("--dtype", choices=X_TYPES, help="of x (default: nvfp4 for NVFP4 shapes, else bfloat16)")
    shapes.add_argument("--fp8", action="store_true", help="FP8 weights of these shapes, not NVFP4")
    shapes.add_argument("--gated", action="store_true", help="gated_gemv, with two matrices of each shape")
    shapes.add_argument("--experts", type=_positive, metavar="E", help="choose the L matrices by id from a stack of E")

    timed = commands.add_parser("bench", parents=[shapes], help="time products beside a plain read of their weights")
    timed.add_argument(
        "--model",
        type=model_name,
        help=f"one of {', '.join(CONFIGS)}. By itself, this times the linear layers of one decode step, "
        "for a model whose blocks are all alike",
    )
    whole = timed.add_mutually_exclusive_group()
    whole.add_argument("--generate", action="store_true", help="with --model: all of it, through nvfp4.llm")
    whole.add_argument(
        "--drafts", action="store_true", help="with --model: what drafts gain at best, and lose at worst"
    )
    whole.add_argument("--agent", action="store_true", help="with --model: a coding agent's long conversations")
    timed.add_argument("--kernel", choices=list(KERNELS), help="force a kernel")
    timed.add_argument("--json", action="store_true", help="print JSON, not a table")
    commands.add_parser("tune", parents=[shapes], help="find and remember the fastest configurations on this GPU")
    checked = commands.add_parser("check", help="compare every kernel on this GPU with float64")
    checked.add_argument("--cases", type=_positive, default=40, help="for each kernel and dtype (default: 40)")
    inspected = commands.add_parser("inspect", parents=[reading], help="list a checkpoint's layers")
    inspected.add_argument("path", metavar="PATH", help="a file, a folder, or a name on the Hugging Face hub")

    quantized = commands.add_parser("quantize", help="write a 16-bit or FP8 model as an NVFP4 checkpoint")
    quantized.add_argument("source", metavar="SOURCE", help="a folder, or a name on the Hugging Face hub")
    quantized.add_argument("target", metavar="TARGET", help="a folder that is new or empty")
    quantized.add_argument("--format", choices=FORMATS, default="modelopt", help="(default: modelopt)")
    quantized.add_argument(
        "--method", choices=METHODS, help="of choosing scales (default: the first that the model allows)"
    )
    quantized.add_argument("--text", metavar="FILE", help="UTF-8 text for the moments (default: the model's own)")
    quantized.add_argument(
        "--skip",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="layers to leave, such as '*.down_proj'",
    )

    running = argparse.ArgumentParser(add_help=False)
    running.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")

    compared = commands.add_parser("compare", parents=[running], help="measure what quantising a model has lost")
    compared.add_argument("a", metavar="A", help="the reference: a folder, or a name on the Hugging Face hub")
    compared.add_argument("b", metavar="B", help="a model with the same vocabulary")
    compared.add_argument("--text", metavar="FILE", help="UTF-8 text to predict (default: text that A samples)")
    compared.add_argument("--kv-bits", type=int, choices=(16, 8), default=16, help="of B's KV cache (default: 16)")

    model = argparse.ArgumentParser(add_help=False, parents=[reading, running])
    model.add_argument("path", metavar="PATH", help="a folder, or a name on the Hugging Face hub")
    model.add_argument("--context", type=_positive, metavar="N", help="the most tokens in a prompt and its answer")
    model.add_argument(
        "--no-quantize", dest="quantize", action="store_false", help="do not quantise a 16-bit or block-FP8 model"
    )
    model.add_argument(
        "--tokenizer", metavar="PATH", help="a folder or a name on the hub, in place of the checkpoint's"
    )
    model.add_argument("--revision", help="a branch, tag or commit of a name on the hub")
    model.add_argument(
        "--drafts", type=int, metavar="N", help="tokens to draft in each step, up to 7 (default: as many as pay)"
    )
    model.add_argument(
        "--cache", type=_size, metavar="SIZE", help="the most that finished answers keep on the device, such as 8GB"
    )
    model.add_argument("--kv-bits", type=int, choices=(16, 8), default=16, help="8 halves the KV cache (default: 16)")
    _add_generate(commands.add_parser("generate", parents=[model], help="answer a prompt with a language model"))

    served = commands.add_parser(
        "serve", parents=[model], help="serve a language model with OpenAI's and Anthropic's APIs"
    )
    served.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key (default: 127.0.0.1)")
    served.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    served.add_argument("--api-key", metavar="KEY", help="that requests must bear (default: NVFP4_API_KEY)")
    served.add_argument("--name", help="the model's name in responses (default: PATH)")
    served.add_argument("--chat-template", type=_text_file, metavar="FILE", help="in place of the checkpoint's")
    served.add_argument("--template-options", type=_json, metavar="JSON", help="defaults for the template's variables")
    served.add_argument("--quiet", action="store_true", help="log no line for each request")
    return parser


def _add_generate(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The defaults for choosing tokens come from the model's generation_config.json."
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="default: stdin, or in a terminal a conversation")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message, before the prompt")
    parser.add_argument("--tools", type=_json_file, metavar="FILE", help="a JSON list of functions' schemas")
    parser.add_argument(
        "--template-options", type=_json, metavar="JSON", help="""such as '{"enable_thinking": false}'"""
    )
    parser.add_argument("--json-schema", type=_json_file, metavar="FILE", help="a schema that the answer must follow")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; may be repeated")
    parser.add_argument("--max-tokens", type=_positive, metavar="N", help="in an answer")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw only from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="and only from the fewest that have this probability")
    parser.add_argument("--min-p", type=float, metavar="P", help="and only from those P times as likely as the best")
    parser.add_argument("--repetition-penalty", type=float, metavar="X", help="above 1, against tokens already seen")
    parser.add_argument("--presence-penalty", type=float, metavar="X", help="off the logits of tokens in the answer")
    parser.add_argument("--frequency-penalty", type=float, metavar="X", help="the same, for each time they came")
    parser.add_argument(
        "--logit-bias", type=_bias, action="append", default=[], metavar="ID=X", help="add to a logit; may be repeated"
    )
    parser.add_argument("--seed", type=int, help="makes the draws repeat")
    parser.add_argument("--no-graphs", action="store_true", help="run without CUDA graphs, as NVFP4_NO_GRAPHS=1 does")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(?i)(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?))?b?", text)):
        raise argparse.ArgumentTypeError(f"must be a number of bytes, such as 0, 500MB or 1.5GiB, got {text!r}")
    number, unit, is_binary = match.groups()
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    with suppress(ValueError):
        if token.isdecimal():
            return int(token), float(bias)
    raise argparse.ArgumentTypeError(f"must be a token id and a number, as in 13=-100, got {text!r}")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"must be JSON: {error}") from None


def _json_file(path: str) -> Any:
    return _json(_text_file(path))


def _text_file(path: str) -> str:
    try:
        with open(path) as file:
            return read_text(file, path, Model.max_prompt_characters)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(printable(str(error))) from None
