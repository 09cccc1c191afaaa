"""Chooses a token on the CPU, as ptx/decoder/sample.cu does, and from the same random numbers."""

from typing import NamedTuple

import numpy as np

from .._core.formats import NDArray
from ._options import Options


class Choice(NamedTuple):
    id: int  # -1 if the logits are not numbers
    logprob: float


def choose(logits: NDArray, options: Options, position: int) -> Choice:
    logits = logits.astype(np.float64)
    if not np.isfinite(logits.max()):
        return Choice(-1, np.nan)
    logits -= logits.max()
    token = int(logits.argmax() if options.temperature == 0 else _draw(logits / options.temperature, options, position))
    return Choice(token, float(logits[token] - np.log(np.exp(logits).sum())))


def _draw(logits: NDArray, options: Options, position: int) -> np.intp:
    """Each token waits an exponential time, at a rate of its odds, and the first to arrive is drawn."""
    ranked = np.sort(logits)[::-1]
    kept = ranked[ranked >= ranked[options.top_k - 1]]
    if options.top_p < 1:
        totals = np.exp(kept).cumsum()
        kept = kept[: np.searchsorted(totals, options.top_p * totals[-1]) + 1]
    stream = _scramble(_scramble(np.array([options.seed], np.uint64)) + position)
    bits = _scramble(stream + np.arange(1, len(logits) + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15)
    waits = -np.log1p(-np.minimum((bits | 1) * 2.0**-64, 1 - 2.0**-24))
    return np.where(logits >= kept[-1], logits - np.log(waits), -np.inf).argmax()


def _scramble(bits: NDArray) -> NDArray:
    """The last step of SplitMix64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
