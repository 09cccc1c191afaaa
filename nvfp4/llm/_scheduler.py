"""Owns the device, the open requests and the KV cache, and decides what each step holds.

It has a thread of its own, which no Ctrl-C reaches. It runs while anyone is reading, and every open request then
shares its steps. A step is one of these:

    a whole page of one prompt   alone, so that its bits can be reused
    the ends of some prompts     with any answers that there is room for
    a token of each answer       with any drafts, and repeated until something changes
"""

import os
import queue
import threading
import weakref
from contextlib import suppress

from .._core.sizes import ceil_div
from ._drafts import MOST_TOKENS_BY_DEFAULT
from ._pages import Page, PagePool, page_names
from ._requests import Evaluation, Generation, Request
from ._runner import Runner, Segment

_REWRITTEN_TOKENS = 32  # at the end of a prompt, which a template may write otherwise in the next turn


class Scheduler:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._start()

    def _start(self) -> None:
        self.pool = PagePool(self.runner)
        self._open: dict[Request, None] = {}  # in the order of their arrival
        self._inbox = queue.SimpleQueue[object]()  # a request, None to wake it, or anything else as news
        self._is_stopping = self._has_read_a_page = False
        self._thread = threading.Thread(target=self._serve, name="nvfp4 scheduler", daemon=True)
        self._thread.start()
        self._process = os.getpid()

    # Any thread may call these three.

    def submit(self, request: Request, reader: object) -> None:
        """The request lasts no longer than its reader."""
        # After a fork. Thread.is_alive would not do: interrupted by Ctrl-C, it takes a live thread for dead.
        if self._process != os.getpid():
            self._start()
        # The callback runs no Python code, so unlike a __del__ it cannot be cut short by Ctrl-C.
        request.reader = weakref.ref(reader, self._inbox.put)
        self._inbox.put(request)

    def wake(self, request: Request) -> None:
        """After a result has been read, or the request has been closed."""
        self._inbox.put(request if request.is_over else None)

    def stop(self) -> None:
        self._is_stopping = True
        self._inbox.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        while not self._is_stopping:
            self._read_inbox()
            for request in [each for each in self._open if each.is_over or each.reader() is None]:
                self._release(request)
                del self._open[request]
            if any(each.is_wanted for each in self._open):
                self._step()
            elif not self._is_stopping:
                self.pool.free_blank()
                self._note(self._inbox.get())

    def _release(self, request: Request) -> None:
        self.pool.release(request.pages)
        self.pool.release(request.state)
        request.position = 0

    def _note(self, message: object) -> bool:
        if isinstance(message, Request):
            self._open[message] = None
        return message is not None

    def _read_inbox(self) -> bool:
        """Whether any request has come, or been closed or dropped."""
        has_news = False
        with suppress(queue.Empty):
            while True:
                has_news |= self._note(self._inbox.get_nowait())
        return has_news

    def _step(self) -> None:
        """A failure ends only the requests that it touched."""
        touched = list(self._open)
        try:
            touched, may_repeat = self._choose_batch(self._admit())
            if touched:
                self._run(touched, may_repeat)
        except Exception as error:
            for request in touched:
                request.end(error)

    def _admit(self) -> list[Request]:
        """Those that have the pages for their next step. Those being read come first, and then the oldest."""
        wanted = {each: each.is_wanted for each in self._open if not each.is_over}
        ranked, admitted = sorted(wanted, key=lambda each: not wanted[each]), list[Request]()
        is_full = False
        for at, request in enumerate(ranked):
            if len(admitted) == self.runner.max_sequences:
                break
            if request.pages:
                victims = ranked[:at:-1]
            elif is_full:
                continue
            else:  # two readers must not take each other's pages in turn
                victims = [each for each in ranked[:at:-1] if not wanted[each]] if wanted[request] else []
            try:
                if self._must_follow(request, admitted):
                    continue
                if self._reserve(request, victims):
                    admitted.append(request)
                else:
                    is_full = True
            except Exception as error:
                request.end(error)
        return admitted

    def _must_follow(self, request: Request, admitted: list[Request]) -> bool:
        """Long prompts start one at a time, so that those which begin alike find each other's pages."""
        if (
            request.pages
            or len(request.ids) < self.runner.page_tokens
            or not any(map(self._has_a_whole_page, admitted))
        ):
            return False
        return len(request.ids) >= (len(self._reusable(request)) + 1) * self.runner.page_tokens

    def _has_a_whole_page(self, request: Request) -> bool:
        """Still to be read."""
        return len(request.ids) - request.position >= self.runner.page_tokens

    def _reusable(self, request: Request) -> list[Page]:
        """Its last token is always read, for its logits."""
        size = self.runner.page_tokens
        if len(request.page_names) < len(request.ids) // size:
            request.page_names = list(page_names(request.ids, size))
        return self.pool.cached(request.page_names[: (len(request.ids) - 1) // size * request.reuses_cache])

    def _reserve(self, request: Request, victims: list[Request]) -> bool:
        """Victims lose their pages if need be, and start again later."""
        size, state_pages = self.runner.page_tokens, self.runner.layout.state_pages
        drafts = request.plan.count if isinstance(request, Generation) and request.has_tokens else 0
        positions = max(min(len(request.ids) + drafts, request.limit), len(request.ids))
        needed, holders = ceil_div(positions, size), (each for each in victims if each.pages)
        if len(request.pages) >= needed:
            return True
        while True:
            reused, own = [] if request.pages else self._reusable(request), len(request.pages) + len(request.state)
            if not (shortage := self.pool.shortage(needed + state_pages - own - len(reused), reused)):
                break
            of_others = self.pool.held - own - sum(page.holders > 0 for page in reused)
            if shortage > of_others:
                raise self.runner.out_of_memory(
                    f"the KV cache of {len(request.ids):,} tokens does not fit in the free memory, which holds "
                    f"{max(needed - shortage + of_others, 0) * size:,}"
                )
            if (victim := next(holders, None)) is None:
                return False
            self._release(victim)

        if reused:
            request.pages, request.position = list(map(self.pool.hold, reused)), len(reused) * size
            request.state = self.pool.take_snapshot(reused[-1])
        if request.cached_tokens is None:
            request.cached_tokens = request.position
        for pages, count in (request.pages, needed), (request.state, state_pages):
            while len(pages) < count:
                pages.append(self.pool.take())
        if reused:
            self.pool.keep_snapshot(reused[-1], request.state, is_likely=True)
        return True

    def _choose_batch(self, admitted: list[Request]) -> tuple[list[Request], bool]:
        """With whether its step may be repeated. Pages and other steps take turns, so neither holds up the other."""
        size = self.runner.page_tokens
        alone = [each for each in admitted if self._has_a_whole_page(each) or not isinstance(each, Generation)]
        others = [each for each in admitted if isinstance(each, Generation) and each not in alone]
        self._has_read_a_page = bool(alone) and not (others and self._has_read_a_page)
        if self._has_read_a_page:
            return alone[:1], False

        batch, room = list[Request](), size
        for request in sorted(others, key=lambda each: len(each.ids) - each.position == 1):
            if len(request.ids) - request.position <= room:
                batch.append(request)
                room -= len(request.ids) - request.position
        has_masks = any(each.mask is not None for each in others)
        return batch, not (alone or has_masks or len(batch) < len(others) or size - room > len(batch))

    def _drafts_for(self, answers: list[Generation]) -> int:
        """What they plan on average, as far as the step and their pages have room."""
        if not all(each.has_tokens and len(each.ids) - each.position == 1 and each.mask is None for each in answers):
            return 0
        most = self._most_with_drafts(answers) // len(answers) - 1
        count = min(sum(each.plan.count for each in answers) // len(answers), most)
        return max(min(count, *(self._room_for(each, count) - 1 for each in answers)), 0)

    def _most_with_drafts(self, answers: list[Generation]) -> int:
        is_by_default = any(each.plan.steps is not None for each in answers)
        return MOST_TOKENS_BY_DEFAULT if is_by_default else self.runner.max_sequences

    def _room_for(self, answer: Generation, drafts: int) -> int:
        """The further tokens that can be read. Those past its limit are not, and need no page."""
        end = len(answer.pages) * self.runner.page_tokens
        return (end if end < answer.limit else answer.limit + drafts) - answer.position

    def _run(self, batch: list[Request], may_repeat: bool) -> None:
        size, segments = self.runner.page_tokens, []
        for request in batch:
            stop = min(request.position + size, len(request.ids))
            samples = isinstance(request, Generation) and stop == len(request.ids)
            pages, state = ([page.memory for page in each] for each in (request.pages, request.state))
            segments.append(Segment(request, request.position, stop, pages, samples, tuple(state)))
        answers = [each.sequence for each in segments if each.samples and isinstance(each.sequence, Generation)]
        drafts, done = self._drafts_for(answers) if len(answers) == len(batch) else 0, 0
        follows_plans = 2 * len(answers) <= self._most_with_drafts(answers)

        def limit() -> int:
            nonlocal may_repeat
            is_changed = may_repeat and (self._read_inbox() or self._is_stopping or any(each.is_over for each in batch))
            may_repeat = may_repeat and not is_changed and any(each.is_wanted for each in batch)
            if not may_repeat:
                return 0
            further = min(self._room_for(each, drafts) for each in answers) // (drafts + 1)
            if follows_plans:
                has_started = all(each.has_tokens or not each.plan.count for each in answers)
                is_planned = has_started and self._drafts_for(answers) == drafts
                further = min(
                    further if is_planned else 0,
                    *(further if each.plan.steps is None else each.plan.steps for each in answers),
                )
            return done + further

        for results in self.runner.run(segments, limit, drafts):
            for request, segment in zip(batch, segments, strict=True):
                request.position = request.position if done else segment.stop - segment.samples
            done += 1
            for answer, choices in zip(answers, results, strict=True):
                answer.position += len(choices)
                try:
                    answer.accept(choices)
                    if follows_plans and not answer.is_over:
                        answer.plan.observe(answer.ids, drafts, len(choices))
                except Exception as error:
                    answer.end(error)

        first, (_, start, stop, *_) = batch[0], segments[0]
        if stop - start == size:
            self._cache(first, start // size)
        if isinstance(first, Evaluation):
            first.report(self.runner)

    def _cache(self, request: Request, number: int) -> None:
        """A page that has just been read. A later prompt is likely to go on from near this one's end, as a chat's next
        turn does, or from where this one parts from an earlier one.
        """
        name, *later = request.page_names[number : number + 2]
        is_near_the_end = len(request.ids) - request.position <= self.runner.page_tokens + _REWRITTEN_TOKENS
        is_a_fork = self.pool.has(name) and not any(map(self.pool.has, later))
        request.pages[number] = self.pool.name(request.pages[number], name)
        self.pool.keep_snapshot(request.pages[number], request.state, is_likely=is_near_the_end or is_a_fork)
