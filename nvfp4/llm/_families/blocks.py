"""The parts that families are built from, with the settings and the tensors' names that transformers gives them."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

import numpy as np

from ..._checkpoint.dense import MTP_COUNTS
from ..._core.formats import BFLOAT16, FLOAT16, FP8
from .._cache.spec import EveryPosition, PerPosition, Window
from .._program import (
    NO_WINDOW,
    ActivateAndMul,
    Attention,
    Buffer,
    Embed,
    Linear,
    Mixer,
    Operation,
    Program,
    RmsNorm,
    SigmoidGate,
)
from .._rope import Rope, read_rope, steady_part
from .._settings import Settings
from .._weights import Checkpoint, UnusableMtpHead, Weight, joined
from .heads import Heads, read_sizes

MAX_BLOCKS = 1024
LARGEST_RECURRENT_HEAD, MOST_TAPS = 128, 64  # These limit DeltaNet and Mamba-2.
_MOST_POSITIONS = 2**63 - 1  # Some configs give this for "no limit".
# The names of the text model's tensors start with one of these prefixes, and its head has one of the names below.
_PREFIXES = (
    *("model.", ""),  # The model stands alone, or was saved from the base class, which has no head.
    *("model.language_model.", "language_model.model.", "model.text_model."),  # It is in a multimodal wrapper.
    *("language_model.", "model.language_model.model."),  # It is in a wrapper's base class, or is nested whole.
    "model.language_model.language_model.language_model.",  # Some versions of transformers save a Qwen3.5 this way.
    "backbone.",  # Nemotron-H is published so.
)
_HEADS = "lm_head", "language_model.lm_head", "model.language_model.lm_head", "model.lm_head"

# Given a block's number, this returns the operations of that block, or of one of its two halves. A half reads the
# buffer `normed`, and ends with `Blocks.output`.
Half = Callable[[int], Iterable[Operation]]
WeightAndBias = tuple[Weight, Weight | None]


class Blocks:
    """Builds the operations that families share, from one model's config and checkpoint."""

    # A family may change any of these.
    norm_offset = 0  # This is added to the weight of every RMS norm.
    activation = "silu"  # A gated MLP applies this to its gate.
    embedding_name, attention_name, last_norm_name = "embed_tokens", "self_attn", "norm"
    result: Buffer | None = None  # If this is given, a half writes its result there, and does not add it to `residual`.

    mtp_prefix = ""  # An MTP head's blocks are numbered on from the model's, and their tensors' names start with this.

    def __init__(
        self, config: Settings, open_checkpoint: Callable[[], Checkpoint], extras: Collection[str], *, wants_mtp: bool
    ) -> None:
        self.config, self._open_checkpoint, self._extras, self.wants_mtp = config, open_checkpoint, extras, wants_mtp
        self.width, self.query_heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.kv_heads, self.head_size = read_sizes(config)
        self.count = config.count("num_hidden_layers", most=MAX_BLOCKS)
        self.max_positions = config.count("max_position_embeddings", most=_MOST_POSITIONS)
        self.epsilon = config.positive("rms_norm_eps", 1e-6)
        self.residual, self.normed = Buffer("residual", self.width), Buffer("normed", self.width, BFLOAT16)

    @cached_property
    def rope(self) -> Rope:
        return read_rope(self.config, self.head_size, self.max_positions, self._extras)

    @cached_property
    def usual_heads(self) -> Heads:
        return Heads(self.kv_heads, self.head_size, self.rope)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint, opened at its first use, so that a model which does not run is refused for its config."""
        return self._open_checkpoint()

    @cached_property
    def _prefix(self) -> str:
        names = self.embedding_name, self.last_norm_name
        found = (each for name in names for each in _PREFIXES if each + name in self.checkpoint)
        return next(found, _PREFIXES[0])

    def block(self, at: int) -> str:
        """Returns the name of block `at`, with which its tensors' names start."""
        return f"{self._prefix}layers.{at}" if at < self.count else f"{self.mtp_prefix}.layers.{at - self.count}"

    def layer_types(self, known: Collection[str], default: list[str]) -> list[str]:
        kinds = self.config.get("layer_types", default)
        if not (isinstance(kinds, list) and len(kinds) == self.count and all(str(kind) in known for kind in kinds)):
            raise self.config.refusal("layer_types", f"; each of its {self.count} blocks may have {' or '.join(known)}")
        return kinds

    def windows(self, has_window: bool, first: int = 0, *, is_for_every_block: bool = False) -> list[int]:
        """Returns each block's attention window.

        Blocks from `first` on have one, unless the config lists their types.
        """
        config = self.config
        window = min(config.count("sliding_window", most=_MOST_POSITIONS), NO_WINDOW) if has_window else NO_WINDOW
        if "layer_types" not in config:
            return [window if at >= first else NO_WINDOW for at in range(self.count)]
        known = {"sliding_attention": window} if has_window else {}
        if not (has_window and is_for_every_block):
            known["full_attention"] = NO_WINDOW
        return [known[kind] for kind in self.layer_types(known, [])]

    def two_halves(self, attention: Half, mlp: Half) -> Half:
        """Returns the usual block, which has a norm before each half."""

        def block(at: int) -> Iterator[Operation]:
            yield from (self.norm(f"{self.block(at)}.input_layernorm"), *attention(at))
            yield from (self.norm(f"{self.block(at)}.post_attention_layernorm"), *mlp(at))

        return block

    def decoder(self, attention: Half, mlp: Half) -> Program:
        """Returns the program of the usual blocks."""
        _ = self.usual_heads  # This refuses an unknown RoPE before the checkpoint is opened.
        return self.program(self.two_halves(attention, mlp))

    def program(self, block: Half, embedding_scale: float = 1, mixer: Callable[[str], Mixer] | None = None) -> Program:
        """Returns the program of an embedding, all blocks, a last norm and a head.

        If `mixer` is given, it is called with the last norm's name, and makes what takes that norm's place.
        """
        vocabulary, is_tied = self.config.count("vocab_size"), self.config.flag("tie_word_embeddings")
        checkpoint = self.checkpoint
        self._refuse_further_blocks()

        embedding, last_norm = self._prefix + self.embedding_name, self._prefix + self.last_norm_name
        head = next((name for name in _HEADS if name in checkpoint), _HEADS[0])
        # Tied weights may be stored under either name. If both are there, each is used, as in transformers.
        is_in_the_head = is_tied and embedding not in checkpoint and head in checkpoint
        table = checkpoint.take(head if is_in_the_head else embedding, (vocabulary, self.width))
        body: list[Operation] = [
            Embed(table.widened() if table.format is FP8 else table, self.residual, embedding_scale)
        ]
        for at in range(self.count):
            body += block(at)

        w = table if is_in_the_head or (is_tied and head not in checkpoint) else checkpoint.take(head, table.shape)
        norm = (mixer or self.norm)(last_norm)._replace(gathers=True)
        checkpoint.refuse_leftovers([*map(self.block, range(self.count)), embedding, last_norm, head])
        logits = Buffer("logits", vocabulary)
        return Program(body, [norm, Linear(w, self.normed, logits)], logits, self.max_positions)

    def _refuse_further_blocks(self) -> None:
        """Refuses more blocks than the config gives, except for an MTP head's, which may follow but are not run."""
        declared = max([0, *(count for count in map(self.config.get, MTP_COUNTS) if type(count) is int)])
        try:
            self.checkpoint.refuse_further_blocks(self._prefix, self.count, declared)
        except UnusableMtpHead:
            if self.wants_mtp:
                raise

    def attention(
        self,
        at: int,
        window: int,
        *,
        heads: Heads | None = None,
        qkv_bias: bool = False,
        o_bias: bool = False,
        has_qk_norms: bool = False,
        is_gated: bool = False,
        keys_are_values: bool = False,
        beside: WeightAndBias | None = None,
    ) -> Iterator[Operation]:
        """Yields the attention half of block `at`.

        With `is_gated`, the checkpoint's q_proj has each head's gate after its queries. The rows are reordered, so that
        the buffer has all the gates and then all the queries. `beside` is a further layer, whose result comes last.
        """
        heads, module = heads or self.usual_heads, f"{self.block(at)}.{self.attention_name}"
        size, columns = heads.size, heads.column_order
        queries = np.arange(self.query_heads * (2 * size if is_gated else size)).reshape(self.query_heads, -1)
        keys = np.arange(heads.kv_heads * size).reshape(heads.kv_heads, -1)
        orders = {
            "q": np.append(queries[:, size:], queries[:, columns]),
            "k": keys[:, columns].ravel(),
        }
        if not keys_are_values:
            orders["v"] = keys.ravel()
        layers: list[WeightAndBias] = []
        for name, order in orders.items():
            w, bias = self.layer(f"{module}.{name}_proj", len(order), self.width, qkv_bias)
            layers.append((w.reordered(order), bias and bias.reordered(order)))
        if beside:
            layers.append(beside)
        qkv = Buffer("qkv", sum(w.shape[0] for w, _ in layers), is_transient=True)
        attended = Buffer("attended", self.query_heads * size, BFLOAT16)
        if at >= self.count:  # An MTP head fills its cache without its queries, so those are a product of their own.
            yield from self.side_by_side(layers[:1], qkv)
            yield from self.side_by_side(layers[1:], qkv, start=len(orders["q"]))
        else:
            yield from self.side_by_side(layers, qkv)

        rope, start = heads.rope, attended.width if is_gated else 0
        retention = Window(window) if window < min(self.max_positions, NO_WINDOW) else EveryPosition()
        cache = PerPosition(2 * heads.kv_heads * size, FLOAT16, retention)
        attention = Attention(qkv, attended, self.query_heads, heads.kv_heads, size, rope, cache, window)
        if has_qk_norms:
            query_norm, key_norm = (self.head_gains(f"{module}.{name}_norm", heads) for name in "qk")
            attention = attention._replace(query_norm=query_norm, key_norm=key_norm, epsilon=self.epsilon)
        elif key_bias := layers[1][1]:  # A key's bias can be so large that float16 would keep little of the rest.
            attention = attention._replace(key_offset=key_bias.mapped(lambda bias: steady_part(bias, rope)))
        yield attention._replace(start=start, keys_are_values=keys_are_values)
        if is_gated:
            yield SigmoidGate(attended, qkv)
        w, bias = self.layer(f"{module}.o_proj", self.width, attended.width, o_bias)
        yield self.output(w, attended, bias)

    def output(self, w: Weight, x: Buffer, bias: Weight | None = None) -> Linear:
        """Returns the last layer of a half."""
        return Linear(w, x, self.result or self.residual, bias=bias, adds=self.result is None)

    def mlp(self, at: int, *, bias: bool = False) -> list[Operation]:
        return self.gated_mlp(f"{self.block(at)}.mlp", self.config.count("intermediate_size"), bias=bias)

    def gated_mlp(self, module: str, inner: int, *, bias: bool = False) -> list[Operation]:
        hidden = Buffer("hidden", inner, BFLOAT16)
        gate, up = (self.layer(f"{module}.{name}_proj", inner, self.width, bias) for name in ("gate", "up"))
        w, down_bias = self.layer(f"{module}.down_proj", self.width, inner, bias)
        return [*self.gated(gate, up, self.normed, hidden), self.output(w, hidden, down_bias)]

    def vector(self, name: str, length: int) -> Weight:
        return self.checkpoint.take(name, (length,)).widened()

    def layer(self, name: str, rows: int, columns: int, has_bias: bool = False) -> WeightAndBias:
        return self.checkpoint.take(name, (rows, columns)), self.vector(f"{name}.bias", rows) if has_bias else None

    def side_by_side(
        self, layers: list[WeightAndBias], out: Buffer, start: int = 0, x: Buffer | None = None
    ) -> Iterator[Operation]:
        """Yields products of x, or else of `normed`, whose results lie side by side in `out`.

        Neighbours of one format become one product.
        """
        for _, alike in itertools.groupby(layers, key=lambda layer: (layer[0].format.name, layer[1] is None)):
            weights, biases = zip(*alike, strict=True)
            w = joined(weights)
            yield Linear(w, x or self.normed, out, bias=biases[0] and joined(biases), start=start)
            start += w.shape[0]

    def gated(
        self, gate: WeightAndBias, up: WeightAndBias, x: Buffer, out: Buffer, ids: Buffer | None = None
    ) -> Iterator[Operation]:
        """Yields activation(gate · x) * (up · x): as one operation if `gated_gemv` takes it, and otherwise as three."""
        if all(w.is_packed and w.format.name == gate[0].format.name and bias is None for w, bias in (gate, up)):
            yield Linear(gate[0], x, out, up=up[0], experts=ids, activation=self.activation)
            return
        halves = [Buffer(name, out.width, slots=out.slots) for name in ("gate", "up")]
        for (w, bias), half in zip((gate, up), halves, strict=True):
            yield Linear(w, x, half, bias=bias, experts=ids)
        yield ActivateAndMul(halves[0], halves[1], out, self.activation)

    def head_gains(self, name: str, heads: Heads) -> Weight:
        """Returns the weight of a head's norm, in the order that RoPE needs."""
        return self.gains(name, heads.size).mapped(lambda gains: gains[heads.column_order] * heads.column_gains)

    def gains(self, name: str, length: int) -> Weight:
        return self.vector(name, length).mapped(lambda weight: weight + self.norm_offset)

    def norm(self, name: str) -> RmsNorm:
        return RmsNorm(self.residual, self.gains(name, self.width), self.normed, self.epsilon)
