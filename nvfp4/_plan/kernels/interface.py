"""The interface that every GEMV kernel offers to the planner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

from ..._core.chips import Chip
from ..launch import GemvPlan
from ..problem import Matrix, Problem


class Alignments(NamedTuple):
    """The alignments that a kernel needs, in bytes."""

    codes: int  # of the start of each row of codes
    scales: int  # of the start of each row of scales
    x: int  # of the start of each dense vector


def alignment_refusal(problem: Problem, least: Alignments) -> str | None:
    """Returns the reason why the operands are not aligned enough to be copied to shared memory, or None if they are."""
    x = problem.x
    for w in problem.weights:
        if w.codes.alignment < least.codes:
            return f"rows of codes must be aligned to {least.codes} bytes, got {w.codes.alignment}"
        if w.scale_alignment < least.scales:
            return f"rows of scales must be aligned to {least.scales} bytes, got {w.scale_alignment}"
    if isinstance(x, Matrix):
        if (alignment := min(x.codes.start_alignment, x.scale_alignment)) < 4:
            return f"the codes and scales of x must be aligned to 4 bytes, got {alignment}"
    elif x.start_alignment < least.x or x.step != x.dtype.itemsize:
        return (
            f"vectors of x must be contiguous and aligned to {least.x} bytes, "
            f"got {x.start_alignment} and stride {x.step}"
        )
    return None


@dataclass(frozen=True)
class Config(ABC):
    """Each subclass stands for one kernel design, and each instance for one configuration of its launch."""

    kernel: ClassVar[str]  # the name that users force it by, which says how it fetches weights
    cubin: ClassVar[str]
    least_alignments: ClassVar[Alignments]

    @classmethod
    def runs_on(cls, chip: Chip) -> bool:
        return True

    @classmethod
    @abstractmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        """Returns the reason why this kernel cannot run the call, or None if it can."""

    @classmethod
    @abstractmethod
    def is_meant_for(cls, problem: Problem, chip: Chip, overlap: bool) -> bool:
        """Returns whether this kernel should get the call when none is forced, provided that it can run it."""

    @classmethod
    @abstractmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        """Returns the configuration that this kernel's rules choose, for a call that it does not refuse."""

    @classmethod
    @abstractmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        """Yields every configuration that can run the call and is worth timing."""

    @abstractmethod
    def fits(self, problem: Problem, chip: Chip) -> bool:
        """Returns whether this configuration would run the call correctly.

        It must not assume that the fields are sensible, since they can come from a tuning file.
        """

    @abstractmethod
    def plan(self, problem: Problem, chip: Chip) -> GemvPlan: ...

    def stored(self) -> dict[str, Any]:
        """Returns this configuration as the tuning file stores it."""
        return {"cubin": self.cubin, **asdict(self)}

    @classmethod
    def restore(cls, values: dict[str, Any]) -> Self:
        """Rebuilds a configuration from what `stored` returned. Raises TypeError if the fields are wrong."""
        config = cls(**{name: value for name, value in values.items() if name != "cubin"})
        if any(type(getattr(config, field.name)) is not field.type for field in fields(config)):
            raise TypeError(f"a field of {config} has the wrong type")
        return config
