"""One launch of a decoder's kernel before it is bound to a device, and the step that it is for."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

from ...._core.chips import Chip
from ...._core.sizes import ceil_div
from ..attention import Context
from ..memory import Memory
from ..params import FEW_TOKENS, PAGE_TOKENS

# Prefill's products ask for all of an SM's shared memory. The driver rounds this percentage up to that, for the kernels
# between them.
BESIDE_PRODUCTS = 95


class KernelCall(NamedTuple):
    cubin: str
    symbol: str
    grid: tuple[int, int, int]
    warps: int
    p: ctypes.Structure | ctypes.c_uint64
    shared_bytes: int = 0
    # This is the share of an SM's shared memory to ask for. It belongs to the kernel, so it must be the same for all
    # models. An SM has to drain between two kernels whose shares differ.
    percent: int = 0
    may_overlap: bool = True  # If this is set, it may start before the launch before it has ended.


@dataclass(frozen=True)
class StepShape:
    """All that a step's launches depend on. One graph serves every batch of a shape.

    spans: how many whole spans the first segment has. If there are any, each other segment is a single token.
    is_decode: whether every segment is a single token, followed by its `drafts`.
    context: how those segments' attention reads the cache.
    is_drafting: whether the launches make drafts, and so have one token for each sequence, and inputs of their own.
    """

    memory: Memory
    tokens: int
    spans: int = 0
    is_decode: bool = False
    context: Context = Context.SHORT
    drafts: int = 0
    is_drafting: bool = False

    @property
    def chip(self) -> Chip:
        return self.memory.chip

    @property
    def inputs(self) -> int:
        """The address of the step's `StepInputs`."""
        return self.memory.draft_step if self.is_drafting else self.memory.step

    @property
    def sequences(self) -> int:
        """The number of sequences in a decode step."""
        return self.tokens // (self.drafts + 1)

    @property
    def span_tokens(self) -> int:
        return self.spans * PAGE_TOKENS

    @property
    def other_tokens(self) -> int:
        """The number of tokens that are not in whole spans."""
        return self.tokens - self.span_tokens

    @property
    def fresh(self) -> int:
        """The most new tokens of one sequence that a decode step's kernels must be compiled for."""
        return FEW_TOKENS if self.drafts else 1

    def percent_for(self, shared_bytes: int) -> int:
        return ceil_div(100 * shared_bytes, self.chip.shared_bytes_each(1))
