"""Runs the step that the scheduler has chosen, and hands its results to the requests.

A decode step is repeated until a request arrives or ends, none is awaited, one needs a page, or the number of drafts is
to change. The GPU then has the next steps queued, and does not wait for Python between tokens.
"""

from collections.abc import Callable

from .._cache.manager import CacheManager
from .._drafts.plan import MOST_TOKENS_BY_DEFAULT
from .._runner import Runner, Segment
from .._sampling import Choice
from .requests import Evaluation, Generation, Request
from .scheduler import Kind, Step


def execute(step: Step, runner: Runner, cache: CacheManager, have_requests_changed: Callable[[], bool]) -> None:
    """`have_requests_changed` says whether any request has arrived or been closed since it was last called."""
    first, ends = step.requests[0], step.requests[0].ends
    _Repeats(step, runner, have_requests_changed).run()
    if step.kind is Kind.SPANS:
        cache.store_spans(first.cache, step.spans, ends)
    for request in step.requests:
        cache.release_passed_pages(request.cache)
    if isinstance(first, Evaluation):
        first.report(runner)


class _Repeats:
    """One step and its repeats. All of its answers have the same number of drafts."""

    def __init__(self, step: Step, runner: Runner, have_requests_changed: Callable[[], bool]) -> None:
        self._runner, self._requests, self._have_requests_changed = runner, step.requests, have_requests_changed
        self._may_repeat = step.kind is Kind.DECODE
        self._segments = [_next_segment(each, step.spans * runner.page_tokens) for each in step.requests]
        sampling = (each.sequence for each in self._segments if each.samples)
        self._answers = [each for each in sampling if isinstance(each, Generation)]

        is_count_chosen_by_plan = any(each.plan.steps_committed is not None for each in self._answers)
        self._most_tokens_with_drafts = MOST_TOKENS_BY_DEFAULT if is_count_chosen_by_plan else runner.max_sequences
        self._is_small_enough_to_draft = 2 * len(self._answers) <= self._most_tokens_with_drafts
        self._drafts = self._draft_count() if len(self._answers) == len(step.requests) else 0
        self._steps_done = 0

    def run(self) -> None:
        for results in self._runner.run(self._segments, self._step_limit, self._drafts):
            if self._steps_done == 0:
                for request, segment in zip(self._requests, self._segments, strict=True):
                    # A token that a choice was made from is counted with that choice, in `_accept`.
                    request.cache.position = segment.stop - 1 if segment.samples else segment.stop
            self._steps_done += 1
            for answer, choices in zip(self._answers, results, strict=True):
                self._accept(answer, choices)

    def _accept(self, answer: Generation, choices: list[Choice]) -> None:
        answer.cache.position += len(choices)
        try:
            answer.accept(choices)
            if self._is_small_enough_to_draft and not answer.is_finished:
                answer.plan.observe(answer.ids, self._drafts, len(choices))
        except BaseException as error:  # A panic in a library that is written in Rust is not an Exception.
            answer.end(error)

    def _step_limit(self) -> int:
        """Returns how many steps may be started in all, as far as is known now. The first one runs even if it is 0."""
        if self._may_repeat and self._needs_scheduling():
            self._may_repeat = False
        if not self._may_repeat:
            return 0
        # Every draft might be right, so each step needs room in the pages for all of them.
        further = min(self._room_for(each, self._drafts) for each in self._answers) // (self._drafts + 1)
        if not self._is_small_enough_to_draft:
            return self._steps_done + further
        is_about_to_draft = any(each.plan.count and not each.has_tokens for each in self._answers)
        if is_about_to_draft or self._draft_count() != self._drafts:
            return self._steps_done
        planned = [steps for each in self._answers if (steps := each.plan.steps_committed) is not None]
        return self._steps_done + min([further, *planned])

    def _needs_scheduling(self) -> bool:
        return (
            self._have_requests_changed()
            or any(each.is_finished for each in self._requests)
            or not any(each.is_awaited for each in self._requests)
        )

    def _draft_count(self) -> int:
        """Returns the average of what the answers' plans ask for, or less if the step or their pages lack the room."""
        answers = self._answers
        if not all(each.has_tokens and each.pending_tokens == 1 and each.mask is None for each in answers):
            return 0
        average = sum(each.plan.count for each in answers) // len(answers)
        count = min(average, self._most_tokens_with_drafts // len(answers) - 1)
        return max(min(count, *(self._room_for(each, count) - 1 for each in answers)), 0)

    def _room_for(self, answer: Generation, drafts: int) -> int:
        """Returns how many more tokens of an answer, drafts included, steps may hold before it needs another page."""
        if answer.cache.capacity < answer.limit:
            return answer.cache.capacity - answer.cache.position
        # Drafts past the answer's limit are skipped, so they need no page.
        return answer.limit + drafts - answer.cache.position


def _next_segment(request: Request, most_tokens: int) -> Segment:
    start = request.cache.position
    stop = min(start + most_tokens, len(request.ids))
    samples = isinstance(request, Generation) and stop == len(request.ids)
    pages = [page.memory if page else None for page in request.cache.pages]
    return Segment(request, start, stop, pages, samples, tuple(page.memory for page in request.cache.state))
