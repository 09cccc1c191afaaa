"""The sizes of the attention kernels."""

from dataclasses import dataclass

from ..._core.chips import Chip
from ..._core.sizes import ceil_div
from .._program import Attention
from .params import MAX_SEQUENCES, PREFILL_WARPS, TILE_HEADS

_MOST_SPLITS, _MOST_SPLITS_IN_A_BATCH = 32, 16
_PART_TOKENS = 2048  # prefill's tokens times their splits, which bounds its scratch memory


def size_class(op: Attention) -> int:
    """The head size in a kernel's name."""
    return max(64, 1 << (op.head_size - 1).bit_length())


@dataclass(frozen=True)
class Decode:
    """As in ptx/decoder/token_attention.cuh."""

    op: Attention
    chip: Chip

    @property
    def head_tiles(self) -> int:
        return self.op.kv_heads * ceil_div(self.op.heads // self.op.kv_heads, TILE_HEADS)

    def most_splits(self, tokens: int = 1, is_long: bool = False) -> int:
        """A batch has enough for its longest context only if that is long, since idle thread blocks take time too."""
        to_fill = min(self.chip.sm_count // (self.head_tiles * tokens) or 1, _MOST_SPLITS)
        return max(to_fill, _MOST_SPLITS_IN_A_BATCH) if is_long and tokens > 1 else to_fill

    def parts_bytes(self, tokens: int = 1) -> int:
        """For every split of every head."""
        return tokens * self.op.heads * self.most_splits(tokens, is_long=True) * self._part_bytes

    def shared_bytes(self, warps: int, queries: int | None = None, fresh: int = 1) -> int:
        """With up to `fresh` tokens of a sequence."""
        queries = min(queries or self.op.heads // self.op.kv_heads, TILE_HEADS)
        parts = warps // ceil_div(size_class(self.op), 128)
        return (2 * fresh + TILE_HEADS) * 2 * size_class(self.op) + queries * parts * self._part_bytes

    @property
    def _part_bytes(self) -> int:
        return 2 * size_class(self.op) + 16


@dataclass(frozen=True)
class Prefill:
    """As in ptx/decoder/flash_attention.cuh."""

    op: Attention
    chip: Chip

    @property
    def shared_bytes(self) -> int:
        size = size_class(self.op)
        return (16 * PREFILL_WARPS + 2 * 32) * (1 if size > 128 else 2) * 2 * size

    @property
    def ctas(self) -> int:
        """The registers allow two on each SM."""
        return self.chip.sm_count * (2 if self.shared_bytes + 1024 <= self.chip.shared_bytes_each(2) else 1)

    @staticmethod
    def most_splits(tokens: int) -> int:
        return min(_PART_TOKENS // tokens, _MOST_SPLITS)

    @property
    def parts_bytes(self) -> int:
        return _PART_TOKENS * self.op.heads * 4 * (size_class(self.op) + 4)


def scratch_bytes(op: Attention, chip: Chip) -> int:
    """For the parts of any batch."""
    in_decode = max(Decode(op, chip).parts_bytes(tokens) for tokens in range(1, MAX_SEQUENCES + 1))
    return max(in_decode, Prefill(op, chip).parts_bytes)
