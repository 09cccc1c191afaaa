"""Plans launches of ptx/products/ring/ring.cuh, which is compiled as both `tma` and `cp_async`.

A pass multiplies some rows of a matrix by up to 64 vectors, and reads those weights once. Weights and x go through a
ring of stages in shared memory, each with one tile of 256 columns. One warp fetches the weights, a few fetch and
convert x, and the rest are consumers, which multiply. A team is a group of consumers that covers all of the thread
block's rows, and teams take the stages in turn. ring.cuh has a diagram.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

from ..._core.chips import RESERVED_SHARED_BYTES, Chip, warps_per_sm
from ..._core.formats import Format
from ..._core.sizes import ceil_div, round_up
from ..launch import GemvPlan, TensorMap
from ..problem import Matrix, Problem
from . import tensor_maps
from .interface import Alignments, Config, alignment_refusal
from .ring_cost import ALONE, OVERLAPPED, Work

TILE_ROWS, TILE_COLUMNS = 16, 256
MAX_VECTORS, MAX_STAGES = 64, 16
_BOX_ROW_BYTES, _X_ROW_BYTES = 128, 512
# These are the sizes of the kernel's structs `Tables` and `ExpertTables`.
_TABLES_BYTES, _EXPERT_TABLES_BYTES = 32 * MAX_STAGES + 48 + 24 * MAX_VECTORS, 148
# The kernel groups expert ids one window of ids at a time. Both of these limits cost shared memory.
_MOST_EXPERTS, _IDS_WINDOW = 4096, 4096

# The constants below come from timings on an H100. `nvfp4 tune` shows where they lose on another chip.
# For each cluster size that is worth trying, this is the fraction of the SMs that such clusters are sure to occupy. A
# cluster lies within one group of SMs (a GPC). Those differ from card to card, and large clusters leave some SMs of
# each unused.
_SM_SHARE_BY_CLUSTER = {1: 1.0, 2: 1.0, 4: 0.91, 5: 0.76, 8: 0.91}
_X_WARPS, _LONGEST_X_LEAD = 3, 4
_BANDS_IN_FLIGHT = 8  # a thread block aims to have this many tiles of 32 rows loading at once
_LONG_PASS_TILES = 12  # a pass with this many tiles along K may get an extra stage
_L2_RESIDENT_BYTES = 36 << 20  # weights up to this size stay in L2, so more passes with fewer vectors may pay


class _ProblemKey(NamedTuple):
    """The parts of a `Problem` that decide which configurations are possible, as a key for caching those.

    Prompts of many different lengths have the same key.
    """

    format: Format
    columns: int
    x_type: str
    x_terms: int
    shared: bool
    experts: int
    batch_size: int  # the number of expert ids, up to one window of them, or 0 without experts


def registers(width: int, x_type: str, chip: Chip) -> int:
    """Returns a kernel's registers per thread. The numbers must match ptx/products/ring/ring_kernel.cuh."""
    if width > 16:
        return 168
    return (80 if chip.has_warpgroup_mma else 96) + (16 if x_type == "float32" else 0)


def padded_vectors(vectors: int) -> int:
    """Rounds up to the number of vectors that the kernel multiplies: 8, or else a multiple of 16."""
    return 8 if vectors <= 8 else round_up(vectors, 16)


def vectors_per_pass(problem: Problem, most: int = MAX_VECTORS) -> int:
    """Returns how many vectors each pass takes, when they are spread evenly over passes of up to `most`."""
    sharing = problem.sharing_vectors
    if problem.experts:  # leave room for an expert to get twice its even share of the ids
        sharing = min(sharing, max(16, 2 * ceil_div(problem.batch_size, problem.experts)), most)
    passes = ceil_div(sharing, most)
    return min(sharing, padded_vectors(ceil_div(sharing, passes)))


def _has_wide_results(problem: Problem) -> bool:
    """Returns whether the kernel can write the results of four rows with one aligned store.

    `out` and `residual` must allow that, and all vectors of a pass must have the same global scales and bias.
    """
    operands, x = problem.operands, problem.x
    shared = [] if problem.experts else [operands.bias, *(w.global_scale for w in problem.weights)]
    x_scale = x.global_scale if isinstance(x, Matrix) else None
    rows = [array for array in (operands.out, operands.residual) if array]
    return (
        problem.rows % 4 == 0
        and all(array.step == array.dtype.itemsize and array.start_alignment >= 4 * array.step for array in rows)
        and not any(array and array.inner for array in shared)
        and not (x_scale and (x_scale.inner or x_scale.outer))
    )


@dataclass(frozen=True)
class Ring(Config):
    vectors: int  # the most vectors in one pass
    bands: int  # the height of a thread block, in bands of 32 rows
    teams: int  # teams of consumer warps, which take the stages in turn
    x_warps: int  # warps that fetch and convert x
    stages: int
    in_flight: int  # stages whose weights may be loading at once
    splits: int  # thread blocks in a cluster, which divide K between them

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        if problem.weighted:
            return "it cannot sum over slots itself"
        if problem.experts > _MOST_EXPERTS or (problem.experts and problem.batch_size >= 2**31):
            return (
                f"it takes {_MOST_EXPERTS} experts and under 2^31 ids, got {problem.experts} and {problem.batch_size}"
            )
        return alignment_refusal(problem, cls.least_alignments)

    @classmethod
    def is_meant_for(cls, problem: Problem, chip: Chip, overlap: bool) -> bool:
        return problem.is_worth_sharing

    @classmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        def cost(config: Self) -> float:
            work = config.work(problem, chip)
            if not overlap:
                return work.cost(ALONE)
            # With experts, the grid fills every SM anyway, and its thread blocks share out the passes.
            return work.cost(OVERLAPPED) if problem.experts else work.cost_in_a_model()

        return min(cls.candidates(problem, chip), key=cost)

    @classmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        """Yields the configurations with the fewest passes, and also ones with more if the weights stay in L2."""
        if cls.refusal(problem, chip):
            return
        ids = min(problem.batch_size, _IDS_WINDOW) if problem.experts else 0
        key = _ProblemKey(
            problem.format, problem.columns, problem.x_type, problem.x_terms, problem.shared, problem.experts, ids
        )
        for vectors in dict.fromkeys(vectors_per_pass(problem, most) for most in (64, 32, 16)):
            found = cls._all_possible(key, chip, vectors)
            yield from found
            if found and problem.weight_bytes > _L2_RESIDENT_BYTES:
                return

    @classmethod
    @functools.lru_cache(256)
    def _all_possible(cls, problem: _ProblemKey, chip: Chip, vectors: int) -> tuple[Self, ...]:
        shapes = itertools.product(range(1, 9), (1, 2), _SM_SHARE_BY_CLUSTER)  # bands, teams and splits
        return tuple(filter(None, (cls._with_most_stages(problem, chip, vectors, *shape) for shape in shapes)))

    @classmethod
    def _with_most_stages(
        cls, problem: _ProblemKey, chip: Chip, vectors: int, bands: int, teams: int, splits: int
    ) -> Self | None:
        """Returns the configuration with the most stages that fit and are of use, or None if there is none.

        It aims for two stages for each team and two more, and a long pass with few vectors gains from another. It
        settles for two for each team, or for as many as the pass has tiles.
        """
        tiles = ceil_div(problem.columns, TILE_COLUMNS * splits)
        # Each team of each thread block in the cluster must get two tiles, unless there is only one team in all.
        if splits * teams > max(1, problem.columns // (2 * TILE_COLUMNS)):
            return None
        wanted = 2 * teams + 2
        if tiles >= _LONG_PASS_TILES and teams == 1 and vectors <= 16:
            wanted += 1
        most = min(wanted, round_up(tiles, teams))
        fewest = min(most, 2 * teams)
        for stages in range(most, fewest - 1, -teams):
            in_flight = min(stages, max(2 * teams, _BANDS_IN_FLIGHT // bands))
            config = cls(vectors, bands, teams, _X_WARPS, stages, in_flight, splits)
            if config._is_possible(problem, chip):
                return config
        return None

    def work(self, problem: Problem, chip: Chip) -> Work:
        """Returns the cost model's inputs for this configuration.

        With expert ids the number of passes is not known, so it assumes the fewest. The configuration that is chosen
        then fills the GPU even in that case.
        """
        row_groups = ceil_div(problem.rows, self.cta_rows(problem))
        if problem.experts:
            passes = ceil_div(problem.batch_size, self.vectors)
        else:
            passes = math.prod(self.grid(problem, chip)[1:])
        return Work(
            ctas=row_groups * self.splits * passes,
            sms=int(chip.sm_count * _SM_SHARE_BY_CLUSTER[self.splits]),
            resident=self.ctas_per_sm(problem, chip),
            read_time=problem.weight_bytes / chip.memory_speed,
            tiles=ceil_div(problem.columns, TILE_COLUMNS * self.splits),
            bands=self.bands,
            groups=padded_vectors(self.vectors) // 8 * problem.x_terms,
            teams=self.teams,
            consumers=self.team_warps * self.teams,
            splits=self.splits,
        )

    def x_lead(self, problem: Problem) -> int:
        """Returns how many stages ahead of converting x the x warps request it.

        A request waits for its stage to be free. So the lead must be short enough that no request waits for consumers
        which are themselves waiting for x to be converted.
        """
        wraps_around = self.stages < ceil_div(problem.columns, TILE_COLUMNS * self.splits)
        return min(_LONGEST_X_LEAD, max(0, self.stages - 1 - (self.teams if wraps_around else 0)))

    @property
    def width(self) -> int:
        """The most vectors that the compiled kernel for this configuration takes."""
        return 16 if self.vectors <= 16 else 64

    @property
    def team_warps(self) -> int:
        """The number of warps in a team. Each has 16 rows in the kernel for 16 vectors, and otherwise 32."""
        return self.bands * (2 if self.width == 16 else 1)

    @property
    def warps(self) -> int:
        return self.team_warps * self.teams + 1 + self.x_warps

    def cta_rows(self, problem: Problem) -> int:
        """Returns how many rows of results one thread block computes. Gate and up each take half of its height."""
        return 2 * TILE_ROWS * self.bands // len(problem.weights)

    def tables_offset(self, problem: Problem | _ProblemKey) -> int:
        """Returns where the tables start in shared memory: after the stages, or the sums that later overwrite them."""
        rows, vectors = 2 * TILE_ROWS * self.bands, padded_vectors(self.vectors)
        stage = rows * problem.format.nbytes(TILE_COLUMNS) + vectors * (problem.x_terms * _X_ROW_BYTES + 8)
        sums = self.teams * vectors * (rows + 4) * 4
        return max(self.stages * stage, sums)

    def shared_bytes(self, problem: Problem | _ProblemKey) -> int:
        for_ids = _EXPERT_TABLES_BYTES + 4 * (problem.experts + 3) + 2 * min(problem.batch_size, _IDS_WINDOW)
        return self.tables_offset(problem) + _TABLES_BYTES + (for_ids if problem.experts else 0)

    def ctas_per_sm(self, problem: Problem | _ProblemKey, chip: Chip) -> int:
        by_registers = warps_per_sm(registers(self.width, problem.x_type, chip)) // self.warps
        return min(by_registers, chip.shared_bytes // (self.shared_bytes(problem) + RESERVED_SHARED_BYTES))

    def fits(self, problem: Problem, chip: Chip) -> bool:
        return self.refusal(problem, chip) is None and self._is_possible(problem, chip)

    def _is_possible(self, problem: Problem | _ProblemKey, chip: Chip) -> bool:
        return (
            0 < self.vectors <= (MAX_VECTORS if problem.shared or problem.experts else 1)
            and min(self.bands, self.teams, self.x_warps) > 0
            and self.bands <= 16  # a TMA box has at most 256 rows
            and self.stages % self.teams == 0
            and 0 < self.in_flight <= self.stages <= MAX_STAGES
            and (self.team_warps % 4 == 0 or not chip.has_warpgroup_mma)
            and self.splits in (_SM_SHARE_BY_CLUSTER if chip.has_tma and not problem.experts else (1,))
            and self.ctas_per_sm(problem, chip) > 0
        )

    def grid(self, problem: Problem, chip: Chip) -> tuple[int, int, int]:
        row_groups = ceil_div(problem.rows, self.cta_rows(problem))
        if problem.experts:
            # The passes depend on the ids, so the thread blocks work them out and take them in turn.
            return min(row_groups * problem.batch_size, chip.sm_count * self.ctas_per_sm(problem, chip)), 1, 1
        return row_groups * self.splits, ceil_div(problem.inner, self.vectors), problem.outer

    def plan(self, problem: Problem, chip: Chip) -> GemvPlan:
        split_tiles, longer_splits = divmod(ceil_div(problem.columns, TILE_COLUMNS), self.splits)
        return GemvPlan(
            cubin=self.cubin,
            symbol=f"{self.cubin}_{self.width}_{problem.types}",
            grid=self.grid(problem, chip),
            threads=(32 * self.warps, 1),
            cluster=self.splits,
            shared_bytes=self.shared_bytes(problem),
            shared_percent=100,
            fields={
                **asdict(self),
                "cta_rows": self.cta_rows(problem),
                "split_tiles": split_tiles,
                "longer_splits": longer_splits,
                "window": _IDS_WINDOW,
                "tables_offset": self.tables_offset(problem),
                "wide_codes": all(w.codes.alignment >= 16 for w in problem.weights),
                "wide_scales": all(w.scale_alignment >= 16 for w in problem.weights),
                "wide_results": _has_wide_results(problem),
                "written_at_once": 4 * 32 * self.warps // self.cta_rows(problem),
                "x_lead": self.x_lead(problem),
            },
            tensor_maps=self._tensor_maps(problem, chip),
        )

    def _tensor_maps(self, problem: Problem, chip: Chip) -> tuple[TensorMap, ...]:
        return ()


class CpAsync(Ring):
    kernel = cubin = "cp_async"
    least_alignments = Alignments(codes=4, scales=4, x=16)


class Tma(Ring):
    kernel = cubin = "tma"
    least_alignments = Alignments(codes=16, scales=4, x=16)

    @classmethod
    def runs_on(cls, chip: Chip) -> bool:
        return chip.has_tma

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        return tensor_maps.refusal(problem, chip) or super().refusal(problem, chip)

    def _tensor_maps(self, problem: Problem, chip: Chip) -> tuple[TensorMap, ...]:
        row, box = (problem.format.code_bytes(problem.columns), 1), (_BOX_ROW_BYTES, TILE_ROWS * self.bands)
        codes = problem.weights[0].codes, problem.weights[-1].codes
        return tuple(tensor_maps.of(problem, part, (row, (problem.rows, part.step)), box, chip) for part in codes)
