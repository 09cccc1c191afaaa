"""The pages of the KV cache: who holds them, and which can serve another prompt.

A prompt is read in chunks that always fall at the same positions, and a chunk is a page. A page that prefill wrote
whole, in a step of its own, is named by all tokens up to its end. Its bits depend on nothing else, so neither do those
of an answer that reuses it.
"""

import array
import collections
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ._runner import Runner


@dataclass(eq=False)
class Page:
    memory: Any
    holders: int = 0
    name: bytes | None = None


def page_names(ids: list[int], page_tokens: int) -> Iterator[bytes]:
    """Of each whole page."""
    digest = hashlib.sha256()
    for end in range(page_tokens, len(ids) + 1, page_tokens):
        digest.update(array.array("i", ids[end - page_tokens : end]))
        yield digest.digest()


class PagePool:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._named: dict[bytes, Page] = {}
        self._idle = collections.OrderedDict[Page, None]()  # named but not held, the least recently used first
        self._blank: list[Page] = []
        self.held = 0

    def cached(self, names: list[bytes]) -> list[Page]:
        """The longest start of these pages that is there."""
        return [self._named[name] for name in itertools.takewhile(self._named.__contains__, names)]

    def shortage(self, count: int, reused: list[Page]) -> int:
        """How many pages would have to be released, for `count` new ones beside those that are `reused`."""
        lacking = count - len(self._blank) - len(self._idle) + sum(not page.holders for page in reused)
        return max(0, lacking - self._runner.room()) if lacking > 0 else 0

    def hold(self, page: Page) -> Page:
        self._idle.pop(page, None)
        self.held += not page.holders
        page.holders += 1
        return page

    def take(self) -> Page:
        """A page to write. It gives up a cached one only if there is no memory for another."""
        if not self._blank and self._idle and self._runner.room() <= 0:
            self._evict()
        return self.hold(self._blank.pop() if self._blank else Page(self._runner.new_page()))

    def name(self, page: Page, name: bytes) -> None:
        if name not in self._named:
            page.name, self._named[name] = name, page

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):  # so that a prompt's end is evicted before its start
            page.holders -= 1
            self.held -= not page.holders
            if not page.holders and page.name:
                self._idle[page] = None
            elif not page.holders:
                self._blank.append(page)
        pages.clear()
        while len(self._idle) > self._runner.max_idle_pages:
            self._evict()

    def free_blank(self) -> None:
        """All but one, which is all that a short answer needs."""
        del self._blank[1:]

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        assert page.name is not None
        del self._named[page.name]
        page.name = None
        self._blank.append(page)
