"""Encodes text with the tokenizers package, and keeps text that only spells a control token from becoming one."""

import functools
import json
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._core.extras import import_extra
from .tokenizer_files import Json, read_tokenizer_files

_TURN_MARKER = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].+[|\N{FULLWIDTH VERTICAL LINE}]>")


class Tokenizer:
    def __init__(self, folder: Path, model_config: Json) -> None:
        self._folder = folder
        import_extra("tokenizers", "text")
        try:
            spec, self.named_tokens, self._splits_special_tokens = read_tokenizer_files(folder, model_config)
        except (TypeError, KeyError, AttributeError) as error:  # A part of tokenizer.json is missing or malformed.
            raise self._unreadable(repr(error)) from None
        self._spec = json.dumps(spec)  # The string takes a tenth of the memory of the parsed objects.
        self._backend = self._compile(self._spec)
        self._added: dict[str, int] = {each["content"]: each["id"] for each in spec["added_tokens"]}
        self._special = frozenset(each["content"] for each in spec["added_tokens"] if each["special"])
        self._aliased_copies: dict[frozenset[str], _AliasedTokenizer] = {}
        self.special_ids = frozenset(self._added[each] for each in self._special)
        self.eos_id = self._added.get(self.named_tokens.get("eos_token", ""))
        decoder = json.dumps(spec.get("decoder"))
        self.is_byte_level, self.has_byte_fallback = '"ByteLevel"' in decoder, '"ByteFallback"' in decoder

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids)

    def spelling(self, token_id: int) -> str | None:
        """Returns a token as the vocabulary spells it, or None for an id that the model has and the tokenizer lacks."""
        return self._backend.id_to_token(token_id)

    def count(self, text: str) -> int:
        return len(self._ids(self._backend, text))

    def control_tokens(self, template: str) -> frozenset[str]:
        """Returns the special tokens, and the template's turn markers that are not flagged as special (DeepSeek's)."""
        return self._special | {each for each in self._added if _TURN_MARKER.fullmatch(each) and each in template}

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, with any BOS and EOS that the tokenizer adds. A leading BOS is not doubled."""
        is_split = self._splits_special_tokens
        ids = self._aliased(self._special).encode([text]) if is_split else self._ids(self._backend, text)
        start, end = self._prefix_and_suffix
        return ids + end if ids[: len(start)] == start else start + ids + end

    @property
    def start_ids(self) -> list[int]:
        """Returns the ids that the tokenizer puts before every text: a BOS, or none."""
        return self._prefix_and_suffix[0]

    def starts_with_bos(self, ids: list[int]) -> bool:
        return bool(ids) and ids[0] in (*self.start_ids[:1], self._added.get(self.named_tokens.get("bos_token", "")))

    def encode_chat(self, pieces: list[str], control_tokens: frozenset[str]) -> list[int]:
        """Returns the ids of a chat whose `pieces` alternate between text and control tokens, starting with text."""
        text = "".join(pieces)
        if self._splits_special_tokens:
            return self._aliased(self._special).encode([text])
        ids, control_ids = self._ids(self._backend, text), {self._added[each] for each in control_tokens}
        # The normaliser can turn text into a control token that it does not spell, so the ids are checked as well.
        found = Counter(each for each in ids if each in control_ids)
        is_spelled = any(each in piece for each in control_tokens if each in text for piece in pieces[::2])
        if is_spelled or found - Counter(self._added[each] for each in pieces[1::2]):
            return self._aliased(control_tokens).encode(pieces)
        return ids

    @functools.cached_property
    def word_ids(self) -> list[int]:
        """Returns the ids of an arbitrary word. A token that is decoded after them keeps its leading space."""
        return self._ids(self._backend, "a")

    @functools.cached_property
    def _prefix_and_suffix(self) -> tuple[list[int], list[int]]:
        """Returns the ids that the post-processor puts before a text, and those that it puts after."""
        bare, whole = (self._ids(self._backend, "a", add_special_tokens=adds) for adds in (False, True))
        start = whole.index(bare[0]) if bare else len(whole)
        return whole[:start], whole[start + len(bare) :]

    def _aliased(self, control_tokens: frozenset[str]) -> "_AliasedTokenizer":
        """Returns a tokenizer that treats these control tokens' spellings as text. It is a full copy, so it is lazy."""
        if control_tokens not in self._aliased_copies:
            self._aliased_copies[control_tokens] = _AliasedTokenizer(self, control_tokens)
        return self._aliased_copies[control_tokens]

    def _compile(self, spec: str) -> Any:
        tokenizers = import_extra("tokenizers", "text")
        try:
            backend = tokenizers.Tokenizer.from_str(spec)
            # `compile` exists from tokenizers 1.0 on.
            return backend.compile() if hasattr(backend, "compile") else backend
        except Exception as error:  # Before version 1, tokenizers raises a bare Exception.
            raise self._unreadable(str(error)) from None

    def _ids(self, backend: Any, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            # Before version 1, only encode_batch releases the GIL. Holding it for a long prompt would stall every
            # answer.
            return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        except Exception as error:
            raise ValueError(f"the tokenizer cannot encode the prompt: {error}") from None

    def _unreadable(self, reason: str) -> ValueError:
        return ValueError(f"the tokenizer.json or vocab.json of {self._folder} cannot be read: {reason}")


class _AliasedTokenizer:
    """A copy of a tokenizer whose control tokens have secret names, so that their usual spellings are only text.

    Encoding the pieces one by one would not work: whether SentencePiece adds a leading space, or a token strips a space
    from its neighbour, depends on the whole text.
    """

    def __init__(self, tokenizer: Tokenizer, control_tokens: frozenset[str]) -> None:
        self._tokenizer, secret = tokenizer, secrets.token_hex(16)
        self._aliases = {each: f"<{secret}{at}>" for at, each in enumerate(control_tokens)}
        spec = json.loads(tokenizer._spec)
        for each in spec["added_tokens"]:
            if each["content"] in control_tokens:
                each |= {"content": self._aliases[each["content"]], "single_word": False, "normalized": False}
        # A control token that is also in the model's own vocabulary could be produced by merging characters, so it is
        # renamed there too. A single character or a plain word is left, since ordinary text needs it.
        _rename(spec["model"], {it: alias for it, alias in self._aliases.items() if len(it) > 1 and not it.isalnum()})
        self._backend = tokenizer._compile(json.dumps(spec))
        self._real_ids = {
            self._backend.token_to_id(self._aliases.get(each, each)): at for each, at in tokenizer._added.items()
        }

    def encode(self, pieces: list[str]) -> list[int]:
        text = "".join(self._aliases[piece] if at % 2 else piece for at, piece in enumerate(pieces))
        ids = self._tokenizer._ids(self._backend, text)
        return [self._real_ids.get(each, each) for each in ids]


def _rename(model: Json, names: dict[str, str]) -> None:
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): at for piece, at in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if names.keys().isdisjoint((*pair, "".join(pair)))]
