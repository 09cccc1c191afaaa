"""Allocates all that a model keeps on a GPU, except the pages of its cache."""

import ctypes
import math
from collections.abc import Iterable

import numpy as np

from ... import _driver
from ..._core.formats import FLOAT32, INT32, UINT8, DType, Shape
from ..._core.packed import Packed
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.cubins import chip_of
from ..._runtime.transfer import allocate, fill, upload
from .._cache.layout import CacheLayout
from .._cache.spec import CacheSpec, PerPosition
from .._drafts.source import DraftSource, source_for
from .._program import Buffer, Embed, Linear, Mixer, Operation, Program, Recurrence, TopK
from .._rope import Rope
from .._weights import Weight, read_all
from .buffers import BufferLayout, pitch_of
from .delta_net import state_bytes
from .fit import check_fit
from .params import (
    HISTORY_TOKENS,
    MAX_QUEUED_STEPS,
    MAX_SEQUENCES,
    MAX_STEP_SPANS,
    MAX_STEP_TOKENS,
    PAGE_TOKENS,
    Penalty,
    SampledToken,
    StepInputs,
)
from .resident_launch import resident_sizes
from .stacks import Stacks
from .workspace import workspace_offsets

TABLE_PAGES = 1 << 18  # A step's sequences have at most this many pages, counting a shared one for each of them.
# Steps of more than one span may take this share of the memory that the cache would have. Experts gain most from them,
# since each expert sees few of a step's tokens.
_SHARE_FOR_LONG_STEPS, _SHARE_WITH_EXPERTS = 0.05, 0.1
_Results = SampledToken * MAX_SEQUENCES * MAX_QUEUED_STEPS


class Inputs(ctypes.Structure):
    """What the host uploads for a batch. Only the parts of the page table that are in use are copied.

    Each group of layers has an equal share of the table, and a sequence starts at the same index in every share.
    """

    _fields_ = (("draft_step", StepInputs), ("step", StepInputs), ("page_table", ctypes.c_uint64 * TABLE_PAGES))


def _cache_bytes(spec: CacheSpec, op: Operation) -> int:
    """Returns the bytes of a layer's span of positions, or of its state as its kernel lays that out."""
    if isinstance(spec, PerPosition):
        return PAGE_TOKENS * spec.position_bytes
    if isinstance(op, Recurrence):
        return state_bytes(op)
    return sum(math.prod(shape[:-1]) * pitch_of(shape[-1]) for shape in spec.shapes) * FLOAT32.itemsize


def cache_layout(program: Program) -> CacheLayout:
    sizes = {spec: _cache_bytes(spec, op) for spec, op in program.caches.items()}
    return CacheLayout(sizes, PAGE_TOKENS, _driver.footprint)


class Memory:
    """A model's weights, buffers and scratch memory. The constructor refuses a model that does not fit.

    drafts: the number of drafts in each step, or None if that is to be chosen.
    loading_bytes: the further memory that reading the weights takes for a while.

    step_spans: the most whole spans in a step. Longer steps are faster, but their buffers take memory from the cache.
    """

    def __init__(self, program: Program, device: _driver.Device, drafts: int | None, loading_bytes: int) -> None:
        self.device, self.chip, self.layout = device, chip_of(device), cache_layout(program)
        self.draft_source: DraftSource = source_for(program)
        # Each sequence in a step with drafts has at least two tokens.
        self.histories = MAX_SEQUENCES // 2 if drafts != 0 and self.draft_source.needs_history else 0
        sizes = {
            "penalties": MAX_SEQUENCES * program.vocabulary * ctypes.sizeof(Penalty),
            "arrivals": _most(MAX_SEQUENCES * each.heads * INT32.itemsize for each in program.attentions),
            "histories": max(self.histories * HISTORY_TOKENS * INT32.itemsize, 16),
            "split counts": MAX_STEP_TOKENS * INT32.itemsize,
            "inputs": ctypes.sizeof(Inputs),
        }
        matrices, buffers = _matrices(program), BufferLayout(program)

        def sizes_for_steps(spans: int) -> list[int]:
            """Returns the bytes of the workspace, where the sampler also copies logits, and then the buffers'."""
            tokens = _step_tokens(spans)
            of_operations = (workspace_offsets(each, self.chip, tokens)[1] for each in program.operations)
            return [max(buffers.nbytes(program.logits, tokens), *of_operations), *buffers.sizes(tokens)]

        working = [*sizes.values(), *(shortest := sizes_for_steps(1)), *resident_sizes(program, self.chip)]
        working += [math.prod(each.shape) * FLOAT32.itemsize for each in program.moments]
        working += [self.layout.page_bytes] * self.layout.most_pages(PAGE_TOKENS)
        masks_bytes = MAX_SEQUENCES * ceil_div(program.vocabulary, 32) * INT32.itemsize
        rows_bytes = sum(buffers.nbytes(each.out, MAX_STEP_TOKENS) for each in program.ngram_rows)
        left_bytes = check_fit(
            device,
            matrices,
            list(set(program.parts(Weight)) - set(matrices)),
            working,
            pinned_bytes=sizes["inputs"] + sizes["histories"] + masks_bytes + rows_bytes + ctypes.sizeof(_Results),
            loading_bytes=loading_bytes,
        )
        has_experts = any(isinstance(each, TopK) for each in program.body)
        allowed_bytes = sum(shortest) + left_bytes * (_SHARE_WITH_EXPERTS if has_experts else _SHARE_FOR_LONG_STEPS)
        self.step_spans = next(
            spans for spans in range(MAX_STEP_SPANS, 0, -1) if sum(sizes_for_steps(spans)) <= allowed_bytes
        )
        sizes["workspace"] = sizes_for_steps(self.step_spans)[0]

        # The weights come first, so that loading them can use the memory that the rest will have.
        self.stacks = Stacks(matrices, device)
        self.weights = read_all(program.parts(Weight), self._upload, "uploading")
        self.scratch = {name: self._zeros((nbytes,), UINT8) for name, nbytes in sizes.items()}
        self.draft_step, self.step, self.page_table = (
            self.scratch["inputs"].pointer + each.offset for each in (Inputs.draft_step, Inputs.step, Inputs.page_table)
        )
        self.table_entries = TABLE_PAGES // len(self.layout.groups)  # Each group's share has this many.
        self.results = _driver.pinned(device, _Results)
        tokens = _step_tokens(self.step_spans)
        allocations = [self._zeros((nbytes,), UINT8) for nbytes in buffers.sizes(tokens)]
        self.buffers = dict(buffers.views(allocations, tokens))
        self.moments = {each: self._zeros(each.shape, FLOAT32) for each in program.moments}
        ropes = program.parts(Rope)
        self.frequencies = {rope: upload(rope.frequencies, device.ordinal) for rope in ropes}

    def page_table_of(self, group: int) -> int:
        return self.page_table + group * self.table_entries * ctypes.sizeof(ctypes.c_uint64)

    def place_of_state(self, spec: CacheSpec) -> dict[str, int]:
        """Returns the parameters by which a kernel finds a state. Its pages lie just before a sequence's first."""
        page, offset = self.layout.places[spec]
        return {"state_page": page - self.layout.state_pages, "state_offset": offset}

    def workspace_of(self, op: Operation) -> dict[str, int]:
        """Returns the addresses of an operation's scratch areas."""
        offsets, _ = workspace_offsets(op, self.chip, _step_tokens(self.step_spans))
        return {name: self.scratch["workspace"].pointer + offset for name, offset in offsets.items()}

    def address(self, part: Buffer | Weight | None) -> int:
        """Returns the address of a buffer or a dense weight, or 0 for None."""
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


def _step_tokens(spans: int) -> int:
    return spans * PAGE_TOKENS + MAX_SEQUENCES


def _matrices(program: Program) -> list[Weight]:
    """Returns the weights of the program's layers, mixers and embedding, each once."""
    layers = [each for each in program.operations if isinstance(each, Linear)]
    tables = [each.table for each in program.operations if isinstance(each, Embed)]
    of_mixers = [w for each in program.operations if isinstance(each, Mixer) for w in (each.down, each.up)]
    return list(dict.fromkeys([*tables, *(w for each in layers for w in (each.w, each.up) if w), *of_mixers]))
