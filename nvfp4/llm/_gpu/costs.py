"""Estimates the time of a step with drafts on a GPU, from the bytes that it reads and figures from an H100."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from .._cache.spec import Retention
from .._drafts.source import source_for
from .._program import MOST_DRAFTS, Operation, Program, TopK, touched_bytes

_BYTES_IN_A_MICROSECOND = 3e6
_CACHE_SHARE = 0.7  # If each token reads the KV cache by itself, a draft costs this share of a further read.
_SHARED_READ = 1.15  # If they share one read, that takes this many times as long as the memory's rate would allow,
_SHARING_MICROSECONDS = 6  # and its two further launches add this much to each layer.


class _Way(NamedTuple):
    """The cost model for one way of running a step."""

    bytes_factor: float  # Reading the weights takes this many times as long as the memory's rate would allow.
    operation: float  # Each operation adds this many µs.
    further_token: float  # Each token after the first adds this many µs to each operation.
    router: float  # Each router adds this many µs.

    def microseconds(self, operations: Sequence[Operation], tokens: int) -> float:
        reading = touched_bytes(operations, tokens) * self.bytes_factor / _BYTES_IN_A_MICROSECOND
        routing = self.router * sum(isinstance(each, TopK) for each in operations)
        return reading + routing + len(operations) * (self.operation + self.further_token * (tokens - 1))


# Each pair has the model for one token, and then that for several.
_RESIDENT = _Way(1, 0.55, 0, 11), _Way(1, 2.5, 0.17, 11)
_LAUNCHES = _Way(1.1, 1.6, 0, 0), _Way(1.25, 2.5, 0.1, 0)


class Costs:
    """Steps of up to `resident_tokens` tokens can run in the resident kernel, and larger ones by launches."""

    def __init__(self, program: Program, resident_tokens: int) -> None:
        self._draft = _LAUNCHES[0].microseconds(source_for(program).operations, 1)
        # These have the µs of a step without its reads of the KV cache, by its number of tokens.
        self._usual, self._by_launches = dict[int, float](), dict[int, float]()
        for tokens in range(1, MOST_DRAFTS + 2):
            for times, (for_one, for_several) in (
                (self._usual, _RESIDENT if tokens <= resident_tokens else _LAUNCHES),
                (self._by_launches, _LAUNCHES),
            ):
                times[tokens] = (for_one if tokens == 1 else for_several).microseconds(
                    program.step + program.head, tokens
                )
        self._sharing = _SHARING_MICROSECONDS * len(program.attentions)
        self._always_shares = any(each.kv_bits == 8 for each in program.attentions)
        self._position_bytes = collections.Counter[Retention]()
        for each in program.attentions:
            self._position_bytes[each.cache.retention] += each.cache.position_bytes

    def of(self, drafts: int, position: int) -> float:
        """Returns the time of one sequence's step with drafts at this position, over that of a step without."""
        read = self._read(position)
        return self._step(drafts, read) / self._step(0, read)

    def is_sharing_faster(self, drafts: int, positions: list[int]) -> bool:
        """Whether, in a step of sequences at these positions, each one's tokens should share a read of its cache."""
        if self._always_shares or not drafts:
            return self._always_shares
        tokens = len(positions) * (drafts + 1)
        # Sharing needs launches, so a step that would otherwise be resident also loses that.
        price = self._sharing + self._by_launches.get(tokens, 0) - self._usual.get(tokens, 0)
        return sum(map(self._read, positions)) * (1 + _CACHE_SHARE * drafts - _SHARED_READ) > price

    def _read(self, position: int) -> float:
        """Returns the µs of one read of a sequence's KV cache."""
        nbytes = sum(size * (position - each.first_needed(position)) for each, size in self._position_bytes.items())
        return nbytes / _BYTES_IN_A_MICROSECOND

    def _step(self, drafts: int, read: float) -> float:
        apart = self._usual[drafts + 1] + read * (1 + _CACHE_SHARE * drafts)
        shared = self._by_launches[drafts + 1] + self._sharing + read * _SHARED_READ
        if self._always_shares:
            return shared + drafts * self._draft
        return min(apart, shared) + drafts * self._draft if drafts else apart
