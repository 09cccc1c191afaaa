"""The thread that owns a model's device, its open requests and its cache.

Ctrl-C reaches only Python's main thread, so it can never interrupt a step. The thread runs steps while any consumer is
waiting for results, and every open request then shares those steps. Otherwise it sleeps.
"""

import os
import queue
import threading
import weakref
from contextlib import suppress
from typing import NamedTuple

from ..._driver import CudaError, GpuFault
from .._cache.manager import CacheManager
from .._runner import Runner
from .admission import Limits
from .execution import execute
from .requests import Request, Status
from .scheduler import Turns, schedule


class Activity(NamedTuple):
    running: int  # This many answers have pages in the cache, and so take part in the steps.
    used_bytes: int  # Those answers hold this much of the cache.
    kept_bytes: int  # The prefix cache keeps this much more, for later prompts to reuse.


class Engine:
    """Runs a model's requests. `cache_pages` is the budget of its prefix cache.

    `failure` is None until the thread cannot go on. From then on it holds the cause, and every request fails.
    """

    def __init__(self, runner: Runner, cache_pages: int) -> None:
        self._runner, self._cache_pages = runner, cache_pages
        self._start()

    def _start(self) -> None:
        self.failure: BaseException | None = None
        self.activity = Activity(0, 0, 0)  # The thread replaces it whole, so any other thread may read it.
        self.cache = CacheManager(self._runner, self._cache_pages)
        self._open: dict[Request, None] = {}  # This is an ordered set, with the oldest request first.
        # A message is a request that has arrived or been closed, the dead weak reference to a request's consumer, or
        # None, which only wakes the thread.
        self._inbox = queue.SimpleQueue[object]()
        self._turns = Turns()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._serve, name="nvfp4 engine", daemon=True)
        self._thread.start()
        self._process = os.getpid()

    # Any thread may call these three.

    def submit(self, request: Request, consumer: object) -> None:
        """Opens a request. It is closed when it finishes, or when its consumer is garbage collected."""
        # A forked child has no thread. Thread.is_alive cannot tell: after a Ctrl-C it may take a live thread for dead.
        if self._process != os.getpid():
            self._start()
        # The callback runs no Python code, so unlike a __del__ it cannot be cut short by Ctrl-C.
        request.consumer = weakref.ref(consumer, self._inbox.put)
        self._inbox.put(request)

    def wake(self, request: Request) -> None:
        """Tells the thread that a request's consumer wants a result, or has closed it."""
        self._inbox.put(request if request.is_finished else None)

    def stop(self) -> None:
        self._is_stopping = True
        self._inbox.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        try:
            self._run_until_stopped()
        except BaseException as error:
            self.failure = error
            self._fail_every_request(error)

    def _fail_every_request(self, cause: BaseException) -> None:
        """Fails the open requests, and any later one, which would otherwise hang. It runs until the engine stops."""
        kind = CudaError if isinstance(cause, CudaError) else RuntimeError
        while not self._is_stopping:
            while self._open:
                request, _ = self._open.popitem()
                if not request.is_finished:
                    error = kind(f"the model has stopped, and the process must be restarted, after {cause!r}")
                    error.__cause__ = cause
                    request.end(error)
            self._receive(self._inbox.get())

    def _run_until_stopped(self) -> None:
        while not self._is_stopping:
            self._empty_inbox()
            for request in [each for each in self._open if each.is_finished or each.consumer() is None]:
                self.cache.release(request.cache)
                del self._open[request]
            self._publish_activity()
            if any(each.is_awaited for each in self._open):
                self._step()
            elif not self._is_stopping:
                self.cache.trim()
                self._receive(self._inbox.get())
        self._runner.wait_until_idle()  # The pages are about to be freed.

    def _receive(self, message: object) -> None:
        if isinstance(message, Request):
            self._open[message] = None

    def _empty_inbox(self) -> bool:
        """Returns whether any request has arrived, been closed, or lost its consumer."""
        has_changed = False
        with suppress(queue.Empty):
            while True:
                message = self._inbox.get_nowait()
                self._receive(message)
                has_changed = has_changed or message is not None
        return has_changed

    def _publish_activity(self) -> None:
        running = sum(1 for each in self._open if each.status is Status.RUNNING)
        page_bytes = self._runner.layout.page_bytes
        self.activity = Activity(running, self.cache.held * page_bytes, self.cache.kept * page_bytes)

    def _step(self) -> None:
        """Schedules and runs a step. A failure ends only the requests it touched, unless the GPU is left unusable."""
        runner, touched = self._runner, list(self._open)
        try:
            limits = Limits(runner.page_tokens, runner.step_spans, runner.max_sequences, runner.out_of_memory)
            step = schedule(self._open, self.cache, limits, self._turns)
            self._turns, touched = self._turns.after(step), step.requests
            self._publish_activity()
            if step.requests:
                execute(step, runner, self.cache, lambda: self._empty_inbox() or self._is_stopping)
        except GpuFault:
            raise
        except BaseException as error:
            for request in touched:
                request.end(error)
