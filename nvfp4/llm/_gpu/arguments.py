"""The parameters of the operations that both the launches and the resident kernel run."""

import math

from .._program import Attention, DeltaNet, Recurrence, TopK
from . import params
from .buffers import pitch_of
from .delta_net import state_columns
from .memory import Memory


def attention_params(op: Attention, memory: Memory) -> params.AttentionParams:
    """Returns all of the parameters except how the keys are split among thread blocks, which the caller sets."""
    group, offset = memory.layout.places[op.cache]
    return params.AttentionParams(
        step=memory.step,
        page_table=memory.page_table_of(group),
        group=group,
        cache_offset=offset,
        qkv=memory.address(op.qkv) + op.start * op.qkv.dtype.itemsize,
        out=memory.address(op.out),
        query_norm=memory.address(op.query_norm),
        key_norm=memory.address(op.key_norm),
        key_offset=memory.address(op.key_offset),
        frequencies=memory.frequencies[op.rope].pointer,
        **memory.workspace_of(op),
        heads=op.heads,
        kv_heads=op.kv_heads,
        head_size=op.head_size,
        qkv_pitch=pitch_of(op.qkv.width),
        out_pitch=op.out.width // 2,
        window=op.window,
        hides_first=op.hides_first,
        keys_are_values=op.keys_are_values,
        norms_values=op.norms_values,
        epsilon=op.epsilon,
        rope_gain=op.rope.gain,
        score_scale=math.log2(math.e) * op.score_scale,
    )


def delta_net_params(op: Recurrence, memory: Memory) -> params.DeltaNetParams:
    p = params.DeltaNetParams(
        step=memory.step,
        page_table=memory.page_table,
        **memory.place_of_state(op.cache),
        inputs=memory.address(op.inputs),
        convolution=memory.address(op.convolution),
        rates=memory.address(op.rates),
        dt_bias=memory.address(op.dt_bias),
        **memory.workspace_of(op),
        out=memory.address(op.out),
        key_heads=op.key_heads,
        value_heads=op.value_heads,
        key_size=op.key_size,
        value_size=op.value_size,
        state_columns=state_columns(op),
        taps=op.convolution.shape[0],
        inputs_pitch=pitch_of(op.inputs.width),
        convolution_pitch=pitch_of(op.convolution.shape[1]),
        out_pitch=pitch_of(op.out.width),
    )
    if isinstance(op, DeltaNet):
        p.norm, p.epsilon, p.has_sigmoid_gate = memory.address(op.norm), op.epsilon, op.has_sigmoid_gate
    else:
        p.convolution_bias, p.skips = memory.address(op.convolution_bias), memory.address(op.skips)
    return p


def router_params(op: TopK, memory: Memory) -> params.RouterParams:
    return params.RouterParams(
        step=memory.step,
        logits=memory.address(op.logits),
        ids=memory.address(op.experts),
        topk_weights=memory.address(op.topk_weights),
        experts=op.routed_experts,
        logits_pitch=pitch_of(op.logits.width),
        slots=op.routed_slots,
        slots_pitch=pitch_of(op.experts.width),
        normalize=op.normalize,
        has_shared=op.has_shared,
    )
