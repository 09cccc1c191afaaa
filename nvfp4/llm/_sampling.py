"""Chooses a token on the CPU, as ptx/decoder/sample.cu does, and from the same random numbers."""

from typing import NamedTuple

import numpy as np

from .._core.formats import NDArray
from ._options import Options

NOT_SEEN, IN_PROMPT, IN_ANSWER = range(3)
# These take the place of a token id when the logits, or a draft's logits, are not finite.
NOT_NUMBERS, DRAFT_NOT_NUMBERS = -1, -2


class Choice(NamedTuple):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


def penalties(options: Options, ids: list[int], prompt_tokens: int, vocabulary: int) -> tuple[NDArray, NDArray]:
    """Returns two arrays by token id: the offset to add to its logit, and NOT_SEEN, IN_PROMPT or IN_ANSWER."""
    counts = np.bincount(np.array(ids[prompt_tokens:], np.intp), minlength=vocabulary)
    offsets = -options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
    for token, bias in options.logit_bias:
        offsets[token] += bias
    seen = np.full(vocabulary, NOT_SEEN)
    seen[ids[:prompt_tokens]], seen[counts > 0] = IN_PROMPT, IN_ANSWER
    return offsets, seen


def score(logits: NDArray, token: int, top_logprobs: int = 0) -> Choice:
    if not np.isfinite(logits.max()):
        return Choice(NOT_NUMBERS, np.nan)
    return _with_logprobs(token, log_softmax(logits), top_logprobs)


def choose(
    logits: NDArray, options: Options, ids: list[int], prompt_tokens: int, mask: NDArray | None = None
) -> Choice:
    """Samples the token that follows `ids`. `mask` has a bit set for each id that is allowed."""
    if not np.isfinite(logits.max()):
        return Choice(NOT_NUMBERS, np.nan)
    logprobs, logits = log_softmax(logits), logits.astype(np.float64)
    if options.has_penalties:
        offsets, seen = penalties(options, ids, prompt_tokens, len(logits))
        factors = np.where(logits < 0, options.repetition_penalty, 1 / options.repetition_penalty)
        logits = logits * np.where(seen == NOT_SEEN, 1, factors) + offsets
    if mask is not None:
        logits[np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little") == 0] = -np.inf
        if not np.isfinite(logits.max()):
            return Choice(NOT_NUMBERS, np.nan)
    logits -= logits.max()
    token = logits.argmax() if options.temperature == 0 else _draw(logits / options.temperature, options, len(ids) - 1)
    return _with_logprobs(int(token), logprobs, options.top_logprobs)


def _with_logprobs(token: int, logprobs: NDArray, top_count: int) -> Choice:
    best = []
    if top_count:
        candidates = np.flatnonzero(logprobs >= np.partition(logprobs, -top_count)[-top_count])
        best = candidates[np.argsort(-logprobs[candidates], kind="stable")[:top_count]].tolist()
    return Choice(token, float(logprobs[token]), tuple(zip(best, logprobs[best].tolist(), strict=True)))


def log_softmax(logits: NDArray) -> NDArray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def _draw(logits: NDArray, options: Options, position: int) -> np.intp:
    """Draws a token by an exponential race, after top-k, top-p and min-p.

    Each token waits an exponentially distributed time, at a rate equal to its probability, and the first to arrive
    wins.
    """
    ranked = np.sort(logits)[::-1]
    kept = ranked[ranked >= ranked[options.top_k - 1]]
    if options.top_p < 1:
        totals = np.exp(kept).cumsum()
        kept = kept[: np.searchsorted(totals, options.top_p * totals[-1]) + 1]
    least = max(kept[-1], np.log(options.min_p) if options.min_p else -np.inf)
    stream = _scramble(_scramble(np.array([options.seed], np.uint64)) + position)
    bits = _scramble(stream + np.arange(1, len(logits) + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15)
    waits = -np.log1p(-np.minimum((bits | 1) * 2.0**-64, 1 - 2.0**-24))
    return np.where(logits >= least, logits - np.log(waits), -np.inf).argmax()


def _scramble(bits: NDArray) -> NDArray:
    """Applies the finaliser of SplitMix64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
