"""Rounds the matrices of mixers to bfloat16, which is how they are published, and all that their kernels take."""

import functools
from dataclasses import replace

from ..._core.formats import BFLOAT16
from .._program import Mixer, MtpHead, Operation, Program
from .._weights import Weight


def with_bfloat16_mixers(program: Program) -> Program:
    @functools.cache
    def rounded(w: Weight) -> Weight:
        return w if w.format == BFLOAT16 else Weight(w.shape, BFLOAT16, lambda: w.read().astype(BFLOAT16))

    def changed(operations: list[Operation]) -> list[Operation]:
        return [
            op._replace(down=rounded(op.down), up=rounded(op.up)) if isinstance(op, Mixer) else op for op in operations
        ]

    mtp = program.mtp and MtpHead(*map(changed, program.mtp))
    return replace(program, body=changed(program.body), head=changed(program.head), mtp=mtp)
