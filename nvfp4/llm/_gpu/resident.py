"""The resident kernel's plan, bound to a model's memory."""

import ctypes

import numpy as np

from ... import _driver
from ..._core.formats import UINT8
from ..._core.packed import Packed
from ..._core.view import View
from ..._runtime import launches
from ..._runtime.params import TYPE_NUMBERS, GlobalScale, Strided
from ..._runtime.transfer import allocate, copy_to
from .._program import Attention, Embed, Linear, Program, TopK
from .launches import attention_params
from .memory import Memory
from .phases import Phase, ResidentPlan
from .resident_params import MOST_SHAPES, WORK_NUMBERS, Layer, ResidentParams
from .resident_params import Phase as BoundPhase

_PATIENCE = 1 << 23  # rounds of reads, which is some seconds
MISSING = 0xFFFFFFFF  # what every word of the hand-offs must be before a launch


class ResidentKernel:
    """Runs all of a program's body but its embedding, for one token."""

    def __init__(self, program: Program, memory: Memory, plan: ResidentPlan) -> None:
        self._memory, self._launch, device = memory, plan.launch, memory.device
        self.handoffs = allocate((plan.handoff_bytes,), UINT8, device.ordinal)
        _driver.fill_words(device, self.handoffs.pointer, MISSING, plan.handoff_bytes // 4, _driver.LEGACY_STREAM)
        maps = b"".join(memory.stacks.tensor_maps())
        self._maps = ctypes.create_string_buffer(maps, 2 * MOST_SHAPES * _driver.TENSOR_MAP_BYTES)
        table = b"".join(bytes(self._bind(phase)) for phase in plan.phases)
        self._table = copy_to(View.of_numpy(np.frombuffer(table, UINT8)), device.ordinal)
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
            slots=plan.slots,
            in_flight=plan.in_flight,
            patience=_PATIENCE,
        )

    def bind(self) -> launches.Enqueue:
        return launches.bind(self._memory.device, self._launch, self.params, self._maps)

    def check(self, stream: int) -> None:
        if self._failure.value:
            _driver.synchronize(self._memory.device, stream)  # the steps that are queued may fail too
            self._failure.value = 0
            raise _driver.CudaError(
                "the resident kernel gave up waiting for another SM; please report this, and set NVFP4_LAUNCHES=1 "
                "to run without it"
            )

    def _bind(self, phase: Phase) -> BoundPhase:
        bound, operation = BoundPhase(work=WORK_NUMBERS[phase.work]), phase.operation
        if isinstance(operation, Attention):
            bound.task.attend = attention_params(operation, self._memory)
            task = bound.task.attend
        elif isinstance(operation, TopK):
            task = bound.task.route
        else:
            task = bound.task.layer
            task.gain = self._memory.weights[phase.norm_weight].pointer if phase.norm_weight else 0
            if isinstance(operation, Linear):
                self._bind_weights(task, operation)
        for name, value in (
            phase.numbers | {name: self.handoffs.pointer + at for name, at in phase.handoffs.items()}
        ).items():
            setattr(task, name, value)
        return bound

    def _bind_weights(self, layer: Layer, linear: Linear) -> None:
        memory = self._memory
        layer.bias = memory.weights[linear.bias].pointer if linear.bias else 0
        if not linear.w.is_packed:
            layer.dense, layer.dense_type = memory.weights[linear.w].pointer, TYPE_NUMBERS[linear.w.format.name]
            return
        layer.maps = memory.stacks.number_of(linear.w)
        for side, w in enumerate(filter(None, (linear.w, linear.up))):
            layer.matrices[side], layer.scale[side] = memory.stacks.first_matrix[w], _global_scale(memory.weights[w])


def _global_scale(w: Packed) -> GlobalScale:
    """The kernel takes one for each expert that it sums over, which is all that a checkpoint can have."""
    if not isinstance(w.global_scale, View):
        return GlobalScale(number=w.global_scale)
    rows = w.global_scale.broadcast_to("global_scale", w.shape[:-1])
    assert len(w.shape) == 2 or not rows.strides[-1]
    return GlobalScale(Strided(rows.pointer, outer=rows.strides[0], step=rows.strides[-1]))
