"""Sparse attention, and its index: ptx/decoder/index.cu and sparse_attention.cu."""

from collections.abc import Iterator

from ...._core.sizes import ceil_div, runs
from ..._program import Attention, Buffer, Index
from .. import params
from ..attention import Decode, Flash, size_class
from ..buffers import pitch_of
from ..memory import Memory
from ..params import INDEX_WARPS, MAX_SEQUENCES, PAGE_TOKENS, SELECT_WARPS
from ..workspace import SCORED_TOKENS, scores_pitch
from .attention import flash_for_spans, join_splits, params_of, write_cache
from .kernel_call import BESIDE_PRODUCTS, KernelCall, StepShape

_WARPS_ON_AN_SM, _MOST_SPLITS = 8, 64  # These are for the attention itself.
_TOKENS_FOR_A_WARP = 32  # The scores of a longer segment are shared among several warps for each run of groups.


def _choice_params(op: Index | Attention, chosen: Buffer, memory: Memory) -> params.Choice:
    sizes = pitch_of(chosen.width), chosen.width, op.group_positions
    return params.Choice(memory.address(chosen), *sizes, op.hides_first)


def index(op: Index, step: StepShape) -> Iterator[KernelCall]:
    memory, tokens, span_tokens = step.memory, step.tokens, step.span_tokens
    group, offset = memory.layout.places[op.cache]
    p = params.IndexParams(
        step=step.inputs,
        page_table=memory.page_table_of(group),
        cache_offset=offset,
        **memory.place_of_state(op.recent),
        qk=memory.address(op.qk) + op.start * op.qk.dtype.itemsize,
        query_norm=memory.address(op.query_norm),
        key_norm=memory.address(op.key_norm),
        frequencies=memory.frequencies[op.rope].pointer,
        **memory.workspace_of(op),
        choice=_choice_params(op, op.out, memory),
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
        elif step.is_decode or step.spans:
            segments, longest = count // (step.drafts + 1), step.drafts + 1
        else:
            segments, longest = min(tokens, MAX_SEQUENCES), count
        depth = ceil_div(longest, _TOKENS_FOR_A_WARP)
        # Many of the segments that a step has room for are often missing, so each gets a fair part of the GPU.
        grid = max(2 * memory.chip.sm_count // (segments * depth), memory.chip.sm_count // 8), segments, depth
        yield KernelCall("index", symbol, grid, INDEX_WARPS, own)
        yield KernelCall("index", "index_select", (count, 1, 1), SELECT_WARPS, own)


def attend(op: Attention, step: StepShape) -> Iterator[KernelCall]:
    assert op.chosen is not None
    choice = _choice_params(op, op.chosen, step.memory)
    yield write_cache(op, step)
    if step.spans:  # Their keys are never split, so that their bits do not depend on the step.
        p = params_of(op, step)
        p.most_splits, p.dense_positions = 1, choice.budget * choice.group_positions
        if p.dense_positions >= PAGE_TOKENS:
            yield flash_for_spans(op, p, step)
        yield _attend(op, params.SparseParams(p, choice), step.span_tokens, step)
    if tokens := step.other_tokens:
        p = params_of(op, step)
        to_fill = _WARPS_ON_AN_SM * step.chip.sm_count // (tokens * Decode(op, step.chip).head_tiles)
        p.first_token, p.most_splits = step.span_tokens, max(min(to_fill, _MOST_SPLITS, Flash.most_splits(tokens)), 1)
        yield _attend(op, params.SparseParams(p, choice), tokens, step)
        yield from join_splits(op, p, tokens)


def _attend(op: Attention, p: params.SparseParams, tokens: int, step: StepShape) -> KernelCall:
    grid = Decode(op, step.chip).head_tiles * p.attention.most_splits, tokens, 1
    return KernelCall(
        "sparse_attention", f"sparse_attention_{op.kv_bits}_{size_class(op)}", grid, 1, p, 0, BESIDE_PRODUCTS
    )
