"""The parameters of the operations that both the launches and the resident kernel run."""

import math

from .._program import Attention, DeltaNet, TopK
from . import params
from .memory import Memory, pitch_of
from .params import PAGE_TOKENS


def attention_params(op: Attention, memory: Memory) -> params.AttentionParams:
    """All but how its keys are split."""
    vectors = {"query_norm": op.query_norm, "key_norm": op.key_norm, "key_offset": op.key_offset}
    return params.AttentionParams(
        step=memory.step,
        page_table=memory.page_table,
        cache_offset=op.cache_offset * PAGE_TOKENS,
        qkv=memory.buffers[op.qkv].pointer + op.start * op.qkv.dtype.itemsize,
        out=memory.buffers[op.out].pointer,
        **{name: memory.weights[weight].pointer for name, weight in vectors.items() if weight},
        frequencies=memory.frequencies[op.rope].pointer,
        queries=memory.scratch["queries"].pointer,
        parts=memory.scratch["parts"].pointer,
        heads=op.heads,
        kv_heads=op.kv_heads,
        head_size=op.head_size,
        qkv_pitch=pitch_of(op.qkv.width),
        out_pitch=op.out.width // 2,
        window=op.window,
        hides_first=op.hides_first,
        epsilon=op.epsilon,
        rope_gain=op.rope.gain,
        score_scale=math.log2(math.e) / math.sqrt(op.head_size),
    )


def delta_net_params(op: DeltaNet, memory: Memory) -> params.DeltaNetParams:
    page, offset = memory.layout.place_of_state(op.number)
    return params.DeltaNetParams(
        *(memory.step, memory.page_table, offset, memory.buffers[op.inputs].pointer),
        *(memory.weights[each].pointer for each in (op.convolution, op.rates, op.dt_bias, op.norm)),
        *(memory.scratch["mixed"].pointer, memory.scratch["gates"].pointer),
        *(memory.scratch["updates"].pointer + op.number * memory.updates_bytes, memory.buffers[op.out].pointer),
        page - memory.layout.state_pages,
        *(op.key_heads, op.value_heads, op.key_size, op.value_size, op.convolution.shape[0]),
        *map(pitch_of, (op.inputs.width, op.convolution.shape[1], op.out.width)),
        op.epsilon,
    )


def router_params(op: TopK, memory: Memory) -> params.RouterParams:
    return params.RouterParams(
        memory.step,
        *(memory.buffers[each].pointer for each in (op.logits, op.experts, op.topk_weights)),
        *(op.logits.width - op.has_shared, pitch_of(op.logits.width)),
        *(op.experts.width - op.has_shared, pitch_of(op.experts.width)),
        *(op.normalize, op.has_shared),
    )
