"""Resume points: the ends of spans from which a later prompt can go on.

If every layer keeps every position, the end of any cached span will do. Otherwise a resume point needs more: a
snapshot of the recurrent state, and the pages that are then within each window. Those are too large to keep for every
span, so they are kept only at three kinds of point:

    the end        Near the end of a prompt, where a chat's next turn will go on from.
    a branch       Where two prompts diverge, such as the end of a system prompt.
    a checkpoint   Every so many spans, so that a prompt which changes in the middle is not prefilled from its start.

A point is given as a number of spans, so point n is at the end of span n - 1.
"""

import collections

from .layout import CacheLayout
from .prefix import STATE, Key
from .spec import EveryPosition

# In a chat's next turn, the template may write this many tokens at the end of the prompt differently.
_REWRITTEN_TOKENS = 32
_FEWEST_SPANS_BETWEEN_CHECKPOINTS = 16
_SPANS_FOR_EACH_CHECKPOINT_PAGE = 4  # Checkpoints then add at most a quarter to a cached prefix.
_MOST_REMEMBERED_SPANS = 1 << 16
_FAR_POSITION = 2**30

# These are the length of a request's prompt, and that of all its tokens. They differ if it has been preempted.
Ends = tuple[int, int]


class ResumePoints:
    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        self.full_groups = [group for group, each in enumerate(layout.groups) if each == EveryPosition()]
        self._windowed_groups = [group for group in range(len(layout.groups)) if group not in self.full_groups]
        # These parts of a span are cached only for the sake of a resume point.
        self.parts = [*self._windowed_groups, STATE] if layout.state_pages else self._windowed_groups
        _, self._spans_between_checkpoints = _checkpoint_sizes(layout)
        # This maps the hash of each span that has been prefilled lately to whether prompts branch at its end.
        self._is_branch = collections.OrderedDict[bytes, bool]()

    def keys(self, hashes: list[bytes], point: int) -> list[Key]:
        """Returns the entries that a point needs, beyond the pages of the groups that keep every position."""
        position = point * self._layout.page_tokens
        needed = self._layout.needed_spans(position, position)
        keys = [Key(hashes[span], group) for group in self._windowed_groups for span in needed[group]]
        return [*keys, Key(hashes[point - 1], STATE)] if self._layout.state_pages else keys

    def note_prefilled(self, hashes: list[bytes], point: int) -> None:
        """Remembers that a prompt has reached a point."""
        self._remember(hashes[point - 1], is_branch=self._diverges(hashes, point))

    def note_branch(self, span_hash: bytes) -> None:
        self._remember(span_hash, is_branch=True)

    def is_branch(self, span_hash: bytes) -> bool:
        return self._is_branch.get(span_hash, False)

    def is_near_an_end(self, point: int, ends: Ends) -> bool:
        size = self._layout.page_tokens
        return any(0 <= end - point * size <= size + _REWRITTEN_TOKENS for end in ends)

    def is_worth_keeping(self, hashes: list[bytes], point: int, ends: Ends) -> bool:
        is_checkpoint = point % self._spans_between_checkpoints == 0
        return is_checkpoint or self.is_near_an_end(point, ends) or self.is_branch(hashes[point - 1])

    def will_be_worth_keeping(self, hashes: list[bytes], point: int, ends: Ends) -> bool:
        """Returns the same for a point that the prompt has not yet reached."""
        return self.is_worth_keeping(hashes, point, ends) or self._diverges(hashes, point)

    def superseded_keys(self, hashes: list[bytes], reached: int, ends: Ends) -> list[Key]:
        """Returns the entries up to the point `reached` that none of this prompt's own resume points needs."""
        worth_keeping = [point for point in range(1, reached + 1) if self.is_worth_keeping(hashes, point, ends)]
        wanted = {key for point in worth_keeping for key in self.keys(hashes, point)}
        return [key for each in hashes[:reached] for part in self.parts if (key := Key(each, part)) not in wanted]

    def _diverges(self, hashes: list[bytes], point: int) -> bool:
        """Returns whether earlier prompts came as far as this point, but no further this way."""
        span_hash, *next_hash = hashes[point - 1 : point + 1]
        return span_hash in self._is_branch and not any(each in self._is_branch for each in next_hash)

    def _remember(self, span_hash: bytes, *, is_branch: bool) -> None:
        self._is_branch[span_hash] = self._is_branch.pop(span_hash, False) or is_branch
        if len(self._is_branch) > _MOST_REMEMBERED_SPANS:
            self._is_branch.popitem(last=False)


def pages_to_cache(layout: CacheLayout, tokens: int) -> int:
    """Returns how many pages hold a whole prompt of this length, with its checkpoints and two points at its end."""
    pages_each, spans_between = _checkpoint_sizes(layout)
    return layout.most_pages(tokens) + pages_each * (1 + tokens // layout.page_tokens // spans_between)


def _checkpoint_sizes(layout: CacheLayout) -> tuple[int, int]:
    """Returns the pages that one resume point needs, and the number of spans from one checkpoint to the next."""
    needed = zip(layout.groups, layout.needed_spans(_FAR_POSITION, _FAR_POSITION), strict=True)
    pages = layout.state_pages + sum(len(spans) for retention, spans in needed if retention != EveryPosition())
    return pages, max(_FEWEST_SPANS_BETWEEN_CHECKPOINTS, _SPANS_FOR_EACH_CHECKPOINT_PAGE * pages)
