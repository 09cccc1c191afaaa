"""Turns a program's operations into kernel launches, for a step of some number of tokens."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, assert_never

from ..._core.operands import Operands, Views, addresses_of, layouts_of
from ..._core.packed import Packed
from ..._core.sizes import ceil_div, runs
from ..._core.view import View
from ..._plan.kernels.direct import Direct, shared_percent
from ..._plan.kernels.gemm import Gemm
from ..._plan.launch import Plan
from ..._plan.problem import describe
from ..._runtime import launches
from ..._runtime.caches import memoize
from ..._runtime.gemv import prepare
from ..._runtime.launches import Enqueue
from ..._runtime.params import ACTIVATION_NUMBERS, TYPE_NUMBERS, Matrix, Strided
from .._program import (
    ActivateAndMul,
    AddMoments,
    AddToStreams,
    Attention,
    Buffer,
    DeltaNet,
    Embed,
    Index,
    Linear,
    Mamba2,
    Mixer,
    NgramMemory,
    NgramRows,
    Operation,
    Recurrence,
    RmsNorm,
    Shift,
    SigmoidGate,
    SoftCap,
    TopK,
)
from . import params
from .arguments import attention_params, delta_net_params, router_params
from .attention import Context, Decode, Flash, size_class
from .calls import sparse, streams
from .calls.kernel_call import BESIDE_PRODUCTS
from .delta_net import SCAN_COLUMNS, convolved_heads, most_chunks, state_columns, step_shared_bytes
from .memory import Memory, pitch_of
from .params import (
    DECODE_WARPS,
    DENSE_COLUMNS,
    DENSE_ROWS,
    FEW_TOKENS,
    ROPE_WARPS,
    SAMPLER_WARPS,
    SCAN_WARPS,
    STATE_WARPS,
    TILE_HEADS,
)

# Up to this many keys are not split, since joining splits takes about as long as they do. It goes by the head size.
# Larger heads have no decode kernel, since flash attention is as fast for them after a short context, and then faster.
_UNSPLIT_KEYS = {64: 384, 128: 384, 256: 128}
# A split has at least this many tiles of 16 keys.
_SPLIT_TILES, _SPLIT_TILES_IN_A_BATCH, _SPLIT_TILES_IN_A_SPAN = 4, 16, 256
_JOINING_CTAS = 2048  # About this many thread blocks of join_splits fill a GPU.
_SEGMENTS_AT_ONCE = 6  # DeltaNet's scan has thread blocks for this many segments, since those with none take time too.
_describe = memoize(1024)(describe)

Launch = Callable[[bool], Enqueue]  # Its argument says whether it may overlap the launch before it.


def in_order(steps: Iterable[Launch]) -> Enqueue:
    """Chains launches so that each may overlap the one before. The first waits for all earlier work to end."""
    return launches.in_turn([step(at > 0) for at, step in enumerate(steps)])


class Launcher:
    """Makes the launches for a step of `tokens` tokens.

    spans: how many whole spans the first segment has. If there are any, each other segment is a single token.
    is_decode: whether every segment is a single token, followed by its `drafts`.
    context: how those segments' attention reads the cache.
    is_drafting: whether the launches make drafts, and so have one token for each sequence, and inputs of their own.
    """

    def __init__(
        self,
        memory: Memory,
        tokens: int,
        *,
        spans: int = 0,
        is_decode: bool = False,
        context: Context = Context.SHORT,
        drafts: int = 0,
        is_drafting: bool = False,
    ) -> None:
        self._memory, self._chip, self._tokens, self._sequences = memory, memory.chip, tokens, tokens // (drafts + 1)
        self._is_decode, self._context, self._drafts = is_decode, context, drafts
        self._reads_apart = is_decode and context is not Context.SHARED
        self._span_tokens = spans * params.PAGE_TOKENS
        self._fresh = FEW_TOKENS if drafts else 1  # The kernels are compiled for this many new tokens of one sequence.
        self._step = memory.draft_step if is_drafting else memory.step

    def of(self, operations: Iterable[Operation]) -> Iterator[Launch]:
        before = None
        for shape, group in itertools.groupby(operations, _shape_of_norm):
            alike = list(group)
            if shape:
                norms, before = [each for each in alike if isinstance(each, RmsNorm)], None
                yield from (self._norms(norms[each]) for each in runs(len(norms), params.MOST_NORMS))
                continue
            for op, after in itertools.pairwise([*alike, None]):
                assert op is not None
                if isinstance(op, Linear) and _can_run_beside(op, before):
                    yield self._dense(op, self._operands(op, op.w.shape[-2]), may_run_beside=True)
                elif isinstance(op, Mixer):
                    yield from self._mixer(op, _addition_in(op, before))
                elif not (isinstance(after, Mixer) and _addition_in(after, op)):
                    yield from self._bind(op)
                before = op

    def product(self, linear: Linear, rows: int) -> Launch:
        """Returns the launch for a layer's first `rows` rows."""
        operands = self._operands(linear, rows)
        return self._packed(operands, linear.activation) if linear.w.is_packed else self._dense(linear, operands)

    def sample(self, logits: Buffer, draft: int = 0, ids: int | None = None) -> Launch:
        """Returns the launch that chooses each output's token or, with `draft`, its draft of that number.

        It chooses among the first `ids`, or else among all.
        """
        memory, sizes = self._memory, (ids or logits.width, pitch_of(logits.width))
        penalized, results = memory.scratch["penalized"].pointer, ctypes.addressof(memory.results)
        # The model's step and the drafting passes have inputs of their own, and each one's sampler writes the other's.
        if draft:
            other = memory.step
        elif self._drafts and memory.draft_source.operations:
            other = memory.draft_step
        else:
            other = 0
        p = params.SamplerParams(self._step, other, memory.address(logits), penalized, results, *sizes, draft)
        return self._launch("sample", "sample", (self._tokens, 1, 1), SAMPLER_WARPS, p)

    def draft_from_text(self) -> Launch:
        step = ctypes.c_uint64(self._memory.step)
        return self._launch("drafts", "draft_from_text", (self._sequences, 1, 1), 32, step)

    def fill(self, target: View, word: int) -> Launch:
        """Returns a launch that fills memory with a word. It runs beside the launch before, once that lets it start."""
        p = params.FillParams(target.pointer, target.nbytes // 16, word)
        return self._launch("tokens", "fill", (self._chip.sm_count, 1, 1), 16, p)

    def _launch(
        self,
        cubin: str,
        symbol: str,
        grid: tuple[int, int, int],
        warps: int,
        p: ctypes.Structure | ctypes.c_uint64,
        shared: int = 0,
        percent: int = 0,
    ) -> Launch:
        """`percent` is the share of an SM's shared memory to ask for.

        It belongs to the kernel, so it must be the same for all models. An SM has to drain between two kernels whose
        shares differ.
        """
        percent = max(percent, shared_percent(self._chip))
        plan = Plan(cubin, symbol, grid, (32 * warps, 1), shared_bytes=shared, shared_percent=percent)
        return lambda overlap: launches.bind(self._memory.device, plan, p, overlap=overlap and self._chip.has_tma)

    def _bind(self, operation: Operation) -> Iterator[Launch]:
        at, step, each_token = self._memory.address, self._step, (self._tokens, 1, 1)
        p: ctypes.Structure
        sizes: tuple[int, ...]
        match operation:
            case Embed(table, out, scale):
                (rows, global_scale), pitch = _rows(self._memory.weights[table]), pitch_of(out.width)
                table_type = TYPE_NUMBERS.get(table.format.name, 0)
                p = params.EmbedParams(step, rows, global_scale * scale, at(out), table_type, pitch)
                yield self._launch("tokens", "embed", each_token, min(ceil_div(pitch, 256), 16), p)
            case RmsNorm():
                yield self._norms([operation])
            case ActivateAndMul(gate, up, out, activation):
                count = self._tokens * out.slots * pitch_of(out.width)
                p = params.ActivateAndMulParams(at(gate), at(up), at(out), ACTIVATION_NUMBERS[activation], count)
                yield self._launch("tokens", "activate_and_mul", (ceil_div(count, 256), 1, 1), 8, p)
            case SoftCap(x, cap):
                quads = self._tokens * pitch_of(x.width) // 4
                p = params.SoftCapParams(at(x), quads, cap)
                yield self._launch("tokens", "soft_cap", (ceil_div(quads, 256), 1, 1), 8, p)
            case SigmoidGate(x, gates, column):
                sizes = x.width, pitch_of(x.width), pitch_of(gates.width)
                first_gate = at(gates) + (column or 0) * gates.dtype.itemsize
                p = params.SigmoidGateParams(at(x), first_gate, *sizes, column is not None)
                yield self._launch("tokens", "sigmoid_gate", (self._tokens, ceil_div(x.width, 512), 1), 8, p)
            case TopK(logits):
                router = router_params(operation, self._memory)
                router.step, shared = step, (params.ROUTE_BYTES + params.ROUTE_TERMS_BYTES) * logits.width
                p = params.RouteParams(router, at(operation.choice_bias), at(operation.scales))
                yield self._launch("tokens", "route", each_token, 1, p, shared)
            case AddMoments(x, ids, matrices):
                sums, slots = self._memory.moments[operation], ids.width if ids else 1
                sizes = self._tokens, slots, pitch_of(slots), x.slots, pitch_of(x.width)
                p = params.MomentsParams(step, at(x), at(ids), sums.pointer, *sizes)
                yield self._launch("tokens", "add_moments", (sums.shape[1], matrices, 1), 8, p)
            case Linear():
                yield self.product(operation, operation.w.shape[-2])
            case AddToStreams():
                yield self._launch(*streams.add_call(operation, self._memory, self._tokens))
            case Mixer():
                yield from self._mixer(operation, None)
            case NgramRows():
                pass  # The host has filled its buffer.
            case NgramMemory():
                yield from (self._launch(*each) for each in streams.ngram_calls(operation, self._memory, self._tokens))
            case Index():
                width = self._drafts + 1 if self._is_decode or self._span_tokens else 0
                calls = sparse.index_calls(operation, self._memory, step, self._tokens, self._span_tokens, width)
                yield from (self._launch(*each) for each in calls)
            case Shift(x, out, state):
                place, pitch = self._memory.place_of_state(state), pitch_of(x.width)
                p = params.ShiftParams(step, self._memory.page_table, x=at(x), out=at(out), pitch=pitch, **place)
                yield self._launch("drafts", "shift", (self._tokens, ceil_div(pitch, 512), 1), 4, p)
            case Attention(only_caches=True):
                yield self._write_cache(operation)
            case Attention(chosen=Buffer()):
                yield self._write_cache(operation)
                yield from self._sparse(operation)
            case Attention(kv_bits=16) if self._reads_apart and size_class(operation) in _UNSPLIT_KEYS:
                yield self._decode(operation)
            case Attention():
                yield self._write_cache(operation)
                yield from self._flash(operation)
            case DeltaNet() | Mamba2():
                yield from self._recurrence(operation)
            case _:
                assert_never(operation)

    def _mixer(self, op: Mixer, before: AddToStreams | None) -> Iterator[Launch]:
        return (self._launch(*each) for each in streams.mixer_calls(op, before, self._memory, self._step, self._tokens))

    def _norms(self, norms: list[RmsNorm]) -> Launch:
        at, (first, *_) = self._memory.address, norms
        width = first.x.width // first.groups
        p = params.NormParams(self._step if first.gathers else 0, pitch_of(first.x.width), width)
        for number, op in enumerate(norms):
            pointers = map(at, (op.x, op.weight, op.factor, op.out))
            p.norms[number] = params.Norm(*pointers, TYPE_NUMBERS[op.out.dtype.name], op.adds, op.epsilon)
        most = 1 << (len(norms) - 1).bit_length()
        warps = min(ceil_div(width, 256 if most <= 2 else 128), 32 if most == 1 else params.CHAIN_WARPS)
        return self._launch("tokens", f"rms_norm_{most}", (self._tokens, first.groups, 1), warps, p)

    def _operands(self, linear: Linear, rows: int) -> Views:
        """Returns a layer's operands as views. The axes of its vectors are token, slot and column."""
        weights = self._memory.weights

        def view(buffer: Buffer) -> View:
            whole = self._memory.buffers[buffer][: self._tokens]
            if linear.groups == 1:
                return whole
            width, step = buffer.width // linear.groups, whole.dtype.itemsize
            return whole.restride((self._tokens, linear.groups, width), (whole.strides[0], width * step, step))

        out = view(linear.out)[..., linear.start : linear.start + rows]
        out = out[:, 0] if linear.topk_weights else out
        ids, topk_weights = (
            view(each)[:, 0, : each.width] if each else None for each in (linear.experts, linear.topk_weights)
        )
        return Operands(
            w=weights[linear.w] if rows == linear.w.shape[-2] else weights[linear.w][:rows],
            x=view(linear.x),
            up=weights[linear.up] if linear.up else None,
            bias=weights[linear.bias][:rows] if linear.bias else None,
            experts=ids,
            expert_weights=topk_weights,
            residual=out if linear.adds else None,
            out=out,
        )

    def _packed(self, operands: Views, activation: str | None) -> Launch:
        kernel = None
        if self._span_tokens:  # Only the GEMM gives a token the same bits however many others there are.
            kernel = Gemm.kernel
        elif self._tokens == 1:  # Only `direct` asks for the same shared memory as its neighbours.
            kernel = Direct.kernel

        def bind(overlap: bool) -> Enqueue:
            prepared = prepare(_describe(layouts_of(operands), activation), kernel, overlap, True)
            workspace = self._memory.scratch["workspace"]
            assert prepared.scratch_bytes <= workspace.nbytes
            return prepared.bind_with(addresses_of(operands), workspace.pointer)

        return bind

    def _dense(self, linear: Linear, operands: Operands[Any, Any], *, may_run_beside: bool = False) -> Launch:
        w, x, _, _, ids, topk_weights, _, out = operands
        assert out is not None
        *_, rows, pitch = w.shape
        slots = linear.experts.width if linear.experts else linear.groups
        p = params.DenseParams(
            w=Strided(w.pointer, w.strides[0], 0, w.strides[-2]),
            x=_by_token_and_slot(x),
            out=_by_token_and_slot(out[:, None] if topk_weights else out),
            experts=_by_token_and_slot(ids),
            topk_weights=_by_token_and_slot(topk_weights),
            bias=self._memory.address(linear.bias),
            activation=ACTIVATION_NUMBERS[linear.activation or "none"],
            out_type=TYPE_NUMBERS[out.dtype.name],
            rows=rows,
            pitch=pitch,
            tokens=self._tokens,
            summed_slots=slots if topk_weights else 1,
            adds=linear.adds,
        )
        each_pass = ceil_div(rows, DENSE_ROWS), 1 if topk_weights else slots
        # A small layer takes as long as one warp's steps, so it gets more warps and more thread blocks. Whole spans
        # keep to one way, since their bits must not depend on how many there are.
        ctas = ceil_div(self._tokens, 1 if ids else 8) * math.prod(each_pass)
        is_small = ctas < 2 * self._chip.sm_count and not self._span_tokens
        vectors = 8 if ids or is_small or self._tokens <= 8 else 32
        grid = ceil_div(self._tokens, 1 if ids else vectors), *each_pass
        warps = min(ceil_div(pitch, DENSE_COLUMNS), 16 if is_small else 4)
        symbol = f"dense_{'beside' if may_run_beside and is_small else vectors}_{w.dtype}_{x.dtype}"
        return self._launch("dense", symbol, grid, warps, p, warps * vectors * DENSE_ROWS * 4)

    def _decode(self, op: Attention) -> Launch:
        sizes, p = Decode(op, self._chip), attention_params(op, self._memory)
        p.step, p.counts = self._step, self._memory.scratch["arrivals"].pointer
        p.most_splits = sizes.most_splits(self._tokens, self._context is Context.LONG)
        p.unsplit_keys = _UNSPLIT_KEYS[size_class(op)]
        has_few = self._tokens <= (FEW_TOKENS if size_class(op) > 128 else 1)
        p.split_tiles = _SPLIT_TILES if has_few else _SPLIT_TILES_IN_A_BATCH
        symbol = f"decode_attention_{self._fresh}_{size_class(op)}"
        grid = sizes.head_tiles * p.most_splits, self._tokens, 1
        shared = sizes.shared_bytes(DECODE_WARPS, fresh=self._fresh)
        percent = self._percent_for(sizes.shared_bytes(DECODE_WARPS, TILE_HEADS, self._fresh))
        return self._launch("attention", symbol, grid, DECODE_WARPS, p, shared, percent)

    def _percent_for(self, shared_bytes: int) -> int:
        return ceil_div(100 * shared_bytes, self._chip.shared_bytes_each(1))

    def _write_cache(self, op: Attention) -> Launch:
        p = attention_params(op, self._memory)
        grid = self._tokens, ceil_div(op.heads + 2 * op.kv_heads, ROPE_WARPS), 1
        p.step, symbol = self._step, f"rope_and_cache_{op.kv_bits}_{size_class(op)}"
        return self._launch("flash_attention", symbol, grid, ROPE_WARPS, p, percent=BESIDE_PRODUCTS)

    def _flash(self, op: Attention) -> Iterator[Launch]:
        """Yields the launches that attend for any whole spans, and then those for the other tokens."""
        in_prefill, others = Flash.for_prefill(op, self._chip), self._tokens - self._span_tokens
        if self._span_tokens:
            p = attention_params(op, self._memory)
            p.span_tokens = self._span_tokens
            p.most_splits, p.split_tiles = in_prefill.span_splits, _SPLIT_TILES_IN_A_SPAN
            yield from self._attend(
                in_prefill, p, self._span_tokens, in_prefill.tiles(self._span_tokens) * p.most_splits
            )
        if others:
            has_single_tokens, p = self._is_decode or self._span_tokens > 0, attention_params(op, self._memory)
            sizes = Flash(op, self._chip) if has_single_tokens else in_prefill
            p.first_token, p.most_splits = self._span_tokens, sizes.most_splits(others)
            p.split_tiles = _SPLIT_TILES if has_single_tokens else _SPLIT_TILES_IN_A_BATCH
            yield from self._attend(sizes, p, others, sizes.ctas)

    def _attend(self, sizes: Flash, p: params.AttentionParams, tokens: int, ctas: int) -> Iterator[Launch]:
        p.step, p.counts = self._step, self._memory.scratch["split counts"].pointer
        percent = max(self._percent_for(sizes.shared_bytes), BESIDE_PRODUCTS)
        yield self._launch("flash_attention", sizes.symbol, (ctas, 1, 1), sizes.warps, p, sizes.shared_bytes, percent)
        yield from self._join_splits(sizes.op, p, tokens)

    def _sparse(self, op: Attention) -> Iterator[Launch]:
        """Yields the launches that attend for any whole spans, whose keys are never split, and then for the rest."""
        for first, tokens in (0, self._span_tokens), (self._span_tokens, self._tokens - self._span_tokens):
            if tokens:
                p = attention_params(op, self._memory)
                p.step, p.counts, p.first_token = self._step, self._memory.scratch["split counts"].pointer, first
                p.most_splits = 1 if first < self._span_tokens else sparse.most_splits(op, self._memory, tokens)
                yield self._launch(*sparse.attention_call(op, p, self._memory, tokens))
                yield from self._join_splits(op, p, tokens)

    def _join_splits(self, op: Attention, p: params.AttentionParams, tokens: int) -> Iterator[Launch]:
        if p.most_splits > 1:
            # Few tokens have many splits, and need a thread for each pair of columns. Many often have none to join.
            size = size_class(op)
            shares = min(ceil_div(p.heads * size // 2, 32 * ROPE_WARPS), ceil_div(_JOINING_CTAS, tokens))
            yield self._launch(
                "flash_attention", f"join_splits_{size}", (tokens, shares, 1), ROPE_WARPS, p, 0, BESIDE_PRODUCTS
            )

    def _recurrence(self, op: Recurrence) -> list[Launch]:
        p = delta_net_params(op, self._memory)
        if self._is_decode:
            grid, shared = (op.value_heads, self._sequences, 1), step_shared_bytes(self._fresh)
            percent = self._percent_for(shared)
            symbol = f"{'mamba' if isinstance(op, Mamba2) else 'delta'}_step_{self._fresh}"
            return [self._launch("delta_net", symbol, grid, STATE_WARPS, p, shared, percent)]
        segments = min(self._tokens - self._span_tokens + (1 if self._span_tokens else 0), params.MAX_SEQUENCES)
        each_head = self._tokens, ceil_div(convolved_heads(op), SCAN_WARPS), 1
        each_chunk = most_chunks(self._tokens, segments), ceil_div(op.key_heads, SCAN_WARPS), 1
        each_state = op.value_heads, state_columns(op) // SCAN_COLUMNS, min(segments, _SEGMENTS_AT_ONCE)
        convolve, solve, scan, finish = (
            self._launch("delta_prefill", symbol, grid, SCAN_WARPS, p, shared, BESIDE_PRODUCTS)
            for symbol, grid, shared in (
                ("delta_convolve", each_head, 0),
                ("delta_solve", each_chunk, params.SOLVE_SHARED_BYTES),
                ("delta_scan", each_state, params.SCAN_SHARED_BYTES),
                ("delta_finish", each_head, 0),
            )
        )
        return [convolve, solve, lambda _: scan(False), finish]


def _shape_of_norm(op: Operation) -> tuple[int, int] | None:
    """Consecutive norms of one shape share a launch, unless they gather tokens."""
    return (op.x.width, op.groups) if isinstance(op, RmsNorm) and not op.gathers else None


def _addition_in(mixer: Mixer, before: Operation | None) -> AddToStreams | None:
    """Returns the operation before a mixer, if the mixer's launches can do it too."""
    if isinstance(before, AddToStreams) and before.shares and before.out == mixer.x and not mixer.gathers:
        return before
    return None


def _can_run_beside(linear: Linear, before: Operation | None) -> bool:
    """Returns whether a dense layer need not wait for the operation before it.

    A product that has several vectors, or runs by `direct`, lets the next launch start only once its own x is ready.
    """
    if linear.w.is_packed or linear.experts or linear.adds or not isinstance(before, Linear):
        return False
    is_apart = before.out != linear.out or before.start + before.w.shape[-2] <= linear.start
    return before.w.is_packed and is_apart and before.out != linear.x and linear.out != before.x


def _rows(table: Packed | View) -> tuple[Matrix, float]:
    """Returns an embedding table as its kernel takes it, and its global scale."""
    scale = table.global_scale if isinstance(table, Packed) else 1.0
    assert isinstance(scale, float)
    return Matrix(*(Strided(view.pointer, step=view.strides[0]) for view in table.views)), scale


def _by_token_and_slot(view: View | None) -> Strided:
    if view is None:
        return Strided()
    return Strided(view.pointer, view.strides[0], view.strides[1] if view.shape[1] > 1 else 0, view.dtype.itemsize)
