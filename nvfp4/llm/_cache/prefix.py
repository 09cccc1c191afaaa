"""The prefix cache: what earlier prompts have left for later ones that begin with the same tokens.

A prompt is cut into spans of a page's length. A span's hash covers its own tokens and all those before it. Whole spans
are prefilled one to a step, with nothing else in that step, so the bits in their pages depend on those tokens alone.
An answer that reuses them therefore gets the same bits as one that prefills them itself.

The prefix cache holds one reference to each page that it stores. A span's page with no other reference is evictable.

A model with recurrent layers also needs their state at the end of a prefix. A copy of that state is a snapshot. It is
much larger than a page, so only a few spans have one.
"""

import array
import collections
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from .pool import Page, PagePool


class Key(NamedTuple):
    span_hash: bytes
    group: int  # Each group of layers has its own page for a span. See `layout.py`.


def span_hashes(ids: list[int], page_tokens: int) -> Iterator[bytes]:
    """Yields the hash of each whole span of these ids."""
    digest = hashlib.sha256()
    for end in range(page_tokens, len(ids) + 1, page_tokens):
        digest.update(array.array("i", ids[end - page_tokens : end]))
        yield digest.digest()


class PrefixCache:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.pages: dict[Key, Page] = {}
        self._keys: dict[Page, Key] = {}
        # Both of these are in the order of eviction: the first entry goes first.
        self.evictable = collections.OrderedDict[Page, None]()
        self.snapshots = collections.OrderedDict[bytes, list[Page]]()  # The key is the last span's hash.

    def acquire(self, key: Key) -> Page:
        """Returns a stored page, with a new reference for the caller."""
        page = self.pages[key]
        self._pool.retain(page)
        self.evictable.pop(page, None)
        return page

    def release(self, page: Page) -> None:
        """Releases a caller's reference to any page. A stored page that nobody else uses will be evicted last."""
        self._pool.release(page)
        if page in self._keys and page.references == 1:
            self.evictable[page] = None

    def insert(self, key: Key, page: Page) -> Page:
        """Stores the caller's page, and returns the one that the caller holds from now on.

        If the key has a page already, that one has the same bits. The caller then gets it in exchange for its own.
        """
        if key not in self.pages:
            self._pool.retain(page)
            self.pages[key], self._keys[page] = page, key
            return page
        stored = self.acquire(key)
        self.release(page)
        return stored

    def evict_page(self) -> None:
        """Evicts the page that has been evictable for longest, along with a snapshot that is useless without it."""
        page, _ = self.evictable.popitem(last=False)
        key = self._keys.pop(page)
        del self.pages[key]
        for each in page, *self.snapshots.pop(key.span_hash, []):
            self._pool.release(each)

    def evict_snapshot(self) -> None:
        for page in self.snapshots.popitem(last=False)[1]:
            self._pool.release(page)
