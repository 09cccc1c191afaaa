"""A model's step, described once for every way of running it: operations in order, on weights and buffers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from .._core.formats import BFLOAT16, FLOAT32, FP8, INT32, DType
from ._architecture import Architecture, Block, Experts
from ._weights import Checkpoint, Weight, joined, stacked

Part = TypeVar("Part")


@dataclass(frozen=True)
class Buffer:
    """`slots` rows of `width` values for each token. Equal buffers are the same memory, so blocks share them."""

    name: str
    width: int
    dtype: DType = FLOAT32  # on a GPU; the CPU does not round to 16 bits
    slots: int = 1


class Embed(NamedTuple):
    table: Weight
    out: Buffer


class Norm(NamedTuple):
    x: Buffer
    gain: Weight
    out: Buffer


class Product(NamedTuple):
    """As `gemv`, or with `up` as `gated_gemv`. Only packed weights of one format are gated."""

    w: Weight
    x: Buffer
    out: Buffer
    up: Weight | None = None
    bias: Weight | None = None
    experts: Buffer | None = None
    shares: Buffer | None = None  # by which the experts' products are summed
    adds: bool = False  # to what `out` holds
    start: int = 0  # in each row of `out`


class Gate(NamedTuple):
    """silu(gate) * up"""

    gate: Buffer
    up: Buffer
    out: Buffer


class Route(NamedTuple):
    scores: Buffer
    experts: Buffer
    shares: Buffer
    normalize: bool


class Attend(NamedTuple):
    """Any norms of queries and keys, RoPE, the write to the block's cache, and attention."""

    qkv: Buffer
    out: Buffer
    block: int
    window: int
    query_gain: Weight | None
    key_gain: Weight | None


Operation = Embed | Norm | Product | Gate | Route | Attend


@dataclass(frozen=True)
class Step:
    architecture: Architecture
    body: list[Operation]  # fills the cache, which is all that a prompt needs
    head: list[Operation]
    logits: Buffer

    def parts(self, kind: type[Part]) -> list[Part]:
        """Each of its weights, or each of its buffers."""
        return list(dict.fromkeys(part for step in (*self.body, *self.head) for part in step if isinstance(part, kind)))


def describe_step(architecture: Architecture, checkpoint: Checkpoint) -> Step:
    """Checks that the checkpoint has every tensor in the right shape, and reads none."""
    return _Describer(architecture, checkpoint).step()


class _Describer:
    def __init__(self, architecture: Architecture, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint = architecture, checkpoint
        self.residual = Buffer("residual", architecture.width)
        self.normed = Buffer("normed", architecture.width, BFLOAT16)

    def step(self) -> Step:
        model, take = self.model, self.checkpoint.take
        table = take("model.embed_tokens", (model.vocabulary, model.width))
        body: list[Operation] = [Embed(table.widened() if table.format is FP8 else table, self.residual)]
        names = [f"model.layers.{at}" for at in range(len(model.blocks))]
        for at, (name, block) in enumerate(zip(names, model.blocks, strict=True)):
            body += [self.norm(f"{name}.input_layernorm"), *self.attention(f"{name}.self_attn", at, block)]
            body.append(self.norm(f"{name}.post_attention_layernorm"))
            body += self.mixture(f"{name}.mlp", block.experts) if block.experts else self.mlp(f"{name}.mlp")

        w = table if model.is_tied and "lm_head" not in self.checkpoint else take("lm_head", table.shape)
        logits = Buffer("logits", model.vocabulary)
        head: list[Operation] = [self.norm("model.norm"), Product(w, self.normed, logits)]
        self.checkpoint.refuse_leftovers([*names, "model.embed_tokens", "model.norm", "lm_head"])
        return Step(model, body, head, logits)

    def vector(self, name: str, length: int) -> Weight:
        return self.checkpoint.take(name, (length,)).widened()

    def norm(self, name: str) -> Norm:
        return Norm(self.residual, self.vector(name, self.model.width), self.normed)

    def layer(self, module: str, name: str, rows: int, columns: int) -> tuple[Weight, Weight | None]:
        w = self.checkpoint.take(f"{module}.{name}", (rows, columns))
        return w, self.vector(f"{module}.{name}.bias", rows) if name in self.model.biased else None

    def attention(self, module: str, at: int, block: Block) -> Iterator[Operation]:
        model, size = self.model, self.model.head_size
        rows = {"q_proj": model.heads * size, "k_proj": model.kv_heads * size, "v_proj": model.kv_heads * size}
        qkv, attended = Buffer("qkv", sum(rows.values())), Buffer("attended", rows["q_proj"], BFLOAT16)
        layers, start = [self.layer(module, name, count, model.width) for name, count in rows.items()], 0
        for _, alike in itertools.groupby(layers, key=lambda layer: layer[0].format.name):  # usually all three
            weights, biases = zip(*alike, strict=True)
            w = joined(weights)
            yield Product(w, self.normed, qkv, bias=biases[0] and joined(biases), start=start)
            start += w.shape[0]

        query_gain, key_gain = (
            self.vector(f"{module}.{name}", size) if model.has_head_norms else None for name in ("q_norm", "k_norm")
        )
        yield Attend(qkv, attended, at, block.window, query_gain, key_gain)
        w, bias = self.layer(module, "o_proj", model.width, attended.width)
        yield Product(w, attended, self.residual, bias=bias, adds=True)

    def mlp(self, module: str) -> Iterator[Operation]:
        width, hidden = self.model.width, Buffer("hidden", self.model.mlp_width, BFLOAT16)
        yield from self.gated(
            [self.layer(module, f"{name}_proj", hidden.width, width) for name in ("gate", "up")], hidden
        )
        w, bias = self.layer(module, "down_proj", width, hidden.width)
        yield Product(w, hidden, self.residual, bias=bias, adds=True)

    def mixture(self, module: str, experts: Experts) -> Iterator[Operation]:
        width, scores = self.model.width, Buffer("scores", experts.total)
        ids, shares = Buffer("experts", experts.chosen, INT32), Buffer("shares", experts.chosen)
        hidden = Buffer("hidden", experts.width, BFLOAT16, experts.chosen)
        yield Product(self.checkpoint.take(f"{module}.gate", (experts.total, width)), self.normed, scores)
        yield Route(scores, ids, shares, experts.normalize)
        gate, up = (self.stack(module, name, experts.total, hidden.width, width) for name in ("gate_proj", "up_proj"))
        yield from self.gated([(gate, None), (up, None)], hidden, ids)
        down = self.stack(module, "down_proj", experts.total, width, hidden.width)
        yield Product(down, hidden, self.residual, experts=ids, shares=shares, adds=True)

    def gated(
        self, layers: list[tuple[Weight, Weight | None]], out: Buffer, ids: Buffer | None = None
    ) -> Iterator[Operation]:
        if all(w.is_packed and w.format.name == layers[0][0].format.name and bias is None for w, bias in layers):
            yield Product(layers[0][0], self.normed, out, up=layers[1][0], experts=ids)
            return
        gate, up = (Buffer(name, out.width, slots=out.slots) for name in ("gate", "up"))
        for (w, bias), half in zip(layers, (gate, up), strict=True):
            yield Product(w, self.normed, half, bias=bias, experts=ids)
        yield Gate(gate, up, out)

    def stack(self, module: str, name: str, total: int, rows: int, columns: int) -> Weight:
        """Producers store experts as stacks, with gate and up apart or together, or one by one."""
        checkpoint = self.checkpoint
        for whole in f"experts.{name}", f"experts.{name.replace('_proj', '_stack')}", f"switch_mlp.{name}":
            if f"{module}.{whole}" in checkpoint:
                return checkpoint.take(f"{module}.{whole}", (total, rows, columns))
        if name != "down_proj" and (both := f"{module}.experts.gate_up_proj") in checkpoint:
            start = rows if name == "up_proj" else 0
            return checkpoint.take(both, (total, 2 * rows, columns)).rows(start, start + rows)
        return stacked([checkpoint.take(f"{module}.experts.{at}.{name}", (rows, columns)) for at in range(total)])
