"""The launches of sparse attention: ptx/decoder/index.cu and sparse_attention.cu."""

from collections.abc import Iterator

from ...._core.sizes import ceil_div, runs
from ..._program import Attention, Buffer, Index
from .. import params
from ..attention import Decode, Flash, size_class
from ..memory import Memory, pitch_of
from ..params import INDEX_WARPS, MAX_SEQUENCES, SELECT_WARPS
from ..workspace import SCORED_TOKENS, scores_pitch
from .kernel_call import BESIDE_PRODUCTS, KernelCall

_WARPS_ON_AN_SM, _MOST_SPLITS = 8, 64  # These are for the attention itself.
_TOKENS_FOR_A_WARP = 32  # The scores of a longer segment are shared among several warps for each run of groups.


def _choice(op: Index | Attention, chosen: Buffer, memory: Memory) -> params.Choice:
    sizes = pitch_of(chosen.width), chosen.width, op.group_positions
    return params.Choice(memory.address(chosen), *sizes, op.hides_first)


def index_calls(
    op: Index, memory: Memory, step: int, tokens: int, span_tokens: int, width: int
) -> Iterator[KernelCall]:
    """The first `span_tokens` are of one segment. Each other segment has `width` tokens, or any number if that is 0."""
    group, offset = memory.layout.places[op.cache]
    p = params.IndexParams(
        step=step,
        page_table=memory.page_table_of(group),
        cache_offset=offset,
        **memory.place_of_state(op.recent),
        qk=memory.address(op.qk) + op.start * op.qk.dtype.itemsize,
        query_norm=memory.address(op.query_norm),
        key_norm=memory.address(op.key_norm),
        frequencies=memory.frequencies[op.rope].pointer,
        **memory.workspace_of(op),
        choice=_choice(op, op.out, memory),
        heads=op.heads,
        head_size=op.head_size,
        qk_pitch=pitch_of(op.qk.width),
        scores_pitch=scores_pitch(op),
        epsilon=op.epsilon,
        rope_gain=op.rope.gain,
    )
    yield KernelCall("index", "index_keys", (tokens, ceil_div(op.heads + 1, INDEX_WARPS), 1), INDEX_WARPS, p)
    if op.only_caches:
        return
    symbol = f"index_scores_{128 if op.head_size <= 128 else 256}"
    for part in runs(tokens, SCORED_TOKENS):
        own, count = params.IndexParams.from_buffer_copy(p), part.stop - part.start
        own.first_token, own.tokens, own.first_segment = part.start, count, 0 < span_tokens <= part.start
        if part.start < span_tokens:
            segments, longest = 1, count
        else:
            segments, longest = count // width if width else min(tokens, MAX_SEQUENCES), width or count
        depth = ceil_div(longest, _TOKENS_FOR_A_WARP)
        # Many of the segments that a step has room for are often missing, so each gets a fair part of the GPU.
        grid = max(2 * memory.chip.sm_count // (segments * depth), memory.chip.sm_count // 8), segments, depth
        yield KernelCall("index", symbol, grid, INDEX_WARPS, own)
        yield KernelCall("index", "index_select", (count, 1, 1), SELECT_WARPS, own)


def most_splits(op: Attention, memory: Memory, tokens: int) -> int:
    """Returns the splits of each token's keys that fill the GPU, for tokens outside whole spans."""
    to_fill = _WARPS_ON_AN_SM * memory.chip.sm_count // (tokens * Decode(op, memory.chip).head_tiles)
    return max(min(to_fill, _MOST_SPLITS, Flash.most_splits(tokens)), 1)


def attention_call(op: Attention, p: params.AttentionParams, memory: Memory, tokens: int) -> KernelCall:
    assert op.chosen is not None
    own = params.SparseParams(p, _choice(op, op.chosen, memory))
    grid = Decode(op, memory.chip).head_tiles * p.most_splits, tokens, 1
    symbol = f"sparse_attention_{op.kv_bits}_{size_class(op)}"
    return KernelCall("sparse_attention", symbol, grid, 1, own, 0, BESIDE_PRODUCTS)
