"""What the scheduler asks of a device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .._core.formats import NDArray
from ._options import Options
from ._sampling import Choice


@dataclass(eq=False)
class Sequence:
    ids: list[int]  # the prompt, and then the answer so far
    options: Options
    prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.ids)


class Segment(NamedTuple):
    """A sequence's part of a batch. Its pages hold the keys and values of all positions before `start`."""

    sequence: Sequence
    start: int
    stop: int
    pages: list[Any]
    samples: bool  # whether the token after `stop - 1` is chosen


class Runner(Protocol):
    way: str  # how a lone token runs, and why
    page_tokens: int  # which is also the most in a batch
    max_sequences: int  # in a batch
    max_idle_pages: int  # that finished answers may leave cached
    out_of_memory: type[Exception]

    def room(self) -> int:
        """How many more pages there is memory for."""

    def new_page(self) -> Any:
        """It is freed when it is dropped."""

    def run(self, batch: list[Segment], steps: int, goes_on: Callable[[], bool]) -> Iterator[list[Choice]]:
        """Gives each step's choices, for the segments that sample. All of it must be read.

        With several steps, every segment is one token, and each step takes the tokens that the one before chose. No
        further step is started once `goes_on` is false. A sequence's choices after a stop id mean nothing.
        """

    def logits(self, tokens: int) -> NDArray:
        """After each of the first tokens of the last batch."""

    def score(self, next_ids: list[int]) -> list[Choice]:
        """Likewise, the logprobs of the ids that follow them."""
