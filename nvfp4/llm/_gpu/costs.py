"""Estimates the time of a step with drafts on a GPU, from the bytes that it reads and figures from an H100."""

from collections.abc import Sequence
from typing import NamedTuple

from .._cache.spec import PerPosition
from .._drafts.source import source_for
from .._program import MOST_DRAFTS, Operation, Program, TopK, touched_bytes

_BYTES_IN_A_MICROSECOND = 3e6
_CACHE_SHARE = 0.7  # Each draft costs this share of a further read of the KV cache.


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
    """Steps of up to `resident_tokens` tokens run in the resident kernel, and larger ones by launches."""

    def __init__(self, program: Program, resident_tokens: int) -> None:
        draft = _LAUNCHES[0].microseconds(source_for(program).operations, 1)
        self._steps = []  # This has the µs of a step, by its number of drafts, without the KV cache.
        for drafts in range(MOST_DRAFTS + 1):
            for_one, for_several = _RESIDENT if drafts < resident_tokens else _LAUNCHES
            way = for_several if drafts else for_one
            self._steps.append(way.microseconds(program.step + program.head, drafts + 1) + drafts * draft)
        cached = [each for each in program.caches if isinstance(each, PerPosition)]
        self._position = sum(each.values * each.dtype.itemsize for each in cached) / _BYTES_IN_A_MICROSECOND

    def of(self, drafts: int, position: int) -> float:
        """Returns the time of a step with drafts at this position, over that of a step without."""
        cache = position * self._position
        return (self._steps[drafts] + cache * (1 + _CACHE_SHARE * drafts)) / (self._steps[0] + cache)
