"""The prefix cache: what earlier prompts have left for later ones that begin with the same tokens.

A prompt is cut into spans of a page's length. A span's hash covers its own tokens and all those before it. The kernels
give a whole span the same bits whatever else is in its step, so its pages depend on those tokens alone. An answer that
reuses them therefore gets the same bits as one that prefills them itself.

An entry is one group's page for one span, or else a snapshot: a copy of the recurrent state at the end of a span. The
prefix cache holds one reference to each page of an entry. An entry that no sequence uses is evictable.

Entries are evicted in the order of their last use, and go to the host store. Two kinds jump that queue:

    cheap        A snapshot that is larger than the whole prefix before it, and that no second prompt has wanted yet.
    superseded   Part of the end of a prompt that a longer one has gone on from, as a chat's next turn does. It is also
                 the first to leave the host store.
"""

import array
import collections
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from .host import Entry, HostStore
from .pool import Page, PagePool

STATE = -1


class Key(NamedTuple):
    span_hash: bytes
    part: int  # This is a group of layers, as in `layout.py`, or STATE for a snapshot.


def span_hashes(ids: list[int], page_tokens: int) -> Iterator[bytes]:
    """Yields the hash of each whole span of these ids."""
    digest = hashlib.sha256()
    for end in range(page_tokens, len(ids) + 1, page_tokens):
        digest.update(array.array("i", ids[end - page_tokens : end]))
        yield digest.digest()


class PrefixCache:
    def __init__(self, pool: PagePool, host: HostStore) -> None:
        self._pool, self._host = pool, host
        self.entries: dict[Key, Entry] = {}  # These are on the device.
        self._keys: dict[Page, Key] = {}  # This leaves out snapshots, whose pages no sequence shares.
        self.evictable = collections.OrderedDict[Key, None]()  # The first is the next to be evicted.
        self.evictable_pages = 0

    def __contains__(self, key: Key) -> bool:
        """Whether the device or the host store has this entry."""
        return key in self.entries or key in self._host.entries

    def acquire(self, key: Key) -> Page:
        """Returns a group's page that is on the device, with a new reference for the caller."""
        self._unqueue(key)
        (page,) = self.entries[key].pages
        self._pool.retain(page)
        return page

    def release(self, page: Page) -> None:
        """Releases a caller's reference to any page, whether or not it is an entry's."""
        self._pool.release(page)
        if page in self._keys and page.references == 1:
            self._queue(self._keys[page])

    def insert_page(self, key: Key, page: Page) -> Page:
        """Stores the caller's page, and returns the one that the caller holds from now on.

        If the key has a page already, that one has the same bits. The caller then gets it in exchange for its own.
        """
        if key not in self.entries:
            self._pool.retain(page)
            self.entries[key], self._keys[page] = Entry([page]), key
            return page
        stored = self.acquire(key)
        self.release(page)
        return stored

    def insert_snapshot(self, key: Key, pages: list[Page], *, is_cheap: bool) -> None:
        """Stores a new snapshot, and takes over the caller's references to its pages."""
        self.entries[key] = Entry(pages, is_cheap)
        self._queue(key)

    def remove(self, key: Key) -> list[Page]:
        """Takes an evictable entry off the device's books, and hands its references to the caller."""
        self._unqueue(key)
        pages = self.entries.pop(key).pages
        self._keys.pop(pages[0], None)
        return pages

    def refresh(self, key: Key) -> None:
        """Counts an entry as just used, wherever it is."""
        self._host.refresh(key)
        if key in self.evictable:
            self._queue(key)

    def is_superseded(self, key: Key) -> bool:
        return any(each.is_superseded for each in self._copies(key))

    def set_superseded(self, key: Key, is_superseded: bool) -> None:
        for each in self._copies(key):
            each.is_superseded = is_superseded
        self.refresh(key)

    def evict(self) -> None:
        key = next(iter(self.evictable))
        entry = self.entries[key]
        self.remove(key)
        try:
            self._host.put(key, entry)
        finally:
            self._pool.release(*entry.pages)

    def _copies(self, key: Key) -> list[Entry]:
        return [each for each in (self.entries.get(key), self._host.entries.get(key)) if each]

    def _queue(self, key: Key) -> None:
        entry = self.entries[key]
        if key not in self.evictable:
            self.evictable[key] = None
            self.evictable_pages += len(entry.pages)
        self.evictable.move_to_end(key, last=not (entry.is_cheap or entry.is_superseded))

    def _unqueue(self, key: Key) -> None:
        if key in self.evictable:
            del self.evictable[key]
            self.evictable_pages -= len(self.entries[key].pages)
