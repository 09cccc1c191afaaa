"""The host store: copies, in the host's memory, of what has been evicted from a GPU's prefix cache.

Copying a page back takes a small part of the time that prefilling it would. A copy stays here after it has been
restored, so evicting that page again costs nothing.

The memory is pinned, so it cannot be swapped out. The store therefore holds at most half as much as the host and the
process's cgroups still have free. It checks that whenever it is about to grow, and shrinks if they have less.

Pinning a page can take half as long as prefilling it did, so the store can pin pages before it needs them.
"""

import collections
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from ..._core import host_memory
from .layout import CacheLayout
from .pool import Page, PagePool


class HostDevice(Protocol):
    """A device that can copy its pages to the host's memory and back."""

    layout: CacheLayout
    out_of_memory: type[Exception]
    max_host_bytes: int  # This is 0 for a device whose memory is the host's own.

    def new_host_page(self) -> Any:
        """Allocates a page in the host's memory, or raises `out_of_memory`."""

    def copy_page(self, target: Any, source: Any) -> None:
        """Copies a page of either memory, after the steps and copies that have been started and before later ones."""

    def wait_until_idle(self) -> None: ...


@dataclass
class Entry:
    """Cached pages, on the device or in the host store. `prefix.py` says what the flags mean."""

    pages: list[Page]
    is_cheap: bool = False
    is_superseded: bool = False


class HostStore:
    """Keeps evicted entries in the host's memory. It is also the `PageDevice` that its own pool allocates from."""

    def __init__(self, device: HostDevice) -> None:
        self._device, self.out_of_memory = device, device.out_of_memory
        self.max_pages = device.max_host_bytes // device.layout.page_bytes
        self._is_refused = False  # This is set when an allocation has failed, until the next `trim`.
        self.pool = PagePool(weakref.proxy(self))  # A cycle would keep the memory until the next garbage collection.
        # The first entry is the next to be dropped: a superseded one, or else the least recently used.
        self.entries = collections.OrderedDict[Hashable, Entry]()

    def put(self, key: Hashable, entry: Entry) -> None:
        """Copies an entry of the device here, in place of others if need be. It may decline to."""
        if key not in self.entries and len(entry.pages) <= self.max_pages:
            self._shrink()
            try:
                self._add(key, entry)
            except self.out_of_memory:  # Some systems limit pinned memory to less than is free.
                self._is_refused = True
                self._add(key, entry)
        self.refresh(key)

    def pin_ahead(self, wanted: int) -> bool:
        """Pins one more page if fewer than `wanted` are free and the store may grow, and returns whether it did."""
        if len(self.pool.free) >= wanted or not self.room():
            return False
        try:
            self.pool.free.append(Page(self.new_page()))
        except self.out_of_memory:
            self._is_refused = True
        return not self._is_refused

    def borrow(self, key: Hashable) -> list[Page]:
        """Returns an entry's pages, which stay valid until the caller releases them to `pool`."""
        self.refresh(key)
        for page in self.entries[key].pages:
            self.pool.retain(page)
        return self.entries[key].pages

    def refresh(self, key: Hashable) -> None:
        if key in self.entries:
            self.entries.move_to_end(key, last=not self.entries[key].is_superseded)

    def trim(self) -> None:
        self._is_refused = False
        self._shrink()

    def room(self) -> int:
        return 0 if self._is_refused else max(self._room(), 0)

    def new_page(self) -> Any:
        return self._device.new_host_page()

    def wait_until_idle(self) -> None:
        self._device.wait_until_idle()

    @property
    def _pages(self) -> int:
        return self.pool.referenced + len(self.pool.free)

    def _add(self, key: Hashable, entry: Entry) -> None:
        while self.pool.shortage(len(entry.pages)):
            first = next(iter(self.entries.values()), None)
            if first is None or (entry.is_superseded and not first.is_superseded):
                return
            self._drop_first()
        copies = self.pool.copies_of(entry.pages, self._device.copy_page, self.pool.allocate)
        self.entries[key] = Entry(copies, is_superseded=entry.is_superseded)

    def _drop_first(self) -> None:
        self.pool.release(*self.entries.popitem(last=False)[1].pages)

    def _shrink(self) -> None:
        """Gives memory back if the host has become short of it."""
        excess = -self._room() if self._pages else 0
        if excess > 0:
            while len(self.pool.free) < excess and self.entries:
                self._drop_first()
            self.pool.trim(max(len(self.pool.free) - excess, 0))

    def _room(self) -> int:
        """Returns by how many pages the store may grow, or minus the number that it must give up."""
        try:
            free = host_memory.available_bytes() // self._device.layout.page_bytes
        except OSError:  # A busy server may have no file descriptor to spare for a moment.
            return 0
        # To hold half as much as is left free is to hold a third of the two together.
        return min(self.max_pages, (free + self._pages) // 3) - self._pages
