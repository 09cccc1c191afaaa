"""`Model`, the decoder's public class. It checks what users pass, and turns it into requests for the engine."""

import dataclasses
import numbers
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import closing
from typing import Any, Self

import numpy as np

from .. import _driver
from .._core.formats import FLOAT32, NDArray
from .._core.view import device_name
from .._runtime.cubins import find_kernel
from .._runtime.transfer import parse_device
from ._drafts.plan import Drafting
from ._drafts.source import source_for
from ._engine.answer import Answer, Results
from ._engine.loop import Activity, Engine
from ._engine.requests import Echo, End, Evaluation, Generation, not_numbers
from ._errors import PromptTooLong
from ._families.wrappers import text_settings
from ._gpu.fit import DoesNotFit
from ._loading import check_small_files, find_source, find_tokenizer, load_model
from ._options import Defaults, Options, all_token_ids, is_a, read_defaults, resolve, token_ids
from ._program import MOST_DRAFTS, Program
from ._starting import LONGEST_CONTEXT, RunSettings, start_runner
from ._text.grammar import grammar_source
from ._text.template import MOST_CHARACTERS, Message, Tool, check_template_inputs
from ._text.text import Text
from ._text.writer import TokenWriter

_ANY_VOCABULARY = 2**31

Prompt = str | Sequence[Message] | Iterable[int]


class Model:
    """A model of the Llama, Qwen, Gemma or Nemotron families. Any thread may use it, and open answers share its steps.

    path: a folder, or a name on the Hugging Face hub.
    device: "cpu", "cuda" or "cuda:N". By default, the GPU if there is one.
    context: the most tokens in a prompt and its answer. By default, the model's own limit, or what fits on the GPU.
        It reserves nothing.
    revision: a branch, tag or commit of a name on the hub.
    producer: as for `nvfp4.load`, for a checkpoint that does not say who wrote it.
    quantize: whether a 16-bit or block-FP8 model is quantised as it loads, or else runs as it is.
    drafts: how many further tokens to guess and check in each step, from 0 to 7. By default it chooses as it goes.
    chat_template: the text of a template to use in place of the checkpoint's.
    tokenizer: a folder or a name on the hub, whose tokenizer is used in place of the checkpoint's.
    cache: the most bytes that finished answers keep on the device for later prompts. By default, enough for one whole
        context, or a quarter of the free memory if that is more. It reserves nothing.
    kv_bits: 16, or 8 to cache keys and values as integers, in half the memory.
    """

    __module__ = "nvfp4.llm"
    max_prompt_characters = MOST_CHARACTERS

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: str | None = None,
        context: int | None = None,
        revision: str | None = None,
        producer: str | None = None,
        quantize: bool = True,
        drafts: int | None = None,
        chat_template: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        cache: int | None = None,
        kv_bits: int = 16,
    ) -> None:
        if chat_template is not None and not (isinstance(chat_template, str) and chat_template.strip()):
            raise ValueError(f"chat_template must be the text of a template, got {chat_template!r:.100}")
        if not isinstance(quantize, bool):
            raise ValueError(f"quantize must be True or False, got {quantize!r:.100}")
        if drafts is not None and not (is_a(drafts, numbers.Integral) and 0 <= drafts <= MOST_DRAFTS):
            raise ValueError(f"drafts must be None or an integer from 0 to {MOST_DRAFTS}, got {drafts!r:.100}")
        if context is not None and not (is_a(context, numbers.Integral) and 0 < context <= LONGEST_CONTEXT):
            raise ValueError(f"context must be an integer from 1 to {LONGEST_CONTEXT}, got {context!r}")
        if cache is not None and not (is_a(cache, numbers.Real) and cache >= 0 and cache % 1 == 0):
            raise ValueError(f"cache must be None or a whole number of bytes, from 0 up, got {cache!r:.100}")
        if not (is_a(kv_bits, numbers.Integral) and kv_bits in (8, 16)):
            raise ValueError(f"kv_bits must be 16 or 8, got {kv_bits!r:.100}")
        ordinal, tokenizer_folder = _usable(device), find_tokenizer(tokenizer)
        options: dict[str, Any] = {"revision": revision, "producer": producer, "quantize": quantize}
        folder, config, program = load_model(os.fspath(path), device_name(ordinal), drafts=drafts, **options)
        self._text = Text(folder, config, chat_template, tokenizer_folder)
        self._defaults = read_defaults(folder, text_settings(config)[0], program.vocabulary)
        settings = RunSettings(
            context and int(context), drafts and int(drafts), None if cache is None else int(cache), int(kv_bits)
        )
        try:
            self._start(program, ordinal, settings)
        except DoesNotFit as error:
            if program.mtp is None or drafts is not None:
                raise
            self._start(load_model(str(folder), device_name(ordinal), drafts=0, **options).program, ordinal, settings)
            warnings.warn(
                f"the model runs without its MTP head, and drafts by prompt lookup: with it, {error}", stacklevel=2
            )

    @classmethod
    def _of(cls, program: Program, device: str, context: int | None, **settings: Any) -> Self:
        """Returns a model that runs a program which has no folder, and so no tokenizer. See `RunSettings`."""
        model = object.__new__(cls)
        model._text, model._defaults = Text(None, {}), Defaults({})
        model._start(program, _usable(device), RunSettings(context, **settings))
        return model

    def _start(self, program: Program, ordinal: int | None, settings: RunSettings) -> None:
        self._ordinal, self._vocabulary = ordinal, program.vocabulary
        self._runner, self._context, cache_pages = start_runner(program, ordinal, settings)
        self._drafting = Drafting(settings.drafts, source_for(program), self._runner.costs, self._runner.narrow_ids)
        self._engine = Engine(self._runner, cache_pages)
        weakref.finalize(self, self._engine.stop)

    @property
    def device(self) -> str:
        return device_name(self._ordinal)

    @property
    def context(self) -> int:
        return self._context

    @property
    def has_chat_template(self) -> bool:
        return self._text.template is not None

    @property
    def chat_template(self) -> str | None:
        return self._text.template.source if self._text.template else None

    @property
    def stop_ids(self) -> frozenset[int]:
        """The ids at which the answer to a string or a chat stops by default."""
        return self._defaults.options.get("stop_ids", frozenset()) | self._text.end_ids(self._defaults.model_stop_ids)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The strings at which an answer stops by default."""
        return resolve({}, self._defaults.options, self._vocabulary).stop

    @property
    def thought_markers(self) -> tuple[str, str]:
        """What opens and what closes a thought, as the chat template spells them."""
        return self._text.thought_markers

    @property
    def activity(self) -> Activity:
        """How many answers are running, and the bytes of the cache that they use and that finished ones have left."""
        return self._engine.activity

    @property
    def failure(self) -> BaseException | None:
        """Why the model can no longer answer, such as a fault of the GPU, or None while it can."""
        return self._engine.failure

    @staticmethod
    def check_options(**options: Any) -> None:
        """Refuses options that `generate` would refuse for any model, without the wait for one to load."""
        check_template_inputs(options.pop("tools", None), options.pop("template_options", None))
        grammar_source(options.pop("json_schema", None), options.pop("grammar", None))
        grammar_source(None, options.pop("thought_grammar", None))
        if unknown := options.keys() - {each.name for each in dataclasses.fields(Options)}:
            raise TypeError(f"generate has no option {min(unknown)}")
        resolve(options, {}, _ANY_VOCABULARY)

    @staticmethod
    def check_download(
        path: str,
        *,
        revision: str | None = None,
        producer: str | None = None,
        tokenizer: str | None = None,
        needs_chat_template: bool = False,
    ) -> None:
        """Refuses a name on the hub that could not be used for text, before its weights are fetched."""
        if (source := find_source(path, revision)).has_weights:
            return
        check_small_files(source, producer)
        text = Text(source.folder, source.require_config(), None, find_tokenizer(tokenizer))
        if text.tokenizer and needs_chat_template and text.template is None:
            raise ValueError(f"a chat template is needed, and {path} has none")

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        stop: str | Sequence[str] | None = None,
        top_logprobs: int = 0,
        tools: Sequence[Tool] | None = None,
        template_options: Mapping[str, Any] | None = None,
        json_schema: dict[str, Any] | None = None,
        grammar: str | None = None,
        thought_grammar: str | None = None,
    ) -> Answer:
        """Starts an answer. It ends at a stop id or a stop string (which is left out), `max_tokens`, or a full context.

        prompt: a string to continue, chat messages for the checkpoint's template, or token ids.
        tools, template_options: for the template, the JSON schemas of functions and its own variables.
        json_schema, grammar: what the text must follow after any thinking. A grammar is in llguidance's Lark syntax.
        thought_grammar: with either of those, what the answer may end on without closing its thought, such as a call.
        Options left at None come from generation_config.json. `temperature=0` is greedy.
        """
        given = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": seed,
            "stop_ids": stop_ids,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "logit_bias": logit_bias,
            "stop": stop,
            "top_logprobs": top_logprobs,
        }
        ids = self.encode(prompt, tools=tools, template_options=template_options)
        defaults = self._defaults.options
        if _is_text(prompt):
            defaults = defaults | {"stop_ids": self.stop_ids}
        options = resolve(given, defaults, self._vocabulary)
        room = self.context - len(ids)
        count = room if options.max_tokens is None else min(options.max_tokens, room)
        source, thought_source = grammar_source(json_schema, grammar), grammar_source(None, thought_grammar)
        constraint = None
        if source:
            constraint = self._text.constraint(source, thought_source, ids, options.stop_ids, self._vocabulary)
        writer = self._text.writer(ids, options.stop, is_chat=_is_chat(prompt))
        request = Generation(ids, options, count, writer, constraint, self._drafting)
        if not count:
            request.end(End("length"))
        return Answer(request, self._engine, self)

    def encode(
        self,
        prompt: Prompt,
        *,
        tools: Sequence[Tool] | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Returns the ids that `generate` would use for this prompt.

        continue_final_message: whether they end within a chat's last message, and not by opening the next.
        """
        check_template_inputs(tools, template_options)
        if (tools or template_options) and not _is_chat(prompt):
            raise ValueError("tools and template_options need chat messages, since a string or ids use no template")
        if continue_final_message and not _is_chat(prompt):
            raise ValueError("continue_final_message needs chat messages")
        given: Any = prompt
        if isinstance(given, str) and not given:  # A tokenizer might add a BOS, and hide that the prompt is empty.
            given = []
        elif _is_text(given):
            given = self._text.encode(given, self.context, tools, template_options, is_continued=continue_final_message)
        return self._fitting("the prompt", given)

    def render(
        self,
        chat: Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns a chat's text as its template writes it, however long.

        Do not encode this text: unlike `encode`, that would turn special tokens that a message spells out into real
        ones.
        """
        check_template_inputs(tools, template_options)
        return "".join(self._text.render(chat, self.context, tools, template_options)[0])

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text that an answer of these ids would have, which leaves out special tokens."""
        return self._text.decode(all_token_ids("ids", ids, self._vocabulary))

    def token_bytes(self, token_id: int) -> bytes:
        """Returns what a token adds to a text, which may be part of a character, or a special token's spelling."""
        return self._text.token_bytes(*all_token_ids("token_id", [token_id], self._vocabulary))

    def is_thinking(self, ids: Iterable[int]) -> bool:
        """Whether a prompt ends by opening a thought, which its answer then continues."""
        return self._text.ends_with(self._fitting("ids", ids), self._text.thought_markers.start)

    def logits(self, ids: Iterable[int]) -> NDArray:
        """Returns the logits after each id, as float32 `[len(ids), vocabulary]`. It reuses nothing from the cache."""
        checked = self._fitting("ids", ids)
        logits, done = np.empty((len(checked), self._vocabulary), FLOAT32), 0
        with closing(Results(Evaluation(checked), self._engine, self)) as chunks:
            for chunk in chunks:
                logits[done : done + len(chunk)] = chunk
                done += len(chunk)
        if len(bad := np.flatnonzero(~np.isfinite(logits.max(axis=1)))):
            raise not_numbers(bad[0])
        return logits

    def score(self, ids: Iterable[int]) -> NDArray:
        """Returns the logprob of each id but the first, given those before it, as float32 `[len(ids) - 1]`."""
        with closing(Results(Echo(self._fitting("ids", ids), 0, TokenWriter()), self._engine, self)) as tokens:
            return np.array([token.logprob for token in tokens][1:], FLOAT32)

    def echo(self, ids: Iterable[int], *, top_logprobs: int = 0) -> Answer:
        """Returns these ids as the tokens of an answer, with the logprobs that `score` gives. The first has NaN."""
        count = resolve({"top_logprobs": top_logprobs}, {}, self._vocabulary).top_logprobs
        return Answer(Echo(self._fitting("ids", ids), count, self._text.writer([])), self._engine, self)

    def __repr__(self) -> str:
        return f"<nvfp4.llm.Model on {self.device}, with a context of {self.context}>"

    def _fitting(self, name: str, given: Any) -> list[int]:
        ids = token_ids(name, given, self._vocabulary, most=self.context + 1)
        if not ids:
            raise ValueError("the prompt is empty: it must have at least 1 token, got 0")
        if len(ids) > self.context:
            is_exact = isinstance(given, Sized)
            tokens = len(given if is_exact else ids)
            count = tokens if is_exact else f"more than {self.context}"
            raise PromptTooLong(
                f"the prompt has {count} tokens, and the context holds {self.context}", tokens, is_exact
            )
        return ids


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _is_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or _is_chat(prompt)


def _usable(device: str | None) -> int | None:
    """Returns the GPU's ordinal, or None for the CPU. An unusable GPU raises here, before anything is downloaded."""
    ordinal = parse_device(("cuda" if _driver.has_gpu() else "cpu") if device is None else device)
    if ordinal is not None:
        find_kernel(_driver.get_device(ordinal), "convert", "quantize")
    return ordinal
