"""Runs a program with numpy. Activations, the KV cache and any recurrent state are float32."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._core.formats import FLOAT32, INT32, NDArray, Shape
from .._cpu.rows import piece_rows, runs
from .._ops.gemv import gated_gemv, gemv
from ._program import (
    Attention,
    Buffer,
    DeltaNet,
    Embed,
    Linear,
    Operation,
    Program,
    RmsNorm,
    SigmoidGate,
    SiluAndMul,
    TopK,
)
from ._runner import PageLayout, Segment
from ._sampling import Choice, choose, score
from ._weights import Weight, read_all

_IDLE_BYTES = 2 << 30


class CpuRunner:
    way, page_tokens, max_sequences = "numpy", 128, 64
    out_of_memory: type[Exception] = MemoryError

    def __init__(self, program: Program) -> None:
        self._program = program
        self._weights = read_all(program.parts(Weight), lambda w: w.read())
        states = [FLOAT32.itemsize * sum(map(math.prod, _state_shapes(each))) for each in program.delta_nets]
        self.layout = PageLayout(FLOAT32.itemsize * self.page_tokens * program.cached_values, states)
        self.max_idle_pages = _IDLE_BYTES // self.layout.page_bytes
        self._batch: list[Segment] = []
        self._buffers: dict[Buffer, NDArray] = {}  # as the last batch's body left them

    def room(self) -> int:
        return sys.maxsize

    def new_page(self) -> NDArray:
        return np.empty(self.layout.page_bytes // FLOAT32.itemsize, FLOAT32)

    def copy_page(self, target: NDArray, source: NDArray) -> None:
        target[:] = source

    def run(self, batch: list[Segment], steps: int, goes_on: Callable[[], bool]) -> Iterator[list[Choice]]:
        for step in range(steps):
            if step and not goes_on():
                return
            self._batch = [each._replace(start=each.start + step, stop=each.stop + step) for each in batch]
            ends = np.cumsum([each.stop - each.start for each in batch])
            self._buffers = self._new_buffers(ends[-1])
            self._apply_all(self._program.body, self._buffers, [])
            sampled = {end - 1: each.sequence for end, each in zip(ends, batch, strict=True) if each.samples}
            rows = list(self._head(list(sampled))) if sampled else []
            yield [
                choose(row, each.options, each.ids, each.prompt_tokens, each.mask)
                for row, each in zip(rows, sampled.values(), strict=True)
            ]

    def logits(self, tokens: int) -> NDArray:
        return self._head(list(range(tokens)))

    def score(self, next_ids: list[int]) -> list[Choice]:
        return list(map(score, self.logits(len(next_ids)), next_ids))

    def _new_buffers(self, tokens: int) -> dict[Buffer, NDArray]:
        return {
            each: np.empty((tokens, each.slots, each.width), INT32 if each.dtype == INT32 else FLOAT32)
            for each in self._program.parts(Buffer)
        }

    def _head(self, tokens: list[int]) -> NDArray:
        buffers = self._new_buffers(len(tokens))
        self._apply_all(self._program.head, buffers, tokens)
        return buffers[self._program.logits][:, 0]

    @np.errstate(all="ignore")  # what goes wrong shows as NaN in the logits
    def _apply_all(self, operations: list[Operation], buffers: dict[Buffer, NDArray], gathered: list[int]) -> None:
        for operation in operations:
            match operation:
                case Embed(table, out):
                    ids = [token for each in self._batch for token in each.sequence.ids[each.start : each.stop]]
                    rows = [self._weights[table][each] for each in ids]
                    buffers[out][:, 0] = [row.dequantize() for row in rows] if table.is_packed else rows
                case RmsNorm(x, weight, out, epsilon, gathers):
                    buffers[out][:] = self._normed(
                        self._buffers[x][gathered] if gathers else buffers[x], weight, epsilon
                    )
                case Linear():
                    self._multiply(operation, buffers)
                case SiluAndMul(gate, up, out):
                    buffers[out][:] = _silu(buffers[gate]) * buffers[up]
                case SigmoidGate(x, gates):
                    buffers[x] *= _sigmoid(buffers[gates][..., : x.width])
                case TopK(logits, experts, topk_weights):
                    buffers[experts][:], buffers[topk_weights][:] = _route(operation, buffers[logits])
                case Attention(x, out) | DeltaNet(x, out):
                    mix: Any = self._attend if isinstance(operation, Attention) else self._recur
                    first = 0
                    for segment in self._batch:
                        own = slice(first, first := first + segment.stop - segment.start)
                        buffers[out][own, 0] = mix(operation, buffers[x][own, 0], segment)

    def _normed(self, x: NDArray, weight: Weight | None, epsilon: float) -> NDArray:
        if weight is None:
            return x
        squares = np.square(x, dtype=np.float64).mean(axis=-1, keepdims=True)
        return x / np.sqrt(squares + epsilon) * self._weights[weight]

    def _multiply(self, linear: Linear, buffers: dict[Buffer, NDArray]) -> None:
        w, x = self._weights[linear.w], buffers[linear.x]
        ids = buffers[linear.experts][:, 0] if linear.experts else None
        if linear.up:
            y = gated_gemv(w, self._weights[linear.up], x, experts=ids)
        elif linear.w.is_packed:
            y = gemv(w, x, experts=ids)
        elif ids is None:
            y = _dense_product(w, x[:, 0])[:, None]
        else:
            y, x = np.empty((*ids.shape, w.shape[1]), FLOAT32), np.broadcast_to(x, (*ids.shape, w.shape[2]))
            for expert in np.unique(ids):
                y[ids == expert] = _dense_product(w[expert], x[ids == expert])
        if linear.topk_weights:
            y = buffers[linear.topk_weights] @ y
        if linear.bias:
            y += self._weights[linear.bias]
        out = buffers[linear.out][..., linear.start : linear.start + y.shape[-1]]
        out[:] = out + y if linear.adds else y

    def _attend(self, op: Attention, qkv: NDArray, segment: Segment) -> NDArray:
        positions = np.arange(segment.start, segment.stop)
        heads = qkv[:, op.start :].reshape(len(qkv), -1, op.head_size).swapaxes(0, 1)  # [head, token, column]
        queries, keys, values = np.split(heads, [op.heads, op.heads + op.kv_heads])
        factors = op.rope.factors(positions)
        queries = op.rope.rotate(self._normed(queries, op.query_norm, op.epsilon), factors)
        keys = op.rope.rotate(self._normed(keys, op.key_norm, op.epsilon), factors)
        if op.key_offset:
            keys -= self._weights[op.key_offset].reshape(op.kv_heads, 1, -1)

        size, new = self.page_tokens, np.stack([keys, values])
        own = slice(size * op.cache_offset, size * (op.cache_offset + op.cached_values))
        pages = [page[own].reshape(2, op.kv_heads, size, op.head_size) for page in segment.pages]
        for at, position in enumerate(positions):
            pages[position // size][:, :, position % size] = new[:, :, at]
        keys, values = np.concatenate(pages[: positions[-1] // size + 1], axis=2)[:, :, None, : segment.stop]

        scores = queries.reshape(op.kv_heads, -1, *queries.shape[1:]) @ keys.swapaxes(2, 3) * op.head_size**-0.5
        ages = positions[:, None] - np.arange(segment.stop)
        weights = _softmax(np.where((ages >= 0) & (ages < op.window), scores, -np.inf))
        return (weights @ values).transpose(2, 0, 1, 3).reshape(len(qkv), -1)

    def _recur(self, op: DeltaNet, inputs: NDArray, segment: Segment) -> NDArray:
        (state, past), tokens = self._state(op, segment), len(inputs)
        qkv, z, b, a = np.split(inputs, np.cumsum([past.shape[1], op.out.width, op.value_heads]), axis=1)
        window = np.concatenate([past, qkv])
        past[:] = window[tokens:]
        mixed = _silu(
            np.einsum("tcn,nc->tc", sliding_window_view(window, len(past) + 1, 0), self._weights[op.convolution])
        )
        both, values = np.split(mixed, [2 * op.key_heads * op.key_size], axis=1)
        both = both.reshape(tokens, -1, 1, op.key_size)
        both = both / np.sqrt(np.square(both).sum(axis=-1, keepdims=True) + 1e-6)
        queries, keys = np.split(both.repeat(op.value_heads // op.key_heads, axis=1), 2, axis=1)
        decays = np.exp(-self._weights[op.rates] * np.logaddexp(0, a + self._weights[op.dt_bias]))

        out = np.empty((tokens, op.value_heads, 1, op.value_size), FLOAT32)
        steps = queries, keys, values.reshape(out.shape), decays[..., None, None], _sigmoid(b)[..., None, None]
        for at, (query, key, value, decay, beta) in enumerate(zip(*steps, strict=True)):
            state *= decay
            state += key.swapaxes(1, 2) * (beta * (value - key @ state))
            out[at] = query @ state
        return self._normed(out * op.key_size**-0.5, op.norm, op.epsilon).reshape(tokens, -1) * _silu(z)

    def _state(self, op: DeltaNet, segment: Segment) -> tuple[NDArray, NDArray]:
        (page, offset), shapes = self.layout.place_of_state(op.number), _state_shapes(op)
        values = segment.state[page][offset // FLOAT32.itemsize :][: sum(map(math.prod, shapes))]
        if segment.start == 0:
            values[:] = 0
        state, past = np.split(values, [math.prod(shapes[0])])
        return state.reshape(shapes[0]), past.reshape(shapes[1])


def _state_shapes(op: DeltaNet) -> tuple[Shape, Shape]:
    taps, channels = op.convolution.shape
    return (op.value_heads, op.key_size, op.value_size), (taps - 1, channels)


def _route(op: TopK, logits: NDArray) -> tuple[NDArray, NDArray]:
    total, chosen = op.logits.width - op.has_shared, op.experts.width - op.has_shared
    scores, shared = np.split(logits, [total], axis=-1)
    best = np.argsort(-scores, kind="stable")[..., :chosen]
    weights = np.take_along_axis(_softmax(scores), best, axis=-1)
    weights = weights / weights.sum(axis=-1, keepdims=True) if op.normalize else weights
    return np.append(best, np.full(shared.shape, total), axis=-1), np.append(weights, _sigmoid(shared), axis=-1)


def _sigmoid(x: NDArray) -> NDArray:
    return 1 / (1 + np.exp(-x))


def _silu(x: NDArray) -> NDArray:
    return x * _sigmoid(x)


def _softmax(scores: NDArray) -> NDArray:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _dense_product(w: NDArray, x: NDArray) -> NDArray:
    """A piece at a time, so that the weights are never whole in float32."""
    return np.concatenate([x @ w[rows].astype(FLOAT32).T for rows in runs(len(w), piece_rows(w.shape[1]))], axis=1)
