"""The resident kernel's plan, bound to a model's memory."""

import ctypes
from contextlib import suppress

import numpy as np

from ... import _driver
from ..._core.formats import FLOAT32, FP8, UINT8
from ..._core.packed import Packed
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime import launches
from ..._runtime.transfer import allocate, fill, upload
from .._program import Attention, DeltaNet, Embed, Linear, Program
from .._weights import Weight
from .arguments import attention_params, delta_net_params, router_params
from .memory import Memory, pitch_of
from .params import FEW_TOKENS
from .phases import Phase, ResidentPlan, Unsuitable
from .resident_launch import resident_launch
from .resident_params import (
    CODING_NUMBERS,
    KIND_NUMBERS,
    MOST_SHAPES,
    WORK_NUMBERS,
    Divisor,
    Layer,
    ResidentParams,
    Term,
)
from .resident_params import Phase as BoundPhase
from .stacks import Stack

_PATIENCE = 1 << 23  # rounds of reads, which is some seconds
_UNSPLIT_KEYS = 256  # which a thread block's warps take at once
MISSING = 0xFFFFFFFF  # what every word of the hand-offs must be before a launch


class ResidentKernel:
    """Runs all of a program's body but its embedding, for up to `most_tokens`."""

    def __init__(self, program: Program, memory: Memory, plan: ResidentPlan) -> None:
        self._memory, self.plan, device = memory, plan, memory.device
        self.launches = [resident_launch(plan, memory.chip, 1)]
        with suppress(Unsuitable):
            for tokens in range(2, FEW_TOKENS + 1):
                self.launches.append(resident_launch(plan, memory.chip, tokens))
        self.most_tokens = len(self.launches)
        self._handoffs = allocate((plan.parts_bytes + self.most_tokens * plan.token_bytes,), UINT8, device.ordinal)
        self.clear()

        self._stacks: dict[Stack, int] = {}
        scales = (w.global_scale for w in memory.weights.values() if isinstance(w, Packed))
        numbers = list(dict.fromkeys([0.0, 1.0, *(each for each in scales if not isinstance(each, View))]))
        self._numbers = upload(np.array(numbers, FLOAT32), device.ordinal)
        self._places = {number: at * FLOAT32.itemsize for at, number in enumerate(numbers)}
        table = b"".join(bytes(self._bind(phase, number)) for number, phase in enumerate(plan.phases))
        self._table = upload(np.frombuffer(table, UINT8), device.ordinal)
        maps = b"".join(stack.tensor_maps() for stack in self._stacks)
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
            handoff_pitch=plan.token_bytes // 4,
            splits=plan.splits,
            unsplit_keys=_UNSPLIT_KEYS,
            patience=_PATIENCE,
        )

    def handoffs(self, tokens: int) -> View:
        """Those that so many tokens use."""
        return self._handoffs[: self.plan.parts_bytes + tokens * self.plan.token_bytes]

    def clear(self) -> None:
        fill(self._handoffs, MISSING)

    def bind(self, tokens: int) -> launches.Enqueue:
        params, launch = ResidentParams.from_buffer_copy(self.params), self.launches[tokens - 1]
        params.tokens, params.slots, params.in_flight = tokens, launch.slots, launch.in_flight
        return launches.bind(self._memory.device, launch.plan, params, self._maps)

    def check(self, stream: int) -> None:
        if self._failure.value:
            _driver.synchronize(self._memory.device, stream)  # the steps that are queued may fail too
            self._failure.value = 0
            raise _driver.CudaError(
                "the resident kernel gave up waiting for another SM; please report this, and set NVFP4_LAUNCHES=1 "
                "to run without it"
            )

    def _bind(self, phase: Phase, number: int) -> BoundPhase:
        bound = BoundPhase(work=WORK_NUMBERS[phase.work], number=number)
        operation, words = phase.operation, self.plan.token_bytes // 4
        pointers = {name: self._handoffs.pointer + self.plan.parts_bytes + at for name, at in phase.handoffs.items()}
        if isinstance(operation, Attention):
            bound.task.attention = attention_params(operation, self._memory)
            task = bound.task.attention
            task.qkv_pitch = task.out_pitch = words
        elif isinstance(operation, DeltaNet):
            bound.task.delta_net = delta_net_params(operation, self._memory)
            task = bound.task.delta_net
            task.inputs_pitch, task.out_pitch = words, 2 * words
        else:
            task = bound.task.layer
            self._bind_layer(task, phase)
            if phase.router:
                task.router = router_params(phase.router, self._memory)
                task.router.logits = pointers.pop("logits")
        for name, value in (phase.numbers | pointers).items():
            setattr(task, name, value)
        return bound

    def _bind_layer(self, layer: Layer, phase: Phase) -> None:
        linear, numbers = phase.operation, phase.numbers
        layer.kind, layer.by_band_step = KIND_NUMBERS[phase.kind], _divisor(numbers["band_step"])
        layer.epsilon = phase.epsilon
        layer.scales[0] = layer.scales[1] = self._number(1)
        layer.gain, layer.bias = self._vector(phase.norm_weight, 1), self._number(0)
        if not isinstance(linear, Linear):
            return
        layer.coding, layer.bias = CODING_NUMBERS[linear.w.format.name], self._vector(linear.bias, 0)
        for side, w in enumerate(filter(None, (linear.w, linear.up))):
            stack, layer.matrices[side] = self._memory.stacks.places[w]
            layer.maps, layer.scales[side] = self._stacks.setdefault(stack, len(self._stacks)), self._global_scale(w)
        if linear.topk_weights:
            layer.is_summed, layer.by_boxes = True, _divisor(numbers["boxes"])
            layer.has_row_scales, layer.scales = linear.w.format is FP8, (self._number(1), self._global_scale(linear.w))
        elif linear.experts:
            layer.by_bands = _divisor(numbers["bands"])
        if phase.down and phase.down.format is not FP8:
            layer.gain = self._global_scale(phase.down)
            assert not layer.gain.row_step, "a checkpoint has one global scale for each NVFP4 expert"

    def _number(self, number: float) -> Term:
        return Term(self._numbers.pointer + self._places[number])

    def _vector(self, vector: Weight | None, otherwise: float) -> Term:
        return Term(self._memory.weights[vector].pointer, row_step=1) if vector else self._number(otherwise)

    def _global_scale(self, weight: Weight) -> Term:
        w = self._memory.weights[weight]
        scale = w.global_scale if isinstance(w, Packed) else 1
        if not isinstance(scale, View):
            return self._number(scale)
        rows = scale.broadcast_to("global_scale", w.shape[:-1])
        expert_step, row_step = (stride // FLOAT32.itemsize for stride in (0, *rows.strides)[-2:])
        return Term(rows.pointer, expert_step, row_step)


def _divisor(number: int) -> Divisor:
    return Divisor(ceil_div(2**31, number))
