"""Decides what the next step holds. It has no thread and runs no model, so a test can simply call `schedule`.

A span is the run of positions that one page of the cache holds. A step is one of three kinds:

    SOLO     Up to a span of one request, with nothing beside it. A prompt's whole spans are prefilled this way, so that
             their bits do not depend on other requests and can be reused. So is all of a request for logits.
    DECODE   One token of every admitted answer, when none has other work. It is repeated until something changes.
    MIXED    Any other step that requests share: the last, partial spans of prompts, and a token of each answer that
             there is room for. It runs once.

When both have work, solo steps alternate with the others, so that neither a long prompt nor decoding is starved.
"""

import enum
from collections.abc import Iterable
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


def schedule(requests: Iterable[Request], cache: CacheManager, limits: Limits, last_kind: Kind | None) -> Step:
    """Returns the next step for these requests, which are given oldest first.

    On the way it reserves their pages, which may preempt some, and ends any request that could never fit.
    """
    solo, shared = list[Request](), list[Request]()
    for request in admit(requests, cache, limits):
        can_share = isinstance(request, Generation) and request.pending_tokens < limits.page_tokens
        (shared if can_share else solo).append(request)
    if solo and not (shared and last_kind is Kind.SOLO):
        return Step(Kind.SOLO, solo[:1])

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
