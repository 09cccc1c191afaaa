"""The interface of a source of drafts. The plan, the costs and the GPU's memory know a source only by this."""

from collections.abc import Sequence
from typing import Protocol

from .._program import Operation, Program
from .lookup import PromptLookup
from .mtp import MtpDrafts


class Acceptance(Protocol):
    """Estimates one answer's acceptance rate: the chance that a draft is right, given that those before it are."""

    @property
    def needs_evidence(self) -> bool:
        """Whether the estimate is only a guess, which can be improved only by drafting."""

    def record(self, drafts: int, new_tokens: int) -> None:
        """Takes note of a step that had `drafts` drafts, and gave `new_tokens`. It is called for every step."""

    def rate(self, ids: list[int]) -> float:
        """Returns the estimate, given the sequence so far. In a batch it is called only every few steps."""


class DraftSource(Protocol):
    @property
    def operations(self) -> Sequence[Operation]:
        """The forward pass that makes one draft. It is empty if the source runs no model."""

    @property
    def needs_history(self) -> bool:
        """Whether the source reads the sequence's earlier ids, so that a GPU must have a copy of them."""

    def new_acceptance(self) -> Acceptance:
        """Returns an estimator for an answer that is about to start."""


# The runners match on this union, so mypy fails until both can run a source that is added to it.
AnySource = PromptLookup | MtpDrafts


def source_for(program: Program) -> AnySource:
    return MtpDrafts(program.mtp) if program.mtp else PromptLookup()
