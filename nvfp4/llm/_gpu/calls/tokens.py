"""The small operations between products, and the choice of tokens: ptx/decoder/tokens.cu, drafts.cu and sample.cu."""

import ctypes

from ...._core.packed import Packed
from ...._core.sizes import ceil_div
from ...._core.view import View
from ...._runtime.params import ACTIVATION_NUMBERS, TYPE_NUMBERS, Matrix, Strided
from ..._program import ActivateAndMul, AddMoments, Buffer, Embed, RmsNorm, Shift, SigmoidGate, SoftCap, TopK
from .. import params
from ..arguments import router_params
from ..buffers import pitch_of
from .kernel_call import KernelCall, StepShape


def embed(op: Embed, step: StepShape) -> KernelCall:
    table, pitch = step.memory.weights[op.table], pitch_of(op.out.width)
    global_scale = table.global_scale if isinstance(table, Packed) else 1.0
    assert isinstance(global_scale, float)
    p = params.EmbedParams(
        step=step.inputs,
        table=Matrix(*(Strided(view.pointer, step=view.strides[0]) for view in table.views)),
        global_scale=global_scale * op.scale,
        out=step.memory.address(op.out),
        type=TYPE_NUMBERS.get(op.table.format.name, 0),
        pitch=pitch,
    )
    return KernelCall("tokens", "embed", (step.tokens, 1, 1), min(ceil_div(pitch, 256), 16), p)


def norms(chain: list[RmsNorm], step: StepShape) -> KernelCall:
    """Returns one launch for up to MOST_NORMS norms of one shape."""
    first, most = chain[0], 1 << (len(chain) - 1).bit_length()
    width = first.x.width // first.groups
    p = params.NormParams(step.inputs if first.gathers else 0, pitch_of(first.x.width), width)
    for number, op in enumerate(chain):
        pointers = map(step.memory.address, (op.x, op.weight, op.factor, op.out))
        p.norms[number] = params.Norm(*pointers, TYPE_NUMBERS[op.out.dtype.name], op.adds, op.epsilon)
    warps = min(ceil_div(width, 256 if most <= 2 else 128), 32 if most == 1 else params.CHAIN_WARPS)
    return KernelCall("tokens", f"rms_norm_{most}", (step.tokens, first.groups, 1), warps, p)


def activate_and_mul(op: ActivateAndMul, step: StepShape) -> KernelCall:
    count = step.tokens * op.out.slots * pitch_of(op.out.width)
    pointers = map(step.memory.address, (op.gate, op.up, op.out))
    p = params.ActivateAndMulParams(*pointers, ACTIVATION_NUMBERS[op.activation], count)
    return KernelCall("tokens", "activate_and_mul", (ceil_div(count, 256), 1, 1), 8, p)


def soft_cap(op: SoftCap, step: StepShape) -> KernelCall:
    quads = step.tokens * pitch_of(op.x.width) // 4
    p = params.SoftCapParams(step.memory.address(op.x), quads, op.cap)
    return KernelCall("tokens", "soft_cap", (ceil_div(quads, 256), 1, 1), 8, p)


def sigmoid_gate(op: SigmoidGate, step: StepShape) -> KernelCall:
    p = params.SigmoidGateParams(
        x=step.memory.address(op.x),
        gates=step.memory.address(op.gates) + (op.column or 0) * op.gates.dtype.itemsize,
        width=op.x.width,
        pitch=pitch_of(op.x.width),
        gates_pitch=pitch_of(op.gates.width),
        is_shared=op.column is not None,
    )
    return KernelCall("tokens", "sigmoid_gate", (step.tokens, ceil_div(op.x.width, 512), 1), 8, p)


def route(op: TopK, step: StepShape) -> KernelCall:
    p = params.RouteParams(router_params(op, step.memory), *map(step.memory.address, (op.choice_bias, op.scales)))
    p.router.step, shared = step.inputs, (params.ROUTE_BYTES + params.ROUTE_TERMS_BYTES) * op.logits.width
    return KernelCall("tokens", "route", (step.tokens, 1, 1), 1, p, shared)


def add_moments(op: AddMoments, step: StepShape) -> KernelCall:
    sums, slots = step.memory.moments[op], op.experts.width if op.experts else 1
    sizes = step.tokens, slots, pitch_of(slots), op.x.slots, pitch_of(op.x.width)
    p = params.MomentsParams(step.inputs, *map(step.memory.address, (op.x, op.experts)), sums.pointer, *sizes)
    return KernelCall("tokens", "add_moments", (sums.shape[1], op.matrices, 1), 8, p)


def shift(op: Shift, step: StepShape) -> KernelCall:
    memory, pitch = step.memory, pitch_of(op.x.width)
    p = params.ShiftParams(
        step=step.inputs,
        page_table=memory.page_table,
        **memory.place_of_state(op.cache),
        x=memory.address(op.x),
        out=memory.address(op.out),
        pitch=pitch,
    )
    return KernelCall("drafts", "shift", (step.tokens, ceil_div(pitch, 512), 1), 4, p)


def fill(target: View, word: int, step: StepShape) -> KernelCall:
    """Returns a launch that fills memory with a word. It runs beside the launch before, once that lets it start."""
    p = params.FillParams(target.pointer, target.nbytes // 16, word)
    return KernelCall("tokens", "fill", (step.chip.sm_count, 1, 1), 16, p)


def sample(logits: Buffer, draft: int, ids: int, step: StepShape) -> KernelCall:
    """Chooses among the first `ids`: each output's token or, if `draft` is not 0, its draft of that number."""
    memory = step.memory
    # The model's step and the drafting passes have inputs of their own, and each one's sampler writes the other's.
    if draft:
        other = memory.step
    elif step.drafts and memory.draft_source.operations:
        other = memory.draft_step
    else:
        other = 0
    p = params.SamplerParams(
        step=step.inputs,
        other=other,
        logits=memory.address(logits),
        penalized=memory.scratch["workspace"].pointer,
        results=ctypes.addressof(memory.results),
        vocabulary=ids,
        pitch=pitch_of(logits.width),
        draft=draft,
    )
    return KernelCall("sample", "sample", (step.tokens, 1, 1), params.SAMPLER_WARPS, p)


def draft_from_text(step: StepShape) -> KernelCall:
    """Writes drafts straight into the inputs of the model's own step."""
    return KernelCall("drafts", "draft_from_text", (step.sequences, 1, 1), 32, ctypes.c_uint64(step.memory.step))
