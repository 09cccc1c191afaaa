"""What a layer keeps of a sequence from one step to the next.

Each operation that keeps something has one of these declarations as its `cache`. The rest of the cache works from the
declarations alone, and knows nothing of models or operations. They compare by identity, since each stands for one
layer's own memory.
"""

from dataclasses import dataclass
from typing import Protocol

from ..._core.formats import DType, Shape


class Retention(Protocol):
    """Says which past positions a layer still needs. Layers whose retentions are equal share their pages."""

    def first_needed(self, position: int) -> int:
        """Returns the earliest position that the token at `position`, or any later one, attends to."""


@dataclass(frozen=True)
class EveryPosition:
    def first_needed(self, position: int) -> int:
        return 0


@dataclass(frozen=True)
class Window:
    positions: int  # A token sees this many, its own among them.

    def first_needed(self, position: int) -> int:
        return max(position + 1 - self.positions, 0)


@dataclass(frozen=True, eq=False)
class PerPosition:
    """A layer keeps `values` numbers for each position, such as attention's keys and values."""

    values: int
    dtype: DType  # A GPU stores them in this type. The CPU does too if it is an integer, and otherwise uses float32.
    retention: Retention
    scales: int = 0  # Integers come with this many scales for each position, of four bytes each.

    @property
    def position_bytes(self) -> int:
        return self.values * self.dtype.itemsize + 4 * self.scales


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """A layer keeps float32 arrays of these shapes, however long the sequence is. A GPU may pad them.

    A step may start before the end of the last one, whose later tokens were wrong drafts. The operation must then leave
    those out, for example by keeping an entry for each of its last few positions.
    """

    shapes: tuple[Shape, ...]


CacheSpec = PerPosition | RecurrentState
