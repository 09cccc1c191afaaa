"""The pages of the KV cache: who holds them, and which can serve another prompt.

A prompt is read in chunks that always fall at the same positions, and a chunk is a page. A page that prefill wrote
whole, in a step of its own, is named by all tokens up to its end. Its bits depend on nothing else, so neither do those
of an answer that reuses it.

A model with a recurrent state can go on only from a page that has a snapshot of the state at its end. Those are large,
so few are kept.
"""

import array
import collections
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._runner import Runner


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
        self._snapshots = collections.OrderedDict[Page, list[Page]]()  # of named pages, the first to be given up first
        self.held = 0

    @property
    def kept(self) -> int:
        """How many pages no request holds, but are kept for later prompts. Snapshots count too."""
        return len(self._idle) + len(self._snapshots) * self._runner.layout.state_pages

    def cached(self, names: list[bytes]) -> list[Page]:
        """The longest start of these pages that a sequence can go on from."""
        pages = [self._named[name] for name in itertools.takewhile(self.has, names)]
        while self._runner.layout.state_pages and pages and pages[-1] not in self._snapshots:
            pages.pop()
        return pages

    def has(self, name: bytes) -> bool:
        return name in self._named

    def shortage(self, count: int, reused: list[Page]) -> int:
        """How many pages would have to be released, for `count` new ones beside those that are `reused`."""
        unheld = len(self._blank) + self.kept
        lacking = count - unheld + sum(not page.holders for page in reused)
        return max(0, lacking - self._runner.room()) if lacking > 0 else 0

    def hold(self, page: Page) -> Page:
        self._idle.pop(page, None)
        self.held += not page.holders
        page.holders += 1
        return page

    def take(self) -> Page:
        return self.hold(self._unused())

    def name(self, page: Page, name: bytes) -> Page:
        """Gives the page to hold from now on, which is another if one has that name, and so the same bits."""
        if name not in self._named:
            page.name, self._named[name] = name, page
        named = self.hold(self._named[name])
        self.release([page])
        return named

    def take_snapshot(self, page: Page) -> list[Page]:
        """For a sequence's own state, so going on from it needs no free memory."""
        return list(map(self.hold, self._snapshots.pop(page, [])))

    def keep_snapshot(self, page: Page, state: list[Page], *, is_likely: bool) -> None:
        """A copy of the state after a held page, if there is memory. One that is not likely to be used goes first."""
        if page in self._snapshots and not is_likely:
            return
        if page not in self._snapshots:
            if not state or self.shortage(len(state), []):
                return
            if len(self._snapshots) >= self._runner.layout.max_snapshots:
                self._blank += self._snapshots.popitem(last=False)[1]
            try:
                copy = [self._unused() for _ in state]
            except self._runner.out_of_memory:  # Another program has just taken it, and no answer needs a snapshot.
                return
            for target, source in zip(copy, state, strict=True):
                self._runner.copy_page(target.memory, source.memory)
            self._snapshots[page] = copy
        self._snapshots.move_to_end(page, last=is_likely)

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
        """All but what a short answer needs."""
        del self._blank[1 + self._runner.layout.state_pages :]

    def _unused(self) -> Page:
        """It gives up what is cached only if there is no memory for another page."""
        if not self._blank and (self._idle or self._snapshots) and self._runner.room() <= 0:
            if self._idle:
                self._evict()
            else:
                self._blank += self._snapshots.popitem(last=False)[1]
        return self._blank.pop() if self._blank else Page(self._runner.new_page())

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        assert page.name is not None
        del self._named[page.name]
        page.name = None
        self._blank += [page, *self._snapshots.pop(page, [])]
