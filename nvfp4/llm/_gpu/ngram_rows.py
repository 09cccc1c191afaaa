"""Looks up a step's rows in the tables of n-grams, which stay on the host, and puts them in pinned memory."""

import ctypes
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ... import _driver
from ..._core.formats import BFLOAT16, NDArray
from .._program import NgramRows
from .._runner import Segment
from .buffers import pitch_of
from .memory import Memory
from .params import MAX_STEP_TOKENS, PAGE_TOKENS, BatchToken

Upload = tuple[int, int, int]  # These are a target, a source and a size.


class RowWriter:
    """Writes the rows of one table. The GPU must have copied those of the step before."""

    def __init__(self, op: NgramRows, memory: Memory) -> None:
        self._table, self._target, pitch = op.table, memory.address(op.out), pitch_of(op.out.width)
        self._pinned = _driver.pinned(memory.device, ctypes.c_uint16 * pitch * MAX_STEP_TOKENS)
        self._rows = np.frombuffer(self._pinned, BFLOAT16).reshape(-1, pitch)[:, : op.out.width]
        self._spans_ahead, self._reader = memory.step_spans, ThreadPoolExecutor(1, "nvfp4 n-grams")
        # This has the rows of the spans that a prompt is expected to run next, by the bytes of their n-grams.
        self._ahead: dict[bytes, Future[NDArray]] = {}
        self._known: list[dict[int, int]] = []  # In decode, this has each sequence's latest ids by their positions.

    def write_prefill(self, batch: list[Segment]) -> Upload:
        """Writes a step's rows. While it runs, another thread reads those of its first sequence's next step."""
        table, (sequence, start, stop, *_) = self._table, batch[0]
        ngrams = np.concatenate([table.ngrams(each.sequence.ids, each.start, each.stop) for each in batch])
        done = 0
        while ready := self._ahead.pop(ngrams[done : done + PAGE_TOKENS].tobytes(), None):
            self._rows[done : done + PAGE_TOKENS] = ready.result()
            done += PAGE_TOKENS
        table.look_up(ngrams[done:], self._rows[done : len(ngrams)])
        if stop - start >= PAGE_TOKENS:
            earlier = self._ahead
            self._ahead = {
                (key := each.tobytes()): earlier.get(key) or self._reader.submit(self._read, each)
                for each in self._next_spans(sequence.ids, stop)
            }
        return self._upload(len(ngrams))

    def start_decode(self, batch: list[Segment]) -> None:
        """Notes each sequence's last ids. Later ones come from the GPU, before the engine has them."""
        self._known = []
        for sequence, start, stop, *_ in batch:
            (ngram,) = self._table.ngrams(sequence.ids, start, stop).tolist()
            self._known.append({start - age: each for age, each in enumerate(ngram)})

    def write_decode(self, tokens: "ctypes.Array[BatchToken]", width: int) -> Upload:
        """Writes the rows for a step's tokens, of which each sequence has `width`."""
        ages, ngrams = range(self._table.length), list[list[int]]()
        for number, known in enumerate(self._known):
            for token in tokens[number * width : (number + 1) * width]:
                if token.position >= 0:  # This replaces any wrong draft that an earlier step had there.
                    known[token.position] = token.id
                ngrams.append([known.get(token.position - age, 0) for age in ages])
        self._table.look_up(np.array(ngrams), self._rows[: len(ngrams)])
        return self._upload(len(ngrams))

    def _next_spans(self, ids: list[int], start: int) -> Iterator[NDArray]:
        for first in range(start, len(ids) - PAGE_TOKENS + 1, PAGE_TOKENS)[: self._spans_ahead]:
            yield self._table.ngrams(ids, first, first + PAGE_TOKENS)

    def _read(self, ngrams: NDArray) -> NDArray:
        rows = np.empty((len(ngrams), self._rows.shape[1]), BFLOAT16)
        self._table.look_up(ngrams, rows)
        return rows

    def _upload(self, tokens: int) -> Upload:
        return self._target, ctypes.addressof(self._pinned), tokens * self._rows.strides[0]
