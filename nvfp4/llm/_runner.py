"""What the engine asks of a device: the interface that the CPU's and the GPU's runners share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .._core.formats import NDArray
from ._cache.manager import CacheDevice
from ._options import Options
from ._sampling import Choice


@dataclass(eq=False)
class Sequence:
    """The tokens of one request, and the rules by which the next one is chosen.

    ids: the prompt, and then the answer so far.
    limit: the first position that never goes through the model. An answer's last token is chosen, but not run.
    masks: if it is set, it is called once for each step, with that step's drafts. It returns a row for the next token,
        and one for the token after each draft. In a row, bit `id % 32` of the int32 at `id // 32` allows that id.
    """

    ids: list[int]
    options: Options
    prompt_tokens: int = field(init=False)
    limit: int = field(init=False, default=2**30)
    masks: Callable[[list[int]], NDArray] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.ids)


class Segment(NamedTuple):
    """One sequence's part of a step: the tokens at the positions from `start` up to `stop`.

    pages: the memory of its page table. It holds the positions before `start`, and has room for the new ones.
    samples: whether the step chooses the token at `stop`.
    state: the memory of its recurrent state, as that was after position `start - 1`. At position 0 it starts as zeros.
    """

    sequence: Sequence
    start: int
    stop: int
    pages: list[Any]
    samples: bool
    state: tuple[Any, ...] = ()


class Drafts(NamedTuple):
    """Each sequence of a step has `count` drafts. Narrow ones are chosen among the runner's first `narrow_ids`."""

    count: int  # type: ignore[assignment]
    is_narrow: bool = False


NO_DRAFTS = Drafts(0)


def one_step() -> int:
    return 1


def no_chore() -> bool:
    return False


class Runner(CacheDevice, Protocol):
    """Runs a model on a device."""

    page_tokens: int  # A page holds a span of this many positions.
    step_spans: int  # A step has at most this many whole spans.
    way: str  # This says how a step of a few tokens runs, and why.
    max_sequences: int  # This bounds the sequences in a step, and the tokens in a step with drafts.
    narrow_ids: int  # This is 0 where narrow drafts would be no cheaper.

    def run(
        self,
        batch: list[Segment],
        step_limit: Callable[[], int] = one_step,
        drafts: Drafts = NO_DRAFTS,
        chore: Callable[[], bool] = no_chore,
    ) -> Iterator[list[list[Choice]]]:
        """Runs steps, and yields each one's chosen tokens: a list for each segment that samples. Exhaust the iterator.

        A batch either has no more tokens than a span, or starts with a segment of whole spans and has
        single tokens after that. The bits of those spans depend on nothing but their own sequence's tokens.

        The first step always runs. Another is started whenever fewer than `step_limit()` have been, and takes as its
        input the tokens that the one before chose. A GPU starts steps before the results of earlier ones are in, so
        a limit that shrinks may come too late. It asks for a step's masks only after it has yielded the step before.

        With several steps or with drafts, every segment must be one token. A sequence then gets one choice for that
        token and one for each draft that was right. Its choices after a stop id, or past its limit, mean nothing.

        While a GPU runs whole spans, the host calls `chore` again and again, until that returns False or the step ends.
        """

    def costs(self, positions: list[int], is_narrow: bool) -> list[float]:
        """Estimates the times of a step of sequences at these positions, with 0 drafts, 1, and so on while they fit."""

    def logits(self, tokens: int) -> NDArray:
        """Returns the logits after each of the first `tokens` tokens of the last step."""

    def score(self, next_ids: list[int], top_logprobs: int) -> list[Choice]:
        """Returns the logprob of each id after the matching token of the last step, with those of the likeliest ids."""
