"""Gated DeltaNet, which takes the place of attention in most blocks of Qwen3.5 and Qwen4."""

from collections.abc import Iterator

import numpy as np

from ..._core.formats import BFLOAT16
from .._cache.spec import RecurrentState
from .._program import Buffer, DeltaNet, Operation
from .blocks import LARGEST_RECURRENT_HEAD, MOST_TAPS, Blocks


def usual_layer_types(blocks: Blocks) -> list[str]:
    interval = blocks.config.count("full_attention_interval")
    return ["linear_attention" if (at + 1) % interval else "full_attention" for at in range(blocks.count)]


class DeltaNets:
    def __init__(self, blocks: Blocks, *, has_sigmoid_gate: bool = False) -> None:
        self._blocks, self._has_sigmoid_gate = blocks, has_sigmoid_gate
        config = blocks.config
        self._key_heads = config.count("linear_num_key_heads")
        self._value_heads = config.count("linear_num_value_heads")
        self._key_size = config.count("linear_key_head_dim", most=LARGEST_RECURRENT_HEAD)
        self._value_size = config.count("linear_value_head_dim", most=LARGEST_RECURRENT_HEAD)
        self._taps = config.count("linear_conv_kernel_dim", most=MOST_TAPS)
        if self._value_heads % self._key_heads:
            raise config.refusal("linear_num_key_heads", ", since it does not divide linear_num_value_heads")

    def __call__(self, at: int) -> Iterator[Operation]:
        blocks = self._blocks
        key_heads, key_size = self._key_heads, self._key_size
        value_heads, value_size = self._value_heads, self._value_size
        module = f"{blocks.block(at)}.linear_attn"
        out = Buffer("recalled", value_heads * value_size, BFLOAT16)
        channels = 2 * key_heads * key_size + out.width
        rows = {"qkv": channels, "z": out.width, "b": value_heads, "a": value_heads}
        inputs = Buffer("qkvzba", sum(rows.values()), is_transient=True)
        layers = [blocks.layer(f"{module}.in_proj_{name}", count, blocks.width) for name, count in rows.items()]
        yield from blocks.side_by_side(layers, inputs)
        convolution = blocks.checkpoint.take(f"{module}.conv1d", (channels, 1, self._taps))
        yield DeltaNet(
            inputs=inputs,
            out=out,
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=key_size,
            value_size=value_size,
            convolution=convolution.mapped(lambda taps: taps[:, 0].T, (self._taps, channels)),
            rates=blocks.vector(f"{module}.A_log", value_heads).mapped(np.exp),
            dt_bias=blocks.vector(f"{module}.dt_bias", value_heads),
            norm=blocks.vector(f"{module}.norm", value_size),
            epsilon=blocks.epsilon,
            cache=RecurrentState(((value_heads, key_size, value_size), (self._taps - 1, channels))),
            has_sigmoid_gate=self._has_sigmoid_gate,
        )
        yield blocks.output(blocks.checkpoint.take(f"{module}.out_proj", (blocks.width, out.width)), out)
