"""The sizes of a program's buffers on a GPU, and which of them share memory."""

import math
from collections.abc import Iterator

from ..._core.formats import Shape
from ..._core.sizes import round_up
from ..._core.view import View, contiguous_strides
from .._program import Buffer, Program, parts_of
from .params import MAX_SEQUENCES


def pitch_of(width: int) -> int:
    return round_up(width, 16)


class BufferLayout:
    """Says which buffers share an allocation. Their sizes depend on `step_tokens`, the most tokens in a step."""

    def __init__(self, program: Program) -> None:
        buffers = program.parts(Buffer)
        self._in_steps = set(parts_of(program.step, Buffer))
        self._sharing = [[each] for each in buffers if not each.is_transient]
        if transient := [each for each in buffers if each.is_transient]:
            self._sharing.append(transient)

    def nbytes(self, buffer: Buffer, step_tokens: int) -> int:
        return math.prod(self._shape(buffer, step_tokens)) * buffer.dtype.itemsize

    def sizes(self, step_tokens: int) -> list[int]:
        """Returns the bytes of each allocation."""
        return [max(self.nbytes(each, step_tokens) for each in buffers) for buffers in self._sharing]

    def views(self, allocations: list[View], step_tokens: int) -> Iterator[tuple[Buffer, View]]:
        """Yields each buffer with its place, given allocations of `sizes`."""
        for buffers, memory in zip(self._sharing, allocations, strict=True):
            for each in buffers:
                shape = self._shape(each, step_tokens)
                strides = contiguous_strides(shape, each.dtype.itemsize)
                yield each, View(memory.pointer, shape, strides, each.dtype, memory.device, False, memory.owner)

    def _shape(self, buffer: Buffer, step_tokens: int) -> Shape:
        """A buffer that only the head or the drafts use has a row for each output, and not for each token."""
        return step_tokens if buffer in self._in_steps else MAX_SEQUENCES, buffer.slots, pitch_of(buffer.width)
