"""Plans for ptx/products/direct/direct.cu."""

import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..._core.chips import Chip, warps_per_sm
from ..._core.formats import BLOCK_BYTES, BLOCK_COLUMNS, ceil_div
from ..launch import Plan
from ..problem import Matrix, Problem

# The same for every launch: an SM must drain before it changes this, which would stop launches from overlapping.
_SHARED_PERCENT = 14
_MAX_ROW_GROUPS = 32
VARIANTS = ("", "lean", "tall")


class Instance(NamedTuple):
    """One of the kernels at the end of ptx/products/direct/direct.cu."""

    symbol: str
    rows: int  # that a thread works on, gate's and up's together
    registers: int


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
    return {instance.symbol: instance for instance in table}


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
class DirectConfig:
    kernel: ClassVar[str] = "direct"

    blocks: int  # that a thread loads at once
    k_threads: int  # side by side along K
    row_groups: int  # of threads that share rows
    variant: str = ""  # one of VARIANTS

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

    def plan(self, problem: Problem, chip: Chip) -> Plan:
        symbol, rows, _ = self.instance(problem, chip)
        cta_rows = self.row_groups * rows // len(problem.weights)
        return Plan(
            kernel=self.kernel,
            symbol=symbol,
            grid=(ceil_div(problem.rows, cta_rows), problem.inner, problem.outer),
            threads=(self.k_threads, self.row_groups),
            shared_bytes=0,
            shared_percent=_SHARED_PERCENT,
            fields={"cta_rows": cta_rows, "vectors": 1},
        )
