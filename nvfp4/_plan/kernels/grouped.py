"""Plans launches of ptx/products/grouped.cu, which takes experts for a few tokens.

Up to eight vectors that chose the same expert share a pass over it. A thread block is `teams` teams of warps. Each team
has 16 rows at a time, or 8 of gate's and of up's, and its warps stand side by side along all of K.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ..._core.chips import RESERVED_SHARED_BYTES, Chip, warps_per_sm
from ..._core.sizes import ceil_div
from ..launch import GemvPlan
from ..problem import Matrix, Problem
from . import direct
from .interface import Config

REGISTERS, X_TYPES = 128, ("float16", "bfloat16")
_WARP_COLUMNS, _TEAM_ROWS, _PASS_VECTORS = 256, 16, 8
_MOST_IDS, _MOST_EXPERTS = 2048, 1024  # Both cost shared memory, and each pass has to search the ids.
_WARPS = 8  # A thread block has up to this many, unless one team needs more.
# An expert with more than eight ids is decoded again for each eight. On an H100, other kernels are faster beyond this
# many on average.
_MOST_IDS_EACH = 4


@dataclass(frozen=True)
class Grouped(Config):
    kernel, cubin, least_alignments = direct.Direct.kernel, "grouped", direct.Direct.least_alignments

    teams: int
    ctas_per_sm: int

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        operands = problem.operands
        if not (
            0 < problem.experts <= _MOST_EXPERTS and problem.sharing_vectors > 1 and problem.batch_size <= _MOST_IDS
        ):
            return f"it takes up to {_MOST_EXPERTS} experts, and up to {_MOST_IDS} ids of several tokens"
        if direct.form_of(problem, chip) not in ("plain", "gated") or problem.x_type not in X_TYPES:
            return "it takes only aligned weights with row-major scales, and 16-bit x"
        assert operands.out is not None
        if operands.bias or operands.residual or operands.out.step != operands.out.dtype.itemsize:
            return "it takes no bias or residual, and only contiguous results"
        return None if cls(1, 1)._is_possible(problem, chip) else "its rows are too long, or do not fill whole tiles"

    @classmethod
    def is_meant_for(cls, problem: Problem, chip: Chip, overlap: bool) -> bool:
        return problem.is_worth_sharing and problem.batch_size <= _MOST_IDS_EACH * problem.experts

    @classmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        return max(cls.candidates(problem, chip), key=lambda config: (config.teams * config.ctas_per_sm, config.teams))

    @classmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        if cls.refusal(problem, chip) is None:
            most_teams = max(_WARPS // _team_warps(problem), 1)
            configs = (cls(teams, ctas) for teams in range(1, most_teams + 1) for ctas in (1, 2, 3, 4))
            yield from (each for each in configs if each._is_possible(problem, chip))

    def fits(self, problem: Problem, chip: Chip) -> bool:
        return self.refusal(problem, chip) is None and self._is_possible(problem, chip)

    def _is_possible(self, problem: Problem, chip: Chip) -> bool:
        return (
            min(self.teams, self.ctas_per_sm) > 0
            and problem.rows % self.cta_rows(problem) == 0
            and self.ctas_per_sm * self.warps(problem) <= warps_per_sm(REGISTERS)
            and self.ctas_per_sm * (self.shared_bytes(problem) + RESERVED_SHARED_BYTES) <= direct.SHARED_BYTES_PER_SM
            and self.shared_bytes(problem) <= chip.shared_bytes_each(1) * direct.shared_percent(chip) // 100
        )

    def warps(self, problem: Problem) -> int:
        return self.teams * _team_warps(problem)

    def cta_rows(self, problem: Problem) -> int:
        return self.teams * _TEAM_ROWS // len(problem.weights)

    def shared_bytes(self, problem: Problem) -> int:
        """Returns a thread block's shared memory.

        A warp has two items' sums, a pass's ids and a total. A bin has a count, and an id has a pass and a bin.
        """
        each_warp = 2 * 32 * 16 + 4 * _PASS_VECTORS + 4
        return self.warps(problem) * each_warp + 4 * (problem.experts + 2) + 6 * problem.batch_size

    def plan(self, problem: Problem, chip: Chip) -> GemvPlan:
        most_items = problem.batch_size * problem.rows // self.cta_rows(problem)
        # If each id has its own x, an earlier product with the same ids has made those.
        has_old_ids = not isinstance(problem.x, Matrix) and 0 not in (problem.x.outer, problem.x.inner)
        return GemvPlan(
            cubin=self.cubin,
            symbol=f"grouped_{problem.types}_{direct.form_of(problem, chip)}",
            grid=(min(self.ctas_per_sm * chip.sm_count, most_items), 1, 1),
            threads=(32 * self.warps(problem), 1),
            shared_bytes=self.shared_bytes(problem),
            shared_percent=direct.shared_percent(chip),
            fields={
                "teams": self.teams,
                "team_warps": _team_warps(problem),
                "cta_rows": self.cta_rows(problem),
                "prefetch": has_old_ids,
                "vectors": _PASS_VECTORS,
            },
        )


def _team_warps(problem: Problem) -> int:
    return ceil_div(problem.columns, _WARP_COLUMNS)
