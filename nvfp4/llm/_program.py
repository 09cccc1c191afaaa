"""A model's forward pass over a batch of tokens, described once for every way of running it.

It is a list of operations on weights and buffers. Each operation carries all of its own parameters.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from .._core.formats import BLOCK_COLUMNS, FLOAT32, INT8, DType, Shape
from ._cache.spec import CacheSpec, PerPosition, RecurrentState
from ._ngrams import NgramTable
from ._rope import Rope
from ._weights import Weight

Part = TypeVar("Part")

NO_WINDOW = 2**30
MOST_DRAFTS = 7
MOST_INDEXED_POSITIONS = 1 << 21


@dataclass(frozen=True)
class Buffer:
    """A buffer has `slots` rows of `width` values for each token. Equal buffers are the same memory."""

    name: str
    width: int
    dtype: DType = FLOAT32  # This is the type on a GPU. The CPU does not round to 16 bits.
    slots: int = 1
    # A GPU has one place for all buffers with this set. Each must be used up before the next is written, and its
    # padding must not be read.
    is_transient: bool = False


class Embed(NamedTuple):
    table: Weight
    out: Buffer
    scale: float = 1


class RmsNorm(NamedTuple):
    x: Buffer
    weight: Weight
    out: Buffer
    epsilon: float
    gathers: bool = False  # If set, it takes only the tokens whose logits are wanted.
    groups: int = 1  # A row is cut into this many equal groups, and each is normed by itself.
    adds: bool = False  # If set, the result is added to what `out` holds.
    factor: Weight | None = None  # This is one number, which multiplies that sum.


class Linear(NamedTuple):
    """Computes `gemv`, or with `up`, `gated_gemv`. Only packed weights of one format can be gated."""

    w: Weight
    x: Buffer
    out: Buffer
    up: Weight | None = None
    bias: Weight | None = None
    experts: Buffer | None = None
    topk_weights: Buffer | None = None  # If given, the experts' products are summed with these weights.
    adds: bool = False  # If set, the result is added to what `out` holds.
    start: int = 0  # The result starts at this column of `out`.
    activation: str | None = None
    groups: int = 1  # The rows of x and `out` are cut into this many equal groups, and each is multiplied by itself.


class AddToStreams(NamedTuple):
    """Adds x to each of several residual streams, times that stream's share. With no shares, each stream becomes x."""

    x: Buffer
    shares: Buffer | None
    out: Buffer  # A row has the streams one after another.


class Mixer(NamedTuple):
    """Makes a block's input from several residual streams. With n as the RMS norm of each stream by itself:

        out = the mean over the streams of sigmoid(up · silu(down · n / streams)) ⊙ n

    With `shares`, `down` ends with a further row for each stream, and shares = 2 · sigmoid(those rows · n / streams).
    """

    x: Buffer
    weight: Weight  # This is the norm's.
    down: Weight
    up: Weight
    shares: Buffer | None
    out: Buffer
    epsilon: float
    gathers: bool = False  # If set, it takes only the tokens whose logits are wanted.

    @property
    def streams(self) -> int:
        return self.x.width // self.out.width

    @property
    def rank(self) -> int:
        return self.up.shape[1]


class NgramRows(NamedTuple):
    """Gives each token the rows of a table that its n-grams choose. The host does this, even for a GPU."""

    table: NgramTable
    out: Buffer


class NgramMemory(NamedTuple):
    """Adds to each residual stream R what the n-grams recall. With each norm taken over one stream:

        s = rms_norm(key) · (match_gains ⊙ rms_norm(R))
        u = sigmoid(sign(s) · √max(|s|, 1e-6)) · value
        R += u + silu(convolution(norm ⊙ rms_norm(u)))

    The convolution is causal. A sequence's state is its last inputs, by position.
    """

    keys_and_value: Buffer  # A row has each stream's key, and then the one value.
    out: Buffer
    match_gains: Weight
    norm: Weight
    convolution: Weight  # Its shape is [taps, channels], and the present token's tap is the last.
    dilation: int
    epsilon: float
    cache: RecurrentState

    @property
    def width(self) -> int:
        return self.keys_and_value.width - self.out.width


class ActivateAndMul(NamedTuple):
    """Does what `gated_gemv` does after its products."""

    gate: Buffer
    up: Buffer
    out: Buffer
    activation: str = "silu"


class SoftCap(NamedTuple):
    """Replaces x by cap · tanh(x / cap)."""

    x: Buffer
    cap: float


class SigmoidGate(NamedTuple):
    """Multiplies x in place by the sigmoid of the first values of `gates`."""

    x: Buffer
    gates: Buffer
    column: int | None = None  # If given, this one column of `gates` gates all of x.


class TopK(NamedTuple):
    """Chooses each token's experts from a router's logits, and by default weights them by their softmax."""

    logits: Buffer  # A row has each routed expert's, and then any shared expert's.
    experts: Buffer
    topk_weights: Buffer
    routed_experts: int
    normalize: bool  # If set, a token's top-k weights are scaled to add up to 1.
    # If set, the last expert always takes the last slot, weighted by the sigmoid of the last logit.
    has_shared: bool = False
    # If given, weights are the logits' sigmoids and not their softmax, and experts are chosen by those plus this.
    choice_bias: Weight | None = None
    scales: Weight | None = None  # Each expert has one, which multiplies its top-k weight.

    @property
    def routed_slots(self) -> int:
        return self.experts.width - 1 if self.has_shared else self.experts.width


class Index(NamedTuple):
    """Chooses the groups of positions that a token's attention sees.

    A whole group's key is the mean of its tokens' keys, normed, and turned by RoPE at its first position. Its score is
    the sum over the heads of relu(query · key). The best are chosen, and of equal ones the earliest.
    """

    qk: Buffer  # A row has each head's query and then the key, from column `start` on.
    out: Buffer  # Its width is the budget. A token with no more whole groups than that sees all, and has none here.
    start: int
    heads: int
    head_size: int
    group_positions: int
    max_positions: int  # A GPU has scratch memory for the scores of this many.
    rope: Rope
    query_norm: Weight
    key_norm: Weight
    epsilon: float
    cache: PerPosition  # A group's key is in the page of its last position.
    recent: RecurrentState  # This holds the last few tokens' own keys, by position.
    hides_first: bool = False  # If set, the groups start at position 1.
    only_caches: bool = False


class Attention(NamedTuple):
    """Applies any norms and RoPE to queries and keys, writes the KV cache, and runs causal grouped-query attention."""

    qkv: Buffer
    out: Buffer
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    cache: PerPosition  # It holds the keys, and then the values.
    window: int = NO_WINDOW  # A token sees this many positions, its own among them.
    query_norm: Weight | None = None
    key_norm: Weight | None = None
    norms_values: bool = False  # If set, each head of values gets an RMS norm with no weights.
    epsilon: float = 0  # All three norms use it.
    keys_are_values: bool = False  # If set, `qkv` has no values. They are its keys, before any norm and RoPE.
    is_scaled: bool = True  # If set, scores are divided by √head_size.
    key_offset: Weight | None = None  # This is taken off every key after RoPE, which a softmax does not notice.
    start: int = 0  # The queries start at this column of `qkv`.
    hides_first: bool = False  # If set, later tokens do not see position 0.
    only_caches: bool = False  # If set, it only writes the cache: it needs no queries, and gives no result.
    # If given, a token sees only the groups of positions that an `Index` has put here, and its own unfinished group.
    chosen: Buffer | None = None
    group_positions: int = 1

    @property
    def score_scale(self) -> float:
        return self.head_size**-0.5 if self.is_scaled else 1

    @property
    def kv_bits(self) -> int:
        return 8 * self.cache.dtype.itemsize


class DeltaNet(NamedTuple):
    """Gated DeltaNet. q, k and v pass a causal convolution and SiLU, and q and k are scaled to unit length. Then, in
    each head of values:

        S *= exp(-rate · softplus(a + dt_bias))
        S += k ⊗ sigmoid(b) (v - k S)
        out = rms_norm(q S / √key_size) · silu(z)

    A sequence's state is each S, and the convolution's last inputs. It is float32.
    """

    inputs: Buffer  # A row has q, k, v and z, and then b and a, of which each head of values has one.
    out: Buffer
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Weight  # Its shape is [taps, channels], and the present token's tap is the last.
    rates: Weight
    dt_bias: Weight
    norm: Weight
    epsilon: float
    cache: RecurrentState
    has_sigmoid_gate: bool = False  # If set, sigmoid(z) takes the place of silu(z).


class Mamba2(NamedTuple):
    """Mamba-2, in DeltaNet's words: q, k, v and a are its C, B, x and dt, and the heads of keys are its groups. q, k
    and v pass a causal convolution and SiLU. Then, in each head of values, with d = softplus(a + dt_bias):

        S = exp(-rate · d) S + k ⊗ d v
        out = (q S + skip · v) · silu(z)

    A sequence's state is as for DeltaNet.
    """

    inputs: Buffer  # A row has q, k, v and z, and then a.
    out: Buffer
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Weight
    convolution_bias: Weight | None
    rates: Weight
    dt_bias: Weight
    skips: Weight
    cache: RecurrentState


Recurrence = DeltaNet | Mamba2


class Shift(NamedTuple):
    """Gives each token the x of the one before, or zeros at position 0. A sequence's state is its last few x."""

    x: Buffer
    out: Buffer
    cache: RecurrentState


class AddMoments(NamedTuple):
    """Adds x·xᵀ within each block of 16 columns to sums that last, and counts the vectors. Each expert has its own."""

    x: Buffer
    experts: Buffer | None
    matrices: int
    number: int  # This keeps two operations on the same buffer from comparing equal.

    @property
    def shape(self) -> Shape:
        """The shape of the sums. Each matrix has a further block, whose first value is the count."""
        return self.matrices, self.x.width // BLOCK_COLUMNS + 1, BLOCK_COLUMNS, BLOCK_COLUMNS


Operation = (
    Embed
    | RmsNorm
    | Linear
    | AddToStreams
    | Mixer
    | NgramRows
    | NgramMemory
    | ActivateAndMul
    | SoftCap
    | SigmoidGate
    | TopK
    | Index
    | Attention
    | Recurrence
    | Shift
    | AddMoments
)


class MtpHead(NamedTuple):
    """A multi-token prediction head. It guesses the next token from the last one and the hidden state before that.

    It has its own part of the KV cache, where a token's entry depends on no later one, so pages can still be shared.
    """

    # These follow the body in every step, and fill the head's cache from the model's own hidden states.
    cache: list[Operation]
    start: list[Operation]  # These come before the first draft, and fetch the model's last hidden state.
    draft: list[Operation]  # These give one draft's logits, and a hidden state for the next draft.


@dataclass(frozen=True)
class Program:
    body: list[Operation]  # The body fills the cache, which is all that most of a prompt needs.
    head: list[Operation]  # The head gives logits. It starts by gathering the tokens whose logits are wanted.
    logits: Buffer
    max_positions: int  # The model was made for contexts of up to this length.
    mtp: MtpHead | None = None

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    @cached_property
    def operations(self) -> list[Operation]:
        return [each for part in (self.body, self.head, *(self.mtp or ())) for each in part]

    @property
    def step(self) -> list[Operation]:
        """The operations that every token goes through: the body, and those that fill an MTP head's cache."""
        return self.body + (self.mtp.cache if self.mtp else [])

    @cached_property
    def attentions(self) -> list[Attention]:
        return [each for each in self.step if isinstance(each, Attention)]

    @cached_property
    def recurrences(self) -> list[Recurrence]:
        return [each for each in self.step if isinstance(each, Recurrence)]

    @cached_property
    def ngram_rows(self) -> list[NgramRows]:
        return [each for each in self.body if isinstance(each, NgramRows)]

    @property
    def moments(self) -> list[AddMoments]:
        return [each for each in self.body if isinstance(each, AddMoments)]

    @cached_property
    def caches(self) -> dict[CacheSpec, Operation]:
        """Maps each declared cache to the operation that writes it, in the order of a step."""
        return {part: each for each in self.step for part in each if isinstance(part, CacheSpec)}

    def parts(self, kind: type[Part]) -> list[Part]:
        """Returns the distinct fields of its operations that have this type, such as `Weight` or `Buffer`."""
        return parts_of(self.operations, kind)

    def mapped(self, change: Callable[[Operation], Operation]) -> "Program":
        """Returns the program with `change` applied to each of its operations."""
        body, head, *mtp = (list(map(change, part)) for part in (self.body, self.head, *(self.mtp or ())))
        return replace(self, body=body, head=head, mtp=MtpHead(*mtp) if mtp else None)


def parts_of(operations: Iterable[Operation], kind: type[Part]) -> list[Part]:
    """Does for any operations what `Program.parts` does for all of a program's."""
    return list(dict.fromkeys(part for each in operations for part in each if isinstance(part, kind)))


def with_8_bit_cache(program: Program) -> Program:
    """Returns the program with its keys and values cached as int8, with a scale for each token and head."""
    narrow = {each.cache: replace(each.cache, dtype=INT8, scales=2 * each.kv_heads) for each in program.attentions}
    return program.mapped(lambda op: op._replace(cache=narrow[op.cache]) if isinstance(op, Attention) else op)


def with_room_for(program: Program, context: int) -> Program:
    """Returns the program for a context that may be longer than the model was made for."""
    if context > MOST_INDEXED_POSITIONS and any(isinstance(each, Index) for each in program.operations):
        raise ValueError(f"context must be at most {MOST_INDEXED_POSITIONS:,} with sparse attention, got {context:,}")
    return program.mapped(lambda op: op._replace(max_positions=context) if isinstance(op, Index) else op)


def _touched(operations: Iterable[Operation], tokens: int = 1) -> Iterator[tuple[Weight, float]]:
    """Yields each layer's weight, with the share of it that a step reads if its tokens choose experts at random."""
    for each in operations:
        if isinstance(each, Linear):
            share = 1 - (1 - each.experts.width / each.w.shape[0]) ** tokens if each.experts else 1
            yield from ((w, share) for w in (each.w, each.up) if w)
        elif isinstance(each, Mixer):
            yield from ((each.down, 1), (each.up, 1))


def touched_bytes(operations: Iterable[Operation], tokens: int = 1) -> int:
    return round(sum(share * w.nbytes for w, share in _touched(operations, tokens)))


def touched_values(operations: Iterable[Operation], tokens: int = 1) -> float:
    return sum(share * math.prod(w.shape) for w, share in _touched(operations, tokens))
