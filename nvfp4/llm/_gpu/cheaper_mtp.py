"""A draft cannot change the answer, so on a GPU the large layers of an MTP head are quantised as they load."""

import functools
import math
from dataclasses import replace

import numpy as np

from ..._arrays.device_array import to_device
from ..._core.formats import BLOCK_COLUMNS, NVFP4
from ..._ops.quantize import quantize
from ..._ops.tensor import Tensor
from .._program import Linear, MtpHead, Operation, Program
from .._weights import Weight

_FEWEST_VALUES = 1 << 22  # in a smaller layer, the launch takes longer than the weights


def with_cheaper_mtp(program: Program, device: str) -> Program:
    if not program.mtp:
        return program

    def read(w: Weight) -> Tensor:
        return quantize(to_device(np.ascontiguousarray(w.read()), device), search=True).to("cpu")

    @functools.cache
    def cheaper(w: Weight) -> Weight:
        suits = not w.is_packed and math.prod(w.shape) >= _FEWEST_VALUES and w.shape[-1] % BLOCK_COLUMNS == 0
        return Weight(w.shape, NVFP4, functools.partial(read, w)) if suits else w

    def changed(each: Operation) -> Operation:
        return each._replace(w=cheaper(each.w)) if isinstance(each, Linear) and each not in program.head else each

    return replace(program, mtp=MtpHead(*(list(map(changed, part)) for part in program.mtp)))
