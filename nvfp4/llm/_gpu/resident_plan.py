"""The plan that the resident kernel follows: a list of phases, and the places where they leave results for each other.

The resident kernel (ptx/decoder/resident/) runs all of a model's blocks in one launch, with one thread block on each
SM. Every thread block goes through the same list of phases in order, and does its own share of each.

A **phase** does the work of what would otherwise be one launch: the product of a linear layer, attention, or DeltaNet.
Norms, activations, gates and a router's top-k are too small to be phases, and are fused into a phase beside them.

A **hand-off** is the region of GPU memory through which one phase's result reaches the SMs that need it. There is no
barrier across the GPU between phases. Instead every word of the hand-offs is set to MISSING before a launch and is
written at most once, and a reader polls the words that it needs until none is MISSING. So every result has a region of
its own, even where the program reuses a buffer. All hand-offs are in one allocation:

    offset   -common_bytes                  0                  token_bytes
             | common to all of the tokens  | token 0's        | token 1's        | ...

A phase refers to a hand-off by its offset in bytes. An offset from 0 up is token 0's, and each later token's is
`token_bytes` further on. A negative offset is that of a hand-off which holds values of all tokens together.

The residual stream is not a hand-off. It stays in the program's buffer, and every phase that adds to it gives the same
rows to the same SM, so no SM reads what another wrote there. Other SMs see it only through the norm that follows.

phases.py makes a plan from a program, and resident.py turns it into the table that the kernel reads.
"""

from dataclasses import dataclass
from typing import Literal

from ..._core.sizes import ceil_div
from .._program import Attention, DeltaNet, Embed, Linear, RmsNorm, TopK
from .._weights import Weight
from .resident_bands import BandDivision
from .resident_params import CODING_NUMBERS

Offset = int  # A hand-off's offset in bytes, as drawn above.

# What a product does with its result, y = w·x:
#   plain      sends y, as float32
#   gated      sends silu(gate) · up, as bfloat16. It computes up, and either computes gate too or reads it
#   residual   adds y to the residual stream, and sends only what a following norm needs
Kind = Literal["plain", "gated", "residual"]


@dataclass(frozen=True)
class SplitNorm:
    """An RMS norm of the residual stream, whose work is split between the phase before it and its readers.

    The norm's factor, 1 / rms, depends on the whole stream, of which an SM has only some rows. So the phase before
    sends stream · weight, and separately the sum of the squares of each band of the stream. A product that reads this
    adds up the squares, and multiplies its own result by the factor. That is the same as scaling its input.
    """

    operation: RmsNorm
    squares: Offset


@dataclass(eq=False, kw_only=True)
class _BasePhase:
    out: Offset | None = None  # Where the result is sent. It is None for a residual product that no norm follows.
    router: TopK | None = None  # The choice of experts that every SM makes as the phase starts. Only a product has one.
    operations_done: int = 0  # How many operations of the program's body are complete once this phase has ended.


@dataclass(eq=False, kw_only=True)
class ProductPhase(_BasePhase):
    """Multiplies x by a linear layer's weights. Each SM computes whole rows of the result.

    A plan's first phase is a residual product with no weights and no x, whose operation is the embedding. A launch
    before the kernel has put the embeddings in the residual stream, so this phase adds nothing, and only starts the
    first norm.
    """

    operation: Linear | Embed
    kind: Kind
    bands: BandDivision  # Which SM computes which rows.

    x: Offset | None = None
    x_norm: SplitNorm | None = None  # The norm that x came from, which this phase finishes.
    waits_long: bool = False  # Whether the phase before is attention or DeltaNet, so that x is slow to arrive.
    router_logits: Offset | None = None  # The logits by which `router` chooses.

    # The operations that follow the layer in the program, and are fused into the end of this phase:
    out_norm: SplitNorm | None = None  # The norm that this phase starts.
    silu_gate: Offset | None = None  # An earlier phase's result, whose SiLU multiplies this one's.
    sigmoid_gate: Offset | None = None  # One value for each token, whose sigmoid multiplies a shared expert's result.
    down: Weight | None = None  # The experts that read the result, whose global scales this phase applies if NVFP4.

    @property
    def rows(self) -> int:
        """Returns the rows of the layer's matrix, or of one expert's."""
        return self.operation.w.shape[-2] if isinstance(self.operation, Linear) else self.operation.out.width

    @property
    def columns(self) -> int:
        return self.operation.w.shape[-1] if isinstance(self.operation, Linear) else 0

    @property
    def boxes(self) -> int:
        """Returns how many boxes of weights lie along one band of one matrix."""
        return boxes_along(self.operation.w) if isinstance(self.operation, Linear) else 0

    @property
    def sides(self) -> int:
        """Returns 2 if the phase multiplies x by both a gate and an up matrix, and otherwise 1."""
        return 2 if isinstance(self.operation, Linear) and self.operation.up else 1

    @property
    def has_slots(self) -> bool:
        """Returns whether there is a result for each expert that a token chose, rather than one for the token."""
        return isinstance(self.operation, Linear) and bool(self.operation.experts) and self.kind != "residual"

    @property
    def applies_topk_weights(self) -> bool:
        """Returns whether each expert's result is multiplied by its top-k weight before it is sent."""
        return self.kind == "gated" and self.has_slots

    @property
    def numbers(self) -> tuple[object, ...]:
        """Returns the sizes and settings that tell this phase from another model's.

        On a chip that it is not known to suit, the kernel is first tried against the launches (see trial.py). The
        verdict is stored under a key that is made of these.
        """
        norm_types = [norm.operation.out.dtype.name if norm else None for norm in (self.x_norm, self.out_norm)]
        return self.rows, self.columns, self.boxes, self.sides, self.has_slots, self.bands, self.waits_long, norm_types


@dataclass(eq=False, kw_only=True)
class AttentionPhase(_BasePhase):
    """Runs one layer's attention. An SM takes a few query heads of one token, and one split of that token's keys."""

    operation: Attention
    qkv: Offset
    parts: Offset  # Where each split sends its partial result, for the SM of the first split to join.
    most_splits: int
    sigmoid_gate: Offset | None = None  # Values whose sigmoid multiplies the result, one for each of its values.

    @property
    def numbers(self) -> tuple[object, ...]:
        return (self.most_splits,)


@dataclass(eq=False, kw_only=True)
class DeltaNetPhase(_BasePhase):
    """Runs one layer's DeltaNet. An SM takes one value head of one sequence."""

    operation: DeltaNet
    inputs: Offset

    @property
    def numbers(self) -> tuple[object, ...]:
        return ()


Phase = ProductPhase | AttentionPhase | DeltaNetPhase


@dataclass(frozen=True)
class ResidentPlan:
    """A model's phases on one chip. The same plan serves steps of any size up to FEW_TOKENS."""

    phases: list[Phase]
    common_bytes: int  # The size of the hand-offs that all tokens share: attention's parts, and norms' squares.
    token_bytes: int  # The size of one token's own hand-offs.
    head_size: int  # Attention's head size, rounded up to one that the kernel is compiled for.
    splits: int  # How many splits of attention's keys the SMs can run at once, for all tokens together.

    def handoff_bytes(self, tokens: int) -> int:
        return self.common_bytes + tokens * self.token_bytes


def box_columns(w: Weight) -> int:
    """Returns the columns in a box, which is what one TMA copy fetches: 512 bytes from each row of a band."""
    # A format's number is the log2 of a weight's size in nibbles.
    return 1024 >> CODING_NUMBERS[w.format.name]


def boxes_along(w: Weight) -> int:
    return ceil_div(w.shape[-1], box_columns(w))
