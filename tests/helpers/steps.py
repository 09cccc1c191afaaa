"""Runs the scheduler one step at a time, with no thread and no model."""

import itertools
import weakref

from nvfp4._core.formats import FLOAT16
from nvfp4.llm._cache.layout import CacheLayout
from nvfp4.llm._cache.manager import CacheManager
from nvfp4.llm._cache.spec import EveryPosition, PerPosition, RecurrentState, Window
from nvfp4.llm._drafts.mtp import MtpDrafts
from nvfp4.llm._drafts.plan import Drafting
from nvfp4.llm._engine.admission import Limits
from nvfp4.llm._engine.execution import execute
from nvfp4.llm._engine.requests import Evaluation, Generation
from nvfp4.llm._engine.scheduler import Turns, schedule
from nvfp4.llm._options import Options
from nvfp4.llm._sampling import Choice
from nvfp4.llm._text.writer import TokenWriter

PAGE, NARROW_IDS = 64, 50


def text(*pages, tail=1):
    """Returns a prompt in which each number stands for a whole page."""
    return [each for each in pages for _ in range(PAGE)] + [0] * tail


def attention(window=None):
    return PerPosition(1, FLOAT16, Window(window) if window else EveryPosition())


def state():
    return RecurrentState(((1,),))


class Page:
    content = None


class FakeRunner:
    """It has memory for `pages` pages, and each of `caches` takes one. It always chooses 0, and every draft is right.

    A page holds the tokens that it was computed from, and each step checks that all the pages that it reads are right.
    For each step, `tables` shows the first request's page table, with # for a page and a dot for none.
    """

    page_tokens, out_of_memory = PAGE, MemoryError

    def __init__(self, pages, host_pages, max_sequences, caches):
        self.layout = CacheLayout(dict.fromkeys(caches, 1), PAGE)
        self.max_sequences, self.max_host_bytes = max_sequences, host_pages
        self.capacity, self.live, self.on_host = pages, weakref.WeakSet(), weakref.WeakSet()
        self.log, self.tables, self.prefilled, self.copies_to_host = [], [], 0, 0
        self.pinned_during_steps = 0  # A step of whole spans lasts long enough to pin two pages.

    def room(self):
        return self.capacity - len(self.live)

    def new_page(self):
        assert self.room() > 0
        self.live.add(page := Page())
        return page

    def new_host_page(self):
        assert len(self.on_host) < self.max_host_bytes
        self.on_host.add(page := Page())
        return page

    def copy_page(self, target, source):
        target.content = source.content
        self.copies_to_host += target in self.on_host

    def wait_until_idle(self):
        pass

    def costs(self, positions, is_narrow):
        """Up to 16 tokens take the same time, and more take longer in proportion."""
        return [max(len(positions) * width, 16) for width in range(1, min(self.max_sequences // len(positions), 8) + 1)]

    def logits(self, tokens):
        return tokens

    def run(self, batch, step_limit, planned, chore):
        drafts = planned.count
        if batch[0].stop - batch[0].start >= PAGE:
            self.pinned_during_steps += sum(chore() for _ in range(2))
        self.tables.append("".join("#" if page else "." for page in batch[0].pages))
        self.prefilled += sum(each.stop - each.start for each in batch if each.stop - each.start > 1)
        segments = batch
        for step in itertools.count():
            if step and step >= step_limit():
                break
            segments = [self._forward(each, drafts) for each in segments]
            yield [[Choice(0, 0.0)] * (drafts + 1) for each in batch if each.samples]
        line = " ".join(f"{each.sequence.name}{each.stop - each.start}" for each in batch)
        self.log.append(
            line + (f" +{drafts}" if drafts else "") + "n" * planned.is_narrow + (f" x{step}" if step > 1 else "")
        )

    def _forward(self, segment, drafts):
        """Checks and writes a segment's pages, and returns the segment of the next step."""
        start, stop = segment.start, min(segment.stop + drafts, segment.sequence.limit)
        ids, groups = bytes(segment.sequence.ids) + bytes(8), self.layout.groups
        for group, retention in enumerate(groups):
            for span in range(retention.first_needed(start) // PAGE, (stop - 1) // PAGE + 1):
                page, end = segment.pages[span * len(groups) + group], (span + 1) * PAGE
                assert start <= span * PAGE or page.content == (group, ids[: min(start, end)])
                page.content = group, ids[: min(stop, end)]
        for number, page in enumerate(segment.state):
            assert start == 0 or page.content == ("state", number, ids[:start])
            page.content = "state", number, ids[:stop]
        return segment._replace(start=stop, stop=stop + 1)


class Steps:
    """A step is written as each request's name and tokens, then any drafts after +, and any repeats after x.

    An n follows narrow drafts.
    """

    def __init__(
        self, *, pages=9999, budget=9999, host_pages=0, max_sequences=64, caches=None, state_pages=0, step_spans=1
    ):
        self.step_spans = step_spans
        caches = [*(caches or [attention()]), *(state() for _ in range(state_pages))]
        self.runner = FakeRunner(pages, host_pages, max_sequences, caches)
        self.cache, self.open, self._turns = CacheManager(self.runner, budget), [], Turns()

    def add(self, name, prompt, tokens=1, *, is_consumed=True, drafts=0, has_mask=False, can_be_narrow=False):
        """`prompt` is ids, or the length of a prompt that shares nothing with others."""
        ids = [ord(name)] * prompt if isinstance(prompt, int) else list(prompt)
        if tokens is None:
            request = Evaluation(ids)
        else:
            drafting = Drafting(drafts, MtpDrafts(None), self.runner.costs, NARROW_IDS if can_be_narrow else 0)
            request = Generation(ids, Options(), tokens, TokenWriter(), None, drafting)
        request.name, request.masks = name, object() if has_mask else None
        self.open.append(request)
        if is_consumed:
            self.consume(request)
        return request

    def consume(self, request):
        """Returns its results so far."""
        request.has_been_asked_for = True
        return [request.results.get() for _ in range(request.results.qsize())]

    def run(self, most=9999):
        """Returns the steps that run until no consumer waits, or `most` of them."""
        start, limits = len(self.runner.log), Limits(PAGE, self.step_spans, self.runner.max_sequences, MemoryError)
        for turn in itertools.count():
            for request in [each for each in self.open if each.is_finished]:
                self.cache.release(request.cache)
                self.open.remove(request)
            if turn == most or not any(each.is_awaited for each in self.open):
                return self.runner.log[start:]
            step = schedule(self.open, self.cache, limits, self._turns)
            self._turns = self._turns.after(step)
            if step.requests:
                execute(step, self.runner, self.cache, lambda: False)

    def cached(self, prompt):
        """Runs a prompt, and returns how many of its pages came from the cache."""
        request = self.add("z", prompt)
        self.run()
        assert self.consume(request)[-1].reason == "length"
        return request.cached_tokens // PAGE
