"""The options of one generation: the caller's, and else those of generation_config.json."""

import itertools
import math
import numbers
import secrets
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ._settings import Settings

_FILE, _EOS = "generation_config.json", "eos_token_id"
_USED = {"do_sample", "temperature", "top_k", "top_p", _EOS, "max_new_tokens"}
_BOOKKEEPING = ("_", "transformers_version", "bos_token_id", "pad_token_id", "use_cache", "output_", "return_dict")
# Settings with which transformers would choose other tokens, and the value of each that changes nothing.
_REFUSED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "dola_layers"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "constraints", "stop_strings"), None),
}
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_WARNED_OF = {"repetition_penalty": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
_NEUTRAL = _REFUSED | _REFUSED_IN_SAMPLING | _WARNED_OF


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None
    temperature: float = 0  # which is greedy
    top_k: int = 0  # which is no limit
    top_p: float = 1
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()


class Defaults(NamedTuple):
    options: dict[str, Any]  # by the names of `generate`'s arguments
    model_stop_ids: frozenset[int] = frozenset()  # of config.json, even where generation_config.json has its own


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
        "top_k": settings.get("top_k"),
        "top_p": settings.get("top_p"),
        "stop_ids": stop_ids,
    }
    return Defaults(options, model_settings.indices(_EOS))


def resolve(given: dict[str, Any], defaults: dict[str, Any], vocabulary: int) -> Options:
    chosen = {name: value for source in (defaults, given) for name, value in source.items() if value is not None}

    def number(name: str, default: Any, kind: type, most: float = math.inf) -> Any:
        value = chosen.get(name, default)
        if name in chosen and not (_is_a(value, kind) and 0 <= value <= most and value <= sys.float_info.max):
            rule = (
                f"{'an integer' if kind is numbers.Integral else 'a number'} from 0{f' to {most}' * (most < math.inf)}"
            )
            raise ValueError(f"{name}{f' in {_FILE}' * (given.get(name) is None)} must be {rule}, got {value!r:.100}")
        return value

    stop_ids = chosen.get("stop_ids", ())
    stop_ids = [stop_ids] if _is_a(stop_ids, numbers.Integral) else stop_ids
    temperature, top_k = float(number("temperature", 0, numbers.Real)), int(number("top_k", 0, numbers.Integral))
    return Options(
        max_tokens=number("max_tokens", None, numbers.Integral),
        temperature=temperature and min(max(temperature, 1e-20), 1e20),  # so that float32 holds its reciprocal
        top_k=top_k if top_k < vocabulary else 0,
        top_p=float(number("top_p", 1, numbers.Real, most=1)),
        seed=int(number("seed", secrets.randbits(64), numbers.Integral, most=2**64 - 1)),
        stop_ids=frozenset(stop_ids if given.get("stop_ids") is None else token_ids("stop_ids", stop_ids, vocabulary)),
    )


def token_ids(name: str, given: Any, vocabulary: int, most: int = sys.maxsize) -> list[int]:
    """Takes only the first `most`, since an iterable need not end."""
    ids = given[:most] if getattr(given, "ndim", 0) else given
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, str | bytes | dict) or not hasattr(ids, "__iter__"):
        raise TypeError(f"{name} must be a sequence of token ids, got {type(given).__name__}")
    checked = []
    for at, each in enumerate(itertools.islice(ids, most)):
        if not (_is_a(each, numbers.Integral) and 0 <= each < vocabulary):
            raise ValueError(f"{name} must have ids in the vocabulary of {vocabulary}, got {each!r:.60} at index {at}")
        checked.append(int(each))
    return checked


def _is_a(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
