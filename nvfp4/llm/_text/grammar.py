"""Keeps an answer to a JSON schema or a grammar, after any thinking. llguidance says which ids may come next."""

import functools
import json
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..._core.extras import import_extra
from ..._core.formats import INT32, NDArray
from ..._core.sizes import ceil_div
from .._errors import SchemaError

THINK, END_THINK = b"<think>", b"</think>"
_MOST_CHARACTERS, _KEPT_GRAMMARS = 2**18, 8
# The compiler recurses through each $ref, with some 500 bytes of stack for each character of the schema.
_STACK_BYTES = 2048 * _MOST_CHARACTERS
_STACK_LOCK = threading.Lock()
# Whitespace is bounded, or a model could write it for ever. A schema cannot ask for its own keywords to be ignored.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ \n\t]{1,40}"}}
# A blank line follows a thought. Forcing would split fixed text in one way only, by a call to the tokenizer.
_START = '%llguidance {"no_forcing": true}\nstart: /[ \\n]{1,2}/? @answer'


def grammar_source(json_schema: Any, grammar: Any) -> str | None:
    """In llguidance's own format."""
    if json_schema is None and grammar is None:
        return None
    if json_schema is not None and grammar is not None:
        raise ValueError("an answer can have json_schema or grammar, but not both")
    answer: dict[str, Any]
    if grammar is None:
        if not isinstance(json_schema, dict):
            raise ValueError(f"json_schema must be a dict, got {json_schema!r:.100}")
        try:
            text = json.dumps(json_schema, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema may hold only strings, numbers, lists and dicts: {error}") from None
        name, answer = "json_schema", {"json_schema": json_schema | _JSON_OPTIONS}
    elif isinstance(grammar, str):
        name, text, answer = "grammar", grammar, {"lark_grammar": grammar}
    else:
        raise ValueError(f"grammar must be a string, got {grammar!r:.100}")
    if len(text) > _MOST_CHARACTERS:
        raise SchemaError(f"{name} has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}")
    return json.dumps({"grammars": [{"lark_grammar": _START}, {"name": "answer", **answer}]})


class _Tokens(NamedTuple):
    """What llguidance reads of a tokenizer."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing would encode any text."""
        return []


class Vocabulary:
    """The bytes of a model's ids. One more id stands for the end of an answer, since each has its own stop ids."""

    def __init__(self, tokens: list[bytes], special_ids: Collection[int]) -> None:
        self._llguidance = import_extra("llguidance", "a JSON schema or a grammar")
        self.tokens, self.end_id = tokens, len(tokens)
        self.think_ids = [at for at, each in enumerate(tokens) if each == THINK]
        special = [*(each for each in special_ids if each < self.end_id), self.end_id]
        wrapper = self._llguidance.TokenizerWrapper(_Tokens([*tokens, b"<end>"], special, self.end_id))
        self.tokenizer = self._llguidance.LLTokenizer(wrapper)
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    def matcher(self, source: str) -> Any:
        return self._compiled(source).deep_copy()

    def _compile(self, source: str) -> Any:
        limits = self._llguidance.LLParserLimits(verbose_errors=False)
        with ThreadPoolExecutor(1) as thread:
            with _STACK_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    job = thread.submit(self._llguidance.LLMatcher, self.tokenizer, source, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            return job.result()


class Constraint:
    """One answer's place in its grammar. `mask` is changed in place.

    is_thinking: whether the prompt has opened a thought. may_think: whether the answer's first token may open one.
    """

    def __init__(
        self, vocabulary: Vocabulary, source: str, stop_ids: Collection[int], *, is_thinking: bool, may_think: bool
    ) -> None:
        self._vocabulary, self._matcher = vocabulary, vocabulary.matcher(source)
        self._stop_ids = [each for each in stop_ids if each < vocabulary.end_id]
        self._words = np.empty(ceil_div(vocabulary.end_id + 1, 32), INT32)
        self._bits = self._words.data.cast("B")
        self.mask: NDArray = self._words[: ceil_div(vocabulary.end_id, 32)]
        self._thought: bytes | None = None  # its last few bytes, while it lasts
        self._openers = vocabulary.think_ids if may_think and not is_thinking else []
        self._fill("cannot be used")
        self._allow(self._openers, True)
        if is_thinking:
            self._think()

    @property
    def is_complete(self) -> bool:
        return self._thought is None and self._matcher.is_stopped()

    def advance(self, token_id: int) -> None:
        openers, self._openers = self._openers, []
        if token_id in openers:
            return self._think()
        if self._thought is None:
            self._matcher.consume_token(token_id)
        else:
            thought, is_over, rest = (self._thought + self._vocabulary.tokens[token_id]).partition(END_THINK)
            self._thought = None if is_over else thought[-len(END_THINK) :]
            if not is_over:
                return
            self._matcher.consume_tokens(self._vocabulary.tokenizer.greedy_tokenize(rest.decode(errors="replace")))
        self._fill("could not be followed")

    def _think(self) -> None:
        """Any id may come but a stop, which would leave no answer."""
        self._thought, self._words[:] = b"", -1
        self._allow(self._stop_ids, False)

    def _fill(self, failure: str) -> None:
        matcher, end = self._matcher, self._vocabulary.end_id
        matcher.unsafe_compute_mask_ptr(self._words.ctypes.data, self._words.nbytes)
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            reason = " ".join(matcher.get_error().partition("<backtrace>")[0].split()) or "no token can come next"
            raise SchemaError(f"the JSON schema or grammar {failure}: {reason:.300}")
        if self._bits[end // 8] >> end % 8 & 1:
            self._allow([end], False)
            self._allow(self._stop_ids, True)

    def _allow(self, ids: Collection[int], is_allowed: bool) -> None:
        for at, bit in (divmod(each, 8) for each in ids):
            self._bits[at] = self._bits[at] & ~(1 << bit) | is_allowed << bit
