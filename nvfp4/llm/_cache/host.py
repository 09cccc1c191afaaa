"""The host store: copies, in the host's memory, of what has been evicted from a GPU's prefix cache.

Copying a page back takes a small part of the time that prefilling it would. A copy stays here after it has been
restored, so evicting that page again costs nothing.

The memory is pinned, so it cannot be swapped out. The store therefore holds at most half as much as the host and the
process's cgroups still have free. It checks that whenever it is about to grow, and shrinks if they have less.
"""

import collections
import weakref
from collections.abc import Hashable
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

    def wait_for_copies(self) -> None: ...


class HostStore:
    """It is also the `PageDevice` of its own pool."""

    def __init__(self, device: HostDevice) -> None:
        self._device, self.out_of_memory = device, device.out_of_memory
        self.max_pages = device.max_host_bytes // device.layout.page_bytes
        self.pool = PagePool(weakref.proxy(self))  # A cycle would keep the memory until the next garbage collection.
        self.entries = collections.OrderedDict[Hashable, list[Page]]()  # The least recently used comes first.

    def put(self, key: Hashable, pages: list[Page]) -> None:
        """Copies pages of the device here, in place of the least recently used if need be. It may decline to."""
        if key in self.entries:
            self.entries.move_to_end(key)
            return
        if len(pages) > self.max_pages:
            return
        self.shrink()
        while self.pool.shortage(len(pages)):
            if not self.entries:
                return
            self.discard(next(iter(self.entries)))
        copies = list[Page]()
        try:
            for page in pages:
                copies.append(self.pool.allocate())
                self._device.copy_page(copies[-1].memory, page.memory)
            self.entries[key], copies = copies, []
        except self.out_of_memory:  # Some systems limit pinned memory to less than is free.
            self.max_pages = self._pages
        finally:
            self.pool.release(*copies)

    def borrow(self, key: Hashable) -> list[Page]:
        """Returns an entry's pages, which stay valid until the caller releases them to `pool`."""
        self.entries.move_to_end(key)
        for page in self.entries[key]:
            self.pool.retain(page)
        return self.entries[key]

    def refresh(self, key: Hashable) -> None:
        if key in self.entries:
            self.entries.move_to_end(key)

    def discard(self, key: Hashable) -> None:
        self.pool.release(*self.entries.pop(key, []))

    def shrink(self) -> None:
        """Gives memory back if the host has become short of it."""
        excess = -self._room() if self._pages else 0
        if excess > 0:
            while len(self.pool.free) < excess and self.entries:
                self.discard(next(iter(self.entries)))
            self.pool.trim(max(len(self.pool.free) - excess, 0))

    def room(self) -> int:
        return max(self._room(), 0)

    def new_page(self) -> Any:
        return self._device.new_host_page()

    def wait_for_copies(self) -> None:
        self._device.wait_for_copies()

    @property
    def _pages(self) -> int:
        return self.pool.referenced + len(self.pool.free)

    def _room(self) -> int:
        """Returns by how many pages the store may grow, or minus the number that it must give up."""
        # To hold half as much as is left free is to hold a third of the two together.
        free = host_memory.available_bytes() // self._device.layout.page_bytes
        return min(self.max_pages, (free + self._pages) // 3) - self._pages
