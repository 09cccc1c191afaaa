"""The public class."""

import numbers
import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager
from typing import Any, Self

import numpy as np

from .. import _driver
from .._checkpoint.folder import read_config
from .._checkpoint.source import find_model
from .._core.extras import LLM_PACKAGES, MissingExtra, missing_extra
from .._core.formats import NDArray
from .._core.view import device_name
from .._runtime.cubins import find_kernel
from .._runtime.transfer import parse_device
from ._architecture import LONGEST_CONTEXT, read_architecture
from ._cpu import CpuRunner
from ._gpu.runner import GpuRunner
from ._options import Defaults, Options, read_defaults, resolve, token_ids
from ._program import Step, describe_step
from ._sampling import Choice
from ._stream import Token
from ._template import Message
from ._text import Text
from ._weights import Checkpoint

Prompt = str | Sequence[Message] | Iterable[int]


class Model:
    """A Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE model, for one sequence at a time.

    path: a folder, or a name on the Hugging Face hub. A 16-bit model is quantised as it loads.
    device: "cpu", "cuda" or "cuda:N". By default, the GPU if there is one.
    context: the most tokens in a prompt and its answer. By default, the model's own limit, or what fits on the GPU.
    revision: a branch, tag or commit of a name on the hub.
    producer: as for `nvfp4.load`, for a checkpoint that does not say who wrote it.
    """

    __module__ = "nvfp4.llm"

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: str | None = None,
        context: int | None = None,
        revision: str | None = None,
        producer: str | None = None,
    ) -> None:
        if context is not None and not (isinstance(context, numbers.Integral) and 0 < context <= LONGEST_CONTEXT):
            raise ValueError(f"context must be an integer from 1 to {LONGEST_CONTEXT}, got {context!r}")
        ordinal = _usable(device)
        try:
            folder = find_model(os.fspath(path), revision=revision)
        except MissingExtra as error:  # whoever needs the hub here will need the tokenizer next
            purpose = f"there is no folder {path}, and a model from the Hugging Face hub"
            raise missing_extra(LLM_PACKAGES, purpose, error.name) from error
        if not (config := read_config(folder)):
            raise ValueError(f"{folder} has no config.json, which says what model it holds")
        architecture, checkpoint = read_architecture(config), Checkpoint(folder, device_name(ordinal), producer)
        checkpoint.refuse_further_blocks(len(architecture.blocks), architecture.mtp_blocks)
        step = describe_step(architecture, checkpoint)
        self._text, self._defaults = Text(folder, config), read_defaults(folder, config, architecture.vocabulary)
        self._start(step, ordinal, context and int(context))

    @classmethod
    def _of(cls, step: Step, device: str, context: int, is_resident: bool | None = None) -> Self:
        """A model that is in no file."""
        model = object.__new__(cls)
        model._text, model._defaults = Text(None, {}), Defaults({})
        model._start(step, _usable(device), context, is_resident)
        return model

    def _start(self, step: Step, ordinal: int | None, context: int | None, is_resident: bool | None = None) -> None:
        self._ordinal, self._vocabulary = ordinal, step.logits.width
        gpu = None if ordinal is None else _driver.get_device(ordinal)
        self._runner = GpuRunner(step, gpu, context, is_resident) if gpu else CpuRunner(step, context)
        self._cached: list[int] = []  # the ids whose keys and values the cache holds
        self._in_use = threading.Lock()

    @property
    def device(self) -> str:
        return device_name(self._ordinal)

    @property
    def context(self) -> int:
        return self._runner.context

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
    ) -> Generator[Token, None, None]:
        """Yields tokens until a stop id (which is left out), `max_tokens`, or a full context.

        prompt: a string to continue, chat messages for the checkpoint's template, or token ids.
        Options left at None come from generation_config.json. `temperature=0` is greedy.
        """
        given = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return self._generate(*self._request(prompt, given | {"stop_ids": stop_ids}), reuses_cache=False)

    def logits(self, ids: Iterable[int]) -> NDArray:
        """float32 `[len(ids), vocabulary]`: what the model expects after each id, from an empty cache."""
        checked = self._fitting("ids", ids)
        with self._exclusive():
            self._cached = []
            logits = self._runner.logits(checked)
        if len(bad := np.flatnonzero(~np.isfinite(logits.max(axis=1)))):
            raise _not_numbers(bad[0])
        return logits

    def __repr__(self) -> str:
        return f"<nvfp4.llm.Model on {self.device}, with a context of {self.context}>"

    def _request(self, prompt: Any, given: dict[str, Any]) -> tuple[list[int], Options]:
        is_chat = isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
        defaults = self._defaults.options
        if isinstance(prompt, str) and not prompt:  # to which a tokenizer might add a BOS
            prompt = []
        elif is_chat or isinstance(prompt, str):
            prompt = self._text.encode(prompt, self.context)
            defaults = defaults | {"stop_ids": defaults["stop_ids"] | self._text.end_ids(self._defaults.model_stop_ids)}
        return self._fitting("the prompt", prompt), resolve(given, defaults, self._vocabulary)

    def _fitting(self, name: str, given: Any) -> list[int]:
        ids = token_ids(name, given, self._vocabulary, most=self.context + 1)
        if not ids:
            raise ValueError("the prompt is empty: it must have at least 1 token, got 0")
        if len(ids) > self.context:
            count = len(given) if isinstance(given, Sized) else f"more than {self.context}"
            raise ValueError(f"the prompt has {count} tokens, and the context holds {self.context}")
        return ids

    def _generate(self, ids: list[int], options: Options, *, reuses_cache: bool) -> Generator[Token, None, None]:
        """A cache that another prompt filled was rounded in other chunks, so a seed may give other tokens with it."""
        with self._exclusive(), closing(self._choices(ids, options, reuses_cache)) as choices:
            yield from self._text.tokens(ids, choices)

    def _choices(self, ids: list[int], options: Options, reuses_cache: bool) -> Generator[Choice, None, None]:
        known = self._cached[: len(ids) - 1] if reuses_cache else []
        cached = next((at for at, each in enumerate(known) if each != ids[at]), len(known))
        self._cached, unread = ids[:cached], ids[cached:]
        room = self.context - len(ids)
        count = room if options.max_tokens is None else min(options.max_tokens, room)
        with closing(self._runner.generate(ids, cached, count, options)) as choices:
            for choice in choices:
                if choice.id < 0:
                    raise _not_numbers(len(self._cached) + len(unread) - 1)
                self._cached += unread
                unread = [choice.id]
                if choice.id in options.stop_ids:
                    return
                yield choice

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError("this model is already generating; finish or close that generator first")
        try:
            yield
        finally:
            self._in_use.release()


def _usable(device: str | None) -> int | None:
    """A GPU that cannot be used is an error, before anything is downloaded."""
    ordinal = parse_device(("cuda" if _driver.has_gpu() else "cpu") if device is None else device)
    if ordinal is not None:
        find_kernel(_driver.get_device(ordinal), "convert", "quantize")
    return ordinal


def _not_numbers(position: int) -> ValueError:
    return ValueError(f"the logits at position {position} are NaN or infinite: a weight is, or the model overflowed")
