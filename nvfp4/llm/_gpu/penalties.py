"""Each answer's penalty for every id, in a table on the GPU that the sampler keeps up to date."""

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

    When all are taken, the sequence that ran longest ago loses its table. It is made again from the sequence's ids.
    """

    def __init__(self, memory: View, vocabulary: int) -> None:
        self._tables, self._vocabulary = memory.reshape((MAX_SEQUENCES, -1)), vocabulary
        self._numbers = weakref.WeakKeyDictionary[Sequence, int]()  # the one that ran longest ago comes first

    def assign(self, sequences: list[Sequence]) -> None:
        """Gives a table to each of a batch's sequences. No step may be running."""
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
        owners = dict(self._numbers.items())  # This keeps them alive, though another thread drops its answer.
        if len(owners) == MAX_SEQUENCES:
            return self._numbers.pop(next(iter(owners)))
        return min(set(range(MAX_SEQUENCES)) - set(owners.values()))

    def _values(self, sequence: Sequence) -> NDArray:
        values = np.empty(self._vocabulary, np.dtype(Penalty))
        values["offset"], values["seen"] = penalties(
            sequence.options, sequence.ids, sequence.prompt_tokens, len(values)
        )
        return values.view(UINT8)
