"""Sparse attention's index in numpy."""

from collections.abc import Mapping

import numpy as np

from ..._core.formats import FLOAT32, INT32, NDArray
from ..._core.sizes import ceil_div
from .._cache.layout import CacheLayout
from .._program import Attention, Index
from .._runner import Segment
from .._weights import Weight
from .norms import rms_norm
from .recent import with_recent


def choose_groups(
    op: Index, weights: Mapping[Weight, NDArray], qk: NDArray, kept: NDArray, layout: CacheLayout, segment: Segment
) -> NDArray:
    """Caches the keys of the groups that a segment completes, and returns the groups that its tokens choose."""
    size, positions = op.group_positions, np.arange(segment.start, segment.stop)
    heads = qk[:, op.start :].reshape(len(qk), -1, op.head_size)  # The queries come first, and the key last.
    origin = 1 if op.hides_first else 0  # The first group starts at this position.
    counts = (positions + 1 - origin) // size  # Each token has this many whole groups to choose from.

    def prepared(x: NDArray, norm: Weight, positions: NDArray) -> NDArray:
        return op.rope.rotate(rms_norm(x, op.epsilon) * weights[norm], op.rope.factors(positions))

    shape, offset = (ceil_div(layout.page_tokens, size), op.head_size), layout.places[op.cache].offset
    pages = [np.ndarray(shape, FLOAT32, page.data, offset) for page in layout.pages_of(op.cache, segment.pages)]
    lasts = origin + size * np.arange(counts[-1]) + size - 1  # These are the groups' last positions.
    keys = [pages[last // layout.page_tokens][last % layout.page_tokens // size] for last in lasts]
    raw = with_recent(kept, heads[:, -1], segment.start, size - 1)
    for group in np.flatnonzero(lasts >= segment.start):
        mean = raw[lasts[group] - segment.start :][:size].mean(axis=0, keepdims=True)
        keys[group][:] = prepared(mean, op.key_norm, lasts[group] + 1 - size)[0]

    if op.only_caches or counts[-1] <= op.out.width:
        return np.zeros(op.out.width, INT32)
    queries = prepared(heads[:, :-1].swapaxes(0, 1), op.query_norm, positions)
    scores = np.maximum(queries @ np.array(keys).T, 0).sum(axis=0)
    scores[np.arange(len(keys)) >= counts[:, None]] = -1
    return np.argsort(-scores, kind="stable")[:, : op.out.width]


def seen_positions(op: Attention, chosen: NDArray, positions: NDArray) -> NDArray:
    """Returns, for the token at each of these positions, whether each position up to the last is in a group it sees."""
    origin = 1 if op.hides_first else 0
    groups = (np.arange(positions[-1] + 1) - origin) // op.group_positions
    counts = (positions[:, None] + 1 - origin) // op.group_positions
    is_chosen = np.zeros((len(positions), max(groups[-1], 0) + 1), bool)
    np.put_along_axis(is_chosen, chosen, True, axis=1)
    return is_chosen[:, groups] | (groups >= counts) | (counts <= chosen.shape[1])
