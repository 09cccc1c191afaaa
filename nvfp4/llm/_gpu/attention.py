"""The grids and the memory of the attention kernels.

A token's keys are cut into splits, which different thread blocks take. Each split leaves a partial result, a part, for
each head, and the parts are then joined.
"""

import enum
from dataclasses import dataclass

from ..._core.chips import RESERVED_SHARED_BYTES, Chip
from ..._core.formats import FLOAT16, FLOAT32
from ..._core.sizes import ceil_div, round_up
from .._program import Attention
from .params import FLASH_WARPS, MAX_SEQUENCES, PAGE_TOKENS, TALL_FLASH_WARPS, TILE_HEADS

_MOST_SPLITS_IN_A_BATCH, _MOST_FLASH_SPLITS, _MOST_SPAN_SPLITS = 16, 256, 4
# Splits are joined 16 at a time, so a third round is used only if it is full. On an H100 a fourth was slower.
_SPLITS_IN_TWO_ROUNDS, _SPLITS_IN_THREE_ROUNDS = 32, 48
_PART_TOKENS = 2048  # Outside whole spans, flash attention's tokens times their splits stay within this.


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
        room = self.chip.sm_count // (self.head_tiles * tokens) or 1
        to_fill = _SPLITS_IN_THREE_ROUNDS if room >= _SPLITS_IN_THREE_ROUNDS else min(room, _SPLITS_IN_TWO_ROUNDS)
        return max(to_fill, _MOST_SPLITS_IN_A_BATCH) if is_long and tokens > 1 else to_fill

    def parts_bytes(self, tokens: int = 1) -> int:
        """Returns the bytes for a part from every split of every head."""
        return tokens * self.op.heads * self.most_splits(tokens, is_long=True) * _part_bytes(self.op)

    def tiles_at_once(self, warps: int) -> int:
        """Returns how many tiles of keys a thread block takes at a time. With large heads, warps share a tile."""
        return warps // ceil_div(size_class(self.op), 128)

    def shared_bytes(self, warps: int, queries: int | None = None, fresh: int = 1) -> int:
        """Returns a thread block's shared memory, if a step has up to `fresh` new tokens of one sequence."""
        queries = min(queries or self.op.heads // self.op.kv_heads, TILE_HEADS)
        parts_bytes = queries * self.tiles_at_once(warps) * _part_bytes(self.op)
        return (2 * fresh + TILE_HEADS) * 2 * size_class(self.op) + parts_bytes


@dataclass(frozen=True)
class Flash:
    """The sizes for any step. They must agree with ptx/decoder/flash_products.cuh and flash_attention.cuh.

    is_tall: whether a thread block has eight warps, and not four. Only heads of more than 128 have such a kernel.
    """

    op: Attention
    chip: Chip
    is_tall: bool = False

    @staticmethod
    def for_prefill(op: Attention, chip: Chip) -> "Flash":
        tall = Flash(op, chip, is_tall=True)
        return tall if size_class(op) > 128 and tall.shared_bytes < chip.shared_bytes_each(1) else Flash(op, chip)

    @property
    def symbol(self) -> str:
        return f"flash_attention_{self.op.kv_bits}_{size_class(self.op)}{'_tall' if self.is_tall else ''}"

    @property
    def warps(self) -> int:
        return TALL_FLASH_WARPS if self.is_tall else FLASH_WARPS

    @property
    def shared_bytes(self) -> int:
        size, keys = size_class(self.op), self._keys
        queries, block = self._rows * 2 * size, 2 * keys * 2 * size
        # An 8-bit cache has room for the next block's codes, and a scale of 4 bytes for each 16 of those.
        codes = 2 * keys * size * 5 // 4 if self.op.kv_bits == 8 else 0
        if size > 256:  # Each warp hands its half of the scores to another.
            return queries + block + codes + self.warps * 16 * keys * FLOAT32.itemsize
        return queries + block * (2 if self.is_tall and not codes else 1) + codes

    @property
    def ctas(self) -> int:
        """How many thread blocks run at once. The registers allow two of four warps on each SM."""
        has_two = not self.is_tall and self.shared_bytes + RESERVED_SHARED_BYTES <= self.chip.shared_bytes_each(2)
        return self.chip.sm_count * (2 if has_two else 1)

    def tiles(self, tokens: int) -> int:
        """Returns how many tiles of queries one sequence's tokens make, over all KV heads."""
        return self.op.kv_heads * ceil_div(tokens * self.op.heads // self.op.kv_heads, self._rows)

    @staticmethod
    def most_splits(tokens: int) -> int:
        return min(_PART_TOKENS // tokens, _MOST_FLASH_SPLITS)

    @property
    def span_splits(self) -> int:
        """The most splits of a whole span: the fewest with which a step of one span fills nine tenths of the GPU."""

        def filled(splits: int) -> float:
            items = splits * self.tiles(PAGE_TOKENS)
            return min(items / round_up(items, self.ctas), 0.9)

        return max(range(1, _MOST_SPAN_SPLITS + 1), key=filled)

    @property
    def _rows(self) -> int:
        return self.warps * {256: 16, 512: 8}.get(size_class(self.op), 32)

    @property
    def _keys(self) -> int:
        if not self.is_tall:
            return {256: 32, 512: 16}.get(size_class(self.op), 64)
        return 64 if self.chip.has_tma and (size_class(self.op), self.op.kv_bits) != (512, 8) else 32


def scratch_sizes(op: Attention, chip: Chip, step_tokens: int) -> dict[str, int]:
    """Returns enough bytes for the queries and for the parts of any step."""
    in_decode = max(Decode(op, chip).parts_bytes(tokens) for tokens in range(1, MAX_SEQUENCES + 1))
    in_spans = step_tokens // PAGE_TOKENS * PAGE_TOKENS * Flash.for_prefill(op, chip).span_splits
    in_flash = max(in_spans, _PART_TOKENS) * op.heads * _part_bytes(op)
    return {"queries": step_tokens * op.out.width * FLOAT16.itemsize, "parts": max(in_decode, in_flash)}


def _part_bytes(op: Attention) -> int:
    return 2 * size_class(op) + 16
