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
from typing import NamedTuple

from ..._driver import CudaError, GpuFault
from .._cache.pool import PagePool
from .._runner import Runner
from .admission import Admission
from .repeats import Batch
from .requests import Evaluation, Generation, Request


class Activity(NamedTuple):
    running: int  # answers that have their place in the cache, and so in the steps
    used_bytes: int  # of the cache, which they hold
    kept_bytes: int  # of the cache, which finished answers have left


class Scheduler:
    """`failure` is None until the thread cannot go on. From then on it holds the cause, and every request fails."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._start()

    def _start(self) -> None:
        self.failure: BaseException | None = None
        self.pool = PagePool(self.runner)
        self._admission = Admission(self.runner, self.pool)
        self._open: dict[Request, None] = {}  # in the order of their arrival
        self._inbox = queue.SimpleQueue[object]()  # a request, None to wake it, or anything else as news
        self._is_stopping = self._has_read_a_page = False
        self._thread = threading.Thread(target=self._serve, name="nvfp4 scheduler", daemon=True)
        self._thread.start()
        self._process = os.getpid()

    # Any thread may call these four.

    def activity(self) -> Activity:
        running, size = sum(1 for each in self._open.copy() if each.pages), self.runner.layout.page_bytes
        return Activity(running, self.pool.held * size, self.pool.kept * size)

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
        try:
            self._schedule()
        except BaseException as error:
            self.failure = error
            self._fail_every_request(error)

    def _fail_every_request(self, cause: BaseException) -> None:
        """The thread stays to do this, so that no request can arrive just after it has ended."""
        kind = CudaError if isinstance(cause, CudaError) else RuntimeError
        while not self._is_stopping:
            while self._open:
                request, _ = self._open.popitem()
                if not request.is_over:
                    error = kind(f"the model has stopped, and the process must be restarted, after {cause!r}")
                    error.__cause__ = cause
                    request.end(error)
            self._note(self._inbox.get())

    def _schedule(self) -> None:
        while not self._is_stopping:
            self._read_inbox()
            for request in [each for each in self._open if each.is_over or each.reader() is None]:
                self._admission.release(request)
                del self._open[request]
            if any(each.is_wanted for each in self._open):
                self._step()
            elif not self._is_stopping:
                self.pool.free_blank()
                self._note(self._inbox.get())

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
        """A failure ends only the requests that it touched, unless it leaves the GPU unusable."""
        touched = list(self._open)
        try:
            touched, may_repeat = self._choose_batch(self._admission.admit(self._open))
            if touched:
                self._run(touched, may_repeat)
        except GpuFault:
            raise
        except BaseException as error:
            for request in touched:
                request.end(error)

    def _choose_batch(self, admitted: list[Request]) -> tuple[list[Request], bool]:
        """With whether its step may be repeated. Pages and other steps take turns, so neither holds up the other."""
        size = self.runner.page_tokens
        alone = [
            each for each in admitted if self._admission.has_a_whole_page(each) or not isinstance(each, Generation)
        ]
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

    def _run(self, requests: list[Request], may_repeat: bool) -> None:
        batch = Batch(self.runner, requests, (lambda: self._read_inbox() or self._is_stopping) if may_repeat else None)
        batch.run()
        first, segment = requests[0], batch.segments[0]
        if segment.stop - segment.start == self.runner.page_tokens:
            self._admission.keep_page(first, segment.start // self.runner.page_tokens)
        if isinstance(first, Evaluation):
            first.report(self.runner)
