"""Prompt lookup: the drafts are whatever followed the last few tokens when they last appeared in the sequence."""

import itertools

HISTORY_TOKENS = 32768  # The search goes back this far.
LONGEST_MATCH = 8  # A longer match counts as no better than one of this many tokens.

_CHARACTERS = 0x110000  # Unicode has this many.
_AVERAGED_TOKENS = 6


class PromptLookup:
    operations = ()
    needs_history = True

    def new_acceptance(self) -> "LookupAcceptance":
        return LookupAcceptance()


class MatchFinder:
    """Searches one growing sequence, with the same result as ptx/decoder/drafts.cu.

    It keeps each id as a character, so that `str.rfind` does the search.
    """

    def __init__(self) -> None:
        self._text, self._length = "", 0

    def distance(self, ids: list[int], length: int) -> int:
        """Returns how many positions earlier the last tokens of `ids[:length]` appeared, or 1 if they did not.

        It takes the longest match, and among equally long ones the latest. `length` must not shrink between calls.
        """
        new = ids[max(self._length, length - HISTORY_TOKENS) : length]
        text = self._text = (self._text + "".join([chr(each % _CHARACTERS) for each in new]))[-HISTORY_TOKENS:]
        self._length, match_end = length, len(text) - 1
        for count in range(1, min(LONGEST_MATCH, len(text)) + 1):
            if (start := text.rfind(text[-count:], 0, match_end)) < 0:
                break
            match_end = start + count
        return max(len(text) - match_end, 1)

    def drafts(self, ids: list[int], count: int) -> list[int]:
        """Returns the `count` tokens that followed the match, repeated if there are too few."""
        return list(itertools.islice(itertools.cycle(ids[-self.distance(ids, len(ids)) :]), count))


class LookupAcceptance:
    """A moving average of whether the lookup would have guessed each token, whether or not it was asked to."""

    needs_evidence = False

    def __init__(self) -> None:
        self._finder, self._rate = MatchFinder(), 0.0
        self._next_position = 1  # The tokens before this are in the average already.
        self._distance = 0  # This is the distance of the match that guessed the last token, or 0 if that was wrong.

    def record(self, drafts: int, new_tokens: int) -> None:
        """Does nothing, since `rate` learns from the ids themselves, even in steps without drafts."""

    def rate(self, ids: list[int]) -> float:
        # Of many new tokens, such as a prompt, only the last few are scored.
        for position in range(max(self._next_position, len(ids) - LONGEST_MATCH), len(ids)):
            distance = self._distance or self._finder.distance(ids, position)  # A match that goes on needs no search.
            is_right = ids[position] == ids[position - distance]
            self._distance = distance if is_right else 0
            self._rate += (float(is_right) - self._rate) / _AVERAGED_TOKENS
        self._next_position = len(ids)
        return self._rate
