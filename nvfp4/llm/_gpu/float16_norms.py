"""Makes the input of the layers before attention or a recurrence float16, which has three more bits than bfloat16.

Where one channel dominates a norm's result, as in many real models, its rounding error is not averaged away. It reaches
every query and key, and attention's exponent magnifies it. An MLP magnifies little, and its products are faster in
bfloat16 on some chips.
"""

import math
from dataclasses import replace

import numpy as np

from ..._core.formats import FLOAT16
from .._program import Attention, Buffer, Index, Linear, Mixer, Operation, Program, Recurrence, RmsNorm


def with_float16_norms(program: Program) -> Program:
    """Returns the program with those norms' results in float16, wherever they are sure to fit its range."""
    if program.moments:  # Calibration's kernel reads only bfloat16.
        return program
    body: list[Operation] = []
    # This maps each norm's original output buffer to the buffer that now holds its latest result.
    buffers: dict[Buffer, Buffer] = {}
    for at, operation in enumerate(program.body):
        if isinstance(operation, RmsNorm | Mixer):
            after_its_layers = next((each for each in program.body[at + 1 :] if not isinstance(each, Linear)), None)
            is_float16 = isinstance(after_its_layers, Index | Attention | Recurrence) and _fits_float16(operation)
            out = operation.out
            buffers[out] = replace(out, dtype=FLOAT16) if is_float16 else out
            body.append(operation._replace(out=buffers[out]))
        elif isinstance(operation, Linear):
            body.append(operation._replace(x=buffers.get(operation.x, operation.x)))
        else:
            body.append(operation)
    return replace(program, body=body)


def _fits_float16(norm: RmsNorm | Mixer) -> bool:
    """Returns whether no result of the norm can overflow float16, and a typical one is not subnormal.

    Before its weight is applied, a result has an RMS of 1, so none is larger than the square root of the width.
    A mixer's result is no larger than its norm's.
    """
    weights, limits = np.abs(norm.weight.read()), np.finfo(FLOAT16)
    largest = float(weights.max()) * math.sqrt(norm.out.width)
    return largest <= float(limits.max) and bool(np.median(weights) >= limits.smallest_normal)
