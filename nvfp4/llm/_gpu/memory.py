"""All that a model keeps on a GPU but its KV cache, and whether it fits there."""

import ctypes
import math
from collections.abc import Iterable

import numpy as np

from ... import _driver
from ..._core.formats import FLOAT16, FLOAT32, INT32, UINT8, DType, Shape
from ..._core.packed import Packed
from ..._core.sizes import round_up
from ..._core.view import View
from ..._runtime.cubins import chip_of
from ..._runtime.transfer import allocate, fill, upload
from .._program import Buffer, DeltaNet, Embed, Linear, Program
from .._runner import PageLayout
from .._weights import Weight, read_all
from .attention import scratch_bytes
from .delta_net import gates_bytes, mixed_bytes, state_bytes, updates_bytes
from .params import FEW_TOKENS, HISTORY_TOKENS, MAX_QUEUED_STEPS, MAX_SEQUENCES, PAGE_TOKENS, SampledToken, StepInputs
from .stacks import Stacks, row_pitches

SPARE_BYTES = 256 << 20  # for kernels, graphs and penalties
TABLE_PAGES = 1 << 18  # of all the sequences in a batch, counting a shared page for each
_ALLOCATION_UNIT = 2 << 20  # the driver rounds each large allocation up to this


class Inputs(ctypes.Structure):
    """What the host uploads for a batch, as far as the page table is used."""

    _fields_ = (("draft_step", StepInputs), ("step", StepInputs), ("page_table", ctypes.c_uint64 * TABLE_PAGES))


def pitch_of(width: int) -> int:
    return round_up(width, 16)


def _shift_bytes(width: int) -> int:
    return (FEW_TOKENS + 1) * pitch_of(width) * FLOAT32.itemsize


def page_layout(program: Program) -> PageLayout:
    states = [
        state_bytes(each) if isinstance(each, DeltaNet) else _shift_bytes(each.x.width) for each in program.with_states
    ]
    nbytes = max([PAGE_TOKENS * program.cached_values * FLOAT16.itemsize, *states])
    return PageLayout(nbytes if nbytes < _ALLOCATION_UNIT // 2 else round_up(nbytes, _ALLOCATION_UNIT), states)


class Memory:
    """A step with drafts has up to `drafted_tokens`."""

    def __init__(self, program: Program, device: _driver.Device, drafted_tokens: int) -> None:
        self.device, self.chip, self.layout = device, chip_of(device), page_layout(program)
        attentions = {(each.heads, each.kv_heads, each.head_size): each for each in program.attentions}.values()
        summed = [each for each in program.operations if isinstance(each, Linear) and each.topk_weights]
        self.updates_bytes = _most(updates_bytes(each, drafted_tokens) for each in program.delta_nets)  # of a layer
        self.histories = 0 if program.mtp else drafted_tokens // 2
        # Each has one use at a time, so all layers share it.
        sizes = {
            "penalized": _nbytes(program, program.logits),
            "queries": _most(PAGE_TOKENS * each.out.width * FLOAT16.itemsize for each in attentions),
            "parts": _most(scratch_bytes(each, self.chip) for each in attentions),
            "arrivals": _most(MAX_SEQUENCES * each.heads * INT32.itemsize for each in attentions),
            "mixed": _most(map(mixed_bytes, program.delta_nets)),
            "gates": _most(map(gates_bytes, program.delta_nets)),
            "updates": max(self.updates_bytes * len(program.delta_nets), 16),
            "histories": max(self.histories * HISTORY_TOKENS * INT32.itemsize, 16),
            "split counts": PAGE_TOKENS * INT32.itemsize,
            "experts' products": _most(_nbytes(program, each.out) * each.x.slots for each in summed),
            "inputs": ctypes.sizeof(Inputs),
        }
        moments = sum(math.prod(each.shape) for each in program.moments) * FLOAT32.itemsize
        _check_fit(
            program, device, sum(sizes.values()) + moments + (1 + self.layout.state_pages) * self.layout.page_bytes
        )
        self.scratch = {name: self._zeros((nbytes,), UINT8) for name, nbytes in sizes.items()}
        self.draft_step, self.step, self.page_table = (
            self.scratch["inputs"].pointer + each.offset for each in (Inputs.draft_step, Inputs.step, Inputs.page_table)
        )
        self.results = _driver.pinned(device, SampledToken * MAX_SEQUENCES * MAX_QUEUED_STEPS)

        self.stacks = Stacks(_matrices(program), device)
        self.weights = read_all(program.parts(Weight), self._upload)
        self.buffers = {each: self._zeros(_shape(program, each), each.dtype) for each in program.parts(Buffer)}
        self.moments = {each: self._zeros(each.shape, FLOAT32) for each in program.moments}
        ropes = {each.rope for each in program.attentions}
        self.frequencies = {rope: upload(rope.frequencies, device.ordinal) for rope in ropes}

    def address(self, part: Buffer | Weight | None) -> int:
        """Of a buffer or a dense weight, and null for none."""
        if part is None:
            return 0
        return (self.buffers[part] if isinstance(part, Buffer) else self.weights[part]).pointer

    def _zeros(self, shape: Shape, dtype: DType) -> View:
        view = allocate(shape, dtype, self.device.ordinal)
        fill(view, 0)
        return view

    def _upload(self, weight: Weight) -> Packed | View:
        if weight in self.stacks.places:
            return self.stacks.upload(weight)
        values = weight.read()
        if padding := pitch_of(weight.shape[-1]) - weight.shape[-1]:
            values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)])
        return upload(values, self.device.ordinal)


def _most(sizes: Iterable[int]) -> int:
    return max(sizes, default=16)


def _shape(program: Program, buffer: Buffer) -> Shape:
    return MAX_SEQUENCES if buffer == program.logits else PAGE_TOKENS, buffer.slots, pitch_of(buffer.width)


def _nbytes(program: Program, buffer: Buffer) -> int:
    return math.prod(_shape(program, buffer)) * buffer.dtype.itemsize


def _matrices(program: Program) -> list[Weight]:
    """Of its layers and its embedding."""
    layers = [each for each in program.operations if isinstance(each, Linear)]
    tables = [each.table for each in program.operations if isinstance(each, Embed)]
    return list(dict.fromkeys([*tables, *(w for each in layers for w in (each.w, each.up) if w)]))


def _rounding(program: Program) -> int:
    """At most what is lost to whole allocations, and to the aligned rows of stacks."""
    matrices = set(_matrices(program))
    in_stacks = sum(math.prod(w.shape[:-1]) * sum(row_pitches(w)) - w.nbytes for w in matrices)
    return in_stacks + sum(min(w.nbytes, _ALLOCATION_UNIT) for w in program.parts(Weight) if w not in matrices)


def _check_fit(program: Program, device: _driver.Device, scratch: int) -> None:
    weights, free = sum(w.nbytes for w in program.parts(Weight)), _driver.free_bytes(device)
    buffers = sum(_nbytes(program, each) for each in program.parts(Buffer))
    working = _rounding(program) + buffers + scratch + SPARE_BYTES
    if weights + working > free:
        raise ValueError(
            f"the model needs {(weights + working) / 1e9:,.2f} GB and cuda:{device.ordinal} has {free / 1e9:,.2f} GB "
            f"free: {weights / 1e9:,.2f} for weights and {working / 1e9:,.2f} to work in"
        )
