"""Rounds the matrices of mixers to bfloat16, which is how they are published, and all that their kernels take."""

import functools

from ..._core.formats import BFLOAT16
from .._program import Mixer, Operation, Program
from .._weights import Weight


def with_bfloat16_mixers(program: Program) -> Program:
    @functools.cache
    def rounded(w: Weight) -> Weight:
        return w if w.format == BFLOAT16 else Weight(w.shape, BFLOAT16, lambda: w.read().astype(BFLOAT16))

    def changed(op: Operation) -> Operation:
        return op._replace(down=rounded(op.down), up=rounded(op.up)) if isinstance(op, Mixer) else op

    return program.mapped(changed)
