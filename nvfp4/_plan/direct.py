"""Plans for ptx/direct.cu."""

from dataclasses import dataclass
from typing import ClassVar

from .._formats import BLOCK_BYTES, BLOCK_COLUMNS, ceil_div
from .chips import MAX_THREADS, Chip, warps_per_sm
from .launch import Plan
from .problem import Matrix, Problem

REGISTERS = {"direct_64": 80, "direct_64_f32": 128, "direct_128": 64, "direct_128_f32": 128, "direct_256": 128}
MAX_SHARED_BYTES = 24 * 1024
# The same for every launch: an SM must drain before it changes this, which would stop launches from overlapping.
_SHARED_PERCENT = 25
_BLOCKED_ROWS = 32  # blocked scales step evenly only within an aligned group of this many rows


def widest_load(problem: Problem, chip: Chip) -> int:
    """The most blocks that a thread can load at once."""
    for blocks in 4, 2:
        exists = blocks == 2 or (chip.is_blackwell and problem.x_type != "float32")
        if exists and _can_load(problem, blocks):
            return blocks
    return 1


def _can_load(problem: Problem, blocks: int) -> bool:
    x, first = problem.x, problem.weights[0]
    if isinstance(x, Matrix):
        x_fits = x.codes.start_alignment >= 16 and x.scales.start_alignment >= blocks and x.tile_step % blocks == 0
    else:
        x_fits = x.start_alignment >= 16 and x.step == x.dtype.itemsize
    return (
        x_fits
        and problem.columns % (blocks * BLOCK_COLUMNS) == 0
        and all(w.codes.alignment >= blocks * BLOCK_BYTES and w.scale_alignment >= blocks for w in problem.weights)
        # One pair of 32-bit offsets serves a thread block, gate and up alike.
        and all(_row_steps(w) == _row_steps(first) for w in problem.weights)
        and all(0 <= step < 2**20 for step in _row_steps(first)[:2])
        and problem.columns < 2**24
    )


def _row_steps(w: Matrix) -> tuple[int, int, bool]:
    return w.codes.step, w.scales.step, w.tile_step != 0


@dataclass(frozen=True)
class DirectConfig:
    kernel: ClassVar[str] = "direct"

    blocks: int  # that a thread loads at once
    quads: int  # groups of four threads, side by side along K
    row_lanes: int  # pairs of rows worked on at once
    cta_rows: int
    prefetch_rows: int

    def symbol(self, problem: Problem) -> str:
        return f"direct_{64 * self.blocks}{'_f32' if problem.x_type == 'float32' else ''}"

    def shared_bytes(self, problem: Problem) -> int:
        pairs = self.cta_rows if problem.gated else ceil_div(self.cta_rows, 2)
        return ceil_div(pairs, self.row_lanes) * self.row_lanes * self.quads * 8

    def fits(self, problem: Problem, chip: Chip) -> bool:
        threads = 4 * self.quads * self.row_lanes
        blocked = any(w.tile_step for w in problem.weights)
        return (
            self.blocks in (1, 2, 4)
            and self.blocks <= widest_load(problem, chip)
            and min(self.quads, self.row_lanes, self.prefetch_rows + 1) > 0
            and threads % 32 == 0
            and threads <= min(MAX_THREADS, 32 * warps_per_sm(REGISTERS[self.symbol(problem)]))
            and 0 < self.cta_rows <= 2048
            and not (blocked and _BLOCKED_ROWS % self.cta_rows)
            and self.shared_bytes(problem) <= MAX_SHARED_BYTES
        )

    def plan(self, problem: Problem, chip: Chip) -> Plan:
        # A bulk prefetch takes one aligned run of bytes.
        adjacent_rows = problem.columns // 2, problem.columns // BLOCK_COLUMNS, False
        can_prefetch = chip.has_tma and self.blocks > 1 and _row_steps(problem.weights[0]) == adjacent_rows
        return Plan(
            kernel=self.kernel,
            symbol=self.symbol(problem),
            grid=(ceil_div(problem.rows, self.cta_rows), problem.inner, problem.outer),
            threads=(4 * self.quads, self.row_lanes),
            shared_bytes=self.shared_bytes(problem),
            shared_percent=_SHARED_PERCENT,
            fields={"cta_rows": self.cta_rows, "vectors": 1, "prefetch_rows": self.prefetch_rows * can_prefetch},
        )
