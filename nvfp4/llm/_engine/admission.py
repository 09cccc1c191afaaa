"""Decides which requests may take part in the next step, and gives them their pages.

Requests are ranked: those whose consumer is waiting for results come first, and otherwise older before younger.
They are admitted in that order. When memory is short, a running request may preempt any that is ranked below it,
starting from the lowest. A waiting request may do so only if it is awaited and its victim is not.

A preempted request loses its pages but keeps its tokens, and is prefilled again when it is next admitted.

A new prompt waits while an admitted one is still to prefill a start that they share, so that it is prefilled only once.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from ..._driver import GpuFault
from .._cache.manager import CacheManager
from .requests import Following, Request, Status


class Limits(NamedTuple):
    page_tokens: int  # A page holds a span of this many positions.
    step_spans: int  # A step has at most this many whole spans.
    max_sequences: int
    out_of_memory: type[Exception]


def admit(requests: Iterable[Request], cache: CacheManager, limits: Limits) -> list[Request]:
    """Returns the requests that now have the pages for their next step, in the order of their ranks."""
    # Consumers change `is_awaited` from their own threads, so it is read only once.
    is_awaited = {each: each.is_awaited for each in requests if not each.is_finished}
    ranked = sorted(is_awaited, key=lambda each: not is_awaited[each])
    admitted, is_memory_full = list[Request](), False
    for rank, request in enumerate(ranked):
        if len(admitted) == limits.max_sequences:
            break
        victims = ranked[rank + 1 :]
        if request.status is Status.WAITING:
            if is_memory_full:  # It must not overtake one that did not fit, which might then wait for ever.
                continue
            # Without this limit, two awaited requests could take each other's pages in turn.
            victims = [each for each in victims if is_awaited[request] and not is_awaited[each]]
        try:
            request.following = _following(request, admitted, cache, limits.page_tokens)
            if request.following:
                continue
            try:
                has_pages = _reserve(request, victims, cache, limits)
            except limits.out_of_memory:  # Another program may have taken memory that had just been counted as free.
                has_pages = _reserve(request, victims, cache, limits)
            if has_pages:
                admitted.append(request)
            else:
                is_memory_full = True
        except GpuFault:
            raise
        except BaseException as error:
            request.end(error)
    return admitted


def _following(request: Request, admitted: list[Request], cache: CacheManager, page_tokens: int) -> Following | None:
    """Returns the admitted request, if any, that is still to prefill a start which this waiting one shares."""
    known = request.following
    if known and known.leader in admitted and known.leader.cache.position < known.tokens:
        return known
    hashes = _reusable_hashes(request, cache, page_tokens)
    if not hashes:
        return None
    for leader in admitted:
        if leader.reuses_cache and leader.pending_tokens >= page_tokens:
            shared = _shared_spans(hashes, leader.cache.hashes)
            if shared > leader.cache.position // page_tokens and shared > cache.cached_spans(hashes):
                cache.points.note_branch(hashes[shared - 1])
                return Following(leader, shared * page_tokens)
    return None


def _shared_spans(first: list[bytes], second: list[bytes]) -> int:
    # A hash covers all the spans before it, so once two differ, all later ones do.
    return bisect.bisect_left(range(min(len(first), len(second))), True, key=lambda span: first[span] != second[span])


def _reusable_hashes(request: Request, cache: CacheManager, page_tokens: int) -> list[bytes]:
    """Returns the hashes of the spans that a request could take from the prefix cache, if they were there."""
    if request.status is Status.RUNNING or not request.reuses_cache:
        return []
    cache.hash_spans(request.cache, request.ids)
    # The last token is always prefilled, since its logits are needed.
    return request.cache.hashes[: (len(request.ids) - 1) // page_tokens]


def _reserve(request: Request, victims: list[Request], cache: CacheManager, limits: Limits) -> bool:
    """Gives a request pages for all of its tokens and its next drafts, preempting `victims` from the last if need be.

    Returns False if it has to wait. Raises `out_of_memory` if it would not fit even with no other request running.
    """
    end = request.next_end()
    if cache.has_pages_for(request.cache, end):
        return True
    hashes = _reusable_hashes(request, cache, limits.page_tokens)
    running = [each for each in victims if each.status is Status.RUNNING]
    while True:
        reused = cache.cached_spans(hashes)  # A preemption can change what is cached.
        shortage = cache.shortage(request.cache, end, reused)
        if shortage == 0:
            break
        if shortage > cache.held_by_others(request.cache, reused):
            raise limits.out_of_memory(
                f"the KV cache of {len(request.ids):,} tokens does not fit in the free memory, which holds "
                f"{cache.most_tokens():,}"
            )
        if shortage > sum(len(each.cache.held_pages()) for each in running):  # They would lose their work for nothing.
            return False
        victim = running.pop()
        cache.release(victim.cache)
        victim.status = Status.WAITING

    if reused:
        cache.start(request.cache, reused)
    request.status = Status.RUNNING
    if request.cached_tokens is None:
        request.cached_tokens = request.cache.position
    cache.reserve(request.cache, end)
    return True
