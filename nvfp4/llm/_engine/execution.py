"""Runs the step that the scheduler has chosen, and hands its results to the requests.

A decode step is repeated until a request arrives or ends, none is awaited, one needs a page, or the drafts are to
change. The GPU then has the next steps queued, and does not wait for Python between tokens.
"""

from collections.abc import Callable

from .._cache.manager import CacheManager
from .._drafts.plan import DraftPlan
from .._runner import NO_DRAFTS, Drafts, Runner, Segment
from .._sampling import Choice
from .requests import Evaluation, Generation, Request
from .scheduler import Kind, Step

_STEPS_FOR_A_SHARED_PLAN = 16  # Several answers choose their drafts anew after this many steps.


def execute(step: Step, runner: Runner, cache: CacheManager, have_requests_changed: Callable[[], bool]) -> None:
    """Runs a step and any repeats of it, and then updates the cache.

    `have_requests_changed` says whether any request has arrived or been closed since it was last called.
    """
    first = step.requests[0]
    ends = first.ends  # These are read first, since the step may add a token.
    _Repeats(step, runner, have_requests_changed).run(cache.pin_ahead)
    if step.kind is Kind.SPANS:
        cache.store_spans(first.cache, step.spans, ends)
    for request in step.requests:
        cache.release_passed_pages(request.cache)
    if isinstance(first, Evaluation):
        first.report(runner)


class _Repeats:
    """One step and its repeats. All of its answers have the same drafts."""

    def __init__(self, step: Step, runner: Runner, have_requests_changed: Callable[[], bool]) -> None:
        self._runner, self._requests, self._have_requests_changed = runner, step.requests, have_requests_changed
        self._may_repeat = step.kind is Kind.DECODE
        self._segments = [_next_segment(each, step.spans * runner.page_tokens) for each in step.requests]
        sampling = (each.sequence for each in self._segments if each.samples)
        self._answers = [each for each in sampling if isinstance(each, Generation)]
        self._steps_done = 0

        answers = self._answers
        self._most_drafts = runner.max_sequences // len(answers) - 1 if answers else 0
        self._has_plans = self._most_drafts > 0 and all(each.plan.may_change for each in answers)
        is_decoding = all(each.pending_tokens == 1 for each in step.requests) and len(answers) == len(step.requests)
        if is_decoding and self._has_plans and len(answers) > 1:
            DraftPlan.plan_together([each.plan for each in answers])
        self._drafts = self._wanted_drafts() if is_decoding else NO_DRAFTS

    def run(self, chore: Callable[[], bool]) -> None:
        for results in self._runner.run(self._segments, self._step_limit, self._drafts, chore):
            if self._steps_done == 0:
                for request, segment in zip(self._requests, self._segments, strict=True):
                    # A token that a choice was made from is counted with that choice, in `_accept`.
                    request.cache.position = segment.stop - 1 if segment.samples else segment.stop
            self._steps_done += 1
            for answer, choices in zip(self._answers, results, strict=True):
                self._accept(answer, choices)
            if self._has_plans and len(self._answers) == 1:
                self._answers[0].plan.plan_alone()
            elif self._has_plans and self._steps_done % _STEPS_FOR_A_SHARED_PLAN == 0:
                DraftPlan.plan_together([each.plan for each in self._answers])

    def _accept(self, answer: Generation, choices: list[Choice]) -> None:
        answer.cache.position += len(choices)
        try:
            answer.accept(choices)
            if self._has_plans:
                answer.plan.record(self._drafts.count, len(choices))
        except BaseException as error:  # A panic in a library that is written in Rust is not an Exception.
            answer.end(error)

    def _step_limit(self) -> int:
        """Returns how many steps may be started in all, as far as is known now. The first one runs even if it is 0."""
        if self._may_repeat and self._needs_scheduling():
            self._may_repeat = False
        if not self._may_repeat:
            return 0
        # Every draft might be right, so each step needs room in the pages for all of them.
        first, count = self._answers[0], self._drafts.count
        further = min(self._room_for(each, count) for each in self._answers) // (count + 1)
        if self._most_drafts > 0 and (count or first.plan.drafts.count):
            is_about_to_draft = not all(each.has_tokens for each in self._answers)
            if is_about_to_draft or self._wanted_drafts() != self._drafts:
                return self._steps_done
        if self._has_plans and len(self._answers) == 1:
            further = min(further, first.plan.steps_committed)
        return self._steps_done + further

    def _needs_scheduling(self) -> bool:
        return (
            self._have_requests_changed()
            or any(each.is_finished for each in self._requests)
            or not any(each.is_awaited for each in self._requests)
        )

    def _wanted_drafts(self) -> Drafts:
        """Returns the drafts that the answers have planned, or fewer if the step or their pages lack the room."""
        answers = self._answers
        if not all(each.has_tokens and each.can_draft for each in answers):
            return NO_DRAFTS
        planned = answers[0].plan.drafts
        count = min(planned.count, self._most_drafts)
        count = min(count, *(self._room_for(each, count) - 1 for each in answers))
        return planned._replace(count=count) if count > 0 else NO_DRAFTS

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
