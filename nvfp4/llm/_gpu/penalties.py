"""Keeps each sequence's penalty for every token id in a table on the GPU, which the sampler updates."""

import weakref

import numpy as np

from ..._core.formats import UINT8, NDArray
from ..._core.view import View
from ..._runtime.transfer import copy_into
from .._runner import Sequence
from .._sampling import penalties
from .params import MAX_SEQUENCES, Penalty


class PenaltyTables:
    """Holds a table for each sequence of a full batch, so their memory is fixed however many answers are open.

    When all are taken, the least recently run sequence loses its table, which is rebuilt from its ids when it next
    runs.
    """

    def __init__(self, memory: View, vocabulary: int) -> None:
        self._tables, self._vocabulary = memory.reshape((MAX_SEQUENCES, -1)), vocabulary
        # This maps a sequence to its table's index, with the least recently run first.
        self._numbers = weakref.WeakKeyDictionary[Sequence, int]()

    def assign(self, sequences: list[Sequence]) -> None:
        """Gives a table to each of a batch's sequences. No step that samples may be running."""
        for sequence in sequences:
            if sequence in self._numbers:
                self._numbers[sequence] = self._numbers.pop(sequence)
        for sequence in sequences:
            if sequence not in self._numbers:
                number = self._take_table()
                copy_into(self._tables[number], View.of_numpy(self._values(sequence)))
                self._numbers[sequence] = number

    def address(self, sequence: Sequence) -> int:
        return self._tables.pointer + self._numbers[sequence] * self._tables.strides[0]

    def _take_table(self) -> int:
        # This copy keeps the sequences alive even if another thread drops an answer.
        owners = dict(self._numbers.items())
        if len(owners) == MAX_SEQUENCES:
            return self._numbers.pop(next(iter(owners)))
        return min(set(range(MAX_SEQUENCES)) - set(owners.values()))

    def _values(self, sequence: Sequence) -> NDArray:
        values = np.empty(self._vocabulary, np.dtype(Penalty))
        values["offset"], values["seen"] = penalties(
            sequence.options, sequence.ids, sequence.prompt_tokens, len(values)
        )
        return values.view(UINT8)
