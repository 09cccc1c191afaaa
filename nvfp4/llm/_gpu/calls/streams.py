"""The operations on several residual streams: ptx/decoder/mixers.cu, mixer_prefill.cu and ngrams.cu."""

from collections.abc import Iterator

from ...._core.formats import BFLOAT16, FLOAT16, FLOAT32
from ...._core.sizes import ceil_div
from ...._runtime.params import TYPE_NUMBERS
from ..._program import AddToStreams, Mixer, NgramMemory
from .. import params
from ..memory import Memory
from ..params import (
    DENSE_ROWS,
    FEW_TOKENS,
    MIXER_COLUMNS,
    MIXER_SHARED_BYTES,
    MIXER_TILE,
    MIXER_TILE_WARPS,
    ROW_PADDING,
)
from ..workspace import terms_pitch
from .kernel_call import BESIDE_PRODUCTS, KernelCall, StepShape

_MOST_DOWN_WARPS = 16
_FEWER_DOWN_WARPS = 6  # With more than four tokens, this lets an SM hold the x of two thread blocks.
# From this many tokens on, a mixer runs in tiles. A whole span has more, so its bits do not depend on its step.
_MANY_TOKENS = 128


def add(op: AddToStreams, step: StepShape) -> KernelCall:
    grid = step.tokens, ceil_div(op.out.width, 1024), 1
    return KernelCall("mixers", "add_to_streams", grid, 8, _sum(op, step.memory))


def _sum(op: AddToStreams, memory: Memory) -> params.StreamsParams:
    return params.StreamsParams(*map(memory.address, (op.out, op.x, op.shares)), op.out.width // op.x.width, op.x.width)


def mix(op: Mixer, before: AddToStreams | None, step: StepShape) -> Iterator[KernelCall]:
    """Returns a mixer's launches, which also do the addition `before` it."""
    memory, tokens = step.memory, step.tokens
    down, up, width = memory.weights[op.down], memory.weights[op.up], op.out.width
    p = params.MixerParams(
        sum=_sum(before, memory) if before else params.StreamsParams(memory.address(op.x), 0, 0, op.streams, width),
        gathered=step.inputs if op.gathers else 0,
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
        epsilon=op.epsilon,
    )
    return _in_tiles(p) if tokens >= _MANY_TOKENS else _for_few_tokens(p)


def _in_tiles(p: params.MixerParams) -> Iterator[KernelCall]:
    streams, token_tiles = p.sum.count, ceil_div(p.tokens, MIXER_TILE)
    for symbol, grid, warps, shared in (
        ("norm", (streams, p.tokens, 1), MIXER_TILE_WARPS, 0),
        ("terms", (token_tiles, streams, ceil_div(p.down_rows, MIXER_TILE)), MIXER_TILE_WARPS, MIXER_SHARED_BYTES),
        ("hidden", (p.tokens, 1, 1), ceil_div(p.up_row_bytes, 32 * 4 * BFLOAT16.itemsize), 0),
        ("mix", (token_tiles, ceil_div(p.sum.width, MIXER_TILE), 1), MIXER_TILE_WARPS, MIXER_SHARED_BYTES),
    ):
        # If the first product started early, its thread blocks would double up on the first SMs to come free.
        yield KernelCall(
            "mixer_prefill", f"mixer_{symbol}", grid, warps, p, shared, BESIDE_PRODUCTS, may_overlap=symbol != "terms"
        )


def _for_few_tokens(p: params.MixerParams) -> Iterator[KernelCall]:
    streams, token_blocks, held_tokens = p.sum.count, ceil_div(p.tokens, FEW_TOKENS), min(p.tokens, FEW_TOKENS)
    most_warps = _MOST_DOWN_WARPS if held_tokens <= 4 else _FEWER_DOWN_WARPS
    warps = _even_share(ceil_div(p.sum.width, MIXER_COLUMNS), most_warps)
    squares_bytes = warps * FEW_TOKENS * FLOAT32.itemsize
    x_bytes = held_tokens * (warps * MIXER_COLUMNS + ROW_PADDING) * BFLOAT16.itemsize
    grid, shared = (token_blocks, ceil_div(p.down_rows, DENSE_ROWS), streams), max(x_bytes, DENSE_ROWS * squares_bytes)
    yield KernelCall("mixers", "mixer_down", grid, warps, p, squares_bytes + shared)

    gates_bytes = streams * FEW_TOKENS * DENSE_ROWS * FLOAT16.itemsize
    shared = gates_bytes + held_tokens * (p.up_row_bytes + ROW_PADDING * BFLOAT16.itemsize)
    yield KernelCall("mixers", "mixer_up", (token_blocks, p.sum.width // DENSE_ROWS, 1), streams, p, shared)


def _even_share(count: int, most: int) -> int:
    """Returns the size of each of the fewest equal shares of `count` that have at most `most`."""
    return ceil_div(count, ceil_div(count, most))


def recall(op: NgramMemory, step: StepShape) -> Iterator[KernelCall]:
    memory, tokens, streams = step.memory, step.tokens, op.out.width // op.width
    p = params.NgramParams(
        step=memory.step,
        page_table=memory.page_table,
        **memory.place_of_state(op.cache),
        streams=memory.address(op.out),
        keys_and_value=memory.address(op.keys_and_value),
        match_gains=memory.address(op.match_gains),
        norm=memory.address(op.norm),
        convolution=memory.address(op.convolution),
        **memory.workspace_of(op),
        count=streams,
        width=op.width,
        taps=op.convolution.shape[0],
        dilation=op.dilation,
        epsilon=op.epsilon,
    )
    yield KernelCall("ngrams", "ngram_gate", (tokens, streams, 1), min(ceil_div(op.width, 128), 16), p)
    yield KernelCall("ngrams", "ngram_convolve", (tokens, ceil_div(op.out.width, 512), 1), 16, p)
