"""A program's operations in numpy. Activations and any recurrent state are float32."""

import math
from typing import assert_never

import numpy as np

from ..._core.formats import FLOAT32, INT32, NDArray
from ..._core.sizes import runs
from ..._cpu.activations import ACTIVATIONS, sigmoid
from ..._cpu.rows import piece_rows
from ..._ops.gemv import gated_gemv, gemv
from .._cache.layout import CacheLayout
from .._cache.spec import CacheSpec, PerPosition, RecurrentState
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
    Program,
    Recurrence,
    RmsNorm,
    Shift,
    SigmoidGate,
    SoftCap,
    TopK,
)
from .._runner import Segment
from .._weights import Weight, read_all
from .index import choose_groups, seen_positions
from .kv_cache import KvCache, key_rotation, position_bytes
from .norms import rms_norm
from .recent import with_recent
from .recurrence import SavedStates, recur
from .streams import mix, recall


class Interpreter:
    def __init__(self, program: Program, page_tokens: int) -> None:
        self._program = program
        self._weights = read_all(program.parts(Weight), lambda w: w.read(), "reading")
        self.layout = CacheLayout({each: _cache_bytes(each, page_tokens) for each in program.caches}, page_tokens)
        self.moments = {each: np.zeros(each.shape, FLOAT32) for each in program.moments}
        self._batch: list[Segment] = []
        self.buffers: dict[Buffer, NDArray] = {}  # These hold what the last `forward` left in them.
        self.saved_states: SavedStates = {}

    def forward(self, batch: list[Segment], operations: list[Operation], *, keeps_buffers: bool = False) -> None:
        """Applies operations to a batch.

        With `keeps_buffers`, they start from what the last call left in the buffers.
        """
        self._batch = batch
        if not keeps_buffers:
            self.buffers = self._new_buffers(sum(each.stop - each.start for each in batch))
        self._apply_all(operations, self.buffers, [])

    def _new_buffers(self, tokens: int) -> dict[Buffer, NDArray]:
        return {
            each: np.empty((tokens, each.slots, each.width), INT32 if each.dtype == INT32 else FLOAT32)
            for each in self._program.parts(Buffer)
        }

    def head(self, tokens: list[int]) -> NDArray:
        """Returns the logits after these tokens of the last batch."""
        buffers = self._new_buffers(len(tokens))
        self._apply_all(self._program.head, buffers, tokens)
        return buffers[self._program.logits][:, 0]

    @np.errstate(all="ignore")  # Whatever goes wrong shows as NaN in the logits.
    def _apply_all(self, operations: list[Operation], buffers: dict[Buffer, NDArray], gathered: list[int]) -> None:
        for operation in operations:
            match operation:
                case Embed(table, out, scale):
                    ids = [token for each in self._batch for token in each.sequence.ids[each.start : each.stop]]
                    rows = [self._weights[table][each] for each in ids]
                    buffers[out][:, 0] = [row.dequantize() for row in rows] if table.is_packed else rows
                    buffers[out] *= scale
                case RmsNorm(x, _, out):
                    self._norm(operation, self.buffers[x][gathered] if operation.gathers else buffers[x], buffers[out])
                case Linear():
                    self._multiply(operation, buffers)
                case AddMoments():
                    _add_moments(self.moments[operation], operation, buffers)
                case ActivateAndMul(gate, up, out, activation):
                    buffers[out][:] = ACTIVATIONS[activation](buffers[gate]) * buffers[up]
                case SoftCap(x, cap):  # An infinity becomes NaN and not the cap, so that an overflow is reported.
                    buffers[x][:] = np.where(np.isfinite(buffers[x]), cap * np.tanh(buffers[x] / cap), np.nan)
                case SigmoidGate(x, gates, column):
                    buffers[x] *= sigmoid(buffers[gates][..., slice(x.width) if column is None else [column]])
                case TopK(logits, experts, topk_weights):
                    buffers[experts][:], buffers[topk_weights][:] = self._route(operation, buffers[logits])
                case AddToStreams(x, shares, out):
                    streams = buffers[out].reshape(len(buffers[x]), -1, x.width)
                    streams[:] = streams + buffers[shares].swapaxes(1, 2) * buffers[x] if shares else buffers[x]
                case Mixer(x, _, _, _, shares, out):
                    streams = self.buffers[x][gathered] if operation.gathers else buffers[x]
                    mixed, new_shares = mix(operation, self._weights, streams.reshape(len(streams), -1, out.width))
                    buffers[out][:, 0] = mixed
                    if shares:
                        buffers[shares][:, 0] = new_shares
                case Attention() | Index() | DeltaNet() | Mamba2() | Shift() | NgramRows() | NgramMemory():
                    first = 0
                    for segment in self._batch:
                        own = slice(first, first + segment.stop - segment.start)
                        own_rows = {each: buffers[each][own, 0] for each in operation if isinstance(each, Buffer)}
                        self._apply_to_segment(operation, own_rows, segment)
                        first = own.stop
                case _:
                    assert_never(operation)

    def _apply_to_segment(
        self,
        op: Attention | Index | Recurrence | Shift | NgramRows | NgramMemory,
        rows: dict[Buffer, NDArray],
        segment: Segment,
    ) -> None:
        """Applies an operation that looks back over a sequence. `rows` has the segment's rows of its buffers."""
        out, weights, start = rows[op.out], self._weights, segment.start
        match op:
            case Attention():
                out[:] = self._attend(op, rows, segment)
            case Index():
                out[:] = choose_groups(
                    op, weights, rows[op.qk], self._state(op.recent, segment)[0], self.layout, segment
                )
            case Shift():
                out[:] = with_recent(self._state(op.cache, segment)[0], rows[op.x], start, 1)[:-1]
            case NgramRows(table):
                table.look_up(table.ngrams(segment.sequence.ids, start, segment.stop), out)
            case NgramMemory():
                streams = out.reshape(len(out), -1, op.width)
                (kept,) = self._state(op.cache, segment)
                out += recall(op, weights, rows[op.keys_and_value], streams, kept, start)
            case _:
                out[:] = recur(op, weights, rows[op.inputs], self._state(op.cache, segment), start, self.saved_states)

    def _norm(self, op: RmsNorm, x: NDArray, out: NDArray) -> None:
        y = rms_norm(x.reshape(len(x), op.groups, -1), op.epsilon).reshape(x.shape) * self._weights[op.weight]
        out[:] = (out + y if op.adds else y) * (self._weights[op.factor] if op.factor else 1)

    def _normed(self, x: NDArray, weight: Weight | None, epsilon: float) -> NDArray:
        return x if weight is None else rms_norm(x, epsilon) * self._weights[weight]

    def _multiply(self, linear: Linear, buffers: dict[Buffer, NDArray]) -> None:
        w, x = self._weights[linear.w], buffers[linear.x]
        x = x.reshape(len(x) * linear.groups, x.shape[1], -1)
        ids = buffers[linear.experts][:, 0] if linear.experts else None
        if linear.up:
            y = gated_gemv(w, self._weights[linear.up], x, experts=ids, activation=linear.activation or "silu")
        elif linear.w.is_packed:
            y = gemv(w, x, experts=ids)
        elif ids is None:
            y = _dense_product(w, x[:, 0])[:, None]
        else:
            x = np.broadcast_to(x, (*ids.shape, w.shape[2]))
            y = np.empty((*ids.shape, w.shape[1]), FLOAT32)
            for expert in np.unique(ids):
                y[ids == expert] = _dense_product(w[expert], x[ids == expert])
        if linear.topk_weights:
            y = buffers[linear.topk_weights] @ y
        if linear.bias:
            y += self._weights[linear.bias]
        if not linear.up:
            y = ACTIVATIONS[linear.activation](y)
        y = y.reshape(len(y) // linear.groups, y.shape[1], -1)
        out = buffers[linear.out][..., linear.start : linear.start + y.shape[-1]]
        out[:] = out + y if linear.adds else y

    def _attend(self, op: Attention, rows: dict[Buffer, NDArray], segment: Segment) -> NDArray:
        qkv, positions = rows[op.qkv], np.arange(segment.start, segment.stop)
        count = op.heads + op.kv_heads * (1 if op.keys_are_values else 2)
        # The axes are head, token and column.
        heads = qkv[:, op.start :][:, : count * op.head_size].reshape(len(qkv), count, -1).swapaxes(0, 1)
        queries, keys, values = np.split(heads, [op.heads, op.heads + op.kv_heads])
        values = keys if op.keys_are_values else values
        values = rms_norm(values, op.epsilon) if op.norms_values else values
        factors = op.rope.factors(positions)
        queries = op.rope.rotate(self._normed(queries, op.query_norm, op.epsilon), factors)
        keys = op.rope.rotate(self._normed(keys, op.key_norm, op.epsilon), factors)
        if op.key_offset:
            keys -= self._weights[op.key_offset].reshape(op.kv_heads, 1, -1)
        if op.kv_bits == 8:
            queries, keys = (each @ key_rotation(op.head_size) for each in (queries, keys))

        cache = KvCache(op, self.layout, segment.pages)
        cache.write(segment.start, np.stack([keys, values]))
        if op.only_caches:
            return np.zeros(op.out.width)
        first = op.cache.retention.first_needed(segment.start)
        keys, values = cache.read(first, segment.stop)[:, :, None]

        scores = queries.reshape(op.kv_heads, -1, *queries.shape[1:]) @ keys.swapaxes(2, 3) * op.score_scale
        ages = positions[:, None] - np.arange(first, segment.stop)
        windows = np.minimum(op.window, np.maximum(positions[:, None], 1)) if op.hides_first else op.window
        is_seen = (ages >= 0) & (ages < windows)
        if op.chosen:
            is_seen &= seen_positions(op, rows[op.chosen], positions)
        weights = _softmax(np.where(is_seen, scores, -np.inf))
        return (weights @ values).transpose(2, 0, 1, 3).reshape(len(qkv), -1)

    def _route(self, op: TopK, logits: NDArray) -> tuple[NDArray, NDArray]:
        total, chosen = op.routed_experts, op.routed_slots
        scores, shared = logits[..., :total], logits[..., total : total + op.experts.width - chosen]
        all_weights = sigmoid(scores) if op.choice_bias else _softmax(scores)
        ranked = all_weights + self._weights[op.choice_bias] if op.choice_bias else scores
        best = np.argsort(-ranked, kind="stable")[..., :chosen]
        weights = np.take_along_axis(all_weights, best, axis=-1)
        weights[np.isnan(scores).any(axis=-1)] = np.nan
        if op.normalize:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
        if op.scales:
            weights *= self._weights[op.scales][best]
        return np.append(best, np.full(shared.shape, total), axis=-1), np.append(weights, sigmoid(shared), axis=-1)

    def _state(self, spec: RecurrentState, segment: Segment) -> list[NDArray]:
        """Returns views of a layer's state in the sequence's pages. A sequence starts from zeros."""
        page, offset = self.layout.places[spec]
        ends = np.cumsum(list(map(math.prod, spec.shapes)))
        values = segment.state[page][offset // FLOAT32.itemsize :][: ends[-1]]
        if segment.start == 0:
            values[:] = 0
        return [part.reshape(shape) for part, shape in zip(np.split(values, ends[:-1]), spec.shapes, strict=True)]


def _cache_bytes(spec: CacheSpec, page_tokens: int) -> int:
    if isinstance(spec, PerPosition):
        return page_tokens * position_bytes(spec)
    return FLOAT32.itemsize * sum(map(math.prod, spec.shapes))


def _add_moments(sums: NDArray, op: AddMoments, buffers: dict[Buffer, NDArray]) -> None:
    x = buffers[op.x]
    ids = buffers[op.experts][:, 0] if op.experts else np.zeros(x.shape[:2], INT32)
    for expert in np.unique(ids):
        vectors = np.broadcast_to(x, (*ids.shape, op.x.width))[ids == expert]
        blocks = vectors.reshape(len(vectors), -1, sums.shape[-1]).swapaxes(0, 1)
        sums[expert, :-1] += blocks.swapaxes(1, 2) @ blocks
        sums[expert, -1, 0, 0] += len(vectors)


def _softmax(scores: NDArray) -> NDArray:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _dense_product(w: NDArray, x: NDArray) -> NDArray:
    """Multiplies a few rows at a time, so that the weights are never whole in float32."""
    return np.concatenate([x @ w[rows].astype(FLOAT32).T for rows in runs(len(w), piece_rows(w.shape[1]))], axis=1)
