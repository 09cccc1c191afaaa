"""Plans launches of ptx/products/direct/direct.cu, which loads weights straight into registers.

A thread block is `groups` groups of `k_warps` warps. A group's warps stand side by side along K, and advance along its
rows together, one step at a time.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ..._core.chips import RESERVED_SHARED_BYTES, Chip, warps_per_sm
from ..._core.formats import Format
from ..._core.sizes import ceil_div
from ..launch import GemvPlan
from ..problem import Matrix, Problem
from .direct_cost import COEFFICIENTS, Work
from .interface import Alignments, Config

# This carve-out is enough for as many thread blocks as the registers allow, and leaves the rest as L1. Every launch
# uses the same one, because an SM must drain before it changes its carve-out, which would stop launches from
# overlapping.
SHARED_BYTES_PER_SM = 32 * 1024
_TILE_ROWS, _TILE_COLUMNS = 16, 256  # what a warp covers in one step of the tensor-core loop
_INTEGER_ROWS, _INTEGER_COLUMNS = 4, 1024  # what a warp covers in one step of the integer loop
# In the tensor-core loop, a row of at least _LONG_ROW_TILES tiles gets at least _FEWEST_WARPS warps, unless the call
# sums over experts. With fewer, each step would read too few adjacent bytes.
_FEWEST_WARPS, _LONG_ROW_TILES = 3, 8
_FEWEST_INTEGER_WARPS = 4  # in a thread block
FORMS = ("general", "plain", "gated", "weighted")  # each is compiled as a kernel of its own; see `form_of`


def registers(format: Format, x_type: str, form: str, chip: Chip) -> int:
    """Returns a kernel's registers per thread. The numbers must match those in ptx/products/direct/direct.cu."""
    before_hopper = 0 if chip.has_tma else 8
    if x_type == "float32":
        usual, general = (88, 96) if format.has_scales else (120, 128)
    elif format.has_scales:
        usual, general = 64 + (before_hopper if x_type == "nvfp4" else 0), 80
    else:
        usual, general = 80 + before_hopper, 112
    return {"general": general, "weighted": usual + 8}.get(form, usual)


def shared_percent(chip: Chip) -> int:
    return 100 * SHARED_BYTES_PER_SM // chip.shared_bytes  # the driver rounds it up to those bytes


def _has_wide_weights(problem: Problem, chip: Chip) -> bool:
    """Returns whether the weights are aligned for the kernel's widest loads."""
    return all(
        w.codes.alignment >= (32 if chip.is_blackwell else 16) and w.scale_alignment >= 4 for w in problem.weights
    )


def _has_wide_x(problem: Problem) -> bool:
    """Returns whether x is aligned and contiguous enough for 16-byte loads."""
    x = problem.x
    if isinstance(x, Matrix):
        return x.codes.start_alignment >= 16 and x.scale_alignment >= 2
    return x.start_alignment >= 16 and x.step == x.dtype.itemsize


def form_of(problem: Problem, chip: Chip) -> str:
    """Returns which of FORMS runs this problem. "general" is the slowest, and takes what the others cannot."""
    is_plain = (
        _has_wide_weights(problem, chip)
        and _has_wide_x(problem)
        and problem.columns % 64 == 0
        and not problem.blocked
        and all(0 <= rows.step < 2**28 for w in problem.weights for rows in (w.codes, w.scales))
    )
    if not is_plain:
        return "general"
    if problem.weighted:
        return "weighted"
    return "gated" if problem.gated else "plain"


def _suits_integers(problem: Problem, chip: Chip) -> bool:
    """Returns whether the integer loop, which multiplies NVFP4 by NVFP4 with dp4a, applies to this problem."""
    is_plain = form_of(problem, chip) == "plain" and problem.rows % _INTEGER_ROWS == 0
    return is_plain and problem.x_type == "nvfp4" and not chip.is_blackwell


@dataclass(frozen=True)
class Direct(Config):
    kernel = cubin = "direct"
    least_alignments = Alignments(codes=1, scales=1, x=1)

    k_warps: int  # warps in a group, side by side along K
    groups: int  # groups in a thread block, each with its own rows or, with expert weights, its own slot
    rows: int  # rows of results for each group
    prefetch: bool = False  # whether the second step's codes are prefetched into L2 at the start
    integers: bool = False  # whether to use the integer loop, and not tensor cores

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        if problem.weighted and not cls(1, problem.inner, _TILE_ROWS).fits(problem, chip):
            return "it cannot sum over these slots itself"
        return None

    @classmethod
    def is_meant_for(cls, problem: Problem, chip: Chip, overlap: bool) -> bool:
        return not problem.is_worth_sharing

    @classmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        work = {config: config.work(problem, chip) for config in cls.candidates(problem, chip) if not config.prefetch}
        best = min(work, key=lambda config: work[config].cost(COEFFICIENTS[config.integers, overlap]))
        # A prefetch takes bandwidth from the previous launch, so it pays only if it brings in the whole layer.
        prefetches_whole_layer = overlap and work[best].leaves_room and work[best].steps == 2
        return replace(best, prefetch=prefetches_whole_layer and problem.format.has_scales and not best.integers)

    @classmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        integers = _suits_integers(problem, chip)
        tiles = ceil_div(problem.columns, _INTEGER_COLUMNS if integers else _TILE_COLUMNS)
        most_rows = _INTEGER_ROWS if integers else _TILE_ROWS // len(problem.weights)
        # For each possible number of steps along K, try only the fewest warps that achieve it.
        step_counts = {ceil_div(tiles, warps) for warps in range(1, 33)}
        for k_warps in sorted({ceil_div(tiles, steps) for steps in step_counts}):
            if not integers and k_warps < _FEWEST_WARPS and tiles >= _LONG_ROW_TILES and not problem.weighted:
                continue
            all_groups = [problem.inner] if problem.weighted else [n for n in (1, 2, 4) if n == 1 or n * k_warps <= 8]
            # These thread blocks finish so soon that the GPU could not start smaller ones fast enough.
            if integers:
                all_groups = [groups for groups in all_groups if groups * k_warps >= _FEWEST_INTEGER_WARPS]
            prefetches = (False, True) if ceil_div(tiles, k_warps) == 2 and problem.format.has_scales else (False,)
            for groups, eighths, prefetch in itertools.product(all_groups, (8, 7, 6, 4), prefetches):
                config = cls(k_warps, groups, most_rows * eighths // 8, prefetch, integers)
                if config.fits(problem, chip):
                    yield config

    def work(self, problem: Problem, chip: Chip) -> Work:
        """Returns the cost model's inputs for this configuration."""
        warps = self.k_warps * self.groups
        shared_bytes = self.shared_bytes(problem) + RESERVED_SHARED_BYTES
        row_bytes = problem.format.nbytes(problem.columns)
        return Work(
            ctas=math.prod(self.grid(problem)) / chip.sm_count,
            resident=min(self.resident_warps(problem, chip) // warps, SHARED_BYTES_PER_SM // shared_bytes),
            warps=warps,
            steps=ceil_div(problem.columns, self.k_warps * self.step_columns),
            width=problem.format.code_bytes(self.k_warps * self.step_columns) // 128,
            read_time=problem.batch_size * len(problem.weights) * problem.rows * row_bytes / chip.memory_speed,
        )

    def shared_bytes(self, problem: Problem) -> int:
        """Returns a thread block's shared memory: for each warp, its rows' float32 sums and a tile of x."""
        x_bytes = 0 if self.integers else _TILE_COLUMNS * (4 if problem.x_type == "float32" else 2)
        return self.k_warps * self.groups * (4 * _TILE_ROWS + x_bytes)

    def symbol(self, problem: Problem, chip: Chip) -> str:
        return "direct_integers" if self.integers else f"direct_{problem.types}_{form_of(problem, chip)}"

    def resident_warps(self, problem: Problem, chip: Chip) -> int:
        """Returns how many of this kernel's warps fit in one SM's registers."""
        return warps_per_sm(registers(problem.format, problem.x_type, form_of(problem, chip), chip))

    @property
    def step_columns(self) -> int:
        return _INTEGER_COLUMNS if self.integers else _TILE_COLUMNS

    def cta_rows(self, problem: Problem) -> int:
        """Returns how many rows of results one thread block computes."""
        return self.rows * (1 if problem.weighted else self.groups)

    def fits(self, problem: Problem, chip: Chip) -> bool:
        if problem.weighted:
            groups_fit = self.groups == problem.inner and form_of(problem, chip) == "weighted"
        else:
            groups_fit = self.groups == 1 or (self.groups > 1 and self.rows.bit_count() == 1)
        loop_fits = not self.integers or (
            self.rows == _INTEGER_ROWS and not self.prefetch and _suits_integers(problem, chip)
        )
        return (
            groups_fit
            and loop_fits
            and 0 < self.k_warps <= ceil_div(problem.columns, self.step_columns)
            and self.k_warps * self.groups <= self.resident_warps(problem, chip)
            and 0 < self.rows * len(problem.weights) <= _TILE_ROWS
        )

    def grid(self, problem: Problem) -> tuple[int, int, int]:
        return ceil_div(problem.rows, self.cta_rows(problem)), 1 if problem.weighted else problem.inner, problem.outer

    def plan(self, problem: Problem, chip: Chip) -> GemvPlan:
        return GemvPlan(
            cubin=self.cubin,
            symbol=self.symbol(problem, chip),
            grid=self.grid(problem),
            threads=(32 * self.k_warps, self.groups),
            shared_bytes=self.shared_bytes(problem),
            shared_percent=shared_percent(chip),
            fields={
                "cta_rows": self.cta_rows(problem),
                "group_rows": self.rows,
                "group_rows_log2": (self.rows - 1).bit_length(),
                "wide_codes": _has_wide_weights(problem, chip),
                "wide_x": _has_wide_x(problem),
                "prefetch": self.prefetch,
                "vectors": 1,
            },
        )
