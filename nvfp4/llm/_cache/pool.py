"""Hands out pages of memory, and counts the references to each. It does not know what they hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


class PageDevice(Protocol):
    """The memory of a CPU or a GPU, in pages of one size."""

    out_of_memory: type[Exception]

    def room(self) -> int:
        """Returns how many more pages there is memory for. Another program may take it before they are allocated."""

    def new_page(self) -> Any:
        """Allocates a page, or raises `out_of_memory`. The memory goes back to the device when it is dropped."""

    def wait_until_idle(self) -> None:
        """Waits until no copy or step still reads or writes any page."""


@dataclass(eq=False)
class Page:
    memory: Any
    references: int = 0


class PagePool:
    """A page whose last reference is released becomes free: the pool keeps its memory for the next allocation."""

    def __init__(self, device: PageDevice) -> None:
        self._device = device
        self.free: list[Page] = []
        self.referenced = 0  # This many pages have at least one reference.

    def shortage(self, count: int) -> int:
        """Returns how many of `count` pages could not be allocated now."""
        # Asking a GPU for its free memory takes time, so the free pages are counted first.
        lacking = count - len(self.free)
        return max(lacking - self._device.room(), 0) if lacking > 0 else 0

    def allocate(self) -> Page:
        """Returns a page with one reference. What it holds is undefined."""
        page = self.free.pop() if self.free else Page(self._device.new_page())
        page.references = 1
        self.referenced += 1
        return page

    def copies_of(
        self, pages: list[Page], copy_page: Callable[[Any, Any], None], allocate: Callable[[], Page]
    ) -> list[Page]:
        """Returns new pages with copies of these, or releases them if one fails. `allocate` takes from this pool."""
        copies = list[Page]()
        try:
            for page in pages:
                copies.append(allocate())
                copy_page(copies[-1].memory, page.memory)
        except BaseException:
            self.release(*copies)
            raise
        return copies

    def retain(self, page: Page) -> None:
        page.references += 1

    def release(self, *pages: Page) -> None:
        for page in pages:
            page.references -= 1
            if page.references == 0:
                self.referenced -= 1
                self.free.append(page)

    def trim(self, most_free: int) -> None:
        """Gives the memory of free pages back to the device, until only `most_free` remain."""
        if len(self.free) > most_free:
            self._device.wait_until_idle()
            del self.free[most_free:]
