"""Decides what the next step holds. It has no thread and runs no model, so a test can simply call `schedule`.

A span is the run of positions that one page of the cache holds. A step is one of four kinds:

    SPANS    Whole spans of one prompt. Their bits do not depend on the step, so they can be reused. Every answer that
             is decoding rides along with one token.
    LOGITS   Up to a span of a request for logits, with nothing beside it.
    DECODE   One token of every admitted answer, when none has other work. It is repeated until something changes.
    MIXED    Any other step: the last, partial spans of prompts, and a token of each answer that there is room for. It
             runs once.

A step of the first two kinds is led by one request. If it would leave out others that could share a step, it alternates
with those, so that nobody is starved.

The lead goes in turn to the request of the highest rank, and to the one with the fewest tokens left. So a short prompt
passes a long one and none waits for ever, while prompts of equal length still finish one after another.

Several spans at once are faster, but everyone else waits for longer. So a step has no more spans than any admitted
request has left, and has one while an answer is running.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

from .._cache.manager import CacheManager
from .admission import Limits, admit
from .requests import Generation, Request


class Kind(enum.Enum):
    SPANS = enum.auto()
    LOGITS = enum.auto()
    MIXED = enum.auto()
    DECODE = enum.auto()


class Step(NamedTuple):
    """Each request takes part with its next tokens, up to `spans` spans of them. It has no requests if none can run."""

    kind: Kind
    requests: list[Request]
    spans: int = 1


class Turns(NamedTuple):
    """All that the scheduler remembers from one step to the next."""

    last_was_led: bool = False
    is_shortests_turn: bool = False

    def after(self, step: Step) -> "Turns":
        if step.kind in (Kind.SPANS, Kind.LOGITS):
            return Turns(last_was_led=True, is_shortests_turn=not self.is_shortests_turn)
        return self._replace(last_was_led=False)


def schedule(requests: Collection[Request], cache: CacheManager, limits: Limits, turns: Turns) -> Step:
    """Returns the next step for these requests, which are given oldest first.

    On the way it reserves their pages, which may preempt some, and ends any request that could never fit.
    """
    admitted = admit(requests, cache, limits)
    leaders, shared = list[Request](), list[Request]()
    for request in admitted:
        can_share = isinstance(request, Generation) and request.pending_tokens < limits.page_tokens
        (shared if can_share else leaders).append(request)
    prefilling = [each for each in shared if each.pending_tokens > 1]
    decoding = [each for each in shared if each.pending_tokens == 1]

    if leaders:
        leader = _shortest(leaders, requests) if turns.is_shortests_turn else leaders[0]
        if not isinstance(leader, Generation):
            if not (shared and turns.last_was_led):
                return Step(Kind.LOGITS, [leader])
        elif not (prefilling and turns.last_was_led):
            most = min(limits.step_spans, *(each.pending_tokens // limits.page_tokens for each in admitted))
            return Step(Kind.SPANS, [leader, *decoding], cache.reserve_spans(leader.cache, most, leader.ends))

    batch, room = list[Request](), limits.page_tokens
    for request in prefilling + decoding:
        if request.pending_tokens <= room:
            batch.append(request)
            room -= request.pending_tokens

    if leaders or prefilling or len(batch) < len(shared):
        return Step(Kind.MIXED, batch)
    return Step(Kind.DECODE, batch)


def _shortest(candidates: list[Request], requests: Collection[Request]) -> Request:
    """Returns the candidate with the fewest tokens left, or the one that a request with even fewer is waiting for."""
    left = {each: each.pending_tokens for each in candidates}
    for each in requests:
        if each.following is None:
            continue
        leader, shared_tokens = each.following
        if leader in left and leader.cache.position < shared_tokens:
            left[leader] = min(left[leader], len(each.ids) - leader.cache.position)
    return min(left, key=left.__getitem__)
