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
from .._program import Attend, Embed, Product, Route, Step
from . import params
from .launches import attend_params
from .memory import Memory
from .phases import MOST_SHAPES, Phase, ResidentPlan

_PATIENCE = 1 << 23  # rounds of reads, which is some seconds
_UNSPLIT_KEYS = 0  # joining splits costs no more than one SM reading all of a short context
_MISSING = 0xFFFFFFFF


class Resident:
    """Runs all of a step's body but its embedding, for one token."""

    def __init__(self, step: Step, memory: Memory, plan: ResidentPlan) -> None:
        self._model, self._memory, self._launch = step.architecture, memory, plan.launch
        self._mail = allocate((plan.mail_bytes,), UINT8, memory.device.ordinal)
        maps = b"".join(memory.stacks.tensor_maps())
        self._maps = ctypes.create_string_buffer(maps, 2 * MOST_SHAPES * _driver.TENSOR_MAP_BYTES)
        table = b"".join(bytes(self._bind(phase)) for phase in plan.phases)
        self._table = copy_to(View.of_numpy(np.frombuffer(table, UINT8)), memory.device.ordinal)
        self._failure = _driver.pinned(memory.device, ctypes.c_uint32)
        self._failure.value = 0

        embed = step.body[0]
        assert isinstance(embed, Embed)
        self.params = params.Resident(
            *(view.pointer for view in (self._table, memory.state, memory.buffers[embed.out])),
            failure=ctypes.addressof(self._failure),
            phases=len(plan.phases),
            slots=plan.slots,
            in_flight=plan.in_flight,
            patience=_PATIENCE,
        )

    def bind(self) -> launches.Enqueue:
        device, mail = self._memory.device, self._mail
        launch = launches.bind(device, self._launch, self.params, self._maps)

        def enqueue(stream: int) -> None:
            _driver.fill_words(device, mail.pointer, _MISSING, mail.nbytes // 4, stream)
            launch(stream)

        return enqueue

    def check(self, stream: int) -> None:
        if self._failure.value:
            _driver.synchronize(self._memory.device, stream)  # the steps that are queued may fail too
            self._failure.value = 0
            raise _driver.CudaError(
                "the resident kernel gave up waiting for another SM; please report this, and set NVFP4_LAUNCHES=1 "
                "to run without it"
            )

    def _bind(self, phase: Phase) -> params.Phase:
        bound, operation = params.Phase(work=params.WORKS.index(phase.work)), phase.operation
        if isinstance(operation, Attend):
            bound.task.attend = attend_params(self._model, self._memory, operation, 1, _UNSPLIT_KEYS)
            task = bound.task.attend
        elif isinstance(operation, Route):
            task = bound.task.route
        else:
            task = bound.task.layer
            task.epsilon, task.gain = self._model.epsilon, self._memory.weights[phase.gain].pointer if phase.gain else 0
            if isinstance(operation, Product):
                self._bind_weights(task, operation)
        for name, value in (phase.numbers | {name: self._mail.pointer + at for name, at in phase.mail.items()}).items():
            setattr(task, name, value)
        return bound

    def _bind_weights(self, layer: params.Layer, product: Product) -> None:
        memory = self._memory
        layer.bias = memory.weights[product.bias].pointer if product.bias else 0
        if not product.w.is_packed:
            layer.dense, layer.dense_type = memory.weights[product.w].pointer, TYPE_NUMBERS[product.w.format.name]
            return
        layer.maps = memory.stacks.number_of(product.w)
        for side, w in enumerate(filter(None, (product.w, product.up))):
            layer.matrices[side], layer.scale[side] = memory.stacks.first_matrix[w], _global_scale(memory.weights[w])


def _global_scale(w: Packed) -> GlobalScale:
    """The kernel takes one for each expert that it sums over, which is all that a checkpoint can have."""
    if not isinstance(w.global_scale, View):
        return GlobalScale(number=w.global_scale)
    rows = w.global_scale.broadcast_to("global_scale", w.shape[:-1])
    assert len(w.shape) == 2 or not rows.strides[-1]
    return GlobalScale(Strided(rows.pointer, outer=rows.strides[0], step=rows.strides[-1]))
