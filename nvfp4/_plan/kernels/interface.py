"""What every GEMV kernel tells the planner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

from ..._core.chips import Chip
from ..launch import GemvPlan
from ..problem import Problem


class Alignments(NamedTuple):
    """In bytes."""

    codes: int  # of each row
    scales: int  # of each row
    x: int  # of each dense vector


@dataclass(frozen=True)
class Config(ABC):
    """A subclass is a kernel, and each of its instances is one way to launch it."""

    kernel: ClassVar[str]  # what users call it, by how its weights arrive
    cubin: ClassVar[str]
    least_alignments: ClassVar[Alignments]

    @classmethod
    def runs_on(cls, chip: Chip) -> bool:
        return True

    @classmethod
    @abstractmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        """Why it cannot serve this call, if it cannot."""

    @classmethod
    @abstractmethod
    def is_meant_for(cls, problem: Problem, chip: Chip, overlap: bool) -> bool:
        """Whether it should get the call unasked, provided that it does not refuse."""

    @classmethod
    @abstractmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        """Its rules' choice, for a call that it does not refuse."""

    @classmethod
    @abstractmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        """Everything that fits and is worth timing."""

    @abstractmethod
    def fits(self, problem: Problem, chip: Chip) -> bool:
        """Whether it would run rightly. The fields may hold anything, since they can come from a file."""

    @abstractmethod
    def plan(self, problem: Problem, chip: Chip) -> GemvPlan: ...

    def stored(self) -> dict[str, Any]:
        return {"cubin": self.cubin, **asdict(self)}

    @classmethod
    def restore(cls, values: dict[str, Any]) -> Self:
        config = cls(**{name: value for name, value in values.items() if name != "cubin"})
        if any(type(getattr(config, field.name)) is not field.type for field in fields(config)):
            raise TypeError(f"a field of {config} has the wrong type")
        return config
