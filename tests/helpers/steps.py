"""Runs the scheduler one step at a time, with no thread and no model."""

import itertools
import weakref

from nvfp4.llm._cache.layout import CacheLayout
from nvfp4.llm._cache.manager import CacheManager
from nvfp4.llm._cache.spec import RecurrentState, Rollback
from nvfp4.llm._drafts.mtp import MtpDrafts
from nvfp4.llm._drafts.plan import Drafting
from nvfp4.llm._engine.admission import Limits
from nvfp4.llm._engine.execution import execute
from nvfp4.llm._engine.requests import Evaluation, Generation
from nvfp4.llm._engine.scheduler import schedule
from nvfp4.llm._options import Options
from nvfp4.llm._sampling import Choice
from nvfp4.llm._text.writer import TokenWriter

PAGE = 64


class Page:
    pass


class FakeRunner:
    """It has memory for `pages` pages. Every token that it chooses is 0, and every draft is right.

    For each step, `tables` shows the first request's page table, with # for a page and a dot for none.
    """

    page_tokens, out_of_memory = PAGE, MemoryError

    def __init__(self, pages, max_sequences, max_evictable_pages, max_snapshots, caches):
        states = [RecurrentState(((1,),), Rollback.COMMIT)] if max_snapshots else []
        self.layout = CacheLayout(dict.fromkeys([*states, *caches], 1))
        self.layout.max_snapshots = max_snapshots
        self.max_sequences, self.max_evictable_pages = max_sequences, max_evictable_pages
        self.capacity, self.live, self.log, self.tables = pages, weakref.WeakSet(), [], []

    def room(self):
        return self.capacity - len(self.live)

    def new_page(self):
        assert self.room() > 0
        self.live.add(page := Page())
        return page

    def copy_page(self, target, source):
        pass

    def logits(self, tokens):
        return tokens

    def run(self, batch, limit, drafts):
        self.tables.append("".join("#" if page else "." for page in batch[0].pages))
        for step in itertools.count():
            if step and step >= limit():
                break
            yield [[Choice(0, 0.0)] * (drafts + 1) for each in batch if each.samples]
        text = " ".join(f"{each.sequence.name}{each.stop - each.start}" for each in batch)
        self.log.append(text + (f" +{drafts}" if drafts else "") + (f" x{step}" if step > 1 else ""))


class Steps:
    """A step is written as each request's name and tokens, then any drafts after +, and any repeats after x."""

    def __init__(self, *, pages=999, max_sequences=64, max_evictable_pages=999, max_snapshots=0, caches=()):
        self.runner = FakeRunner(pages, max_sequences, max_evictable_pages, max_snapshots, caches)
        self.cache, self.open, self._last_kind = CacheManager(self.runner), [], None

    def add(self, name, prompt, tokens=1, *, is_consumed=True, drafts=0, has_mask=False):
        """`prompt` is ids, or the length of a prompt that shares nothing with others."""
        ids = [ord(name)] * prompt if isinstance(prompt, int) else list(prompt)
        if tokens is None:
            request = Evaluation(ids)
        else:
            drafting = Drafting(drafts, MtpDrafts(None), lambda drafts, position: 1)
            request = Generation(ids, Options(), tokens, TokenWriter(), None, drafting)
        request.name, request.mask = name, object() if has_mask else None
        self.open.append(request)
        if is_consumed:
            self.consume(request)
        return request

    def consume(self, request):
        """Gives its results so far."""
        request.has_been_asked_for = True
        return [request.results.get() for _ in range(request.results.qsize())]

    def run(self, most=999):
        """Gives the steps that run until no consumer waits, or `most` of them."""
        start, limits = len(self.runner.log), Limits(PAGE, self.runner.max_sequences, MemoryError)
        for turn in itertools.count():
            for request in [each for each in self.open if each.is_finished]:
                self.cache.release(request.cache)
                self.open.remove(request)
            if turn == most or not any(each.is_awaited for each in self.open):
                return self.runner.log[start:]
            step = schedule(self.open, self.cache, limits, self._last_kind)
            self._last_kind = step.kind
            if step.requests:
                execute(step, self.runner, self.cache, lambda: False)

    def cached(self, prompt):
        """Runs a prompt, and gives how many of its pages came from the cache."""
        request = self.add("z", prompt)
        self.run()
        return request.cached_tokens // PAGE
