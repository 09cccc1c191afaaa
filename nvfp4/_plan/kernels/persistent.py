"""Plans launches of ptx/products/persistent/, the design of `tma` for one vector per matrix.

There is one thread block on each SM, and rows are dealt to them in bands of 8. A band is cut along K into slices of 256
bytes per row. A team is a group of consumer warps, and one stage of the ring in shared memory holds a slice for each
warp of a team. Teams take the stages in turn. ptx/products/persistent/layout.cuh has a diagram.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

from ..._core.chips import Chip, warps_per_sm
from ..._core.sizes import ceil_div
from ..launch import GemvPlan, TensorMap
from ..problem import Matrix, Problem
from . import tensor_maps
from .interface import Alignments, Config

BAND_ROWS, TILE_COLUMNS = 8, 256
_SLICE_ROW_BYTES, _LINE_BYTES, _SLICE_ROW_SCALES = 256, 128, 32
_MOST_TEAM_WARPS = 7  # a TMA box is at most 256 bytes wide, and must hold a row of a team's scales

# The constants below come from timings on an H100 and an H200.
# Each shape to try is (warps in a team, teams). If two have the same cost, the earlier wins.
_TEAM_SHAPES = (4, 4), (4, 3), (5, 3), (7, 2), (6, 2), (3, 5), (2, 8)
_IN_FLIGHT_BYTES = 16 << 10, 32 << 10, 48 << 10, 64 << 10  # choices of how much an SM has in flight at once
_LONG_STREAM_BYTES = 240_000  # with more weights than this for each SM, more are kept in flight
_START_UP_SLICES = 1  # starting a warp costs as much as multiplying this many slices
_SMALLEST_RING_BYTES = 60 << 10  # a smaller ring cannot keep memory busy between two launches


def registers(x_type: str) -> int:
    """Returns a kernel's registers per thread. The numbers must match ptx/products/persistent/persistent.cu."""
    return 72 if x_type == "float32" else 56


def _slices(problem: Problem) -> int:
    """Returns how many slices each band is cut into along K."""
    return ceil_div(problem.format.code_bytes(problem.columns), _SLICE_ROW_BYTES)


def _most_bands(problem: Problem, chip: Chip) -> int:
    """Returns the most bands of results that any one thread block computes."""
    return ceil_div(problem.rows, BAND_ROWS * (chip.sm_count // problem.batch_size))


def _suits(problem: Problem, chip: Chip) -> bool:
    """Returns whether the problem's shape, strides and alignment are ones that this kernel can take at all."""
    x, scale_bytes = problem.x, problem.format.scale_bytes(problem.columns)
    if isinstance(x, Matrix):
        takes_x = x.codes.start_alignment >= 4
    else:
        takes_x = x.start_alignment >= 16 and x.step == x.dtype.itemsize
    return (
        takes_x
        and problem.sharing_vectors == 1
        and problem.batch_size <= chip.sm_count
        and not (problem.experts or problem.blocked or problem.columns % TILE_COLUMNS)
        and all(min(w.codes.alignment, w.scale_alignment) >= 16 for w in problem.weights)
        and all(tensor_maps.runs_forwards(w.scales, problem.rows, scale_bytes) for w in problem.weights)
        and tensor_maps.refusal(problem, chip) is None
    )


@dataclass(frozen=True)
class Persistent(Config):
    kernel, cubin = "tma", "persistent"
    least_alignments = Alignments(codes=16, scales=16, x=16)

    team_warps: int  # warps in a team, side by side along K
    teams: int  # teams in a thread block, which take the stages in turn
    stages: int
    in_flight: int  # stages that may be loading at once

    @classmethod
    def runs_on(cls, chip: Chip) -> bool:
        return chip.has_tma

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        if not any(cls.candidates(problem, chip)):
            return "it takes one aligned vector that fits in shared memory for each matrix, and K a multiple of 256"
        return None

    @classmethod
    def is_meant_for(cls, problem: Problem, chip: Chip, overlap: bool) -> bool:
        """Claims overlapped calls with one dense vector, if x leaves enough shared memory for a ring.

        It claims even the sizes that `direct` would run faster alone, since a launch of `direct` cannot overlap one of
        these.
        """
        ring = chip.shared_bytes_each(2) - problem.columns * (4 if problem.x_type == "float32" else 2)
        return overlap and problem.batch_size == 1 and problem.x_type != "nvfp4" and ring >= _SMALLEST_RING_BYTES

    @classmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        """Chooses the team shape that leaves the fewest warps idle, and keeps more in flight for large weights."""
        is_long = problem.weight_bytes > _LONG_STREAM_BYTES * chip.sm_count
        wanted_in_flight = _IN_FLIGHT_BYTES[2 if is_long else 1]

        def cost(config: Self) -> tuple[int, int, int]:
            turns = ceil_div(config.all_stages(problem, chip), config.teams) + _START_UP_SLICES
            in_flight_bytes = config.in_flight * config.stage_bytes(problem)
            rank = _TEAM_SHAPES.index((config.team_warps, config.teams))
            return turns * config.teams * config.team_warps, rank, abs(in_flight_bytes - wanted_in_flight)

        return min(cls.candidates(problem, chip), key=cost)

    @classmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        if _suits(problem, chip):
            found = (
                cls._with_most_stages(problem, chip, *teams, in_flight_bytes)
                for teams, in_flight_bytes in itertools.product(_TEAM_SHAPES, _IN_FLIGHT_BYTES)
            )
            yield from dict.fromkeys(filter(None, found))

    @classmethod
    def _with_most_stages(
        cls, problem: Problem, chip: Chip, team_warps: int, teams: int, in_flight_bytes: int
    ) -> Self | None:
        """Returns the configuration with as many stages as fit and are of use, or None if it cannot run."""
        empty = cls(team_warps, teams, 0, 0)
        stage, needed = empty.stage_bytes(problem), empty.all_stages(problem, chip)
        room = (chip.shared_bytes_each(2) - empty.shared_bytes(problem, chip)) // stage
        stages, in_flight = min(room, needed), max(1, round(in_flight_bytes / stage))
        if stages < needed and stages - teams < in_flight:
            stages -= stages % teams  # see the rule on barriers in `_is_possible`
        config = cls(team_warps, teams, stages, min(in_flight, stages))
        return config if config._is_possible(problem, chip) else None

    def row_stages(self, problem: Problem) -> int:
        """Returns how many stages it takes to cover one band along K."""
        return ceil_div(_slices(problem), self.team_warps)

    def parts(self, problem: Problem) -> int:
        """Returns how many partial sums each row has, which is one for each warp that works on it."""
        return min(self.row_stages(problem), self.teams) * self.team_warps

    def all_stages(self, problem: Problem, chip: Chip) -> int:
        """Returns how many stages of weights the busiest thread block loads in the whole launch."""
        return _most_bands(problem, chip) * len(problem.weights) * self.row_stages(problem)

    def scale_pitch(self, problem: Problem) -> int:
        """Returns the bytes between rows of scales in a stage, which include 16 to avoid bank conflicts."""
        return self.team_warps * _SLICE_ROW_SCALES + 16 if problem.format.has_scales else 0

    def stage_bytes(self, problem: Problem) -> int:
        """Returns the shared memory of one stage: its codes, its scales and two 8-byte barriers."""
        return BAND_ROWS * (self.team_warps * _SLICE_ROW_BYTES + self.scale_pitch(problem)) + 16

    def shared_bytes(self, problem: Problem, chip: Chip) -> int:
        """Returns the shared memory needed for the ring, x and the partial sums, as layout.cuh arranges them."""
        tiles = _slices(problem) * _SLICE_ROW_BYTES // problem.format.code_bytes(TILE_COLUMNS)
        tile = TILE_COLUMNS * (4 if problem.x_type == "float32" else 2) + 4
        sums = _most_bands(problem, chip) * len(problem.weights) * self.parts(problem) * BAND_ROWS * 4
        return self.stages * self.stage_bytes(problem) + tiles * tile + 8 + sums

    def fits(self, problem: Problem, chip: Chip) -> bool:
        return _suits(problem, chip) and self._is_possible(problem, chip)

    def _is_possible(self, problem: Problem, chip: Chip) -> bool:
        consumers = self.team_warps * self.teams
        return (
            0 < self.team_warps <= _MOST_TEAM_WARPS
            and consumers >= 3  # with the producer that makes four warps, one to prefetch each tensor map
            and 2 * (consumers + 1) <= warps_per_sm(registers(problem.x_type))  # the next launch must fit too
            and 0 < self.in_flight <= self.stages
            and BAND_ROWS * _most_bands(problem, chip) <= 32 * consumers  # a thread writes at most one result
            # A barrier records only the parity of its lap around the ring, so no team may wait for a stage whose
            # previous lap is unfinished. Any one of these three conditions rules that out.
            and (
                self.stages % self.teams == 0
                or self.in_flight + self.teams <= self.stages
                or self.all_stages(problem, chip) <= self.stages
            )
            and self.shared_bytes(problem, chip) <= chip.shared_bytes_each(2)
        )

    def plan(self, problem: Problem, chip: Chip) -> GemvPlan:
        return GemvPlan(
            cubin=self.cubin,
            symbol=f"{self.cubin}_{problem.types}",
            grid=(chip.sm_count, 1, 1),
            threads=(32 * (self.team_warps * self.teams + 1), 1),
            # It takes half of each SM's shared memory even if it needs less, so that no SM can be given two thread
            # blocks of the next launch.
            shared_bytes=chip.shared_bytes_each(2),
            shared_percent=100,
            fields={
                **asdict(self),
                "row_stages": self.row_stages(problem),
                "parts": self.parts(problem),
                "bands": ceil_div(problem.rows, BAND_ROWS) // chip.sm_count,
                "vectors": 1,
            },
            tensor_maps=tuple(self._tensor_maps(problem, chip)),
        )

    def _tensor_maps(self, problem: Problem, chip: Chip) -> Iterator[TensorMap]:
        sides, format = (problem.weights[0], problem.weights[-1]), problem.format
        lines = format.code_bytes(problem.columns) // _LINE_BYTES
        for w in sides:
            axes = (_LINE_BYTES, 1), (problem.rows, w.codes.step), (lines, _LINE_BYTES)
            box = _LINE_BYTES, BAND_ROWS, self.team_warps * _SLICE_ROW_BYTES // _LINE_BYTES
            yield tensor_maps.of(problem, w.codes, axes, box, chip)
        if not format.has_scales:
            return
        for w in sides:
            row = (format.scale_bytes(problem.columns), 1), (problem.rows, w.scales.step)
            yield tensor_maps.of(problem, w.scales, row, (self.scale_pitch(problem), BAND_ROWS), chip)
