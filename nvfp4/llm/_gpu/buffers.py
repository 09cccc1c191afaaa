"""The sizes of a program's buffers on a GPU, and which of them share memory."""

import math
from collections.abc import Iterator

from ..._core.formats import Shape
from ..._core.sizes import round_up
from ..._core.view import View, contiguous_strides
from .._program import Buffer, Program
from .params import MAX_SEQUENCES


def pitch_of(width: int) -> int:
    return round_up(width, 16)


class BufferLayout:
    """Lays the buffers out for steps of up to `step_tokens` tokens.

    sizes: the bytes of each allocation.
    """

    def __init__(self, program: Program, step_tokens: int) -> None:
        self._step_tokens, buffers = step_tokens, program.parts(Buffer)
        self._in_steps = {part for op in program.step for part in op if isinstance(part, Buffer)}
        self._sharing = [[each] for each in buffers if not each.is_transient]
        if transient := [each for each in buffers if each.is_transient]:
            self._sharing.append(transient)
        self.sizes = [max(map(self.nbytes, each)) for each in self._sharing]

    def nbytes(self, buffer: Buffer) -> int:
        return math.prod(self._shape(buffer)) * buffer.dtype.itemsize

    def views(self, allocations: list[View]) -> Iterator[tuple[Buffer, View]]:
        """Yields each buffer with its place, given allocations of `sizes`."""
        for buffers, memory in zip(self._sharing, allocations, strict=True):
            for each in buffers:
                strides = contiguous_strides(shape := self._shape(each), each.dtype.itemsize)
                yield each, View(memory.pointer, shape, strides, each.dtype, memory.device, False, memory.owner)

    def _shape(self, buffer: Buffer) -> Shape:
        """A buffer that only the head or the drafts use has a row for each output, and not for each token."""
        return self._step_tokens if buffer in self._in_steps else MAX_SEQUENCES, buffer.slots, pitch_of(buffer.width)
