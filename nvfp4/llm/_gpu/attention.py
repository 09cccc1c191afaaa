"""The grids and the memory of the attention kernels.

A token's keys are cut into splits, which different thread blocks take. Each split leaves a partial result, a part, for
each head, and the parts are then joined.
"""

import enum
from dataclasses import dataclass

from ..._core.chips import Chip
from ..._core.sizes import ceil_div
from .._program import Attention
from .params import FLASH_WARPS, MAX_SEQUENCES, TILE_HEADS

_MOST_SPLITS, _MOST_SPLITS_IN_A_BATCH, _MOST_FLASH_SPLITS = 32, 16, 256
_PART_TOKENS = 2048  # Flash attention's tokens times their splits stay within this, which bounds its scratch memory.


class Context(enum.Enum):
    """How a decode step's attention reads the cache. Each way needs a graph of its own."""

    SHORT = enum.auto()  # Each token reads it by itself, in as many splits as fill the GPU.
    LONG = enum.auto()  # The same, but a batch has more splits, for its longest context.
    SHARED = enum.auto()  # A sequence's token and drafts share one read, in flash attention.


def size_class(op: Attention) -> int:
    """Returns the head size that the kernel is compiled for, which is in its name. A smaller head is padded to it."""
    return max(64, 1 << (op.head_size - 1).bit_length())


@dataclass(frozen=True)
class Decode:
    """The sizes for steps of single tokens and their drafts. They must agree with ptx/decoder/token_attention.cuh."""

    op: Attention
    chip: Chip

    @property
    def head_tiles(self) -> int:
        return self.op.kv_heads * ceil_div(self.op.heads // self.op.kv_heads, TILE_HEADS)

    def most_splits(self, tokens: int = 1, is_long: bool = False) -> int:
        """Returns the splits that fill the SMs.

        A batch with a long context gets more, since its sequences differ in length. A short one does not, since idle
        thread blocks take time too.
        """
        to_fill = min(self.chip.sm_count // (self.head_tiles * tokens) or 1, _MOST_SPLITS)
        return max(to_fill, _MOST_SPLITS_IN_A_BATCH) if is_long and tokens > 1 else to_fill

    def parts_bytes(self, tokens: int = 1) -> int:
        """Returns the bytes for a part from every split of every head."""
        return tokens * self.op.heads * self.most_splits(tokens, is_long=True) * self._part_bytes

    def shared_bytes(self, warps: int, queries: int | None = None, fresh: int = 1) -> int:
        """Returns a thread block's shared memory, if a step has up to `fresh` new tokens of one sequence."""
        queries = min(queries or self.op.heads // self.op.kv_heads, TILE_HEADS)
        parts = warps // ceil_div(size_class(self.op), 128)
        return (2 * fresh + TILE_HEADS) * 2 * size_class(self.op) + queries * parts * self._part_bytes

    @property
    def _part_bytes(self) -> int:
        return 2 * size_class(self.op) + 16


@dataclass(frozen=True)
class Flash:
    """The sizes for any step. They must agree with ptx/decoder/flash_attention.cuh."""

    op: Attention
    chip: Chip

    @property
    def shared_bytes(self) -> int:
        size = size_class(self.op)
        bands = 1 if size > 128 else 2
        rows, keys = 16 * FLASH_WARPS * bands, 32 * bands
        tiles = (rows + 2 * keys) * 2 * size
        # An 8-bit cache also needs room for the next block's codes, and a scale of 4 bytes for each 16 of those.
        return tiles + 2 * keys * size * 5 // 4 if self.op.kv_bits == 8 else tiles

    @property
    def ctas(self) -> int:
        """The number of thread blocks. The registers allow two on each SM, if shared memory does too."""
        return self.chip.sm_count * (2 if self.shared_bytes + 1024 <= self.chip.shared_bytes_each(2) else 1)

    @staticmethod
    def most_splits(tokens: int) -> int:
        return min(_PART_TOKENS // tokens, _MOST_FLASH_SPLITS)

    @property
    def parts_bytes(self) -> int:
        return _PART_TOKENS * self.op.heads * 4 * (size_class(self.op) + 4)


def scratch_bytes(op: Attention, chip: Chip) -> int:
    """Returns enough bytes for the parts of any step."""
    in_decode = max(Decode(op, chip).parts_bytes(tokens) for tokens in range(1, MAX_SEQUENCES + 1))
    return max(in_decode, Flash(op, chip).parts_bytes)
