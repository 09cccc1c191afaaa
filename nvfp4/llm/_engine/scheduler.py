"""Decides what the next step holds. It has no thread and runs no model, so a test can simply call `schedule`.

A span is the run of positions that one page of the cache holds. A step is one of three kinds:

    SOLO     Up to a span of one request, with nothing beside it. A prompt's whole spans are prefilled this way, so that
             their bits do not depend on other requests and can be reused. So is all of a request for logits.
    DECODE   One token of every admitted answer, when none has other work. It is repeated until something changes.
    MIXED    Any other step that requests share: the last, partial spans of prompts, and a token of each answer that
             there is room for. It runs once.

When both have work, solo steps alternate with the others, so that neither a long prompt nor decoding is starved.

Solo steps themselves go in turn to the request of the highest rank, and to the one with the fewest tokens left. So a
short prompt passes a long one and none waits for ever, while prompts of equal length still finish one after another.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

from .._cache.manager import CacheManager
from .admission import Limits, admit
from .requests import Generation, Request


class Kind(enum.Enum):
    SOLO = enum.auto()
    MIXED = enum.auto()
    DECODE = enum.auto()


class Step(NamedTuple):
    """Each request takes part with its next tokens, up to a span of them. It has no requests if none can run."""

    kind: Kind
    requests: list[Request]


class Turns(NamedTuple):
    """All that the scheduler remembers from one step to the next."""

    last_was_solo: bool = False
    is_shortests_turn: bool = False

    def after(self, step: Step) -> "Turns":
        if step.kind is Kind.SOLO:
            return Turns(last_was_solo=True, is_shortests_turn=not self.is_shortests_turn)
        return self._replace(last_was_solo=False)


def schedule(requests: Collection[Request], cache: CacheManager, limits: Limits, turns: Turns) -> Step:
    """Returns the next step for these requests, which are given oldest first.

    On the way it reserves their pages, which may preempt some, and ends any request that could never fit.
    """
    solo, shared = list[Request](), list[Request]()
    for request in admit(requests, cache, limits):
        can_share = isinstance(request, Generation) and request.pending_tokens < limits.page_tokens
        (shared if can_share else solo).append(request)
    if solo and not (shared and turns.last_was_solo):
        return Step(Kind.SOLO, [_shortest(solo, requests) if turns.is_shortests_turn else solo[0]])

    prefilling = [each for each in shared if each.pending_tokens > 1]
    decoding = [each for each in shared if each.pending_tokens == 1]
    batch, room = list[Request](), limits.page_tokens
    for request in prefilling + decoding:
        if request.pending_tokens <= room:
            batch.append(request)
            room -= request.pending_tokens

    # The host makes a grammar's mask anew after each token, so a step with one cannot be repeated.
    has_masks = any(each.mask is not None for each in batch)
    if solo or prefilling or has_masks or len(batch) < len(shared):
        return Step(Kind.MIXED, batch)
    return Step(Kind.DECODE, batch)


def _shortest(candidates: list[Request], requests: Collection[Request]) -> Request:
    """Returns the candidate with the fewest tokens left, or the one that a request with even fewer is waiting for."""
    left = {each: each.pending_tokens for each in candidates}
    for each in requests:
        if (
            each.following
            and (leader := each.following.leader) in left
            and leader.cache.position < each.following.tokens
        ):
            left[leader] = min(left[leader], len(each.ids) - leader.cache.position)
    return min(left, key=left.__getitem__)
