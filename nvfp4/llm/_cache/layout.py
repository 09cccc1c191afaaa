"""Where each layer's cache lies in a sequence's pages.

All pages have the same size, so that one pool serves every kind of cache. A sequence holds two sorts of page:

    position pages   The sequence is cut into spans of `page_tokens` positions. The layers are packed into groups, and
                     each group has one page for each span that it needs. Its layers lie one after another in that page.
    state pages      A fixed number of pages. Each layer's recurrent state lies in the first that has room for it.

A group's layers all have the same retention. Most models have only one group.
"""

import bisect
import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..._core.sizes import ceil_div
from .spec import CacheSpec, EveryPosition, PerPosition, RecurrentState, Retention

_T = TypeVar("_T")
_MOST_PAGES_IN_A_SPAN = 16  # Pages are made large enough for a span of all layers to fill about this many at most.


class Place(NamedTuple):
    page: int  # This counts within one span's pages, so it is the layer's group, or else within the state pages.
    offset: int  # This counts bytes within that page.


class CacheLayout:
    """`sizes` has the bytes that a device needs for each layer: for one span of positions, or for its whole state.

    `round_size` rounds the size of a page up to what an allocation really takes.
    """

    def __init__(
        self, sizes: Mapping[CacheSpec, int], page_tokens: int, round_size: Callable[[int], int] = int
    ) -> None:
        self.page_tokens = page_tokens
        by_retention = collections.defaultdict[Retention, dict[CacheSpec, int]](dict)
        for spec, nbytes in sizes.items():
            if isinstance(spec, PerPosition):
                by_retention[spec.retention][spec] = nbytes
        # The layers that keep every position take most pages, so a page is made to fit them with nothing wasted.
        totals = {retention: sum(layers.values()) for retention, layers in by_retention.items()}
        fitted = totals.get(EveryPosition(), max(totals.values(), default=1))
        self.page_bytes = round_size(max(fitted, sum(totals.values()) // _MOST_PAGES_IN_A_SPAN, *sizes.values()))

        self.places: dict[CacheSpec, Place] = {}
        self.groups: list[Retention] = []
        for retention, layers in by_retention.items():
            offset = self.page_bytes
            for spec, nbytes in layers.items():
                if offset + nbytes > self.page_bytes:
                    self.groups.append(retention)
                    offset = 0
                self.places[spec] = Place(len(self.groups) - 1, offset)
                offset += nbytes
        self.groups = self.groups or [EveryPosition()]  # The kernels expect a page table even if no layer uses it.

        filled: list[int] = []  # This has the bytes in use in each state page.
        for spec, nbytes in sizes.items():
            if isinstance(spec, RecurrentState):
                page = next((at for at, used in enumerate(filled) if used + nbytes <= self.page_bytes), len(filled))
                if page == len(filled):
                    filled.append(0)
                self.places[spec] = Place(page, filled[page])
                filled[page] += nbytes
        self.state_pages = len(filled)

    def pages_of(self, spec: PerPosition, pages: Sequence[_T]) -> Sequence[_T]:
        """Picks one layer's pages out of a sequence's position pages, which go span by span, and then by group."""
        return pages[self.places[spec].page :: len(self.groups)]

    def needed_spans(self, position: int, end: int) -> list[range]:
        """Returns, for each group, the spans that need pages while a sequence is at `position`, going on to `end`."""
        size, needed = self.page_tokens, []
        for retention in self.groups:
            # A group that will release pages on the way gets only those of the next step. Others get all at once, so
            # that a prompt does not start unless it is likely to fit.
            stop = min(end, position + size) if retention.first_needed(end) > 0 else end
            needed.append(range(retention.first_needed(position) // size, ceil_div(stop, size)))
        return needed

    def most_pages(self, tokens: int) -> int:
        """Returns the most pages that a sequence of up to this many tokens holds at any time, with its state."""
        spans = ceil_div(tokens, self.page_tokens)
        # The worst case is a step that starts in the last span but one, and crosses into the last.
        position = max(spans - 2, 0) * self.page_tokens
        passed = sum(each.first_needed(position) // self.page_tokens for each in self.groups)
        return len(self.groups) * spans - passed + self.state_pages

    def most_tokens(self, pages: int) -> int:
        """Returns the length of the longest sequence that fits in this many pages, in whole spans and up to 2³⁰."""
        lengths = range(self.page_tokens, 2**30 + 1, self.page_tokens)
        return self.page_tokens * bisect.bisect_right(lengths, pages, key=self.most_pages)
