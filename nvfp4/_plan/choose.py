"""Chooses a kernel and its configuration from the shape."""

from collections.abc import Iterator

from .._formats import BLOCK_COLUMNS, ceil_div
from . import direct, ring
from .chips import Chip
from .direct import DirectConfig
from .problem import Problem
from .ring import RingConfig

Config = DirectConfig | RingConfig


def choose(problem: Problem, chip: Chip, kernel: str | None, overlap: bool) -> Config:
    if kernel is None:
        usable = [name for name in ("tma", "cp_async") if ring.refusal(name, problem, chip) is None]
        kernel = usable[0] if usable and ring.vectors_per_pass(problem) > 1 else "direct"
    if kernel == "direct":
        return min(_direct_candidates(problem, chip), key=lambda config: abs(config.k_threads - problem.columns / 64))
    if reason := ring.refusal(kernel, problem, chip):
        raise ValueError(f"kernel {kernel!r} cannot serve this call: {reason}")
    return _choose_ring(kernel, problem, chip)


def candidates(problem: Problem, chip: Chip) -> Iterator[Config]:
    """Everything that is worth timing."""
    yield from _direct_candidates(problem, chip)
    for kernel in "tma", "cp_async":
        for k_warps, m_warps in (8, 1), (4, 1), (4, 2), (2, 2), (2, 4), (8, 2), (4, 4), (1, 4):
            for bands in sorted({_bands(problem, chip.sm_count * per_sm, m_warps) for per_sm in (1, 2, 4, 8)}):
                configs = (RingConfig(kernel, k_warps, m_warps, bands, stages) for stages in (2, 3, 4, 6))
                yield from (config for config in configs if config.fits(problem, chip))


def _direct_candidates(problem: Problem, chip: Chip) -> Iterator[DirectConfig]:
    widest = direct.widest_load(problem, chip)
    for blocks in (4, 2) if widest == 4 else (widest,):
        loads = ceil_div(problem.columns, blocks * BLOCK_COLUMNS)  # in a row
        for k_threads in 8, 16, 32, 64, 96, 128, 160, 192, 224, 256:
            if k_threads > 8 and (
                ceil_div(loads, k_threads) * k_threads > 1.34 * loads or (k_threads < 32 and loads > 96)
            ):
                continue
            for row_groups in 1, 2, 4, 8, 16, 32:
                config = DirectConfig(blocks, k_threads, row_groups)
                if 64 <= k_threads * row_groups <= 256 and config.fits(problem, chip):
                    yield config


def _bands(problem: Problem, ctas: int, m_warps: int) -> int:
    """The fewest for each thread block, if there are to be no more than `ctas` of them."""
    passes = problem.outer * ceil_div(problem.inner, ring.vectors_per_pass(problem))
    return ceil_div(ceil_div(problem.rows, ring.TILE_ROWS * m_warps), max(1, ctas // passes))


def _choose_ring(kernel: str, problem: Problem, chip: Chip) -> RingConfig:
    """One wave of thread blocks, with as many rows in each as shared memory allows, to spread the cost of x."""
    tiles_along_k = ceil_div(problem.columns, ring.TILE_COLUMNS)
    many_rows = _bands(problem, chip.sm_count, 1) >= 8
    k_warps = next(
        warps
        for warps in (8, 4, 2, 1)
        if ceil_div(tiles_along_k, warps) * warps <= 1.2 * tiles_along_k + 0.5 and not (warps == 8 and many_rows)
    )
    # Two small thread blocks on an SM hide each other's starts and ends, where they have the rows and the room.
    for ctas_per_sm, warps in [(2, 4)] * many_rows + [(1, 8), (1, 4), (1, 2)]:
        across = min(k_warps, warps)
        down = warps // across if many_rows else 1
        one_wave = _bands(problem, ctas_per_sm * chip.sm_count, down)
        for waves in range(1, one_wave + 1):
            config = RingConfig(kernel, across, down, ceil_div(one_wave, waves), stages=4)
            roomy = config.shared_bytes(problem) <= chip.shared_bytes_each(ctas_per_sm)
            if roomy and config.fits(problem, chip) and (waves == 1 or config.bands >= 4 or warps == 2):
                return config
    raise AssertionError(f"no ring fits {chip}")
