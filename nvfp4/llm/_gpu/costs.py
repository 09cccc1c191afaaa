"""Estimates the time of a step with drafts on a GPU, from the bytes that it reads and figures from an H100."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from .._cache.spec import Retention
from .._drafts.source import source_for
from .._program import MOST_DRAFTS, Attention, Operation, Program, TopK, touched_bytes

_BYTES_IN_A_MICROSECOND = 3e6
_CACHE_SHARE = 0.4  # If each token reads the KV cache by itself, a draft costs this share of a further read.
_SHARED_READ = 1.1  # If they share one read, that takes this many times as long as the memory's rate would allow.
_SHARING_MICROSECONDS = 8  # Its two further launches add this much to each layer.
_LEAVING_THE_RESIDENT_KERNEL = 0.09  # Sharing needs launches, which add this much to a step that could be resident.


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
        self._resident_tokens, drafting = resident_tokens, source_for(program).operations
        self._draft = _LAUNCHES[0].microseconds(drafting, 1)
        self._steps = dict[int, float]()  # This has the µs of a step without the KV cache, by its number of tokens.
        for tokens in range(1, MOST_DRAFTS + 2):
            for_one, for_several = _RESIDENT if tokens <= resident_tokens else _LAUNCHES
            way = for_one if tokens == 1 else for_several
            self._steps[tokens] = way.microseconds(program.step + program.head, tokens)
        self._layers = len(program.attentions)
        self._drafting_layers = sum(isinstance(each, Attention) for each in drafting)
        self._must_share = any(each.kv_bits == 8 for each in program.attentions)
        self._position_bytes = collections.Counter[Retention]()
        for each in program.attentions:
            self._position_bytes[each.cache.retention] += each.cache.position_bytes

    def of(self, drafts: int, position: int) -> float:
        """Returns the time of one sequence's step with drafts at this position, over that of a step without."""
        read = self._read(position)

        def microseconds(drafts: int) -> float:
            draft = self._draft + read * self._drafting_layers / max(self._layers, 1)
            return self._steps[drafts + 1] + drafts * draft + min(self._attention(drafts, 1, read))

        return microseconds(drafts) / microseconds(0)

    def is_sharing_faster(self, drafts: int, positions: list[int]) -> bool:
        """Whether, in a step of sequences at these positions, each one's tokens should share a read of its cache."""
        shared, apart = self._attention(drafts, len(positions), sum(map(self._read, positions)))
        return shared < apart

    def _read(self, position: int) -> float:
        """Returns the µs of one read of a sequence's KV cache."""
        nbytes = sum(size * (position - each.first_needed(position)) for each, size in self._position_bytes.items())
        return nbytes / _BYTES_IN_A_MICROSECOND

    def _attention(self, drafts: int, sequences: int, read: float) -> tuple[float, float]:
        """Returns the µs that attention adds to a step if tokens share their reads, and if they read apart."""
        tokens, shared = sequences * (drafts + 1), read * _SHARED_READ + self._layers * _SHARING_MICROSECONDS
        if tokens <= self._resident_tokens:
            shared += _LEAVING_THE_RESIDENT_KERNEL * self._steps[tokens]
        return shared, math.inf if self._must_share else read * (1 + _CACHE_SHARE * drafts)
