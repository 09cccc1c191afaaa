"""Qwen4, dense and with experts. It has Qwen3.5's blocks between several residual streams, and sparse attention."""

from collections.abc import Iterator
from typing import Any

from ..._core.formats import BFLOAT16
from .._program import (
    MOST_INDEXED_POSITIONS,
    AddToStreams,
    Buffer,
    Embed,
    Index,
    Linear,
    Mixer,
    MtpHead,
    Operation,
    Program,
    RmsNorm,
)
from .._settings import Settings
from .._weights import joined
from . import qwen3_5
from .blocks import Blocks, Half
from .delta_net import DeltaNets, usual_layer_types
from .experts import MAX_EXPERTS, Experts
from .mtp import shifted, with_mtp_head
from .ngram_memory import NgramMemories
from .sparse_attention import SparseAttention

_COMMON = {key: value for key, value in qwen3_5.DEFAULTS.items() if key != "partial_rotary_factor"} | {
    "num_key_value_heads": 2,
    "hc_count": 4,
    "hc_lowrank": 320,
}
_INDEX = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
DEFAULTS = _COMMON | _INDEX | {"indexer_n_heads": 16, "intermediate_size": 12288}
EXP_DEFAULTS = _COMMON | {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ple_conv_kernel_size": 4,
}
MOE_DEFAULTS = EXP_DEFAULTS | _INDEX | {"indexer_n_heads": 4}
# All three mean sparse attention here. Published configs have the first, and transformers saves one of the others.
_SPARSE = "full_attention", "indexed_attention", "qwen_sparse_attention"
_MOST_STREAMS, _LARGEST_RANK = 8, 512


def qwen4(blocks: Blocks) -> Program:
    blocks.config.require({"ple_layer_ids": []})
    return _Streams(blocks, blocks.mlp).program()


def qwen4_moe(blocks: Blocks) -> Program:
    config = blocks.config
    config.require({"mlp_only_layers": [], "decoder_sparse_step": 1})
    total, shared_inner = config.count("num_experts", most=MAX_EXPERTS), config.count("shared_expert_intermediate_size")
    experts = Experts(blocks, total, normalize=config.flag("norm_topk_prob", True), shared_inner=shared_inner)
    return _Streams(blocks, experts).program()


class _Streams:
    """Builds the model. The buffer that other families use as their residual stream holds only one half's result."""

    def __init__(self, blocks: Blocks, mlp: Half) -> None:
        self._blocks, self._mlp, config = blocks, mlp, blocks.config
        blocks.norm_offset = 1
        blocks.last_norm_name = "hyper_connection_mixer"
        blocks.result = blocks.residual
        blocks.max_positions = min(blocks.max_positions, MOST_INDEXED_POSITIONS)
        config.require({"attn_output_gate": True, "use_sliding_window": False})
        if blocks.width % 16:
            raise config.refusal("hidden_size", "; it must be a multiple of 16")
        if (gate := config.get("output_gate_type", "silu")) not in ("sigmoid", "silu", "swish"):
            raise config.refusal("output_gate_type")
        self._count = config.count("hc_count", least=2, most=_MOST_STREAMS)
        self._rank = config.count("hc_lowrank", most=_LARGEST_RANK)
        self._streams, self._shares = Buffer("streams", self._count * blocks.width), Buffer("shares", self._count)
        self._kinds = blocks.layer_types(("linear_attention", *_SPARSE), usual_layer_types(blocks))
        self._delta_net = DeltaNets(blocks, has_sigmoid_gate=gate == "sigmoid")
        self._attention = SparseAttention(blocks)
        self._ngrams = NgramMemories(blocks, self._streams)

    def program(self) -> Program:
        program = self._blocks.program(self._block, mixer=self._last_mixer)
        return with_mtp_head(program, self._blocks, lambda prefix: self._mtp_head(program, prefix))

    def _block(self, at: int) -> Iterator[Operation]:
        blocks = self._blocks
        if at == 0:
            yield AddToStreams(blocks.residual, None, self._streams)
        is_linear = at < blocks.count and self._kinds[at] == "linear_attention"
        yield from self._ngrams(at)
        for name, half in ("attn", self._delta_net if is_linear else self._attention), ("mlp", self._mlp):
            yield self._mixer(f"{blocks.block(at)}.{name}_hyper_connection", self._shares)
            yield from half(at)
            yield AddToStreams(blocks.residual, self._shares, self._streams)

    def _mixer(self, module: str, shares: Buffer | None) -> Mixer:
        blocks, take, width = self._blocks, self._blocks.checkpoint.take, self._streams.width
        rows = {"input_mix_weight_down": self._rank} | ({"block_inject_weight": self._count} if shares else {})
        downs = [take(f"{module}.{name}", (count, width)) for name, count in rows.items()]
        up = take(f"{module}.input_mix_weight_up", (width, self._rank))
        if any(w.is_packed or w.format != BFLOAT16 for w in (*downs, up)):
            downs, up = [w.widened() for w in downs], up.widened()
        gains = blocks.gains(f"{module}.hc_norm", width)
        return Mixer(self._streams, gains, joined(downs), up, shares, blocks.normed, blocks.epsilon)

    def _last_mixer(self, module: str) -> Mixer:
        if (unused := f"{module}.block_inject_weight") in self._blocks.checkpoint:
            self._blocks.checkpoint.take(unused, (self._count, self._streams.width))
        return self._mixer(module, None)

    def _mtp_head(self, program: Program, prefix: str) -> MtpHead:
        """Builds the MTP head. Its streams start as the model's at the token before, and carry on between drafts."""
        blocks, embed = self._blocks, program.body[0]
        _, to_logits = program.head
        assert isinstance(embed, Embed)
        _check_mtp_settings(blocks.config)
        own = Buffer("drafted streams", self._streams.width)
        shift = shifted(self._streams, own)
        self._streams = own  # The block and the mixer that are built below work on the head's streams.
        normed = Buffer("normed streams", own.width, BFLOAT16)
        from_embedding = blocks.checkpoint.take(f"{prefix}.fc_embedding", (blocks.width, blocks.width))
        from_hidden = blocks.checkpoint.take(f"{prefix}.fc_hidden", (blocks.width, blocks.width))
        gains = blocks.gains(f"{prefix}.pre_fc_norm_hidden", own.width)
        inputs: list[Operation] = [
            embed,
            blocks.norm(f"{prefix}.pre_fc_norm_embedding"),
            RmsNorm(own, gains, normed, blocks.epsilon, groups=self._count),
            Linear(from_embedding, blocks.normed, blocks.residual),
            AddToStreams(blocks.residual, None, own),
            Linear(from_hidden, normed, own, adds=True, groups=self._count),
        ]
        # Each token is cached one position later than in vLLM, so position 0 is unused, and the groups start after it.
        block: list[Any] = list(self._block(blocks.count))
        at = next(at for at, each in enumerate(block) if isinstance(each, Index))
        block[at : at + 2] = attending = [each._replace(hides_first=True) for each in block[at : at + 2]]
        mixer, _, *keys_and_values = block[:at]  # Filling the cache does not need the product that makes the queries.
        cache = [shift, *inputs, mixer, *keys_and_values, *(each._replace(only_caches=True) for each in attending)]
        last_mixer = self._last_mixer(f"{prefix}.{blocks.last_norm_name}")
        return MtpHead(cache, [shift], [*inputs, *block, last_mixer, to_logits])


def _check_mtp_settings(config: Settings) -> None:
    config.require(qwen3_5.MTP_SETTINGS | {"num_mtp_layers": 1})
    own = Settings(config.get("mtp", {}), f"mtp of {config.source}")
    own.require({"num_hidden_layers": 1, "mtp_use_hidden_state_from_layer": None})
    for settings, key in (config, "mtp_layer_types"), (own, "layer_types"):
        if settings.get(key, [_SPARSE[0]]) not in ([kind] for kind in _SPARSE):
            raise settings.refusal(key)
