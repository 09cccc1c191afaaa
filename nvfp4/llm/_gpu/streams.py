"""The launches of the operations on several residual streams: ptx/decoder/mixers.cu and ngrams.cu."""

from collections.abc import Iterator

from ..._core.formats import FLOAT32
from ..._core.sizes import ceil_div
from ..._runtime.params import TYPE_NUMBERS
from .._program import AddToStreams, Mixer, NgramMemory
from . import params
from .kernel_call import BESIDE_PRODUCTS, KernelCall
from .memory import Memory
from .params import FEW_MIXED_TOKENS, MANY_MIXED_TOKENS, MIXER_COLUMNS, ROW_PADDING
from .workspace import terms_pitch

_TILE, _MOST_DOWN_WARPS, _MOST_ROW_WARPS, _MOST_UP_WARPS = 16, 16, 20, 8
_FEWER_DOWN_WARPS = 6  # With more than four tokens, this lets an SM hold the x of two thread blocks.
_MANY_TOKENS = 256  # From this many tokens on, thread blocks of many tokens fill a GPU well enough.
_COLUMNS_FOR_MANY = 256  # Such a thread block of the second kernel has this many, since making its x takes long.


def add_call(op: AddToStreams, memory: Memory, tokens: int) -> KernelCall:
    return KernelCall("mixers", "add_to_streams", (tokens, ceil_div(op.out.width, 1024), 1), 8, _sum(op, memory))


def _sum(op: AddToStreams, memory: Memory) -> params.StreamsParams:
    return params.StreamsParams(*map(memory.address, (op.out, op.x, op.shares)), op.out.width // op.x.width, op.x.width)


def mixer_calls(op: Mixer, before: AddToStreams | None, memory: Memory, step: int, tokens: int) -> Iterator[KernelCall]:
    """Yields a mixer's two launches, which also do the addition `before` it."""
    down, up, width = memory.weights[op.down], memory.weights[op.up], op.out.width
    # A whole span has more tokens than this, so its bits do not depend on its step.
    has_many = tokens >= _MANY_TOKENS
    at_once, percent = (MANY_MIXED_TOKENS, BESIDE_PRODUCTS) if has_many else (FEW_MIXED_TOKENS, 0)
    token_blocks, held_tokens = ceil_div(tokens, at_once), min(tokens, at_once)
    row_tiles = ceil_div(op.down.shape[0], _TILE)
    # With few tokens, a thread block has few rows and all of a stream. With many, its warps share one x.
    most_k_warps = 1 if has_many else _MOST_DOWN_WARPS if held_tokens <= 4 else _FEWER_DOWN_WARPS
    k_warps = _even_share(ceil_div(width, MIXER_COLUMNS), most_k_warps)
    row_warps = _even_share(row_tiles, _MOST_ROW_WARPS) if has_many else 1
    column_tiles = _MOST_UP_WARPS // op.streams if has_many else 1
    rounds = ceil_div(_COLUMNS_FOR_MANY, column_tiles * _TILE) if has_many else 1
    p = params.MixerParams(
        sum=_sum(before, memory) if before else params.StreamsParams(memory.address(op.x), 0, 0, op.streams, width),
        gathered=step if op.gathers else 0,
        gains=memory.address(op.weight),
        down=down.pointer,
        up=up.pointer,
        **memory.workspace_of(op),
        new_shares=memory.address(op.shares),
        out=memory.address(op.out),
        out_type=TYPE_NUMBERS[op.out.dtype.name],
        tokens=tokens,
        rank=op.rank,
        down_rows=op.down.shape[0],
        down_row_bytes=down.strides[0],
        up_row_bytes=up.strides[0],
        terms_pitch=terms_pitch(op),
        k_warps=k_warps,
        rounds=rounds,
        epsilon=op.epsilon,
    )
    warps, column_bytes = k_warps * row_warps, at_once * FLOAT32.itemsize
    x_bytes = held_tokens * 2 * (k_warps * MIXER_COLUMNS + ROW_PADDING)
    shared = k_warps * column_bytes + max(x_bytes, warps * _TILE * column_bytes)
    grid = token_blocks, ceil_div(row_tiles, row_warps), op.streams
    yield KernelCall("mixers", f"mixer_down_{at_once}", grid, warps, p, shared, percent)

    warps, grid = op.streams * column_tiles, (token_blocks, ceil_div(width, rounds * column_tiles * _TILE), 1)
    shared = warps * at_once * _TILE * 2 + held_tokens * (up.strides[0] + 2 * ROW_PADDING)
    yield KernelCall("mixers", f"mixer_up_{at_once}", grid, warps, p, shared, percent)


def _even_share(count: int, most: int) -> int:
    """Returns the size of each of the fewest equal shares of `count` that have at most `most`."""
    return ceil_div(count, ceil_div(count, most))


def ngram_calls(op: NgramMemory, memory: Memory, tokens: int) -> Iterator[KernelCall]:
    (page, offset), streams = memory.layout.places[op.cache], op.out.width // op.width
    p = params.NgramParams(
        step=memory.step,
        page_table=memory.page_table,
        state_offset=offset,
        streams=memory.address(op.out),
        keys_and_value=memory.address(op.keys_and_value),
        match_gains=memory.address(op.match_gains),
        norm=memory.address(op.norm),
        convolution=memory.address(op.convolution),
        **memory.workspace_of(op),
        state_page=page - memory.layout.state_pages,
        count=streams,
        width=op.width,
        taps=op.convolution.shape[0],
        dilation=op.dilation,
        epsilon=op.epsilon,
    )
    yield KernelCall("ngrams", "ngram_gate", (tokens, streams, 1), min(ceil_div(op.width, 128), 16), p)
    yield KernelCall("ngrams", "ngram_convolve", (tokens, ceil_div(op.out.width, 512), 1), 16, p)
