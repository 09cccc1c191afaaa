"""Qwen3.5, dense and with experts, which Qwen3.6 and 3.8 also are. Most blocks have Gated DeltaNet for attention."""

from collections.abc import Iterator

import numpy as np

from ..._core.formats import BFLOAT16
from .._cache.spec import RecurrentState
from .._program import NO_WINDOW, Buffer, DeltaNet, Linear, Operation, Program
from .blocks import LARGEST_RECURRENT_HEAD, MOST_TAPS, Blocks, Half
from .experts import MAX_EXPERTS, Experts
from .mtp import MtpLayout, with_mtp_head

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MOE_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_MTP = MtpLayout(
    *("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    blocks=1,
    check_settings=lambda config: config.require({"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}),
)


def qwen3_5(blocks: Blocks) -> Program:
    return _decoder(blocks, blocks.mlp)


def qwen3_5_moe(blocks: Blocks) -> Program:
    config = blocks.config
    config.require({"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1})
    total, shared_inner = config.count("num_experts", most=MAX_EXPERTS), config.count("shared_expert_intermediate_size")
    return _decoder(blocks, Experts(blocks, total, normalize=True, shared_inner=shared_inner))


def _decoder(blocks: Blocks, mlp: Half) -> Program:
    config, blocks.norm_offset = blocks.config, 1
    config.require({"attn_output_gate": True, "use_sliding_window": False})
    if config.get("output_gate_type", "silu") not in ("silu", "swish"):
        raise config.refusal("output_gate_type")
    interval, bias = config.count("full_attention_interval"), config.flag("attention_bias")
    usual = ["linear_attention" if (at + 1) % interval else "full_attention" for at in range(blocks.count)]
    kinds, delta_net = blocks.layer_types(("linear_attention", "full_attention"), usual), _DeltaNets(blocks)

    def attention(at: int) -> Iterator[Operation]:
        if at < blocks.count and kinds[at] == "linear_attention":
            return delta_net(at)
        return blocks.attention(at, NO_WINDOW, qkv_bias=bias, o_bias=bias, has_qk_norms=True, is_gated=True)

    return with_mtp_head(blocks.decoder(attention, mlp), blocks, _MTP, blocks.two_halves(attention, mlp))


class _DeltaNets:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks, config, kinds = blocks, blocks.config, ("key", "value")
        self._heads = [config.count(f"linear_num_{kind}_heads") for kind in kinds]
        self._sizes = [config.count(f"linear_{kind}_head_dim", most=LARGEST_RECURRENT_HEAD) for kind in kinds]
        self._taps = config.count("linear_conv_kernel_dim", most=MOST_TAPS)
        if self._heads[1] % self._heads[0]:
            raise config.refusal("linear_num_key_heads", ", since it does not divide linear_num_value_heads")

    def __call__(self, at: int) -> Iterator[Operation]:
        blocks, (key_heads, value_heads), (key_size, value_size) = self._blocks, self._heads, self._sizes
        module, out = f"{blocks.block(at)}.linear_attn", Buffer("recalled", value_heads * value_size, BFLOAT16)
        channels = 2 * key_heads * key_size + out.width
        rows = {"qkv": channels, "z": out.width, "b": value_heads, "a": value_heads}
        inputs = Buffer("qkvzba", sum(rows.values()))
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
        )
        yield Linear(
            blocks.checkpoint.take(f"{module}.out_proj", (blocks.width, out.width)), out, blocks.residual, adds=True
        )
