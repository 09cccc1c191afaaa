"""Runs a step with numpy. Activations and the cache are float32."""

from collections.abc import Generator

import numpy as np

from .._core.formats import FLOAT32, INT32, NDArray
from .._cpu.rows import piece_rows, runs
from .._ops.gemv import gated_gemv, gemv
from ._options import Options
from ._program import Attend, Buffer, Embed, Gate, Norm, Operation, Product, Route, Step
from ._sampling import Choice, choose
from ._weights import Weight, read_all

_CHUNK_TOKENS = 128


class CpuRunner:
    way = "numpy"

    def __init__(self, step: Step, context: int | None) -> None:
        self._step, self._model = step, step.architecture
        self.context = context or self._model.limit
        self._weights = read_all(step.parts(Weight), lambda w: w.read())
        # Each block's keys and values, which grow as they are written.
        self._cache = [np.empty((2, self._model.kv_heads, 0, self._model.head_size), FLOAT32)] * len(self._model.blocks)

    def logits(self, ids: list[int]) -> NDArray:
        chunks = runs(len(ids), _CHUNK_TOKENS)
        return np.concatenate([self._run(ids[chunk], chunk.start, has_head=True) for chunk in chunks])

    def generate(self, ids: list[int], cached: int, count: int, options: Options) -> Generator[Choice, None, None]:
        """`count` tokens after `ids`, of which the first `cached` are in the cache already."""
        *before, token = ids
        for start in range(cached, len(before), _CHUNK_TOKENS):
            self._run(before[start : start + _CHUNK_TOKENS], start, has_head=False)
        for position in range(len(before), len(before) + count):
            yield (choice := choose(self._run([token], position, has_head=True)[0], options, position))
            token = choice.id

    @np.errstate(all="ignore")  # what goes wrong shows as NaN in the logits
    def _run(self, ids: list[int], position: int, *, has_head: bool) -> NDArray:
        buffers = {
            buffer: np.empty((len(ids), buffer.slots, buffer.width), INT32 if buffer.dtype == INT32 else FLOAT32)
            for buffer in self._step.parts(Buffer)
        }
        for operation in self._step.body + self._step.head * has_head:
            self._apply(operation, buffers, ids, position)
        return buffers[self._step.logits][:, 0]

    def _apply(self, operation: Operation, buffers: dict[Buffer, NDArray], ids: list[int], position: int) -> None:
        match operation:
            case Embed(table, out):
                rows = [self._weights[table][each] for each in ids]
                buffers[out][:, 0] = [row.dequantize() for row in rows] if table.is_packed else rows
            case Norm(x, gain, out):
                buffers[out][:] = self._normed(buffers[x], gain)
            case Product():
                self._multiply(operation, buffers)
            case Gate(gate, up, out):
                buffers[out][:] = buffers[gate] / (1 + np.exp(-buffers[gate])) * buffers[up]
            case Route(scores, experts, shares, normalize):
                buffers[experts][:] = best = np.argsort(-buffers[scores], kind="stable")[..., : experts.width]
                odds = np.take_along_axis(_softmax(buffers[scores]), best, axis=-1)
                buffers[shares][:] = odds / odds.sum(axis=-1, keepdims=True) if normalize else odds
            case Attend():
                buffers[operation.out][:, 0] = self._attend(operation, buffers[operation.qkv], position)

    def _normed(self, x: NDArray, gain: Weight | None) -> NDArray:
        if gain is None:
            return x
        squares = np.square(x, dtype=np.float64).mean(axis=-1, keepdims=True)
        return x / np.sqrt(squares + self._model.epsilon) * self._weights[gain]

    def _multiply(self, product: Product, buffers: dict[Buffer, NDArray]) -> None:
        w, x = self._weights[product.w], buffers[product.x]
        ids = buffers[product.experts][:, 0] if product.experts else None
        if product.up:
            y = gated_gemv(w, self._weights[product.up], x, experts=ids)
        elif product.w.is_packed:
            y = gemv(w, x, experts=ids)
        elif ids is None:
            y = _dense_product(w, x[:, 0])[:, None]
        else:
            y, x = np.empty((*ids.shape, w.shape[1]), FLOAT32), np.broadcast_to(x, (*ids.shape, w.shape[2]))
            for expert in np.unique(ids):
                y[ids == expert] = _dense_product(w[expert], x[ids == expert])
        if product.shares:
            y = buffers[product.shares] @ y
        if product.bias:
            y += self._weights[product.bias]
        out = buffers[product.out][..., product.start : product.start + y.shape[-1]]
        out[:] = out + y if product.adds else y

    def _attend(self, attend: Attend, qkv: NDArray, start: int) -> NDArray:
        model, positions = self._model, np.arange(start, start + len(qkv))
        heads = qkv.reshape(len(qkv), -1, model.head_size).swapaxes(0, 1)  # [head, token, column]
        queries, keys, values = np.split(heads, [model.heads, model.heads + model.kv_heads])
        rotation = model.rope.gain * np.exp(2j * np.pi * np.outer(positions, model.rope.turns))

        def rotated(x: NDArray, gain: Weight | None) -> NDArray:
            first, second = np.split(self._normed(x, gain), 2, axis=-1)
            pairs = (first + 1j * second) * rotation
            return np.concatenate([pairs.real, pairs.imag], axis=-1, dtype=FLOAT32)

        new = np.stack([rotated(keys, attend.key_gain), values])
        cache = self._cache[attend.block] = np.concatenate([self._cache[attend.block][:, :, :start], new], axis=2)
        groups = rotated(queries, attend.query_gain).reshape(model.kv_heads, -1, *queries.shape[1:])
        scores = groups @ cache[0, :, None].swapaxes(2, 3) * model.head_size**-0.5
        ages = positions[:, None] - np.arange(cache.shape[2])
        odds = _softmax(np.where((ages >= 0) & (ages < attend.window), scores, -np.inf))
        return (odds @ cache[1, :, None]).transpose(2, 0, 1, 3).reshape(len(qkv), -1)


def _softmax(scores: NDArray) -> NDArray:
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def _dense_product(w: NDArray, x: NDArray) -> NDArray:
    """A piece at a time, so that the weights are never whole in float32."""
    return np.concatenate([x @ w[rows].astype(FLOAT32).T for rows in runs(len(w), piece_rows(w.shape[1]))], axis=1)
