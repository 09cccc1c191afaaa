"""Gives each sequence its pages: from the prefix cache where they have been prefilled before, or else from the pool.

A page of the device is in one of three conditions:

    held     A running sequence uses it. Only preempting that sequence would free it.
    kept     Only the prefix cache has it, in an evictable entry. One budget bounds these, snapshots included.
    free     It waits in the pool.

An allocation takes a free page, or else new memory from the device. Only when there is neither does it evict an entry.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from ..._core.sizes import ceil_div
from .host import Entry, HostDevice, HostStore
from .pool import Page, PageDevice, PagePool
from .prefix import STATE, Key, PrefixCache, span_hashes
from .resume import Ends, ResumePoints

_TOKENS_PINNED_AHEAD = 32768  # The host store is kept ready for all that a new prompt of this length would evict.


class CacheDevice(PageDevice, HostDevice, Protocol):
    """All that the cache needs of a CPU or a GPU."""


@dataclass(eq=False)
class SequenceCache:
    """One sequence's part of the cache.

    pages: its page table. The slot at `span * groups + group` has that group's page for that span of positions, or
        None if the group does not need one.
    state: the pages of its recurrent state.
    position: how many of its tokens have been through the model, and so are in those pages.
    capacity: how far `position` may go before it needs more pages.
    hashes: the hash of each whole span of its tokens, as they were when it was last waiting.
    """

    pages: list[Page | None] = field(default_factory=list)
    state: list[Page] = field(default_factory=list)
    position: int = 0
    capacity: int = 0
    hashes: list[bytes] = field(default_factory=list)

    def held_pages(self) -> list[Page]:
        return [page for page in (*self.state, *self.pages) if page]


class CacheManager:
    """`budget` is the most pages that may be kept.

    In these methods, `reused` is the number of cached spans that a sequence with no pages is to start from.
    """

    def __init__(self, device: CacheDevice, budget: int) -> None:
        self._device, self._layout, self.budget = device, device.layout, budget
        self._page_tokens, self._groups = self._layout.page_tokens, len(self._layout.groups)
        self.pool, self.host = PagePool(device), HostStore(device)
        self.prefixes, self.points = PrefixCache(self.pool, self.host), ResumePoints(self._layout)

    @property
    def kept(self) -> int:
        return self.prefixes.evictable_pages

    @property
    def held(self) -> int:
        return self.pool.referenced - self.kept

    # Finding out what a sequence needs

    def hash_spans(self, sequence: SequenceCache, ids: list[int]) -> None:
        if len(sequence.hashes) < len(ids) // self._page_tokens:
            sequence.hashes = list(span_hashes(ids, self._page_tokens))

    def cached_spans(self, hashes: list[bytes]) -> int:
        """Returns the last resume point within these spans that is cached whole, on the device or the host, or 0."""
        longest, full_groups = len(hashes), self.points.full_groups
        for span, each in enumerate(hashes):
            if not all(Key(each, group) in self.prefixes for group in full_groups):
                longest = span
                break
        for point in range(longest, 0, -1):
            # Looking at the last span first rules out most points at once.
            may_be_whole = all(Key(hashes[point - 1], part) in self.prefixes for part in self.points.parts)
            if may_be_whole and all(key in self.prefixes for key in self.points.keys(hashes, point)):
                return point
        return 0

    def has_pages_for(self, sequence: SequenceCache, end: int) -> bool:
        return end <= sequence.capacity and len(sequence.state) == self._layout.state_pages

    def shortage(self, sequence: SequenceCache, end: int, reused: int) -> int:
        """Returns how many pages other sequences would have to give up, for this one to start and reach `end`."""
        on_device = self._reused_on_device(sequence, reused)
        needed = self._needed_slots(sequence.position + reused * self._page_tokens, end)
        new = sum(1 for slot in needed if slot not in on_device and not _page_at(sequence, slot))
        new += self._layout.state_pages - len(sequence.state)
        # Any kept page can be evicted to make room, except those that are to be reused.
        reclaimable = self.kept - sum(1 for key in on_device.values() if key in self.prefixes.evictable)
        return self.pool.shortage(new - reclaimable)

    def held_by_others(self, sequence: SequenceCache, reused: int) -> int:
        """Returns how many pages this sequence would gain if all the others were preempted."""
        shared = sum(
            1 for key in self._reused_on_device(sequence, reused).values() if key not in self.prefixes.evictable
        )
        return self.held - len(sequence.held_pages()) - shared

    def most_tokens(self) -> int:
        """Returns the length of the longest sequence that would fit if it were alone."""
        return self._layout.most_tokens(self._device_pages())

    # Changing a sequence's pages

    def start(self, sequence: SequenceCache, reused: int) -> None:
        """Gives a sequence that has no pages those of a cached prefix. If that fails, it still has none."""
        slots, snapshot = self._reused_keys(sequence, reused), Key(sequence.hashes[reused - 1], STATE)
        keys = [key for _, key in slots] + ([snapshot] if self._layout.state_pages else [])
        entries = self.prefixes.entries
        for key in filter(self.prefixes.is_superseded, keys):
            self.points.note_branch(snapshot.span_hash)  # A second prompt is going on from where a first one did.
            self.prefixes.set_superseded(key, False)
        # Everything is taken hold of before anything is allocated, since an allocation may evict.
        on_host = {key: self.host.borrow(key) for key in keys if key not in entries}
        sequence.pages = [None] * (reused * self._groups)
        try:
            for slot, key in slots:
                if key not in on_host:
                    sequence.pages[slot] = self.prefixes.acquire(key)
            # The snapshot itself becomes the sequence's state, so that starting from it needs no free memory. A copy
            # is stored back below.
            if snapshot in entries:
                sequence.state = self.prefixes.remove(snapshot)
            for slot, key in slots:
                if key in on_host:
                    sequence.pages[slot] = self.prefixes.insert_page(key, *self._copy(on_host[key]))
            if snapshot in on_host:
                sequence.state = self._copy(on_host[snapshot])
            sequence.position = reused * self._page_tokens
            self._store_snapshot(sequence, reused, is_cheap=False)
        except BaseException:
            self.release(sequence)
            raise
        finally:
            for pages in on_host.values():
                self.host.pool.release(*pages)

    def reserve(self, sequence: SequenceCache, end: int) -> None:
        """Gives a sequence its state, and the pages that it needs on its way to position `end`.

        If the device runs out of memory meanwhile, the sequence keeps what it has got, and a later call goes on.
        """
        sequence.pages += [None] * (ceil_div(end, self._page_tokens) * self._groups - len(sequence.pages))
        for slot in self._needed_slots(sequence.position, end):
            sequence.pages[slot] = sequence.pages[slot] or self._allocate()
        while len(sequence.state) < self._layout.state_pages:
            sequence.state.append(self._allocate())
        needed = self._layout.needed_spans(sequence.position, end)
        sequence.capacity = self._page_tokens * min(spans.stop for spans in needed)

    def reserve_spans(self, sequence: SequenceCache, most: int, ends: Ends) -> int:
        """Returns how many whole spans a sequence may prefill in its next step, and reserves them.

        That is one, and then more up to `most`. The step ends at any point that needs a snapshot of the state. A
        window's further pages preempt nobody.
        """
        start, spans = sequence.position // self._page_tokens, 1
        while spans < most and not (
            sequence.state and self.points.will_be_worth_keeping(sequence.hashes, start + spans, ends)
        ):
            slots = range((start + spans) * self._groups, (start + spans + 1) * self._groups)
            missing = [slot for slot in slots if sequence.pages[slot] is None]
            if self.pool.shortage(len(missing) - self.kept):
                break
            try:
                for slot in missing:
                    sequence.pages[slot] = self._allocate()
            except self._device.out_of_memory:  # Another program may have just taken the memory.
                break
            spans += 1
        return spans

    def store_spans(self, sequence: SequenceCache, spans: int, ends: Ends) -> None:
        """Offers later prompts the whole spans that have just been prefilled."""
        reached = sequence.position // self._page_tokens
        for point in range(reached - spans + 1, reached + 1):
            self._store_span(sequence, point, ends)

    def _store_span(self, sequence: SequenceCache, point: int, ends: Ends) -> None:
        hashes, position = sequence.hashes, point * self._page_tokens
        self.points.note_prefilled(hashes, point)
        has_passed_its_state = bool(sequence.state) and position < sequence.position
        is_resume_point = self.points.is_worth_keeping(hashes, point, ends) and not has_passed_its_state
        for group, spans in enumerate(self._layout.needed_spans(position, position)):
            if group in self.points.full_groups:
                self._store_pages(sequence, group, range(point - 1, point))
            elif is_resume_point:
                self._store_pages(sequence, group, spans)
        if self.points.parts and self.points.is_near_an_end(point, ends):
            for key in self.points.superseded_keys(hashes, point, ends):
                self.prefixes.set_superseded(key, True)
        if is_resume_point:
            for key in self.points.keys(hashes, point):
                self.prefixes.set_superseded(key, False)
            is_cheap = point < self._layout.state_pages and not self.points.is_branch(hashes[point - 1])
            self._store_snapshot(sequence, point, is_cheap=is_cheap)

    def release_passed_pages(self, sequence: SequenceCache) -> None:
        """Releases the pages that their layers will not attend to again, such as those that have left a window."""
        for group, spans in enumerate(self._layout.needed_spans(sequence.position, sequence.position)):
            for slot in reversed(range(group, spans.start * self._groups, self._groups)):
                if (page := sequence.pages[slot]) is None:
                    break
                sequence.pages[slot] = None
                self.prefixes.release(page)
        self._keep_to_the_budget()

    def release(self, sequence: SequenceCache) -> None:
        """Takes all of a sequence's pages away. If it is to go on, it starts again from what is then cached."""
        for page in sequence.held_pages():
            self.prefixes.release(page)
        # In this order a prompt's end is evicted before its start, which more prompts share.
        for span_hash in reversed(sequence.hashes[: sequence.position // self._page_tokens]):
            for part in STATE, *range(self._groups):
                self.prefixes.refresh(Key(span_hash, part))
        sequence.pages, sequence.state, sequence.position, sequence.capacity = [], [], 0, 0
        self._keep_to_the_budget()

    def pin_ahead(self) -> bool:
        """Pins a page of the host store if evictions may soon need it, and returns whether it did.

        Many pages are evicted at once when a long prompt starts or ends, and every answer would wait for their pinning.
        """
        used = self.pool.referenced
        room = min(self.budget, self._device_pages()) - used
        return self.host.pin_ahead(min(self._layout.most_pages(_TOKENS_PINNED_AHEAD) - room, used))

    def trim(self) -> None:
        """Gives free pages back to the device, except those that one short answer needs."""
        self._device.wait_until_idle()  # An idle model can then be dropped without a wait.
        self.pool.trim(self._groups + self._layout.state_pages)
        self.host.trim()

    def _device_pages(self) -> int:
        return self.pool.referenced + len(self.pool.free) + self._device.room()

    def _needed_slots(self, position: int, end: int) -> list[int]:
        by_group = enumerate(self._layout.needed_spans(position, end))
        return [span * self._groups + group for group, spans in by_group for span in spans]

    def _reused_keys(self, sequence: SequenceCache, reused: int) -> list[tuple[int, Key]]:
        """Returns the slots of the page table that a cached prefix fills, each with the key of its page."""
        slots = self._needed_slots(reused * self._page_tokens, reused * self._page_tokens)
        return [(slot, Key(sequence.hashes[slot // self._groups], slot % self._groups)) for slot in slots]

    def _reused_on_device(self, sequence: SequenceCache, reused: int) -> dict[int, Key]:
        """Returns the keys of a cached prefix's pages that need not come back from the host store, by their slots."""
        return {slot: key for slot, key in self._reused_keys(sequence, reused) if key in self.prefixes.entries}

    def _allocate(self) -> Page:
        if self.kept and self.pool.shortage(1):
            self.prefixes.evict()
        return self.pool.allocate()

    def _copy(self, pages: list[Page]) -> list[Page]:
        """Returns new pages on the device, with copies of these."""
        return self.pool.copies_of(pages, self._device.copy_page, self._allocate)

    def _keep_to_the_budget(self) -> None:
        while self.kept > self.budget:
            self.prefixes.evict()

    def _store_pages(self, sequence: SequenceCache, group: int, spans: range) -> None:
        for span in spans:
            page = sequence.pages[slot := span * self._groups + group]
            assert page is not None
            sequence.pages[slot] = self.prefixes.insert_page(Key(sequence.hashes[span], group), page)

    def _store_snapshot(self, sequence: SequenceCache, point: int, *, is_cheap: bool) -> None:
        """Stores a copy of any recurrent state: on the device if there is room, or else in the host store."""
        key, state = Key(sequence.hashes[point - 1], STATE), sequence.state
        if not state or key in self.prefixes:
            return
        if len(state) > self.budget or self.pool.shortage(len(state) - self.kept):
            self.host.put(key, Entry(state))
        else:
            # Another program may have just taken the memory, and no answer fails for want of a snapshot.
            with suppress(self._device.out_of_memory):
                self.prefixes.insert_snapshot(key, self._copy(state), is_cheap=is_cheap)
            self._keep_to_the_budget()


def _page_at(sequence: SequenceCache, slot: int) -> Page | None:
    return sequence.pages[slot] if slot < len(sequence.pages) else None
