"""The sizes of attention for one token, as in ptx/decoder/token_attention.cuh."""

from dataclasses import dataclass

from ..._core.chips import Chip
from ..._core.formats import ceil_div
from .._architecture import Architecture

_TEAM, _MOST_SPLITS = 8, 32


@dataclass(frozen=True)
class TokenAttention:
    model: Architecture
    chip: Chip

    @property
    def size(self) -> int:
        """Of a head, in a kernel's name."""
        return max(64, 1 << (self.model.head_size - 1).bit_length())

    @property
    def group(self) -> int:
        return self.model.heads // self.model.kv_heads

    @property
    def teams(self) -> int:
        return self.model.kv_heads * ceil_div(self.group, _TEAM)

    @property
    def most_splits(self) -> int:
        return min(self.chip.sm_count // self.teams or 1, _MOST_SPLITS)

    @property
    def parts_bytes(self) -> int:
        """For every split of every head."""
        return self.model.heads * self.most_splits * self._part_bytes

    def scratch_bytes(self, warps: int) -> int:
        return (2 + _TEAM) * 2 * self.size + min(self.group, _TEAM) * warps * self._part_bytes

    @property
    def _part_bytes(self) -> int:
        return 2 * self.size + 16
