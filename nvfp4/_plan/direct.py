"""Plans for ptx/direct.cu."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from .._formats import BLOCK_BYTES, BLOCK_COLUMNS, ceil_div
from .chips import Chip, warps_per_sm
from .launch import Plan
from .problem import Matrix, Problem

# The same for every launch: an SM must drain before it changes this, which would stop launches from overlapping.
_SHARED_PERCENT = 14
_MAX_ROW_GROUPS = 32
OVERRIDE = {}


class Instance(NamedTuple):
    """One of the kernels at the end of ptx/direct.cu."""

    symbol: str
    rows: int  # that a thread works on, gate's and up's together
    registers: int


def instance(chip: Chip, blocks: int, x_type: str, *, gated: bool, plain: bool) -> Instance:
    plain = plain and blocks == (4 if chip.is_blackwell else 2) and x_type != "float32"  # no others are built
    if blocks == 1 or x_type == "float32":
        rows, registers = 4, 128
    elif blocks == 4 and x_type == "bfloat16":
        rows, registers = 8, 168
    elif blocks == 4:
        rows, registers = 4, 96 if x_type == "nvfp4" and plain and not gated else 128
    elif plain:
        rows, registers = 4, 72 if gated and x_type != "nvfp4" else 64
    else:
        rows, registers = 4, 80
    return Instance(f"direct_{64 * blocks}_{x_type}{'_gated' * gated}{'_plain' * plain}", rows, registers)._replace(
        **OVERRIDE
    )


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
    cap: int = 0

    def instance(self, problem: Problem, chip: Chip) -> Instance:
        general = instance(chip, self.blocks, problem.x_type, gated=problem.gated, plain=False)
        plain = not problem.blocked and problem.rows >= self.row_groups * general.rows
        return instance(chip, self.blocks, problem.x_type, gated=problem.gated, plain=plain)

    def fits(self, problem: Problem, chip: Chip) -> bool:
        threads = self.k_threads * self.row_groups
        return (
            self.blocks in (1, 2, 4)
            and self.blocks <= widest_load(problem, chip)
            and (self.k_threads in (8, 16) or self.k_threads % 32 == 0)
            and self.k_threads > 0
            and 0 < ceil_div(self.k_threads, 32) * self.row_groups <= _MAX_ROW_GROUPS
            and threads % 32 == 0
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
            shared_bytes=32768 // self.cap // 128 * 128 - 1024 - 128 * rows if self.cap else 0,
            shared_percent=_SHARED_PERCENT,
            fields={"cta_rows": cta_rows, "vectors": 1},
        )
