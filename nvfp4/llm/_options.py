"""Validates the options of one generation. Those that the caller leaves out come from generation_config.json."""

import itertools
import math
import numbers
import secrets
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ._settings import Settings

_FILE, _EOS = "generation_config.json", "eos_token_id"
MAX_TOP_LOGPROBS, _MAX_STOP_STRINGS, _LONGEST_STOP_STRING = 20, 256, 1024
_MOST_IDS = 2**23  # This limits a sequence of ids that nothing else bounds.
# These options have the same names in generation_config.json as in `generate`.
_SAME_NAMES = "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
_USED = {*_SAME_NAMES, "do_sample", "temperature", _EOS, "max_new_tokens", "stop_strings"}
_BOOKKEEPING = ("_", "transformers_version", "bos_token_id", "pad_token_id", "use_cache", "output_", "return_dict")
# transformers would choose other tokens with these settings, so each is refused unless it has this neutral value.
_REFUSED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "dola_layers"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "constraints"), None),
}
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_NEUTRAL = _REFUSED | _REFUSED_IN_SAMPLING


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None
    temperature: float = 0  # 0 is greedy.
    top_k: int = 0  # 0 is no limit.
    top_p: float = 1
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop: tuple[str, ...] = ()
    top_logprobs: int = 0

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)


class Defaults(NamedTuple):
    options: dict[str, Any]  # The keys are the names of `generate`'s arguments.
    # These are config.json's stop ids, even where generation_config.json has its own.
    model_stop_ids: frozenset[int] = frozenset()


def read_defaults(folder: Path, config: dict[str, Any], vocabulary: int) -> Defaults:
    settings = Settings.read(folder, _FILE)
    changed = {key for key, value in settings.items() if value not in (_NEUTRAL.get(key), [], {})}
    is_sampling = settings.flag("do_sample")
    if refused := sorted(changed & (_REFUSED | _REFUSED_IN_SAMPLING if is_sampling else _REFUSED).keys()):
        raise settings.refusal(refused[0], "; remove it from that file to generate without it")
    model_settings = Settings(config, "config.json")
    source = settings if _EOS in settings else model_settings
    stop_ids = source.indices(_EOS)
    if stop_ids and min(stop_ids) >= vocabulary:
        raise source.invalid(_EOS, f"in the vocabulary of {vocabulary:,}", source[_EOS])
    if ignored := sorted(key for key in changed - _USED if not key.startswith(_BOOKKEEPING)):
        warnings.warn(f"these settings of {_FILE} are ignored: {', '.join(ignored)}", stacklevel=3)
    options = {
        "max_tokens": settings.get("max_new_tokens"),
        "temperature": settings.get("temperature", 1) if is_sampling else 0,
        **{name: settings.get(name) for name in _SAME_NAMES},
        "stop": settings.get("stop_strings"),
        "stop_ids": stop_ids,
    }
    return Defaults(options, model_settings.indices(_EOS))


def resolve(given: dict[str, Any], defaults: dict[str, Any], vocabulary: int) -> Options:
    chosen = {name: value for source in (defaults, given) for name, value in source.items() if value is not None}
    # For other options None means the file's value, but the file has none for this one.
    if given.get("top_logprobs", 0) is None:
        raise ValueError(f"top_logprobs must be an integer from 0 to {MAX_TOP_LOGPROBS}, got None")

    def refusal(name: str, rule: str) -> ValueError:
        source = f" in {_FILE}" if given.get(name) is None else ""
        return ValueError(f"{name}{source} must be {rule}, got {chosen[name]!r:.100}")

    def number(name: str, default: Any, kind: type, most: float = math.inf, least: float = 0) -> Any:
        value = chosen.get(name, default)
        # Comparing in a numpy scalar's own type could overflow the bounds.
        value = value.item() if isinstance(value, np.number) else value
        if name in chosen and not (is_a(value, kind) and least <= value <= min(most, sys.float_info.max)):
            noun = "an integer" if kind is numbers.Integral else "a number"
            bounds = f"from {least} to {most}" if most < math.inf else f"from {least}"
            raise refusal(name, f"{noun} {bounds}")
        return value

    def stop_strings() -> tuple[str, ...]:
        stop = chosen.get("stop", ())
        stop = [stop] if isinstance(stop, str) else stop
        are_strings = isinstance(stop, list | tuple | set | frozenset) and all(isinstance(each, str) for each in stop)
        if not (
            are_strings and len(stop) <= _MAX_STOP_STRINGS and all(0 < len(s) <= _LONGEST_STOP_STRING for s in stop)
        ):
            raise refusal(
                "stop", f"a string of 1 to {_LONGEST_STOP_STRING:,} characters, or up to {_MAX_STOP_STRINGS} of them"
            )
        return tuple(stop)

    def logit_bias() -> tuple[tuple[int, float], ...]:
        biases = chosen.get("logit_bias", {})
        if not (isinstance(biases, Mapping) and all(is_a(b, numbers.Real) and abs(b) <= 100 for b in biases.values())):
            raise refusal("logit_bias", "a mapping from ids to numbers from -100 to 100")
        # JSON keys are strings, so OpenAI's API gives the ids as strings.
        keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in biases]
        ids = all_token_ids("logit_bias", keys, vocabulary)
        if len(set(ids)) < len(ids):
            raise refusal("logit_bias", "a mapping that has each id once")
        return tuple(zip(ids, map(float, biases.values()), strict=True))

    def stop_ids() -> frozenset[int]:
        if (ids := given.get("stop_ids")) is None:
            return frozenset(defaults.get("stop_ids", ()))
        try:
            return frozenset(all_token_ids("stop_ids", [ids] if is_a(ids, numbers.Integral) else ids, vocabulary))
        except TypeError:
            raise refusal("stop_ids", "a token id, or a sequence of them") from None

    temperature, top_k = float(number("temperature", 0, numbers.Real)), int(number("top_k", 0, numbers.Integral))
    return Options(
        max_tokens=number("max_tokens", None, numbers.Integral),
        # The clamp keeps the temperature's reciprocal within the range of float32.
        temperature=min(max(temperature, 1e-20), 1e20) if temperature else temperature,
        top_k=top_k if top_k < vocabulary else 0,
        top_p=float(number("top_p", 1, numbers.Real, most=1)),
        seed=int(number("seed", secrets.randbits(64), numbers.Integral, most=2**64 - 1)),
        stop_ids=stop_ids(),
        min_p=float(number("min_p", 0, numbers.Real, most=1)),
        repetition_penalty=float(number("repetition_penalty", 1, numbers.Real, most=1e6, least=1e-6)),
        presence_penalty=float(number("presence_penalty", 0, numbers.Real, most=2, least=-2)),
        frequency_penalty=float(number("frequency_penalty", 0, numbers.Real, most=2, least=-2)),
        logit_bias=logit_bias(),
        stop=stop_strings(),
        top_logprobs=min(int(number("top_logprobs", 0, numbers.Integral, most=MAX_TOP_LOGPROBS)), vocabulary),
    )


def all_token_ids(name: str, given: Any, vocabulary: int) -> list[int]:
    if len(ids := token_ids(name, given, vocabulary, _MOST_IDS + 1)) > _MOST_IDS:
        raise ValueError(f"{name} has more than the limit of {_MOST_IDS:,} ids")
    return ids


def token_ids(name: str, given: Any, vocabulary: int, most: int) -> list[int]:
    """Validates and returns at most the first `most` ids of `given`, which may be an endless iterable."""
    ids = given[:most] if getattr(given, "ndim", 0) else given
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, str | bytes | dict) or not hasattr(ids, "__iter__"):
        raise TypeError(f"{name} must be a sequence of token ids, got {type(given).__name__}")
    checked = list(itertools.islice(ids, most))
    # This fast path takes a tenth of the time of the loop below.
    if set(map(type, checked)) == {int} and min(checked) >= 0 and max(checked) < vocabulary:
        return checked
    for at, each in enumerate(checked):
        if not (is_a(each, numbers.Integral) and 0 <= each < vocabulary):
            raise ValueError(f"{name} must have ids in the vocabulary of {vocabulary}, got {each!r:.60} at index {at}")
    return list(map(int, checked))


def is_a(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
