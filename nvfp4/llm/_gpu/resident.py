"""The resident kernel's plan, bound to a model's memory."""

import ctypes
from contextlib import suppress

import numpy as np

from ... import _driver
from ..._core.formats import FP8, UINT8
from ..._core.packed import Packed
from ..._core.view import View
from ..._runtime import launches
from ..._runtime.params import GlobalScale, Strided
from ..._runtime.transfer import allocate, copy_to
from .._program import Attention, DeltaNet, Embed, Linear, Program
from .launches import attention_params, delta_net_params, router_params
from .memory import Memory, pitch_of
from .params import FEW_TOKENS
from .phases import Phase, ResidentPlan, Unsuitable
from .resident_launch import resident_launch
from .resident_params import CODING_NUMBERS, KIND_NUMBERS, MOST_SHAPES, WORK_NUMBERS, Layer, ResidentParams
from .resident_params import Phase as BoundPhase
from .stacks import Stack

_PATIENCE = 1 << 23  # rounds of reads, which is some seconds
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
        table = b"".join(bytes(self._bind(phase, number)) for number, phase in enumerate(plan.phases))
        self._table = copy_to(View.of_numpy(np.frombuffer(table, UINT8)), device.ordinal)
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
            patience=_PATIENCE,
        )

    def handoffs(self, tokens: int) -> View:
        """Those that so many tokens use."""
        return self._handoffs[: self.plan.parts_bytes + tokens * self.plan.token_bytes]

    def clear(self) -> None:
        device, words = self._memory.device, self._handoffs.nbytes // 4
        _driver.fill_words(device, self._handoffs.pointer, MISSING, words, _driver.LEGACY_STREAM)
        _driver.synchronize(device, _driver.LEGACY_STREAM)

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
            bound.task.attend = attention_params(operation, self._memory)
            task = bound.task.attend
            task.qkv_pitch = task.out_pitch = words
        elif isinstance(operation, DeltaNet):
            bound.task.recur = delta_net_params(operation, self._memory)
            task = bound.task.recur
            task.inputs_pitch, task.out_pitch = words, 2 * words
        else:
            task = bound.task.layer
            task.kind = KIND_NUMBERS[phase.kind]
            task.gain = self._memory.weights[phase.norm_weight].pointer if phase.norm_weight else 0
            if phase.router:
                task.router = router_params(phase.router, self._memory)
                task.router.logits = pointers.pop("logits")
            if phase.down:  # FP8's may differ by row, and are applied there
                is_fp8 = phase.down.format is FP8
                task.down_scale = GlobalScale(number=1) if is_fp8 else _global_scale(self._memory.weights[phase.down])
                assert not task.down_scale.rows.step
            if isinstance(operation, Linear):
                self._bind_weights(task, operation)
        for name, value in (phase.numbers | pointers).items():
            setattr(task, name, value)
        return bound

    def _bind_weights(self, layer: Layer, linear: Linear) -> None:
        memory = self._memory
        layer.bias = memory.weights[linear.bias].pointer if linear.bias else 0
        layer.coding = CODING_NUMBERS[linear.w.format.name]
        for side, w in enumerate(filter(None, (linear.w, linear.up))):
            stack, layer.matrices[side] = memory.stacks.places[w]
            layer.maps = self._stacks.setdefault(stack, len(self._stacks))
            layer.scale[side] = _global_scale(memory.weights[w])


def _global_scale(w: Packed | View) -> GlobalScale:
    scale = w.global_scale if isinstance(w, Packed) else 1
    if not isinstance(scale, View):
        return GlobalScale(number=scale)
    rows = scale.broadcast_to("global_scale", w.shape[:-1])
    return GlobalScale(Strided(rows.pointer, outer=rows.strides[0], step=rows.strides[-1]))
