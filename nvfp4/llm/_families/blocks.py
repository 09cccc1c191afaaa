"""The parts that families are built from, with the settings and the tensors' names that transformers gives them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from ..._checkpoint.dense import MTP_COUNTS
from ..._core.formats import BFLOAT16, FLOAT32, FP8, INT32
from .._program import NO_WINDOW, Attention, Buffer, Embed, Linear, Operation, Program, RmsNorm, SiluAndMul, TopK
from .._rope import read_rope, steady_part
from .._settings import Settings
from .._weights import Checkpoint, Weight, joined, stacked

MAX_BLOCKS, MAX_EXPERTS, _LARGEST_HEAD = 1024, 1024, 256
_MOST_POSITIONS = 2**63 - 1  # which some configs give for "no limit"

Half = Callable[[int], Iterable[Operation]]  # of the block with that number: from `normed`, added to `residual`
_Layer = tuple[Weight, Weight | None]  # with its bias


class Blocks:
    def __init__(self, config: Settings, open_checkpoint: Callable[[], Checkpoint]) -> None:
        self.config, self._open_checkpoint = config, open_checkpoint
        self.width, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.width // self.heads)
        if self.heads % self.kv_heads:
            raise config.refusal("num_key_value_heads", f", since it does not divide num_attention_heads, {self.heads}")
        if self.head_size % 16 or self.head_size > _LARGEST_HEAD:
            raise ValueError(f"head_dim must be a multiple of 16 up to {_LARGEST_HEAD}, got {self.head_size}")
        self.count = config.count("num_hidden_layers", most=MAX_BLOCKS)
        self.max_positions = config.count("max_position_embeddings", most=_MOST_POSITIONS)
        self.epsilon = config.positive("rms_norm_eps", 1e-6)
        self.rope = read_rope(config, self.head_size, self.max_positions)
        self.residual, self.normed = Buffer("residual", self.width), Buffer("normed", self.width, BFLOAT16)
        self._cached_values = 0

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """It is opened late, so that a model which does not run is refused for its config."""
        return self._open_checkpoint()

    def windows(self, has_window: bool, first: int = 0, *, is_for_every_block: bool = False) -> list[int]:
        """Of each block. `first` is the first to have one, unless the config lists the blocks' types."""
        config = self.config
        window = min(config.count("sliding_window", most=_MOST_POSITIONS), NO_WINDOW) if has_window else NO_WINDOW
        if "layer_types" not in config:
            return [window if at >= first else NO_WINDOW for at in range(self.count)]
        known = {"sliding_attention": window} if has_window else {}
        if not (has_window and is_for_every_block):
            known["full_attention"] = NO_WINDOW
        kinds = config["layer_types"]
        if not (isinstance(kinds, list) and len(kinds) == self.count and all(str(kind) in known for kind in kinds)):
            raise config.refusal("layer_types", f"; each of its {self.count} blocks may have {' or '.join(known)}")
        return [known[kind] for kind in kinds]

    def decoder(self, attention: Half, mlp: Half) -> Program:
        """An embedding, blocks with a norm before each half, and a head."""
        vocabulary, is_tied = self.config.count("vocab_size"), self.config.flag("tie_word_embeddings")
        # A checkpoint may number blocks for multi-token prediction after the others. They are not run.
        mtp_blocks = max(self.config.count(key, 0, least=0, most=MAX_BLOCKS) for key in MTP_COUNTS)
        checkpoint, names = self.checkpoint, [f"model.layers.{at}" for at in range(self.count)]
        checkpoint.refuse_further_blocks(self.count, mtp_blocks)

        table = checkpoint.take("model.embed_tokens", (vocabulary, self.width))
        body: list[Operation] = [Embed(table.widened() if table.format is FP8 else table, self.residual)]
        for at, name in enumerate(names):
            body += [self._norm(f"{name}.input_layernorm"), *attention(at)]
            body += [self._norm(f"{name}.post_attention_layernorm"), *mlp(at)]

        w = table if is_tied and "lm_head" not in checkpoint else checkpoint.take("lm_head", table.shape)
        logits = Buffer("logits", vocabulary)
        head: list[Operation] = [self._norm("model.norm")._replace(gathers=True), Linear(w, self.normed, logits)]
        checkpoint.refuse_leftovers([*names, "model.embed_tokens", "model.norm", "lm_head"])
        return Program(body, head, logits, self.max_positions)

    def attention(
        self, at: int, window: int, *, qkv_bias: bool = False, o_bias: bool = False, has_qk_norms: bool = False
    ) -> Iterator[Operation]:
        module, size = f"model.layers.{at}.self_attn", self.head_size
        rows = {"q_proj": self.heads * size, "k_proj": self.kv_heads * size, "v_proj": self.kv_heads * size}
        qkv, attended = Buffer("qkv", sum(rows.values())), Buffer("attended", rows["q_proj"], BFLOAT16)
        layers, start = (
            [self._layer(f"{module}.{name}", count, self.width, qkv_bias) for name, count in rows.items()],
            0,
        )
        for _, alike in itertools.groupby(layers, key=lambda layer: layer[0].format.name):  # usually all three
            weights, biases = zip(*alike, strict=True)
            w = joined(weights)
            yield Linear(w, self.normed, qkv, bias=biases[0] and joined(biases), start=start)
            start += w.shape[0]

        attention = Attention(qkv, attended, self.heads, self.kv_heads, size, self.rope, self._cached_values, window)
        self._cached_values += attention.cached_values
        if has_qk_norms:
            query_norm, key_norm = (self._vector(f"{module}.{name}", size) for name in ("q_norm", "k_norm"))
            attention = attention._replace(query_norm=query_norm, key_norm=key_norm, epsilon=self.epsilon)
        elif key_bias := layers[1][1]:  # which can be so large that float16 would keep little of the rest
            rope = self.rope
            attention = attention._replace(
                key_offset=Weight(key_bias.shape, FLOAT32, lambda: steady_part(key_bias.read(), rope))
            )
        yield attention
        w, bias = self._layer(f"{module}.o_proj", self.width, attended.width, o_bias)
        yield Linear(w, attended, self.residual, bias=bias, adds=True)

    def mlp(self, at: int, *, bias: bool = False) -> Iterator[Operation]:
        module, hidden = f"model.layers.{at}.mlp", Buffer("hidden", self.config.count("intermediate_size"), BFLOAT16)
        gate, up = (self._layer(f"{module}.{name}_proj", hidden.width, self.width, bias) for name in ("gate", "up"))
        yield from self._gated(gate, up, hidden)
        w, down_bias = self._layer(f"{module}.down_proj", self.width, hidden.width, bias)
        yield Linear(w, hidden, self.residual, bias=down_bias, adds=True)

    def experts(self, total: int) -> Half:
        """Reads their settings at once."""
        chosen, inner = self.config.count("num_experts_per_tok"), self.config.count("moe_intermediate_size")
        if chosen > total:
            raise ValueError(f"num_experts_per_tok must be at most the number of experts, got {chosen} of {total}")
        return lambda at: self._experts(f"model.layers.{at}.mlp", total, chosen, inner)

    def _experts(self, module: str, total: int, chosen: int, inner: int) -> Iterator[Operation]:
        logits, hidden = Buffer("router logits", total), Buffer("hidden", inner, BFLOAT16, chosen)
        ids, topk_weights = Buffer("experts", chosen, INT32), Buffer("top-k weights", chosen)
        yield Linear(self.checkpoint.take(f"{module}.gate", (total, self.width)), self.normed, logits)
        yield TopK(logits, ids, topk_weights, self.config.flag("norm_topk_prob"))
        gate, up = (self._stack(module, name, total, inner, self.width) for name in ("gate_proj", "up_proj"))
        yield from self._gated((gate, None), (up, None), hidden, ids)
        down = self._stack(module, "down_proj", total, self.width, inner)
        yield Linear(down, hidden, self.residual, experts=ids, topk_weights=topk_weights, adds=True)

    def _vector(self, name: str, length: int) -> Weight:
        return self.checkpoint.take(name, (length,)).widened()

    def _norm(self, name: str) -> RmsNorm:
        return RmsNorm(self.residual, self._vector(name, self.width), self.normed, self.epsilon)

    def _layer(self, name: str, rows: int, columns: int, has_bias: bool) -> _Layer:
        return self.checkpoint.take(name, (rows, columns)), self._vector(f"{name}.bias", rows) if has_bias else None

    def _gated(self, gate: _Layer, up: _Layer, out: Buffer, ids: Buffer | None = None) -> Iterator[Operation]:
        if all(w.is_packed and w.format.name == gate[0].format.name and bias is None for w, bias in (gate, up)):
            yield Linear(gate[0], self.normed, out, up=up[0], experts=ids)
            return
        halves = [Buffer(name, out.width, slots=out.slots) for name in ("gate", "up")]
        for (w, bias), half in zip((gate, up), halves, strict=True):
            yield Linear(w, self.normed, half, bias=bias, experts=ids)
        yield SiluAndMul(halves[0], halves[1], out)

    def _stack(self, module: str, name: str, total: int, rows: int, columns: int) -> Weight:
        """Producers store experts as stacks, with gate and up apart or together, or one by one."""
        checkpoint = self.checkpoint
        for whole in f"experts.{name}", f"experts.{name.replace('_proj', '_stack')}", f"switch_mlp.{name}":
            if f"{module}.{whole}" in checkpoint:
                return checkpoint.take(f"{module}.{whole}", (total, rows, columns))
        if name != "down_proj" and (both := f"{module}.experts.gate_up_proj") in checkpoint:
            start = rows if name == "up_proj" else 0
            return checkpoint.take(both, (total, 2 * rows, columns)).rows(start, start + rows)
        return stacked([checkpoint.take(f"{module}.experts.{at}.{name}", (rows, columns)) for at in range(total)])
