"""A model's forward pass over a batch of tokens, described once for every way of running it.

It is a list of operations on weights and buffers. Each operation carries all of its own parameters.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from .._core.formats import BLOCK_COLUMNS, FLOAT32, DType, Shape
from ._cache.spec import CacheSpec, PerPosition, RecurrentState
from ._rope import Rope
from ._weights import Weight

Part = TypeVar("Part")

NO_WINDOW = 2**30
MOST_DRAFTS = 7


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


class RmsNorm(NamedTuple):
    x: Buffer
    weight: Weight
    out: Buffer
    epsilon: float
    gathers: bool = False  # whether it takes only the tokens whose logits are wanted


class Linear(NamedTuple):
    """As `gemv`, or with `up` as `gated_gemv`. Only packed weights of one format are gated."""

    w: Weight
    x: Buffer
    out: Buffer
    up: Weight | None = None
    bias: Weight | None = None
    experts: Buffer | None = None
    topk_weights: Buffer | None = None  # by which the experts' products are summed
    adds: bool = False  # to what `out` holds
    start: int = 0  # in each row of `out`


class SiluAndMul(NamedTuple):
    gate: Buffer
    up: Buffer
    out: Buffer


class SigmoidGate(NamedTuple):
    """Multiplies x in place by the sigmoid of the first values of `gates`, or of its only one."""

    x: Buffer
    gates: Buffer


class TopK(NamedTuple):
    """A router's softmax, and its choice of experts."""

    logits: Buffer
    experts: Buffer
    topk_weights: Buffer
    normalize: bool  # whether a token's top-k weights add up to 1
    has_shared: bool = False  # whether the last expert always takes the last slot, with the sigmoid of the last logit


class Attention(NamedTuple):
    """Any norms of queries and keys, RoPE, the write to the KV cache, and causal GQA."""

    qkv: Buffer
    out: Buffer
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    cache: PerPosition  # its keys, and then its values
    window: int = NO_WINDOW  # how many positions a token sees, its own among them
    query_norm: Weight | None = None
    key_norm: Weight | None = None
    epsilon: float = 0  # of those norms
    key_offset: Weight | None = None  # is taken off every key after RoPE, which a softmax does not notice
    start: int = 0  # of the queries, in each row of `qkv`
    hides_first: bool = False  # whether later tokens do not see position 0
    only_caches: bool = False  # whether it needs no queries, and gives no result


class DeltaNet(NamedTuple):
    """Gated DeltaNet. q, k and v pass a causal convolution and SiLU, and q and k are scaled to unit length. Then, in
    each head of values:

        S *= exp(-rate · softplus(a + dt_bias))
        S += k ⊗ sigmoid(b) (v - k S)
        out = rms_norm(q S / √key_size) · silu(z)

    A sequence's state is each S, and the convolution's last inputs. It is float32.
    """

    inputs: Buffer  # q, k, v and z, and then b and a, of which each head of values has one
    out: Buffer
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: Weight  # [taps, channels], with the present token's last
    rates: Weight
    dt_bias: Weight
    norm: Weight
    epsilon: float
    cache: RecurrentState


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
    number: int  # which keeps it apart from the others

    @property
    def shape(self) -> Shape:
        """Of the sums. Each matrix has a further block, whose first value is the count."""
        return self.matrices, self.x.width // BLOCK_COLUMNS + 1, BLOCK_COLUMNS, BLOCK_COLUMNS


Operation = Embed | RmsNorm | Linear | SiluAndMul | SigmoidGate | TopK | Attention | DeltaNet | Shift | AddMoments


class MtpHead(NamedTuple):
    """Guesses the token after a token, from that and the model's hidden state at the position before.

    It has its own part of the KV cache, where a token's entry depends on no later one, so pages can still be shared.
    """

    cache: list[Operation]  # follows the body in every step, and caches what the head would find with true states
    start: list[Operation]  # comes before the first draft, and recalls the last true state
    draft: list[Operation]  # gives logits, and a state for the next draft


@dataclass(frozen=True)
class Program:
    body: list[Operation]  # fills the cache, which is all that most of a prompt needs
    head: list[Operation]  # starts by gathering the tokens whose logits are wanted
    logits: Buffer
    max_positions: int  # that the model was made for
    mtp: MtpHead | None = None

    @property
    def vocabulary(self) -> int:
        return self.logits.width

    @cached_property
    def operations(self) -> list[Operation]:
        return [each for part in (self.body, self.head, *(self.mtp or ())) for each in part]

    @property
    def step(self) -> list[Operation]:
        """All that fills the cache."""
        return self.body + (self.mtp.cache if self.mtp else [])

    @cached_property
    def attentions(self) -> list[Attention]:
        return [each for each in self.step if isinstance(each, Attention)]

    @cached_property
    def delta_nets(self) -> list[DeltaNet]:
        return [each for each in self.step if isinstance(each, DeltaNet)]

    @property
    def moments(self) -> list[AddMoments]:
        return [each for each in self.body if isinstance(each, AddMoments)]

    @cached_property
    def caches(self) -> dict[CacheSpec, Operation]:
        """Maps each declared cache to the operation that writes it, in the order of a step."""
        return {part: each for each in self.step for part in each if isinstance(part, CacheSpec)}

    @property
    def states(self) -> dict[RecurrentState, Operation]:
        return {spec: op for spec, op in self.caches.items() if isinstance(spec, RecurrentState)}

    def parts(self, kind: type[Part]) -> list[Part]:
        """Each of its weights, or each of its buffers."""
        return list(dict.fromkeys(part for each in self.operations for part in each if isinstance(part, kind)))


def _touched(operations: Iterable[Operation], tokens: int = 1) -> Iterator[tuple[Weight, float]]:
    """The layers' weights, each with the share of it that is read if the tokens choose experts independently."""
    for each in operations:
        if isinstance(each, Linear):
            share = 1 - (1 - each.experts.width / each.w.shape[0]) ** tokens if each.experts else 1
            yield from ((w, share) for w in (each.w, each.up) if w)


def touched_bytes(operations: Iterable[Operation], tokens: int = 1) -> int:
    return round(sum(share * w.nbytes for w, share in _touched(operations, tokens)))


def touched_values(operations: Iterable[Operation], tokens: int = 1) -> float:
    return sum(share * math.prod(w.shape) for w, share in _touched(operations, tokens))
