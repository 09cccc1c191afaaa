"""Constrains an answer, after any thought, to a JSON schema or a grammar. llguidance computes the token masks."""

import contextlib
import copy
import functools
import itertools
import json
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..._core.extras import import_extra
from ..._core.formats import INT32, UINT8, NDArray
from ..._core.json_schemas import within_limits
from ..._core.sizes import ceil_div
from .._errors import SchemaError
from .thoughts import Thought

_MOST_CHARACTERS, _KEPT_GRAMMARS = 2**18, 8
# llguidance's compiler recurses through each $ref, using some 500 bytes of stack for each character of the schema.
_STACK_BYTES = 2048 * _MOST_CHARACTERS
_STACK_LOCK = threading.Lock()
# llguidance's default limits would end an answer partway through an object of 500 properties, so they are raised. Our
# own limits are checked before generation starts.
_PARSER_LIMITS = {"max_items_in_row": 200_000, "step_max_items": 5_000_000}
# Whitespace is bounded, or a model could write it for ever. These options replace any "x-guidance" of the schema's own,
# through which it could ask for its keywords to be ignored.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ \n\t]{1,40}"}}
# The answer may start with the blank line that follows a thought. Token forcing is off, because it would call the
# tokenizer and then allow only that one tokenization of any fixed text.
_START = '%llguidance {"no_forcing": true}\nstart: /[ \\n]{1,2}/? @answer'


def grammar_source(json_schema: Any, grammar: Any) -> str | None:
    """Returns the JSON schema or Lark grammar in llguidance's own format, or None if neither is given."""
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
        try:
            name, answer = "json_schema", {"json_schema": within_limits(json_schema) | _JSON_OPTIONS}
        except (ValueError, RecursionError) as error:
            raise SchemaError(f"json_schema cannot be used: {error}") from None
    elif isinstance(grammar, str):
        name, text, answer = "grammar", grammar, {"lark_grammar": grammar}
    else:
        raise ValueError(f"grammar must be a string, got {grammar!r:.100}")
    if len(text) > _MOST_CHARACTERS:
        raise SchemaError(f"{name} has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}")
    return json.dumps({"grammars": [{"lark_grammar": _START}, {"name": "answer", **answer}]})


class _Tokens(NamedTuple):
    """Has the attributes that llguidance reads from a tokenizer."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """Encodes nothing. llguidance needs to encode text only for token forcing, which is off."""
        return []


class Vocabulary:
    """Holds the bytes of each of a model's tokens, and caches the grammars that were compiled for them.

    Each answer has its own stop ids, so llguidance is given one extra id, `end_id`, as its end-of-sequence token.
    """

    def __init__(self, tokens: list[bytes], special_ids: Collection[int]) -> None:
        self._llguidance = import_extra("llguidance", "a JSON schema or a grammar")
        self.tokens, self.end_id = tokens, len(tokens)
        self.special_ids = frozenset(each for each in special_ids if each < self.end_id)
        self.openers = functools.cache(self._find_openers)
        special = [*self.special_ids, self.end_id]
        wrapper = self._llguidance.TokenizerWrapper(_Tokens([*tokens, b"<end>"], special, self.end_id))
        self.tokenizer = self._llguidance.LLTokenizer(wrapper)
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    def matcher(self, source: str) -> Any:
        return self._compiled(source).deep_copy()

    def forget_grammars(self) -> None:
        self._compiled.cache_clear()

    def _find_openers(self, marker: bytes) -> list[int]:
        """Finds the ids that open a thought: its whole marker, or a special token that the marker starts with."""
        whole = [at for at, each in enumerate(self.tokens) if each == marker]
        return whole or [at for at in self.special_ids if marker.startswith(self.tokens[at])]

    def _compile(self, source: str) -> Any:
        limits = self._llguidance.LLParserLimits(verbose_errors=False, **_PARSER_LIMITS)
        with ThreadPoolExecutor(1) as thread:
            with _STACK_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    job = thread.submit(self._llguidance.LLMatcher, self.tokenizer, source, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            return job.result()


class Constraint:
    """Tracks one answer's progress through its grammar.

    may_think: whether the answer's first token may open a thought.
    thought_source: a grammar for what may end the answer while its thought is still open, such as a tool call.

    can_look_ahead: whether `masks` may be given drafts. llguidance cannot take back the tokens of some Lark grammars.
    failure: what kept the last call of `masks` from making one of them, or None.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        source: str,
        stop_ids: Collection[int],
        thought: Thought,
        *,
        may_think: bool,
        thought_source: str | None,
    ) -> None:
        self._vocabulary, self._source, self._thought = vocabulary, source, thought
        self._matcher, self._consumed = vocabulary.matcher(source), list[int]()
        self._ending = _ThoughtEnding(vocabulary, thought_source) if thought_source else None
        self._stop_ids = [each for each in stop_ids if each < vocabulary.end_id]
        self._words = np.empty(ceil_div(vocabulary.end_id + 1, 32), INT32)  # This holds the latest mask.
        self._bits = self._words.data.cast("B")
        self._openers = vocabulary.openers(thought.start) if may_think and not thought.is_open else []
        self.failure: BaseException | None = None

        self._ask(self._compute_mask)
        _check(self._matcher, "cannot be used")
        first_id = np.unpackbits(self._words.view(UINT8), bitorder="little").argmax()
        probe = self._matcher.deep_copy()
        self.can_look_ahead: bool = probe.consume_token(int(first_id)) and probe.rollback(1)

    @property
    def is_complete(self) -> bool:
        return not self._thought.is_open and self._matcher.is_stopped() and not self._matcher.is_error()

    def may_stop(self) -> bool:
        """Returns whether a stop id would end the answer here. If not, a stop id is a token like any other."""
        return self._fill()

    def advance(self, token_id: int) -> None:
        if token_id in self._openers:
            self._thought.is_open = True
        self._openers = []  # Only the first token may open a thought.
        token_ids = [token_id]
        if self._thought.is_open:
            rest = self._thought.advance(self._vocabulary.tokens[token_id])
            if self._thought.is_open:
                if self._ending:
                    self._ending.advance(token_id)
                return
            token_ids = self._vocabulary.tokenizer.greedy_tokenize(rest.decode(errors="replace"))
        self._ask(lambda: self._matcher.consume_tokens(token_ids))
        self._consumed += token_ids
        _check(self._matcher)

    def masks(self, drafts: list[int]) -> NDArray:
        """Returns the mask for the next token, and that for the token after each draft.

        It raises nothing, since a draft that is rejected must not fail the answer. Where there can be no token, or
        `failure` says that a mask could not be made, the mask allows nothing.
        """
        self.failure = None
        masks = np.zeros((1 + len(drafts), ceil_div(self._vocabulary.end_id, 32)), INT32)
        try:
            with self._looking_ahead() if drafts else contextlib.nullcontext():
                for mask, draft in itertools.zip_longest(masks, drafts):
                    if self.is_complete:
                        break
                    may_stop = self._fill()
                    mask[:] = self._words[: len(mask)]
                    if draft is None or not self._allows(draft) or (may_stop and draft in self._stop_ids):
                        break
                    self.advance(draft)
        except BaseException as error:  # A panic in a library that is written in Rust is not an Exception.
            self.failure = error
        return masks

    @contextlib.contextmanager
    def _looking_ahead(self) -> Iterator[None]:
        """Undoes every `advance` at its end. It rolls the matcher back, since a copy takes longer as the text grows."""
        before, count = (self._thought, self._ending, self._openers), len(self._consumed)
        self._thought, self._ending = copy.copy(self._thought), self._ending and self._ending.fork()
        try:
            yield
        finally:
            self._thought, self._ending, self._openers = before
            self._matcher.rollback(len(self._consumed) - count)
            del self._consumed[count:]

    def _fill(self) -> bool:
        """Puts the next token's mask in `_words`, and returns whether a stop id would end the answer."""
        if self._thought.is_open:
            # Every id is allowed, but for special stop ids, since stopping would leave no answer.
            self._words[:] = -1
            may_stop = self._ending is not None and self._ending.has_matched
            self._allow(self._vocabulary.special_ids.intersection(self._stop_ids), may_stop)
            return may_stop
        self._ask(self._compute_mask)
        _check(self._matcher)
        if may_stop := self._allows(self._vocabulary.end_id):
            self._allow([self._vocabulary.end_id], False)
            self._allow(self._stop_ids, True)
        self._allow(self._openers, True)
        return may_stop

    def _compute_mask(self) -> None:
        self._matcher.unsafe_compute_mask_ptr(self._words.ctypes.data, self._words.nbytes)

    def _ask(self, use_matcher: Callable[[], object]) -> None:
        use_matcher()
        if self._matcher.is_error():
            # All answers that use a grammar share its lexer. Computing masks adds states to the lexer until it reaches
            # its limit and fails, so compile the grammar afresh and replay this answer's tokens.
            self._vocabulary.forget_grammars()
            self._matcher = self._vocabulary.matcher(self._source)
            self._matcher.consume_tokens(self._consumed)
            use_matcher()

    def _allows(self, token_id: int) -> bool:
        return bool(self._bits[token_id // 8] >> token_id % 8 & 1)

    def _allow(self, ids: Collection[int], is_allowed: bool) -> None:
        for at, bit in (divmod(each, 8) for each in ids):
            if is_allowed:
                self._bits[at] |= 1 << bit
            else:
                self._bits[at] &= ~(1 << bit)


class _ThoughtEnding:
    """Watches a thought for text that follows a grammar. It masks nothing, since the thought may only mention it."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        self._matcher, self._has_started = vocabulary.matcher(source), False
        _check(self._matcher, "cannot be used")

    @property
    def has_matched(self) -> bool:
        """Whether the thought now ends with a complete match of the grammar."""
        return self._has_started and self._matcher.is_accepting()

    def fork(self) -> "_ThoughtEnding":
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def advance(self, token_id: int) -> None:
        if self._has_started and (self._matcher.is_stopped() or not self._matcher.try_consume_tokens([token_id])):
            self._matcher.reset()
            self._has_started = False
        if not self._has_started:
            self._has_started = bool(self._matcher.try_consume_tokens([token_id]))


def _check(matcher: Any, failure: str = "could not be followed") -> None:
    if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
        reason = " ".join(matcher.get_error().partition("<backtrace>")[0].split()) or "no token can come next"
        raise SchemaError(f"the JSON schema or grammar {failure}: {reason:.300}")
