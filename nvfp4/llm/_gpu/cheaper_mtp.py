"""Quantises the large layers of an MTP head as they load onto a GPU. A draft cannot change the answer."""

import functools
import math
import threading
from dataclasses import replace

import numpy as np

from ..._arrays.device_array import to_device
from ..._core.formats import BLOCK_COLUMNS, FLOAT32, NVFP4, UINT8, NDArray
from ..._core.sizes import runs
from ..._core.view import View
from ..._ops.quantize import quantize
from ..._ops.tensor import Tensor
from ..._runtime.transfer import copy_into
from .._program import Linear, MtpHead, Operation, Program
from .._weights import Weight

_FEWEST_VALUES = 1 << 22  # In a smaller layer, the kernel launch takes longer than reading the weights.
# A stack of experts is quantised a few matrices at a time, in pieces of about this many values.
_PIECE_VALUES = 1 << 25


def with_cheaper_mtp(program: Program, device: str) -> tuple[Program, int]:
    """Returns the program with those layers in NVFP4, and the peak bytes of GPU memory that quantising them takes."""
    if not program.mtp:
        return program, 0
    one_at_a_time, cheaper = threading.Lock(), dict[Weight, Weight]()

    def read(w: Weight) -> Tensor:
        with one_at_a_time:
            return _quantized(w, device)

    def changed(each: Operation) -> Operation:
        if not isinstance(each, Linear) or each in program.head or not _is_worth_quantising(w := each.w):
            return each
        return each._replace(w=cheaper.setdefault(w, Weight(w.shape, NVFP4, functools.partial(read, w))))

    mtp = MtpHead(*(list(map(changed, part)) for part in program.mtp))
    return replace(program, mtp=mtp), max(map(_piece_bytes, cheaper), default=0)


def _is_worth_quantising(w: Weight) -> bool:
    return not w.is_packed and math.prod(w.shape) >= _FEWEST_VALUES and w.shape[-1] % BLOCK_COLUMNS == 0


def _matrices_in_a_piece(w: Weight) -> int:
    """Returns how many matrices to quantise at once. None is split, since its global scale depends on all of it."""
    return min(max(_PIECE_VALUES // math.prod(w.shape[-2:]), 1), math.prod(w.shape[:-2]))


def _piece_bytes(w: Weight) -> int:
    values = _matrices_in_a_piece(w) * math.prod(w.shape[-2:])
    return w.nbytes // math.prod(w.shape) * values + NVFP4.nbytes(values)


def _quantized(w: Weight, device: str) -> Tensor:
    *matrices, rows, columns = w.shape
    values = w.read() if matrices else w.read()[None]
    codes, scales = (np.empty((len(values), rows, width), UINT8) for width in (columns // 2, columns // BLOCK_COLUMNS))
    global_scales = np.empty((len(values), 1), FLOAT32)
    for piece in runs(len(values), _matrices_in_a_piece(w)):
        _quantize_into((codes[piece], scales[piece], global_scales[piece]), values[piece], device)
    return Tensor(codes, scales, global_scales) if matrices else Tensor(codes[0], scales[0], global_scales[0, 0, ...])


def _quantize_into(targets: tuple[NDArray, ...], values: NDArray, device: str) -> None:
    packed = quantize(to_device(values, device), search=True)._packed
    for target, source in zip(targets, packed.views, strict=True):
        copy_into(View.of_numpy(target), source)
