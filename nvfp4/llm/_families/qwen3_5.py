"""Qwen3.5, 3.6 and 3.8, dense and with experts. Most blocks have Gated DeltaNet in place of attention."""

from collections.abc import Iterator

from .._program import NO_WINDOW, Operation, Program
from .blocks import Blocks, Half
from .delta_net import DeltaNets, usual_layer_types
from .experts import MAX_EXPERTS, Experts
from .mtp import MtpLayout, with_usual_mtp_head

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
MTP_SETTINGS = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
_MTP = MtpLayout(
    embedding_norm="pre_fc_norm_embedding",
    state_norm="pre_fc_norm_hidden",
    joiner="fc",
    last_norm="norm",
    blocks=1,
    check_settings=lambda config: config.require(MTP_SETTINGS),
)


def qwen3_5(blocks: Blocks) -> Program:
    return _decoder(blocks, blocks.mlp)


def qwen3_5_moe(blocks: Blocks) -> Program:
    config = blocks.config
    config.require({"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1})
    total, shared_inner = config.count("num_experts", most=MAX_EXPERTS), config.count("shared_expert_intermediate_size")
    return _decoder(blocks, Experts(blocks, total, normalize=True, shared_inner=shared_inner))


def _decoder(blocks: Blocks, mlp: Half) -> Program:
    config = blocks.config
    blocks.norm_offset = 1
    config.require({"attn_output_gate": True, "use_sliding_window": False})
    if config.get("output_gate_type", "silu") not in ("silu", "swish"):
        raise config.refusal("output_gate_type")
    kinds = blocks.layer_types(("linear_attention", "full_attention"), usual_layer_types(blocks))
    bias, delta_net = config.flag("attention_bias"), DeltaNets(blocks)

    def attention(at: int) -> Iterator[Operation]:
        if at < blocks.count and kinds[at] == "linear_attention":
            return delta_net(at)
        return blocks.attention(at, NO_WINDOW, qkv_bias=bias, o_bias=bias, has_qk_norms=True, is_gated=True)

    return with_usual_mtp_head(blocks.decoder(attention, mlp), blocks, _MTP, blocks.two_halves(attention, mlp))
