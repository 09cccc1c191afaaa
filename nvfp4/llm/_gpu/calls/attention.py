"""Attention over all of a context or a window: ptx/decoder/attention.cu and flash_attention.cu."""

from collections.abc import Iterator

from ...._core.sizes import ceil_div
from ..._program import Attention
from ..arguments import attention_params
from ..attention import Context, Decode, Flash, size_class
from ..params import DECODE_WARPS, FEW_TOKENS, ROPE_WARPS, TILE_HEADS, AttentionParams
from .kernel_call import BESIDE_PRODUCTS, KernelCall, StepShape

# Up to this many keys are not split, since joining splits takes about as long as they do. It goes by the head size.
# Larger heads have no decode kernel, since flash attention is as fast for them after a short context, and then faster.
_UNSPLIT_KEYS = {64: 384, 128: 384, 256: 128}
# A split has at least this many tiles of 16 keys.
_SPLIT_TILES, _SPLIT_TILES_IN_A_BATCH, _SPLIT_TILES_IN_A_SPAN = 4, 16, 256
_JOINING_CTAS = 2048  # About this many thread blocks of join_splits fill a GPU.


def attend(op: Attention, step: StepShape) -> Iterator[KernelCall]:
    reads_apart = step.is_decode and step.context is not Context.SHARED
    if reads_apart and op.kv_bits == 16 and size_class(op) in _UNSPLIT_KEYS:
        yield _decode(op, step)
        return
    yield write_cache(op, step)
    if step.spans:
        p = params_of(op, step)
        p.most_splits = Flash.for_prefill(op, step.chip).span_splits
        yield flash_for_spans(op, p, step)
        yield from join_splits(op, p, step.span_tokens)
    if step.other_tokens:
        yield from _flash_for_others(op, step)


def params_of(op: Attention, step: StepShape) -> AttentionParams:
    p = attention_params(op, step.memory)
    p.step, p.counts = step.inputs, step.memory.scratch["split counts"].pointer
    return p


def write_cache(op: Attention, step: StepShape) -> KernelCall:
    symbol = f"rope_and_cache_{op.kv_bits}_{size_class(op)}"
    grid = step.tokens, ceil_div(op.heads + 2 * op.kv_heads, ROPE_WARPS), 1
    return KernelCall("flash_attention", symbol, grid, ROPE_WARPS, params_of(op, step), 0, BESIDE_PRODUCTS)


def flash_for_spans(op: Attention, p: AttentionParams, step: StepShape) -> KernelCall:
    sizes = Flash.for_prefill(op, step.chip)
    p.span_tokens, p.split_tiles = step.span_tokens, _SPLIT_TILES_IN_A_SPAN
    return _flash(sizes, p, sizes.tiles(step.span_tokens) * p.most_splits, step)


def join_splits(op: Attention, p: AttentionParams, tokens: int) -> Iterator[KernelCall]:
    if p.most_splits > 1:
        # Few tokens have many splits, and need a thread for each pair of columns. Many often have none to join.
        size = size_class(op)
        shares = min(ceil_div(p.heads * size // 2, 32 * ROPE_WARPS), ceil_div(_JOINING_CTAS, tokens))
        yield KernelCall(
            "flash_attention", f"join_splits_{size}", (tokens, shares, 1), ROPE_WARPS, p, 0, BESIDE_PRODUCTS
        )


def _flash_for_others(op: Attention, step: StepShape) -> Iterator[KernelCall]:
    has_single_tokens, p = step.is_decode or step.spans > 0, params_of(op, step)
    sizes = Flash(op, step.chip) if has_single_tokens else Flash.for_prefill(op, step.chip)
    p.first_token, p.most_splits = step.span_tokens, sizes.most_splits(step.other_tokens)
    p.split_tiles = _SPLIT_TILES if has_single_tokens else _SPLIT_TILES_IN_A_BATCH
    yield _flash(sizes, p, sizes.ctas, step)
    yield from join_splits(op, p, step.other_tokens)


def _flash(sizes: Flash, p: AttentionParams, ctas: int, step: StepShape) -> KernelCall:
    percent = max(step.percent_for(sizes.shared_bytes), BESIDE_PRODUCTS)
    return KernelCall("flash_attention", sizes.symbol, (ctas, 1, 1), sizes.warps, p, sizes.shared_bytes, percent)


def _decode(op: Attention, step: StepShape) -> KernelCall:
    sizes, p = Decode(op, step.chip), params_of(op, step)
    p.counts = step.memory.scratch["arrivals"].pointer
    p.most_splits = sizes.most_splits(step.tokens, step.context is Context.LONG)
    p.unsplit_keys = _UNSPLIT_KEYS[size_class(op)]
    has_few = step.tokens <= (FEW_TOKENS if size_class(op) > 128 else 1)
    p.split_tiles = _SPLIT_TILES if has_few else _SPLIT_TILES_IN_A_BATCH
    symbol = f"decode_attention_{step.fresh}_{size_class(op)}"
    grid = sizes.head_tiles * p.most_splits, step.tokens, 1
    shared = sizes.shared_bytes(DECODE_WARPS, fresh=step.fresh)
    percent = step.percent_for(sizes.shared_bytes(DECODE_WARPS, TILE_HEADS, step.fresh))
    return KernelCall("attention", symbol, grid, DECODE_WARPS, p, shared, percent)
