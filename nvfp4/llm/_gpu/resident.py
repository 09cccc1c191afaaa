"""Binds the resident kernel's plan to a model's memory: allocates the hand-offs, and uploads the table of phases."""

import ctypes
from contextlib import suppress

import numpy as np

from ... import _driver
from ..._core.formats import FLOAT16, FLOAT32, FP8, UINT8
from ..._core.packed import Packed
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime import launches
from ..._runtime.transfer import allocate, fill, upload
from .._program import Embed, Linear, Program
from .._weights import Weight
from .arguments import attention_params, delta_net_params, router_params
from .buffers import pitch_of
from .memory import Memory
from .params import FEW_TOKENS, AttentionParams, DeltaNetParams
from .phases import Unsuitable
from .resident_launch import resident_launch
from .resident_params import (
    CODING_NUMBERS,
    KIND_NUMBERS,
    MOST_SHAPES,
    WORK_NUMBERS,
    Divisor,
    PhaseEntry,
    ProductParams,
    ResidentParams,
    Task,
    Term,
)
from .resident_plan import AttentionPhase, DeltaNetPhase, Offset, Phase, ProductPhase, ResidentPlan
from .stacks import Stack

_PATIENCE = 1 << 23  # How many times a warp polls a hand-off before it gives up. That takes some seconds.
# With several tokens, a token gets another split only if its splits have more keys than an SM's warps take at once.
_UNSPLIT_KEYS = 256
_SPLIT_TILES = 4  # A token's attention has at most one split for each so many tiles of 16 keys.
MISSING = 0xFFFFFFFF  # Every word of the hand-offs must have this value before a launch.


class ResidentKernel:
    """Runs all of a program's body except its embedding, in one launch, for a step of up to `most_tokens` tokens."""

    def __init__(self, program: Program, memory: Memory, plan: ResidentPlan) -> None:
        self._memory, self.plan, device = memory, plan, memory.device
        # There is a launch for each number of tokens that fits. If not even one does, Unsuitable reaches the caller.
        self.launches = [resident_launch(plan, memory.chip, 1)]
        with suppress(Unsuitable):
            for tokens in range(2, FEW_TOKENS + 1):
                self.launches.append(resident_launch(plan, memory.chip, tokens))
        self.most_tokens = len(self.launches)
        self._handoffs = allocate((plan.handoff_bytes(self.most_tokens),), UINT8, device.ordinal)
        self._token_words = plan.token_bytes // 4
        self.clear()

        # The kernel reads every scale and bias through a pointer, so those that are plain numbers are uploaded too.
        scales = (w.global_scale for w in memory.weights.values() if isinstance(w, Packed))
        constants = list(dict.fromkeys([0.0, 1.0, *(each for each in scales if not isinstance(each, View))]))
        self._constants = upload(np.array(constants, FLOAT32), device.ordinal)
        self._constant_offsets = {number: at * FLOAT32.itemsize for at, number in enumerate(constants)}

        self._stack_numbers: dict[Stack, int] = {}  # Stacks of weights are numbered as the table first uses them.
        table = b"".join(bytes(self._table_entry(phase, number)) for number, phase in enumerate(plan.phases))
        self._table = upload(np.frombuffer(table, UINT8), device.ordinal)
        maps = b"".join(stack.tensor_maps() for stack in self._stack_numbers)
        self._maps = ctypes.create_string_buffer(maps, 2 * MOST_SHAPES * _driver.TENSOR_MAP_BYTES)
        self._failure = _driver.pinned(device, ctypes.c_uint32)
        self._failure.value = 0

        embed = program.body[0]
        assert isinstance(embed, Embed)
        self.params = ResidentParams(
            table=self._table.pointer,
            step=memory.step,
            page_table=memory.page_table,
            residual=memory.buffers[embed.out].pointer,
            failure=ctypes.addressof(self._failure),
            phases=len(plan.phases),
            residual_pitch=pitch_of(embed.out.width),
            handoff_pitch=self._token_words,
            splits=plan.splits,
            unsplit_keys=_UNSPLIT_KEYS,
            patience=_PATIENCE,
        )

    def handoffs(self, tokens: int) -> View:
        """Returns the part of the hand-offs that a step of so many tokens writes, and that must be cleared after it."""
        return self._handoffs[: self.plan.handoff_bytes(tokens)]

    def clear(self) -> None:
        fill(self._handoffs, MISSING)

    def bind(self, tokens: int) -> launches.Enqueue:
        params, launch = ResidentParams.from_buffer_copy(self.params), self.launches[tokens - 1]
        params.tokens, params.slots, params.in_flight = tokens, launch.slots, launch.in_flight
        return launches.bind(self._memory.device, launch.plan, params, self._maps)

    def check(self, stream: int) -> None:
        """Raises CudaError if any launch since the last check gave up waiting for a hand-off."""
        if self._failure.value:
            _driver.synchronize(self._memory.device, stream)  # Steps that are still queued could set the flag again.
            self._failure.value = 0
            raise _driver.CudaError(
                "the resident kernel gave up waiting for another SM; please report this, and set NVFP4_LAUNCHES=1 "
                "to run without it"
            )

    def _table_entry(self, phase: Phase, number: int) -> PhaseEntry:
        """Returns a phase as the kernel reads it, with addresses in place of the plan's weights and offsets."""
        match phase:
            case ProductPhase():
                work, task = "product", Task(product=self._product_params(phase))
            case AttentionPhase():
                work, task = "attention", Task(attention=self._attention_params(phase))
            case DeltaNetPhase():
                work, task = "delta_net", Task(delta_net=self._delta_net_params(phase))
        return PhaseEntry(task=task, work=WORK_NUMBERS[work], number=number)

    def _attention_params(self, phase: AttentionPhase) -> AttentionParams:
        """Returns the parameters that a separate launch would have, with hand-offs in place of its buffers."""
        params = attention_params(phase.operation, self._memory)
        params.qkv, params.gates = self._address(phase.qkv), self._address(phase.sigmoid_gate)
        params.out, params.parts = self._address(phase.out), self._address(phase.parts)
        params.qkv_pitch = params.out_pitch = self._token_words
        # Even a short context is split, since joining the splits costs no more than one SM reading all of its keys.
        params.most_splits, params.unsplit_keys, params.split_tiles = phase.most_splits, 0, _SPLIT_TILES
        return params

    def _delta_net_params(self, phase: DeltaNetPhase) -> DeltaNetParams:
        """Returns the parameters that a separate launch would have, with hand-offs in place of its buffers."""
        params = delta_net_params(phase.operation, self._memory)
        params.inputs, params.out = self._address(phase.inputs), self._address(phase.out)
        params.inputs_pitch, params.out_pitch = self._token_words, 2 * self._token_words  # `out` counts bfloat16.
        return params

    def _product_params(self, phase: ProductPhase) -> ProductParams:
        bands, one = phase.bands, self._constant(1)
        params = ProductParams(
            kind=KIND_NUMBERS[phase.kind],
            rows=phase.rows,
            columns=phase.columns,
            boxes=phase.boxes,
            sides=phase.sides,
            has_slots=phase.has_slots,
            bands=bands.count,
            most_bands=bands.most_each,
            first_block=bands.first_sm,
            block_step=bands.sm_step,
            band_step=bands.band_step,
            by_band_step=_divisor(bands.band_step),
            x=self._address(phase.x),
            waits_long=phase.waits_long,
            out=self._address(phase.out),
            gates=self._address(phase.silu_gate),
            shared_gate=self._address(phase.sigmoid_gate),
            # The kernel applies these without testing for them, so a layer that has none gets neutral ones.
            scales=(one, one),
            gain=one,
            bias=self._constant(0),
        )
        if isinstance(phase.operation, Linear):
            self._set_weights(params, phase.operation)
        if norm := phase.x_norm:
            params.x_squares, params.epsilon = self._address(norm.squares), norm.operation.epsilon
            params.x_is_float16 = norm.operation.out.dtype == FLOAT16
        if norm := phase.out_norm:
            params.out_squares, params.gain = self._address(norm.squares), self._vector(norm.operation.weight)
            params.out_is_float16 = norm.operation.out.dtype == FLOAT16
        if phase.router:
            params.router = router_params(phase.router, self._memory)
            params.router.logits = self._address(phase.router_logits)
        if phase.down and phase.down.format is not FP8:
            params.gain = self._global_scale(phase.down)
            assert not params.gain.row_step, "a checkpoint has one global scale for each NVFP4 expert"
        return params

    def _set_weights(self, params: ProductParams, linear: Linear) -> None:
        """Fills in where a layer's matrices, global scales and bias are, and how its experts are indexed."""
        params.coding = CODING_NUMBERS[linear.w.format.name]
        if linear.bias:
            params.bias = self._vector(linear.bias)
        for side, w in enumerate([linear.w, linear.up] if linear.up else [linear.w]):
            stack, params.matrices[side] = self._memory.stacks.places[w]
            params.maps = self._stack_numbers.setdefault(stack, len(self._stack_numbers))
            params.scales[side] = self._global_scale(w)
        if linear.topk_weights:
            # A sum over experts cannot apply one expert's global scale at its end. NVFP4's are already in x. FP8's may
            # differ by row, so the kernel applies them box by box, and takes them from the second side's place.
            params.is_summed, params.by_boxes = True, _divisor(params.boxes)
            params.has_row_scales = linear.w.format is FP8
            params.scales = self._constant(1), self._global_scale(linear.w)
        elif linear.experts:
            params.by_bands = _divisor(params.bands)

    def _address(self, handoff: Offset | None) -> int:
        """Returns the address of a hand-off, or a null pointer for None."""
        return 0 if handoff is None else self._handoffs.pointer + self.plan.common_bytes + handoff

    def _constant(self, number: float) -> Term:
        """Returns a Term that has this value for every row of every expert."""
        return Term(self._constants.pointer + self._constant_offsets[number])

    def _vector(self, vector: Weight) -> Term:
        return Term(self._memory.weights[vector].pointer, row_step=1)

    def _global_scale(self, weight: Weight) -> Term:
        w = self._memory.weights[weight]
        scale = w.global_scale if isinstance(w, Packed) else 1
        if not isinstance(scale, View):
            return self._constant(scale)
        scales = scale.broadcast_to("global_scale", w.shape[:-1])
        steps = [stride // FLOAT32.itemsize for stride in scales.strides]
        return Term(scales.pointer, expert_step=steps[-2] if len(steps) > 1 else 0, row_step=steps[-1])


def _divisor(number: int) -> Divisor:
    """Returns the reciprocal with which the kernel divides by a number."""
    return Divisor(ceil_div(2**31, number))
