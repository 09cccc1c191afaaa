"""Plans for ptx/products/direct/direct.cu."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..._core.chips import Chip, warps_per_sm
from ..._core.formats import BLOCK_BYTES, BLOCK_COLUMNS, ceil_div
from ..launch import GemvPlan
from ..problem import Matrix, Problem
from .direct_cost import ALONE, OVERLAPPED, Load
from .interface import Alignments, Config

# Enough for as many thread blocks as the registers allow; the rest is L1. It is the same for every launch, because an
# SM must drain before it changes this, which would stop launches from overlapping.
_SHARED_BYTES_PER_SM = 32 * 1024
_MAX_ROW_GROUPS = 32
VARIANTS = ("", "lean", "tall")

_FEWEST_THREADS, _MOST_THREADS = 64, 256  # in a thread block that is worth trying
_MOST_PADDING = 1.34  # places for loads in a row's steps, over its real loads: at most about a quarter are idle
_LONGEST_NARROW_ROW = 96  # loads; longer rows get at least a whole warp along K


class Instance(NamedTuple):
    """One of the kernels at the end of ptx/products/direct/direct.cu."""

    symbol: str
    rows: int  # that a thread works on, gate's and up's together
    registers: int


# The registers of gated kernels that would spill with those of their ungated twins.
_ROOMIER = {"direct_128_float16_gated": 96, "direct_128_float16_gated_plain": 80, "direct_256_bfloat16_gated": 200}


@functools.cache
def instances(chip: Chip) -> dict[str, Instance]:
    table = []
    for x_type, gated in itertools.product(("nvfp4", "float16", "bfloat16", "float32"), ("", "_gated")):
        name = x_type + gated
        table.append(Instance(f"direct_64_{name}", 4, 128))
        table.append(Instance(f"direct_128_{name}", 4, 128 if x_type == "float32" else 80))
        if x_type != "float32" and chip.is_blackwell:
            rows, registers = (8, 168) if x_type == "bfloat16" else (4, 128)
            table += [Instance(f"direct_256_{name}{form}", rows, registers) for form in ("", "_plain")]
        elif x_type != "float32":
            table.append(Instance(f"direct_128_{name}_plain", 4, 64 if x_type == "nvfp4" else 72))
    if not chip.is_blackwell:
        table.append(Instance("direct_128_bfloat16_plain_lean", 4, 64))
        table.append(Instance("direct_128_bfloat16_plain_tall", 8, 96))
    elif chip.target != "sm_120f":
        table.append(Instance("direct_256_nvfp4_plain_lean", 4, 96))
    return {symbol: Instance(symbol, rows, _ROOMIER.get(symbol, registers)) for symbol, rows, registers in table}


def widest_load(problem: Problem, chip: Chip) -> int:
    """The most blocks that a thread can load at once."""
    for blocks in 4, 2:
        exists = blocks == 2 or (chip.is_blackwell and problem.x_type != "float32")
        if exists and _can_load(problem, blocks):
            return blocks
    return 1


def _can_load(problem: Problem, blocks: int) -> bool:
    x = problem.x
    if isinstance(x, Matrix):
        x_fits = x.codes.start_alignment >= 16 and x.scale_alignment >= blocks
    else:
        x_fits = x.start_alignment >= 16 and x.step == x.dtype.itemsize
    return (
        x_fits
        and problem.columns % (blocks * BLOCK_COLUMNS) == 0
        and all(w.codes.alignment >= blocks * BLOCK_BYTES and w.scale_alignment >= blocks for w in problem.weights)
        and all(0 <= rows.step < 2**28 for w in problem.weights for rows in (w.codes, w.scales))
    )


@dataclass(frozen=True)
class Direct(Config):
    kernel = "direct"
    least_alignments = Alignments(codes=1, scales=1, x=1)

    blocks: int  # that a thread loads at once
    k_threads: int  # side by side along K
    row_groups: int  # of threads that share rows
    variant: str = ""  # one of VARIANTS

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> None:
        return None

    @classmethod
    def is_meant_for(cls, problem: Problem) -> bool:
        return problem.sharing_vectors == 1

    @classmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        loads = {config: config.load(problem, chip) for config in cls.candidates(problem, chip)}
        for config, load in loads.items():
            if overlap and config.variant == "tall" and load.is_resident_from_the_start():
                return config
        others = (config for config in loads if config.variant != "tall")
        return min(others, key=lambda config: loads[config].cost(OVERLAPPED if overlap else ALONE))

    @classmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        blocks = widest_load(problem, chip)
        loads = ceil_div(problem.columns, blocks * BLOCK_COLUMNS)  # in a row
        for k_threads in 8, 16, 32, 64, 96, 128, 160, 192, 224, 256:
            wasteful = k_threads > 8 and ceil_div(loads, k_threads) * k_threads > _MOST_PADDING * loads
            if wasteful or (k_threads < 32 and loads > _LONGEST_NARROW_ROW):
                continue
            for row_groups in 1, 2, 4, 8, 16, 32:
                if _FEWEST_THREADS <= k_threads * row_groups <= _MOST_THREADS:
                    configs = (cls(blocks, k_threads, row_groups, variant) for variant in VARIANTS)
                    yield from (config for config in configs if config.fits(problem, chip))

    def load(self, problem: Problem, chip: Chip) -> Load:
        _, rows, registers = self.instance(problem, chip)
        warps = self.k_threads * self.row_groups // 32
        each_matrix = ceil_div(problem.rows * len(problem.weights), self.row_groups * rows)
        ctas = ceil_div(each_matrix * problem.outer * problem.inner, chip.sm_count)
        steps = ceil_div(problem.columns, self.k_threads * self.blocks * BLOCK_COLUMNS)
        return Load(ctas, warps_per_sm(registers) // warps, warps, steps)

    def instance(self, problem: Problem, chip: Chip) -> Instance:
        built = instances(chip)
        general = built[f"direct_{64 * self.blocks}_{problem.x_type}{'_gated' * problem.gated}"]
        plain = built.get("_".join(filter(None, (general.symbol, "plain", self.variant))), general)
        return general if problem.blocked or problem.rows < self.row_groups * plain.rows else plain

    def fits(self, problem: Problem, chip: Chip) -> bool:
        threads = self.k_threads * self.row_groups
        return (
            self.blocks in (1, 2, 4)
            and self.blocks <= widest_load(problem, chip)
            and (self.k_threads in (8, 16) or self.k_threads % 32 == 0)
            and self.k_threads > 0
            and 0 < ceil_div(self.k_threads, 32) * self.row_groups <= _MAX_ROW_GROUPS
            and threads % 32 == 0
            and self.variant in VARIANTS
            and self.instance(problem, chip).symbol.endswith(self.variant)
            and threads <= 32 * warps_per_sm(self.instance(problem, chip).registers)
        )

    def plan(self, problem: Problem, chip: Chip) -> GemvPlan:
        symbol, rows, _ = self.instance(problem, chip)
        cta_rows = self.row_groups * rows // len(problem.weights)
        return GemvPlan(
            cubin=self.kernel,
            symbol=symbol,
            grid=(ceil_div(problem.rows, cta_rows), problem.inner, problem.outer),
            threads=(self.k_threads, self.row_groups),
            shared_percent=100 * _SHARED_BYTES_PER_SM // chip.shared_bytes,  # which the driver rounds up to that
            fields={"cta_rows": cta_rows, "vectors": 1},
        )
