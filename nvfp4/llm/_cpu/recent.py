"""A state that holds the rows of a sequence's last few tokens by position, so that wrong drafts need no undoing."""

import numpy as np

from ..._core.formats import NDArray


def with_recent(kept: NDArray, rows: NDArray, start: int, earlier: int) -> NDArray:
    """Returns `rows`, which start at position `start`, after those of the `earlier` positions, and keeps the last few.

    Positions before 0 have zeros.
    """
    before = np.arange(start - earlier, start)
    window = np.concatenate([np.where(before[:, None] >= 0, kept[before % len(kept)], 0), rows])
    kept[np.arange(start, start + len(rows))[-len(kept) :] % len(kept)] = rows[-len(kept) :]
    return window
