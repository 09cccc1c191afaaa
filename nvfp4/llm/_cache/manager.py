"""Gives each sequence its pages: from the prefix cache where they have been prefilled before, or else from the pool.

A page is in one of three conditions:

    held     A running sequence uses it. Only preempting that sequence would free it.
    kept     Only the prefix cache has it, as an evictable page or as part of a snapshot.
    free     It waits in the pool.

An allocation takes a free page, then new memory from the device, and evicts a kept page only when there is neither.
Evictable pages then go before snapshots. Each of those two also has a limit of its own, past which some are evicted.
"""

import itertools
from dataclasses import dataclass, field
from typing import Protocol

from ..._core.sizes import ceil_div
from .layout import CacheLayout
from .pool import Page, PageDevice, PagePool
from .prefix import Key, PrefixCache, span_hashes

# In a chat's next turn, the template may write this many tokens at the end of the prompt differently.
_REWRITTEN_TOKENS = 32


class CacheDevice(PageDevice, Protocol):
    layout: CacheLayout
    page_tokens: int  # A span has this many positions.
    max_evictable_pages: int  # The prefix cache keeps no more than these, even if there is memory for more.


@dataclass(eq=False)
class SequenceCache:
    """One sequence's part of the cache.

    pages: its page table. The entry at `span * groups + group` has that group's page for that span of positions, or
        None if the group does not need one.
    state: the pages of its recurrent state.
    position: how many of its tokens have been through the model, and so are in those pages.
    capacity: how far `position` may go before it needs more pages.
    hashes: the hash of each whole span of its tokens.
    """

    pages: list[Page | None] = field(default_factory=list)
    state: list[Page] = field(default_factory=list)
    position: int = 0
    capacity: int = 0
    hashes: list[bytes] = field(default_factory=list)

    def held_pages(self) -> list[Page]:
        return [page for page in (*self.state, *self.pages) if page]


class CacheManager:
    """In these methods, `reused` is the number of cached spans that a sequence with no pages is to start from."""

    def __init__(self, device: CacheDevice) -> None:
        self._device, self._layout, self._groups = device, device.layout, device.layout.groups
        self.pool = PagePool(device)
        self.prefixes = PrefixCache(self.pool)

    @property
    def kept(self) -> int:
        return len(self.prefixes.evictable) + len(self.prefixes.snapshots) * self._layout.state_pages

    @property
    def held(self) -> int:
        return self.pool.referenced - self.kept

    # Finding out what a sequence needs

    def cached_spans(self, sequence: SequenceCache, ids: list[int], most: int) -> int:
        """Returns the length in spans, up to `most`, of the longest prefix of `ids` that a sequence can start from."""
        size, stored = self._device.page_tokens, self.prefixes.pages
        if len(sequence.hashes) < len(ids) // size:
            sequence.hashes = list(span_hashes(ids, size))
        # The first group needs all of its pages, so no prefix can be longer than the run of those.
        longest = len(list(itertools.takewhile(lambda each: Key(each, 0) in stored, sequence.hashes[:most])))
        for spans in range(longest, 0, -1):
            has_state = not self._layout.state_pages or sequence.hashes[spans - 1] in self.prefixes.snapshots
            if has_state and all(key in stored for key in self._reused_keys(sequence, spans).values()):
                return spans
        return 0

    def has_pages_for(self, sequence: SequenceCache, end: int) -> bool:
        return end <= sequence.capacity and len(sequence.state) == self._layout.state_pages

    def shortage(self, sequence: SequenceCache, end: int, reused: int) -> int:
        """Returns how many pages other sequences would have to give up, for `reserve` to succeed."""
        keys = self._reused_keys(sequence, reused)
        needed = self._needed_entries(sequence.position + reused * self._device.page_tokens, end)
        new = sum(1 for entry in needed if entry not in keys and not _page_at(sequence, entry))
        new += self._layout.state_pages - len(sequence.state)
        # Any kept page can be evicted to make room, except those that are to be reused.
        reclaimable = self.kept - sum(1 for key in keys.values() if self.prefixes.pages[key] in self.prefixes.evictable)
        return self.pool.shortage(new - reclaimable)

    def held_by_others(self, sequence: SequenceCache, reused: int) -> int:
        """Returns how many pages this sequence would gain if all the others were preempted."""
        pages = (self.prefixes.pages[key] for key in self._reused_keys(sequence, reused).values())
        shared = sum(1 for page in pages if page not in self.prefixes.evictable)
        return self.held - len(sequence.held_pages()) - shared

    # Changing a sequence's pages

    def reserve(self, sequence: SequenceCache, end: int, reused: int) -> None:
        """Gives a sequence its state, and the pages that it needs on its way to position `end`.

        If the device runs out of memory meanwhile, the sequence keeps what it has got, and a later call goes on.
        """
        size = self._device.page_tokens
        sequence.pages += [None] * (ceil_div(end, size) * len(self._groups) - len(sequence.pages))
        if reused:
            for entry, key in self._reused_keys(sequence, reused).items():
                sequence.pages[entry] = self.prefixes.acquire(key)
            sequence.position = reused * size
            # The snapshot itself becomes the sequence's state, so that starting from it needs no free memory.
            # A copy is stored back below, if there is memory for one.
            sequence.state = self.prefixes.snapshots.pop(sequence.hashes[reused - 1], [])
        for entry in self._needed_entries(sequence.position, end):
            sequence.pages[entry] = sequence.pages[entry] or self._allocate()
        while len(sequence.state) < self._layout.state_pages:
            sequence.state.append(self._allocate())
        sequence.capacity = size * min(spans.stop for spans in self._needed_spans(sequence.position, end))
        if reused:
            self._store_snapshot(sequence.hashes[reused - 1], sequence.state, is_likely_to_be_used=True)

    def store_span(self, sequence: SequenceCache, span: int, length: int) -> None:
        """Offers later prompts a whole span that has just been prefilled, of a sequence that has `length` tokens."""
        span_hash, *next_hash = sequence.hashes[span : span + 2]
        # A later prompt is likely to go on from near this one's end, as a chat's next turn does, or from where this
        # one diverges from an earlier one, such as the end of a system prompt.
        is_near_the_end = length - sequence.position <= self._device.page_tokens + _REWRITTEN_TOKENS
        stored = self.prefixes.pages
        diverges_here = Key(span_hash, 0) in stored and not any(Key(each, 0) in stored for each in next_hash)
        for group in range(len(self._groups)):
            entry = span * len(self._groups) + group
            page = sequence.pages[entry]
            assert page is not None
            sequence.pages[entry] = self.prefixes.insert(Key(span_hash, group), page)
        self._store_snapshot(span_hash, sequence.state, is_likely_to_be_used=is_near_the_end or diverges_here)

    def release_passed_pages(self, sequence: SequenceCache) -> None:
        """Releases the pages that their layers will not attend to again, such as those that have left a window."""
        for group, spans in enumerate(self._needed_spans(sequence.position, sequence.position)):
            for entry in range(group, spans.start * len(self._groups), len(self._groups)):
                if page := sequence.pages[entry]:
                    sequence.pages[entry] = None
                    self._release([page])

    def release(self, sequence: SequenceCache) -> None:
        """Takes all of a sequence's pages away. If it is to go on, it starts again from what is then cached."""
        pages = sequence.held_pages()
        sequence.pages, sequence.state, sequence.position, sequence.capacity = [], [], 0, 0
        self._release(pages[::-1])  # A prompt's end is then evicted before its start, which more prompts share.

    def trim(self) -> None:
        """Gives free pages back to the device, except those that one short answer needs."""
        self.pool.trim(len(self._groups) + self._layout.state_pages)

    def _needed_spans(self, position: int, end: int) -> list[range]:
        """Returns, for each group, the spans that need pages while a sequence is at `position`, going on to `end`."""
        size, needed = self._device.page_tokens, []
        for retention in self._groups:
            # A group that will release pages on the way gets only those of the next step. Others get all at once, so
            # that a prompt does not start unless it is likely to fit.
            stop = min(end, position + size) if retention.first_needed(end) > 0 else end
            needed.append(range(retention.first_needed(position) // size, ceil_div(stop, size)))
        return needed

    def _needed_entries(self, position: int, end: int) -> list[int]:
        """Returns the same as entries of the page table."""
        by_group = enumerate(self._needed_spans(position, end))
        return [span * len(self._groups) + group for group, spans in by_group for span in spans]

    def _reused_keys(self, sequence: SequenceCache, reused: int) -> dict[int, Key]:
        """Returns the keys of the cached pages that the sequence would start with, by their entries in its table."""
        position, groups = reused * self._device.page_tokens, len(self._groups)
        entries = self._needed_entries(position, position)
        return {entry: Key(sequence.hashes[entry // groups], entry % groups) for entry in entries}

    def _allocate(self) -> Page:
        if self.kept and self.pool.shortage(1):
            if self.prefixes.evictable:
                self.prefixes.evict_page()
            else:
                self.prefixes.evict_snapshot()
        return self.pool.allocate()

    def _release(self, pages: list[Page]) -> None:
        for page in pages:
            self.prefixes.release(page)
        while len(self.prefixes.evictable) > self._device.max_evictable_pages:
            self.prefixes.evict_page()

    def _store_snapshot(self, span_hash: bytes, state: list[Page], *, is_likely_to_be_used: bool) -> None:
        """Stores a copy of a state if there is memory. One that is likely to be used is evicted last, others first."""
        snapshots = self.prefixes.snapshots
        if span_hash in snapshots:
            if is_likely_to_be_used:
                snapshots.move_to_end(span_hash)
            return
        if not state or self.pool.shortage(len(state) - self.kept):
            return
        if len(snapshots) >= self._layout.max_snapshots:
            self.prefixes.evict_snapshot()
        copy = list[Page]()
        try:
            for source in state:
                copy.append(self._allocate())
                self._device.copy_page(copy[-1].memory, source.memory)
        except BaseException as error:
            self._release(copy)
            if isinstance(error, self._device.out_of_memory):  # Another program has just taken the memory.
                return
            raise
        snapshots[span_hash] = copy
        snapshots.move_to_end(span_hash, last=is_likely_to_be_used)


def _page_at(sequence: SequenceCache, entry: int) -> Page | None:
    return sequence.pages[entry] if entry < len(sequence.pages) else None
