"""Computes the frequencies of RoPE, which rotates each pair of a head's values by an angle that grows with position."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from .._core.formats import NDArray
from ._settings import Settings

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_TYPICAL_CONTEXT = 2048
_KINDS = "default", "linear", "llama3", "yarn"


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: NDArray  # Each pair has one, in cycles per position, in float64.
    gain: float = 1.0  # This multiplies both queries and keys.

    def rotate(self, heads: NDArray, factors: NDArray) -> NDArray:
        """Multiplies each pair by a complex factor and by the gain.

        Column i is paired with column i + head size / 2.
        """
        first, second = np.split(heads, 2, axis=-1)
        pairs = (first + 1j * second) * (self.gain * factors)
        return np.concatenate([pairs.real, pairs.imag], axis=-1, dtype=np.float32)

    def factors(self, positions: NDArray) -> NDArray:
        return np.exp(2j * np.pi * np.outer(positions, self.frequencies))


def no_rope(head_size: int) -> Rope:
    return Rope(np.zeros(head_size // 2))


def steady_part(bias: NDArray, rope: Rope) -> NDArray:
    """Returns the mean of the keys' bias after RoPE, over a typical context. Only slow pairs keep much of it."""
    cycles = _TYPICAL_CONTEXT * rope.frequencies
    return rope.rotate(bias.reshape(-1, 2 * len(cycles)), np.exp(1j * np.pi * cycles) * np.sinc(cycles)).ravel()


def over_a_whole_head(rope: Rope, head_size: int) -> tuple[Rope, NDArray, NDArray]:
    """Turns RoPE on a head's first columns into RoPE on the whole head, in which the other pairs have frequency 0.

    Also returns the order into which the columns of queries and keys must be permuted, which leaves the attention
    scores unchanged, and the gain by which each permuted column must be multiplied.
    """
    pairs = len(rope.frequencies)
    if 2 * pairs == head_size:
        return rope, np.arange(head_size), np.ones(head_size)
    rotated, still = np.split(np.arange(head_size), [2 * pairs])
    order = np.hstack([rotated.reshape(2, -1), still.reshape(2, -1)]).ravel()
    return Rope(np.pad(rope.frequencies, (0, len(still) // 2))), order, np.where(order < 2 * pairs, rope.gain, 1)


def read_rope(config: Settings, head_size: int, limit: int, extras: Collection[str]) -> Rope:
    """Reads RoPE's settings, for a model whose context holds `limit` positions.

    transformers 4 has `rope_scaling` beside `rope_theta`, and transformers 5 has all of it in `rope_parameters`.

    extras: which of "mrope_section", "partial_rotary_factor" and the kind "proportional" the family has. For text,
        M-RoPE's axes are all equal.
    """
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = Settings(config.get(key, {}), f"{key} of {config.source}")
    kind_key = "rope_type" if "rope_type" in rope else "type"
    kind = str(rope.get(kind_key, "default"))
    kind = "default" if kind == "mrope" and "mrope_section" in extras else kind
    if kind == "proportional" and kind in extras:
        return _proportional(rope, head_size)
    if kind not in _KINDS:
        raise rope.refusal(kind_key, f"; it runs {', '.join(_KINDS)}")
    # These belong to other architectures: positions with several axes, and a RoPE for each type of layer.
    # Any other key that the kind does not use is ignored, as transformers ignores it.
    for name, value in rope.items():
        if (name == "mrope_section" and name not in extras) or isinstance(value, dict):
            raise rope.refusal(name)
    for holder in rope, config:
        if holder.get(_PARTIAL, 1) != 1 and _PARTIAL not in extras:
            raise holder.refusal(_PARTIAL)
    holder = rope if _PARTIAL in rope else config
    fraction = holder.positive(_PARTIAL, 1)
    if fraction > 1 or (turned := int(head_size * fraction)) % 2 or not turned:
        raise holder.invalid(_PARTIAL, "a fraction that gives an even number of a head's columns", fraction)

    base = rope.positive("rope_theta", config.get("rope_theta", 10000))
    frequencies = base ** -(np.arange(0, turned, 2) / turned) / math.tau
    if kind == "default":
        return Rope(frequencies)
    if kind == "linear":
        return Rope(frequencies / rope.positive("factor"))
    original = config.positive(_ORIGINAL, rope.get(_ORIGINAL, limit))
    if kind == "llama3":
        factor, low, high = map(rope.positive, ("factor", "low_freq_factor", "high_freq_factor"))
        return Rope(_slowed(frequencies, factor, 1 - _ramp(original * frequencies, low, high)))

    if base == 1:
        raise rope.invalid("rope_theta", "other than 1 for YaRN", base)

    def pair_that_circles(times: float) -> float:
        return turned / 2 * math.log(original / (times * math.tau), base)

    low, high = pair_that_circles(rope.positive("beta_fast", 32)), pair_that_circles(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    factor = rope.positive("factor", limit / original)
    fractions = _ramp(np.arange(len(frequencies)), max(low, 0), min(high, turned - 1))
    return Rope(_slowed(frequencies, factor, fractions), _yarn_gain(rope, factor))


def _proportional(rope: Settings, head_size: int) -> Rope:
    """Returns the frequencies of a whole head, of which only the first few are left to turn their pairs."""
    if (fraction := rope.positive(_PARTIAL, 1)) > 1:
        raise rope.invalid(_PARTIAL, "at most 1", fraction)
    pairs = np.arange(head_size // 2)
    frequencies = rope.positive("rope_theta") ** -(2 * pairs / head_size) / math.tau / rope.positive("factor", 1)
    return Rope(np.where(pairs < fraction * head_size // 2, frequencies, 0))


def _ramp(values: NDArray, low: float, high: float) -> NDArray:
    return ((values - low) / (high - low or 1e-9)).clip(0, 1)


def _slowed(frequencies: NDArray, factor: float, fractions: NDArray) -> NDArray:
    return frequencies * (1 - fractions + fractions / factor)


def _yarn_gain(rope: Settings, factor: float) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if "attention_factor" not in rope and rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope.positive("mscale")) / gain(rope.positive("mscale_all_dim"))
    return rope.positive("attention_factor", gain(1))
