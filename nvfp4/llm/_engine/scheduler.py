"""Decides what the next step holds. It has no thread and runs no model, so a test can simply call `schedule`.

A step is one of three kinds:

    SOLO     Up to a page of one request, with nothing beside it. A prompt's whole pages are prefilled this way, so that
             their bits do not depend on other requests and can be reused. So is all of an evaluation.
    MIXED    The last, partial pages of some prompts, and a token of each answer that there is room for.
    DECODE   A token of every admitted answer, when nothing else is waiting to run. Only this kind may be repeated.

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
    """Each request takes part with its next tokens, up to a page of them. It has no requests if none can run."""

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

    # The host makes a new mask after each token, so a step with a mask cannot be repeated.
    has_masks = any(each.mask is not None for each in batch)
    if solo or prefilling or has_masks or len(batch) < len(shared):
        return Step(Kind.MIXED, batch)
    return Step(Kind.DECODE, batch)
