"""What a step with drafts costs on a GPU, from the bytes that it reads and figures from an H100."""

from ..._core.formats import FLOAT16
from .._program import MOST_DRAFTS, Operation, Program, touched_bytes

_BYTES_IN_A_MICROSECOND = 3e6
_OPERATION_MICROSECONDS = {"one token": 1.0, "resident": 2.0, "launches": 5.0}  # beyond its bytes
_TOKEN_MICROSECONDS = 0.12  # for each operation
_CACHE_SHARE = 0.7  # of the KV cache, which each draft reads again


class Costs:
    """`resident_tokens` is the most that the resident kernel takes."""

    def __init__(self, program: Program, resident_tokens: int) -> None:
        self._program, self._resident_tokens = program, resident_tokens
        self._steps = [self._step(tokens) for tokens in range(1, MOST_DRAFTS + 2)]
        self._position = program.cached_values * FLOAT16.itemsize / _BYTES_IN_A_MICROSECOND

    def of(self, drafts: int, position: int) -> float:
        """In steps without drafts."""
        cache = position * self._position
        return (self._steps[drafts] + cache * (1 + _CACHE_SHARE * drafts)) / (self._steps[0] + cache)

    def _step(self, tokens: int) -> float:
        program, is_resident = self._program, tokens <= self._resident_tokens
        way = ("one token" if is_resident else "resident") if tokens == 1 else "resident" if is_resident else "launches"
        total = _microseconds(program.step + program.head, tokens, way)
        return total + (tokens - 1) * (_microseconds(program.mtp.draft, 1, "launches") if program.mtp else 0)


def _microseconds(operations: list[Operation], tokens: int, way: str) -> float:
    each = _OPERATION_MICROSECONDS[way] + _TOKEN_MICROSECONDS * (tokens - 1)
    return touched_bytes(operations, tokens) / _BYTES_IN_A_MICROSECOND + each * len(operations)
