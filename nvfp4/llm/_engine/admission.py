"""Which requests get pages for their next step, and which are preempted for them."""

from collections.abc import Iterable

from ..._core.sizes import ceil_div
from ..._driver import GpuFault
from .._cache.pool import Page, PagePool, page_names
from .._runner import Runner
from .requests import Generation, Request

_REWRITTEN_TOKENS = 32  # at the end of a prompt, which a template may write otherwise in the next turn


class Admission:
    def __init__(self, runner: Runner, pool: PagePool) -> None:
        self._runner, self._pool = runner, pool

    def admit(self, requests: Iterable[Request]) -> list[Request]:
        """Those that have the pages for their next step. Those being read come first, and then the oldest."""
        wanted = {each: each.is_wanted for each in requests if not each.is_over}
        ranked, admitted = sorted(wanted, key=lambda each: not wanted[each]), list[Request]()
        is_full = False
        for at, request in enumerate(ranked):
            if len(admitted) == self._runner.max_sequences:
                break
            if request.pages:
                victims = ranked[:at:-1]
            elif is_full:
                continue
            else:  # two readers must not take each other's pages in turn
                victims = [each for each in ranked[:at:-1] if not wanted[each]] if wanted[request] else []
            try:
                if self._must_follow(request, admitted):
                    continue
                if self._reserve_or_count_again(request, victims):
                    admitted.append(request)
                else:
                    is_full = True
            except GpuFault:
                raise
            except BaseException as error:
                request.end(error)
        return admitted

    def _must_follow(self, request: Request, admitted: list[Request]) -> bool:
        """Long prompts start one at a time, so that those which begin alike find each other's pages."""
        if (
            request.pages
            or len(request.ids) < self._runner.page_tokens
            or not any(map(self.has_a_whole_page, admitted))
        ):
            return False
        return len(request.ids) >= (len(self._reusable(request)) + 1) * self._runner.page_tokens

    def has_a_whole_page(self, request: Request) -> bool:
        """Still to be read."""
        return len(request.ids) - request.position >= self._runner.page_tokens

    def _reusable(self, request: Request) -> list[Page]:
        """Its last token is always read, for its logits."""
        size = self._runner.page_tokens
        if len(request.page_names) < len(request.ids) // size:
            request.page_names = list(page_names(request.ids, size))
        return self._pool.cached(request.page_names[: (len(request.ids) - 1) // size * request.reuses_cache])

    def _reserve_or_count_again(self, request: Request, victims: list[Request]) -> bool:
        """Another program can take memory between its count and its allocation. The request may then have to wait."""
        try:
            return self._reserve(request, victims)
        except self._runner.out_of_memory:
            return self._reserve(request, victims)

    def _reserve(self, request: Request, victims: list[Request]) -> bool:
        """Victims lose their pages if need be, and start again later."""
        size, state_pages = self._runner.page_tokens, self._runner.layout.state_pages
        drafts = request.plan.count if isinstance(request, Generation) and request.has_tokens else 0
        positions = max(min(len(request.ids) + drafts, request.limit), len(request.ids))
        needed, holders = ceil_div(positions, size), (each for each in victims if each.pages)
        if len(request.pages) >= needed and len(request.state) == state_pages:
            return True
        while True:
            reused, own = [] if request.pages else self._reusable(request), len(request.pages) + len(request.state)
            if not (shortage := self._pool.shortage(needed + state_pages - own - len(reused), reused)):
                break
            of_others = self._pool.held - own - sum(page.holders > 0 for page in reused)
            if shortage > of_others:
                raise self._runner.out_of_memory(
                    f"the KV cache of {len(request.ids):,} tokens does not fit in the free memory, which holds "
                    f"{max(needed - shortage + of_others, 0) * size:,}"
                )
            if (victim := next(holders, None)) is None:
                return False
            self.release(victim)

        if reused:
            request.pages, request.position = list(map(self._pool.hold, reused)), len(reused) * size
            request.state = self._pool.take_snapshot(reused[-1])
        if request.cached_tokens is None:
            request.cached_tokens = request.position
        for pages, count in (request.pages, needed), (request.state, state_pages):
            while len(pages) < count:
                pages.append(self._pool.take())
        if reused:
            self._pool.keep_snapshot(reused[-1], request.state, is_likely=True)
        return True

    def keep_page(self, request: Request, number: int) -> None:
        """A page that has just been read. A later prompt is likely to go on from near this one's end, as a chat's next
        turn does, or from where this one parts from an earlier one.
        """
        name, *later = request.page_names[number : number + 2]
        is_near_the_end = len(request.ids) - request.position <= self._runner.page_tokens + _REWRITTEN_TOKENS
        is_a_fork = self._pool.has(name) and not any(map(self._pool.has, later))
        request.pages[number] = self._pool.name(request.pages[number], name)
        self._pool.keep_snapshot(request.pages[number], request.state, is_likely=is_near_the_end or is_a_fork)

    def release(self, request: Request) -> None:
        self._pool.release(request.pages)
        self._pool.release(request.state)
        request.position = 0
