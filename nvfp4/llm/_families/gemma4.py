"""Gemma 4: dense, unified and with experts. Most blocks attend to a window, and the others have larger heads.

Each half of a block has a norm after it as well as before, and only that norm adds to the residual stream.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from .._program import NO_WINDOW, Attention, Buffer, Linear, Operation, Program, RmsNorm, SoftCap
from .._rope import read_rope
from .._settings import Settings
from .blocks import Blocks
from .experts import MAX_EXPERTS, chosen_experts, experts_hidden, sum_of_experts, take_stack, top_k
from .heads import Heads, read_sizes

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_DEFAULTS = {
    "vocab_size": 262144,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "tie_word_embeddings": True,
}
DEFAULTS = _DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
UNIFIED_DEFAULTS = _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}
EXTRAS = "hidden_act", "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"

_ROPES = {
    _LOCAL: {"rope_theta": 1e4},
    _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "silu": "silu"}


def gemma4_unified(blocks: Blocks) -> Program:
    blocks.config.require({"enable_moe_block": False})
    return gemma4(blocks)


def gemma4(blocks: Blocks) -> Program:
    config = blocks.config
    config.require({"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0})  # E2B and E4B have these.
    config.require({"use_bidirectional_attention": "vision", "rope_scaling": None, "partial_rotary_factor": None})
    if (activation := str(config.get("hidden_activation", "gelu_pytorch_tanh"))) not in _ACTIVATIONS:
        raise config.refusal("hidden_activation")
    blocks.activation = _ACTIVATIONS[activation]
    cap = config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else None
    program = blocks.program(_Block(blocks), embedding_scale=math.sqrt(blocks.width))
    return program if cap is None else replace(program, head=[*program.head, SoftCap(program.logits, cap)])


class _Block:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks, config = blocks, blocks.config
        usual = [_LOCAL if (at + 1) % 6 else _GLOBAL for at in range(blocks.count)]
        # transformers makes the last block global, whatever the config says.
        self._kinds = [*blocks.layer_types((_LOCAL, _GLOBAL), usual)[:-1], _GLOBAL]
        self._window = min(config.count("sliding_window"), NO_WINDOW)
        self._bias = config.flag("attention_bias")
        self._keys_are_values = config.flag("attention_k_eq_v")
        heads_of = functools.cache(self._read_heads)
        self._heads = [heads_of(kind, *sizes) for kind, sizes in zip(self._kinds, self._sizes(), strict=True)]
        self._result = blocks.result = Buffer("result", blocks.width)
        self._choice = None
        if config.flag("enable_moe_block"):
            total = config.count("num_experts", most=MAX_EXPERTS)
            self._inner = config.count("moe_intermediate_size")
            self._choice = top_k(total, chosen_experts(config, "top_k_experts", total), normalize=True)

    def _sizes(self) -> list[tuple[int, int]]:
        """Returns each block's KV heads and head size. Newer configs list the blocks that differ from the others."""
        config = self._blocks.config
        if "per_layer_config" not in config:
            changes = {"head_dim": config.count("global_head_dim")}
            if self._keys_are_values and "num_global_key_value_heads" in config:
                changes["num_key_value_heads"] = config.count("num_global_key_value_heads")
            own = Settings(config | changes, f"the global blocks of {config.source}")
            return [read_sizes(own if kind == _GLOBAL else config) for kind in self._kinds]
        sizes = [read_sizes(config)] * len(self._kinds)
        listed = Settings(config["per_layer_config"], f"per_layer_config of {config.source}")
        for number, values in listed.items():
            own = Settings(values, f"block {number} in {listed.source}")
            if not (str(number).isdecimal() and int(number) < len(sizes)):
                raise listed.refusal(number, ", since it has no such block")
            own.require({key: config.get(key) for key in own.keys() - {"head_dim", "num_key_value_heads"}})
            sizes[int(number)] = read_sizes(Settings(config | own, own.source))
        return sizes

    def _read_heads(self, kind: str, kv_heads: int, size: int) -> Heads:
        config = self._blocks.config
        ropes = Settings(config.get("rope_parameters", _ROPES), f"rope_parameters of {config.source}")
        own = Settings(ropes.get(kind), f"{kind} in {ropes.source}")
        settings = Settings({"rope_parameters": own, "rope_theta": own.positive("rope_theta")}, config.source)
        return Heads(kv_heads, size, read_rope(settings, size, self._blocks.max_positions, ["proportional"]))

    def __call__(self, at: int) -> Iterator[Operation]:
        blocks, name = self._blocks, self._blocks.block(at)
        yield from (blocks.norm(f"{name}.input_layernorm"), *self._attention(at))
        yield self._to_residual(f"{name}.post_attention_layernorm")
        yield blocks.norm(f"{name}.pre_feedforward_layernorm")
        *gated, down = blocks.mlp(at)
        yield from self._with_experts(name, gated, down) if self._choice else (*gated, down)
        factor = blocks.vector(f"{name}.layer_scalar", 1)
        yield self._to_residual(f"{name}.post_feedforward_layernorm")._replace(factor=factor)

    def _to_residual(self, name: str) -> RmsNorm:
        return self._blocks.norm(name)._replace(x=self._result, out=self._blocks.residual, adds=True)

    def _attention(self, at: int) -> list[Operation]:
        is_global = self._kinds[at] == _GLOBAL
        *projections, attention, output = self._blocks.attention(
            at,
            NO_WINDOW if is_global else self._window,
            heads=self._heads[at],
            qkv_bias=self._bias,
            o_bias=self._bias,
            has_qk_norms=True,
            keys_are_values=is_global and self._keys_are_values,
        )
        assert isinstance(attention, Attention)
        return [*projections, attention._replace(norms_values=True, is_scaled=False), output]

    def _with_experts(self, name: str, gated: list[Operation], down: Operation) -> Iterator[Operation]:
        """Yields the MLP and the experts beside it, and leaves the sum of their normed results in `_result`."""
        blocks, choice, width = self._blocks, self._choice, self._blocks.width
        assert choice is not None
        total, inner = choice.logits.width, self._inner
        hidden, routed = experts_hidden(choice, inner), Buffer("routed", width)
        to_router, to_experts = (replace(blocks.normed, name=each) for each in ("router's input", "experts' input"))
        gate = take_stack(blocks.checkpoint, name, "gate_proj", (total, inner, width))
        up = take_stack(blocks.checkpoint, name, "up_proj", (total, inner, width))
        experts_down = take_stack(blocks.checkpoint, name, "down_proj", (total, width, inner))
        gains = blocks.vector(f"{name}.router.scale", width).mapped(lambda scale: scale / math.sqrt(width))
        yield RmsNorm(blocks.residual, gains, to_router, blocks.epsilon)
        yield blocks.norm(f"{name}.pre_feedforward_layernorm_2")._replace(out=to_experts)
        # In this order the router runs beside the MLP's first product, and the weights of its second load while the
        # experts are chosen.
        yield from gated
        yield Linear(blocks.checkpoint.take(f"{name}.router.proj", (total, width)), to_router, choice.logits)
        yield choice._replace(scales=blocks.vector(f"{name}.router.per_expert_scale", total))
        yield down
        yield from blocks.gated((gate, None), (up, None), to_experts, hidden, choice.experts)
        yield sum_of_experts(experts_down, choice, hidden, routed, adds=False)
        yield blocks.norm(f"{name}.post_feedforward_layernorm_1")._replace(x=self._result, out=self._result)
        yield blocks.norm(f"{name}.post_feedforward_layernorm_2")._replace(x=routed, out=self._result, adds=True)
