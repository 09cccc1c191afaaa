"""What the scheduler asks of a device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .._core.formats import NDArray
from ._cache.layout import CacheLayout
from ._options import Options
from ._program import AddMoments
from ._sampling import Choice


@dataclass(eq=False)
class Sequence:
    ids: list[int]  # the prompt, and then the answer so far
    options: Options
    prompt_tokens: int = field(init=False)
    limit: int = field(init=False, default=2**30)  # no token from this position on needs to be read
    # Which ids may come next, as bit id % 32 of int32 id // 32. A sequence that has a mask takes a step at a time.
    mask: NDArray | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.ids)


class Segment(NamedTuple):
    """A sequence's part of a batch.

    `pages` hold the keys and values of all positions before `start`, and `state` any recurrent state after those.
    At position 0, neither is read.
    """

    sequence: Sequence
    start: int
    stop: int
    pages: list[Any]
    samples: bool  # whether the token after `stop - 1` is chosen
    state: tuple[Any, ...] = ()


def one_step() -> int:
    """A limit for `Runner.run`."""
    return 1


class Runner(Protocol):
    way: str  # how a step of a few tokens runs, and why
    layout: CacheLayout
    page_tokens: int  # which is also the most in a batch
    max_sequences: int  # in a batch, or tokens in one with drafts
    max_idle_pages: int  # that finished answers may leave cached
    out_of_memory: type[Exception]

    def room(self) -> int:
        """How many more pages there is memory for."""

    def new_page(self) -> Any:
        """It is freed when it is dropped."""

    def copy_page(self, target: Any, source: Any) -> None:
        """In order with the steps."""

    def run(
        self, batch: list[Segment], limit: Callable[[], int] = one_step, drafts: int = 0
    ) -> Iterator[list[list[Choice]]]:
        """Gives each step's choices, for each segment that samples. All of it must be read.

        It takes one step, and starts further ones while there have been fewer than `limit()`. With several steps or
        with drafts, every segment is one token, and each step goes on from the one before. A sequence then has a choice
        for that token, and one for each draft that was right. Its choices after a stop id, or its limit, mean nothing.
        """

    def cost(self, drafts: int, position: int) -> float:
        """An estimate for one sequence's step, in steps without drafts."""

    def moments(self, op: AddMoments) -> NDArray:
        """Its sums so far."""

    def logits(self, tokens: int) -> NDArray:
        """After each of the first tokens of the last batch."""

    def score(self, next_ids: list[int], top_logprobs: int) -> list[Choice]:
        """Likewise, the logprobs of the ids that follow them, and of that many of the likeliest ids."""
