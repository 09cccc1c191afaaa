"""`nvfp4 generate`: answers a prompt or holds a conversation. Answers go to stdout, and all else to stderr."""

import os
import sys
import time
from contextlib import closing
from typing import Any

from ... import _driver
from ..._core.extras import import_extra
from ..._runtime.transfer import parse_device
from ...llm import Model
from ..terminal import for_stdout, printable, read_text

_CHAT_OPTIONS = "--system, --tools and --template-options"


def run(
    path: str,
    prompt: str | None,
    model_options: dict[str, Any],
    options: dict[str, Any],
    *,
    system: str | None,
    raw: bool,
    no_graphs: bool,
) -> None:
    """Passes `model_options` to `Model`, and `options` to its `generate`. With no prompt, it reads stdin."""
    # A bad option or a missing package is refused before a long download.
    Model.check_options(**options)
    needs_chat = system is not None or options["tools"] or options["template_options"]
    if raw and needs_chat:
        raise ValueError(f"{_CHAT_OPTIONS} need the chat template, which --raw leaves out")
    for package in ["tokenizers"] if raw else ["tokenizers", "jinja2"]:
        import_extra(package, "text")
    if options["json_schema"] is not None:
        import_extra("llguidance", "a JSON schema")
    if prompt is None and sys.stdin is None:
        raise ValueError("there is no prompt, and stdin is closed")
    if prompt is None and not sys.stdin.isatty():
        prompt = read_text(sys.stdin, "stdin", Model.max_prompt_characters)
    if prompt == "":
        raise ValueError("the prompt is empty")
    if no_graphs:
        os.environ["NVFP4_NO_GRAPHS"] = "1"
    start = time.perf_counter()
    sources = {name: model_options[name] for name in ("revision", "producer", "tokenizer")}
    Model.check_download(path, **sources, needs_chat_template=bool(needs_chat))
    model = Model(path, **model_options)
    ordinal = parse_device(model.device)
    gpu = "" if ordinal is None else f" ({_driver.get_device(ordinal).name})"
    _note(f"loaded on {model.device}{gpu} in {time.perf_counter() - start:.1f} s, with a context of {model.context:,}")
    is_chat = not raw and model.has_chat_template
    if needs_chat and not is_chat:
        raise ValueError(f"{_CHAT_OPTIONS} need a chat template, and {path} has none")
    conversation = _Conversation(model, options, is_chat, system)
    if prompt is None:
        _converse(conversation)
    else:
        conversation.answer(prompt)


def _note(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def _converse(conversation: "_Conversation") -> None:
    _note("Ctrl-D ends the conversation.")
    while True:
        _note("> ", end="")
        if not (line := sys.stdin.readline()):
            return _note("")
        try:
            if line.strip():
                conversation.answer(line.removesuffix("\n"))
        except ValueError as error:  # The conversation goes on: if a message was too long, a shorter one may fit.
            _note(printable(str(error)))


class _Conversation:
    def __init__(self, model: Model, options: dict[str, Any], is_chat: bool, system: str | None) -> None:
        self._model, self._options, self._is_chat = model, options, is_chat
        self._messages = [] if system is None else [{"role": "system", "content": system}]

    def answer(self, question: str) -> None:
        model, messages = self._model, [*self._messages, {"role": "user", "content": question}]
        prompt = messages if self._is_chat else "".join(message["content"] for message in messages)
        texts, times = [], [time.perf_counter()]
        with closing(model.generate(prompt, **self._options)) as tokens:
            try:
                for token in tokens:
                    times.append(time.perf_counter())
                    texts.append(token.text)
                    print(for_stdout(token.text), end="", flush=True)
            finally:
                print(flush=True)
        self._messages = [*messages, {"role": "assistant", "content": "".join(texts)}]

        first = f", the first after {times[1] - times[0]:.2f} s" if texts else ""
        speed = f", then {(len(texts) - 1) / (times[-1] - times[1]):.1f} tokens a second" if len(texts) > 1 else ""
        steps = f" in {tokens.steps} steps" if tokens.steps < len(texts) else ""
        prefill = f"{tokens.prompt_tokens} tokens read ({tokens.cached_tokens} of them cached)"
        _note(f"{prefill} and {len(texts)} written{steps}{first}{speed}")
        if tokens.finish_reason == "length" and tokens.prompt_tokens + len(texts) == model.context:
            _note(f"stopped because the context of {model.context} tokens is full; --context sets it")
        elif tokens.finish_reason == "length":
            _note(f"stopped at the limit of {len(texts)} tokens, which --max-tokens sets")
