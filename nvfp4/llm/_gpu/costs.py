"""What a step with drafts costs on a GPU, from the bytes that it reads and figures from an H100."""

from collections.abc import Sequence
from typing import NamedTuple

from .._cache.spec import PerPosition
from .._drafts.source import source_for
from .._program import MOST_DRAFTS, Operation, Program, TopK, touched_bytes

_BYTES_IN_A_MICROSECOND = 3e6
_CACHE_SHARE = 0.7  # of the KV cache, which each draft reads again


class _Way(NamedTuple):
    """Times in µs, beyond that of the bytes."""

    bytes_factor: float
    operation: float
    further_token: float  # in each operation
    router: float

    def microseconds(self, operations: Sequence[Operation], tokens: int) -> float:
        reading = touched_bytes(operations, tokens) * self.bytes_factor / _BYTES_IN_A_MICROSECOND
        routing = self.router * sum(isinstance(each, TopK) for each in operations)
        return reading + routing + len(operations) * (self.operation + self.further_token * (tokens - 1))


# For one token, and for several.
_RESIDENT = _Way(1, 0.55, 0, 11), _Way(1, 2.5, 0.17, 11)
_LAUNCHES = _Way(1.1, 1.6, 0, 0), _Way(1.25, 2.5, 0.1, 0)


class Costs:
    """`resident_tokens` is the most that the resident kernel takes."""

    def __init__(self, program: Program, resident_tokens: int) -> None:
        draft = _LAUNCHES[0].microseconds(source_for(program).operations, 1)
        ways = [(_RESIDENT if drafts < resident_tokens else _LAUNCHES)[drafts > 0] for drafts in range(MOST_DRAFTS + 1)]
        self._steps = [
            way.microseconds(program.step + program.head, at + 1) + at * draft for at, way in enumerate(ways)
        ]
        cached = [each for each in program.caches if isinstance(each, PerPosition)]
        self._position = sum(each.values * each.dtype.itemsize for each in cached) / _BYTES_IN_A_MICROSECOND

    def of(self, drafts: int, position: int) -> float:
        """In steps without drafts."""
        cache = position * self._position
        return (self._steps[drafts] + cache * (1 + _CACHE_SHARE * drafts)) / (self._steps[0] + cache)
