"""Runs the step that the scheduler has chosen, and repeats it for as long as nothing changes."""

from collections.abc import Callable

from .._drafts.plan import MOST_TOKENS_BY_DEFAULT
from .._runner import Runner, Segment
from .._sampling import Choice
from .requests import Generation, Request


class Batch:
    """`has_news` tells whether a request has come or gone. Without it, there is one step."""

    def __init__(self, runner: Runner, requests: list[Request], has_news: Callable[[], bool] | None) -> None:
        self._runner, self._requests, self._has_news = runner, requests, has_news
        self.segments = [_next_segment(each, runner.page_tokens) for each in requests]
        sampling = (each.sequence for each in self.segments if each.samples)
        self._answers = [each for each in sampling if isinstance(each, Generation)]

        is_by_default = any(each.plan.steps is not None for each in self._answers)
        self._most_tokens = MOST_TOKENS_BY_DEFAULT if is_by_default else runner.max_sequences  # with drafts
        self._has_room_to_draft = 2 * len(self._answers) <= self._most_tokens
        self._drafts = self._planned_drafts() if len(self._answers) == len(requests) else 0
        self._done = 0  # steps

    def run(self) -> None:
        for results in self._runner.run(self.segments, self._limit, self._drafts):
            if not self._done:
                for request, segment in zip(self._requests, self.segments, strict=True):
                    request.position = segment.stop - segment.samples
            self._done += 1
            for answer, choices in zip(self._answers, results, strict=True):
                self._accept(answer, choices)

    def _accept(self, answer: Generation, choices: list[Choice]) -> None:
        answer.position += len(choices)
        try:
            answer.accept(choices)
            if self._has_room_to_draft and not answer.is_over:
                answer.plan.observe(answer.ids, self._drafts, len(choices))
        except BaseException as error:  # a panic in a library written in Rust is no Exception
            answer.end(error)

    def _limit(self) -> int:
        """How many steps there may be in all, as far as is known now."""
        if not self._may_repeat():
            return 0
        further = min(self._room_for(each, self._drafts) for each in self._answers) // (self._drafts + 1)
        if not self._has_room_to_draft:
            return self._done + further
        has_started = all(each.has_tokens or not each.plan.count for each in self._answers)
        if not has_started or self._planned_drafts() != self._drafts:
            return self._done
        planned = [steps for each in self._answers if (steps := each.plan.steps) is not None]
        return self._done + min([further, *planned])

    def _may_repeat(self) -> bool:
        """Once it may not, it never may again."""
        requests = self._requests
        if self._has_news and (
            self._has_news() or any(each.is_over for each in requests) or not any(each.is_wanted for each in requests)
        ):
            self._has_news = None
        return self._has_news is not None

    def _planned_drafts(self) -> int:
        """What the answers plan on average, as far as the step and their pages have room."""
        answers = self._answers
        if not all(each.has_tokens and len(each.ids) - each.position == 1 and each.mask is None for each in answers):
            return 0
        count = min(sum(each.plan.count for each in answers) // len(answers), self._most_tokens // len(answers) - 1)
        return max(min(count, *(self._room_for(each, count) - 1 for each in answers)), 0)

    def _room_for(self, answer: Generation, drafts: int) -> int:
        """The further tokens that can be read. Those past its limit are not, and need no page."""
        end = len(answer.pages) * self._runner.page_tokens
        return (end if end < answer.limit else answer.limit + drafts) - answer.position


def _next_segment(request: Request, most_tokens: int) -> Segment:
    stop = min(request.position + most_tokens, len(request.ids))
    samples = isinstance(request, Generation) and stop == len(request.ids)
    pages, state = [page.memory for page in request.pages], tuple(page.memory for page in request.state)
    return Segment(request, request.position, stop, pages, samples, state)
