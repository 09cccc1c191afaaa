"""Estimates the time of a step with drafts on a GPU, from the bytes that it reads and figures from an H100."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._cache.spec import Retention
from .._drafts.source import source_for
from .._program import Attention, Index, Operation, Program, TopK, touched_bytes, touched_values
from .delta_net import state_bytes
from .drafts import narrow_ids
from .params import FEW_TOKENS

_BYTES_IN_A_MICROSECOND = 3e6
# Reading the weights hides the tensor cores' work for this many tokens. Any more have to multiply at this rate.
_FREE_TOKENS, _PRODUCTS_IN_A_MICROSECOND = 8, 4e8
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


def _microseconds(operations: Sequence[Operation], resident_tokens: int, tokens: int) -> float:
    for_one, for_several = _RESIDENT if tokens <= resident_tokens else _LAUNCHES
    products = touched_values(operations) * max(tokens - _FREE_TOKENS, 0) / _PRODUCTS_IN_A_MICROSECOND
    return (for_one if tokens == 1 else for_several).microseconds(operations, tokens) + products


class Costs:
    """Steps of up to `resident_tokens` tokens can run in the resident kernel, and larger ones by launches."""

    def __init__(self, program: Program, resident_tokens: int) -> None:
        self._resident_tokens, drafting = resident_tokens, source_for(program).operations
        # These give the µs of a step, and of one draft, by the number of tokens. They leave out all caches.
        self._step = functools.cache(functools.partial(_microseconds, program.step + program.head, resident_tokens))
        self._draft = functools.cache(functools.partial(_microseconds, drafting, 0))
        skipped_bytes = touched_bytes(program.head) * (1 - narrow_ids(program) / program.vocabulary)
        self._saved_if_narrow = skipped_bytes / _BYTES_IN_A_MICROSECOND
        self._state = sum(map(state_bytes, program.recurrences)) / _BYTES_IN_A_MICROSECOND  # µs, for one pass over it
        self._layers = len(program.attentions)
        self._drafting_share = sum(isinstance(each, Attention) for each in drafting) / max(self._layers, 1)
        self._must_share = any(each.kv_bits == 8 for each in program.attentions)
        self._position_bytes = collections.Counter[Retention]()
        # Sparse attention reads all of its index, and a bounded part of its cache.
        for each in program.step:
            if isinstance(each, Index) or (isinstance(each, Attention) and not each.chosen):
                self._position_bytes[each.cache.retention] += each.cache.position_bytes

    def of(self, counts: Iterable[int], positions: list[int], is_narrow: bool) -> list[float]:
        """Returns the µs of a step of sequences at these positions, with each of these numbers of drafts."""
        sequences, read = len(positions), sum(map(self._read, positions))
        draft = self._draft(sequences) + read * self._drafting_share - (self._saved_if_narrow if is_narrow else 0)

        def microseconds(drafts: int) -> float:
            # A recurrent state is read in each step, and written every few tokens. A step's own cost includes one.
            states = (sequences - 1) * self._state * (1 + (drafts + 1) / FEW_TOKENS)
            attention = min(self._attention(drafts, sequences, read))
            return self._step(sequences * (drafts + 1)) + drafts * draft + states + attention

        return list(map(microseconds, counts))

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
            shared += _LEAVING_THE_RESIDENT_KERNEL * self._step(tokens)
        return shared, math.inf if self._must_share else read * (1 + _CACHE_SHARE * drafts)
