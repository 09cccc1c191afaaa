"""All that a model keeps on a GPU, and whether it fits there."""

import ctypes
import math

import numpy as np

from ... import _driver
from ..._core.formats import FLOAT16, INT32, NVFP4, UINT8, DType, Shape, ceil_div
from ..._core.packed import Packed
from ..._core.view import View
from ..._runtime.cubins import chip_of
from ..._runtime.transfer import allocate, copy_packed, copy_to
from .._program import Buffer, Step
from .._weights import Weight, read_all
from .attention import TokenAttention
from .params import CHUNK_TOKENS, Choice, State
from .stacks import Stacks, row_pitches

MOST_PADDING = 64  # tokens after a prompt's last, which have places in the cache too
_SPARE_BYTES = 256 << 20  # for kernels, graphs, and the scratch memory of sums over experts
_PAGE_BYTES = 2 << 20  # the driver rounds each large allocation up to these


def pitch_of(width: int) -> int:
    return 16 * ceil_div(width, 16)


class Memory:
    def __init__(self, step: Step, device: _driver.Device, context: int | None) -> None:
        self.device, self.chip, model = device, chip_of(device), step.architecture
        self.attention = TokenAttention(model, self.chip)
        self.context = _fit_context(step, device, context)
        self.stacks = Stacks([w for w in step.parts(Weight) if w.format is NVFP4], device)
        self.weights = read_all(step.parts(Weight), self._upload)
        self.buffers = {
            buffer: self.new_buffer(buffer, 1 if buffer == step.logits else CHUNK_TOKENS)
            for buffer in step.parts(Buffer)
        }
        # Keys, then values, whose bytes are bfloat16.
        self.cache = allocate(_cache_shape(step, self.context + MOST_PADDING), FLOAT16, device.ordinal)
        self.turns = copy_to(View.of_numpy(model.rope.turns), device.ordinal)
        self.queries = self._zeros((CHUNK_TOKENS, model.heads, model.head_size), FLOAT16)
        self.parts = self._zeros((self.attention.parts_bytes,), UINT8)
        self.arrivals = self._zeros((model.heads,), INT32)
        self.state = self._zeros((ctypes.sizeof(State),), UINT8)
        self.choices = _driver.pinned(device, Choice * (self.context + MOST_PADDING))

    def new_buffer(self, buffer: Buffer, tokens: int) -> View:
        return self._zeros(_buffer_shape(buffer, tokens), buffer.dtype)

    def _zeros(self, shape: Shape, dtype: DType) -> View:
        view = allocate(shape, dtype, self.device.ordinal)
        _driver.fill_words(self.device, view.pointer, 0, view.nbytes // 4, _driver.LEGACY_STREAM)
        _driver.synchronize(self.device, _driver.LEGACY_STREAM)
        return view

    def _upload(self, weight: Weight) -> Packed | View:
        if weight.format is NVFP4:
            return self.stacks.upload(weight)
        if weight.is_packed:
            return copy_packed(weight.read()._packed, self.device.ordinal)
        values = weight.read()
        if padding := -weight.shape[-1] % 16:
            values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)])
        return copy_to(View.of_numpy(values), self.device.ordinal)


def _buffer_shape(buffer: Buffer, tokens: int) -> Shape:
    return tokens, buffer.slots, pitch_of(buffer.width)


def _cache_shape(step: Step, positions: int) -> Shape:
    return len(step.architecture.blocks), 2, step.architecture.kv_heads, positions, step.architecture.head_size


def _rounding(w: Weight) -> int:
    """At most what is lost to whole pages, or to the aligned rows of a stack."""
    if w.format is not NVFP4:
        return min(w.nbytes, _PAGE_BYTES)
    return math.prod(w.shape[:-1]) * sum(row_pitches(w.shape[-1])) - w.nbytes


def _fit_context(step: Step, device: _driver.Device, wanted: int | None) -> int:
    weights = sum(w.nbytes for w in step.parts(Weight))
    rounding = sum(map(_rounding, step.parts(Weight)))
    buffers = sum(math.prod(_buffer_shape(each, CHUNK_TOKENS)) * each.dtype.itemsize for each in step.parts(Buffer))
    each_position = math.prod(_cache_shape(step, 1)) * FLOAT16.itemsize
    working, free = rounding + buffers + MOST_PADDING * each_position + _SPARE_BYTES, _driver.free_bytes(device)
    room = (free - weights - working) // each_position
    context = wanted or min(step.architecture.limit, max(room, MOST_PADDING))
    if context > room:
        cache, advice = context * each_position, f"; a context of {room:,} would fit" if room > 0 else ""
        raise ValueError(
            f"the model needs {(weights + cache + working) / 1e9:,.2f} GB and cuda:{device.ordinal} has "
            f"{free / 1e9:,.2f} GB free: {weights / 1e9:,.2f} for weights, {cache / 1e9:,.2f} for a context of "
            f"{context:,} tokens, and {working / 1e9:,.2f} to work in{advice}"
        )
    return context
