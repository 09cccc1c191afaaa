"""Where each layer's cache lies in a sequence's pages.

All pages have the same size, so that one pool serves every kind of cache. A sequence holds two sorts of page:

    position pages   The sequence is cut into spans of `page_tokens` positions. Layers with the same retention form a
                     group, and each group has one page for each span. Its layers lie one after another in that page.
    state pages      A fixed number of pages, cut into equal slots, with one layer's recurrent state in each slot.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..._core.sizes import ceil_div
from .spec import CacheSpec, EveryPosition, PerPosition, RecurrentState, Retention

_T = TypeVar("_T")
_SNAPSHOT_BYTES = 5 << 28  # This holds six snapshots of Qwen3.6-27B.


class Place(NamedTuple):
    page: int  # the layer's group if it has position pages, or else the number of its state page
    offset: int  # in bytes, within that page


class CacheLayout:
    """`sizes` has the bytes that a device needs for each layer: for one span of positions, or for its whole state.

    `round_size` rounds the size of a page up to what an allocation really takes.
    """

    def __init__(self, sizes: Mapping[CacheSpec, int], round_size: Callable[[int], int] = int) -> None:
        self.places: dict[CacheSpec, Place] = {}
        # The first group always keeps every position, since the prefix cache finds a prefix by that group's pages.
        group_bytes: dict[Retention, int] = {EveryPosition(): 0}
        for spec, nbytes in sizes.items():
            if isinstance(spec, PerPosition):
                offset = group_bytes.setdefault(spec.retention, 0)
                self.places[spec] = Place(list(group_bytes).index(spec.retention), offset)
                group_bytes[spec.retention] += nbytes
        self.groups = list(group_bytes)

        states = [spec for spec in sizes if isinstance(spec, RecurrentState)]
        slot_bytes = max((sizes[spec] for spec in states), default=1)
        self.page_bytes = round_size(max(slot_bytes, *group_bytes.values()))
        slots_per_page = self.page_bytes // slot_bytes
        for number, state in enumerate(states):
            page, slot = divmod(number, slots_per_page)
            self.places[state] = Place(page, slot * slot_bytes)
        self.state_pages = ceil_div(len(states), slots_per_page)
        self.max_snapshots = max(2, _SNAPSHOT_BYTES // (max(self.state_pages, 1) * self.page_bytes))

    def pages_of(self, spec: PerPosition, pages: Sequence[_T]) -> Sequence[_T]:
        """Picks one layer's pages out of a sequence's position pages, which go span by span, and then by group."""
        return pages[self.places[spec].page :: len(self.groups)]
