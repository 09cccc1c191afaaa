"""Chooses a kernel and its configuration: from the table where a shape was measured, and otherwise by rule."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .._core.chips import Chip, warps_per_sm
from .._core.formats import BLOCK_COLUMNS, ceil_div
from .kernels import direct, ring
from .kernels.direct import DirectConfig
from .kernels.ring import RingConfig
from .problem import Problem
from .table import MEASURED

Config = DirectConfig | RingConfig


def key_of(problem: Problem, overlap: bool) -> str:
    """What a measurement holds for: the shape, vectors in all and in a pass, x's type, and any features."""
    features = {"gated": problem.gated, "experts": problem.experts, "blocked": problem.blocked, "overlap": overlap}
    sizes = f"{problem.rows}x{problem.columns} vectors={problem.outer * problem.inner}/{ring.vectors_per_pass(problem)}"
    return " ".join([sizes, problem.x_type, *(name for name, present in features.items() if present)])


def choose(problem: Problem, chip: Chip, kernel: str | None, overlap: bool, tuned: Config | None = None) -> Config:
    measured = MEASURED.get((chip.target, chip.sm_count), {}).get(key_of(problem, overlap), [])
    for config in tuned, *measured:
        if config is not None and kernel in (None, config.kernel) and config.fits(problem, chip):
            return config

    if kernel is None:
        rings = [name for name in ("tma", "cp_async") if ring.refusal(name, problem, chip) is None]
        kernel = rings[0] if rings and ring.vectors_per_pass(problem) > 1 else "direct"
    if kernel == "direct":
        return _choose_direct(problem, chip, overlap)
    if reason := ring.refusal(kernel, problem, chip):
        raise ValueError(f"kernel {kernel!r} cannot serve this call: {reason}")
    return _choose_ring(kernel, problem, chip, overlap)


def candidates(problem: Problem, chip: Chip) -> Iterator[Config]:
    """Everything that is worth timing."""
    yield from _direct_candidates(problem, chip)
    for kernel in "tma", "cp_async":
        for k_warps, m_warps in (8, 1), (4, 1), (4, 2), (2, 2), (2, 4), (8, 2), (4, 4), (1, 4):
            for bands in sorted({_bands(problem, chip.sm_count * per_sm, m_warps) for per_sm in (1, 2, 4)}):
                configs = (RingConfig(kernel, k_warps, m_warps, bands, stages) for stages in (2, 3, 4, 6))
                yield from (config for config in configs if config.fits(problem, chip))


def _direct_candidates(problem: Problem, chip: Chip) -> Iterator[DirectConfig]:
    blocks = direct.widest_load(problem, chip)
    loads = ceil_div(problem.columns, blocks * BLOCK_COLUMNS)  # in a row
    for k_threads in 8, 16, 32, 64, 96, 128, 160, 192, 224, 256:
        wasteful = k_threads > 8 and ceil_div(loads, k_threads) * k_threads > 1.34 * loads
        if wasteful or (k_threads < 32 and loads > 96):
            continue
        for row_groups in 1, 2, 4, 8, 16, 32:
            if 64 <= k_threads * row_groups <= 256:
                configs = (DirectConfig(blocks, k_threads, row_groups, variant) for variant in direct.VARIANTS)
                yield from (config for config in configs if config.fits(problem, chip))


class _Load(NamedTuple):
    """What a configuration of `direct` gives each SM to do, if it is spread evenly."""

    ctas: int
    resident: int  # how many of them fit at once
    warps: int  # in each
    steps: int  # along K

    @staticmethod
    def of(config: DirectConfig, problem: Problem, chip: Chip) -> "_Load":
        _, rows, registers = config.instance(problem, chip)
        warps = config.k_threads * config.row_groups // 32
        each_matrix = ceil_div(problem.rows * len(problem.weights), config.row_groups * rows)
        ctas = ceil_div(each_matrix * problem.outer * problem.inner, chip.sm_count)
        steps = ceil_div(problem.columns, config.k_threads * config.blocks * BLOCK_COLUMNS)
        return _Load(ctas, warps_per_sm(registers) // warps, warps, steps)

    def cost(self, overlap: bool) -> float:
        """The busiest SM's time, in units of one warp's step. The weights were fitted on an H100."""
        start_up, crowding, latency, tail = (0.25, 1, 16, 8) if overlap else (1, 0.25, 0.5, 1)
        waves = ceil_div(self.ctas, self.resident)
        # The spread is not even, least of all when thread blocks fill in behind the launch before.
        ctas = self.ctas + crowding * (waves * self.resident - self.ctas) / waves
        return ctas * self.warps * (self.steps + start_up) + latency * waves * (self.steps + 1) + tail * self.steps


def _choose_direct(problem: Problem, chip: Chip, overlap: bool) -> DirectConfig:
    loads = {config: _Load.of(config, problem, chip) for config in _direct_candidates(problem, chip)}
    # Best of all is a layer that just fits in the registers, and so is there when the launch before ends.
    for config, (ctas, resident, warps, steps) in loads.items():
        if overlap and config.variant == "tall" and steps == 1 and 4 <= warps <= 6 and 2 <= ctas <= resident:
            return config
    return min((config for config in loads if config.variant != "tall"), key=lambda config: loads[config].cost(overlap))


def _bands(problem: Problem, ctas: int, m_warps: int) -> int:
    """The fewest for each thread block, if there are to be no more than `ctas` of them."""
    passes = problem.outer * ceil_div(problem.inner, ring.vectors_per_pass(problem))
    return ceil_div(ceil_div(problem.rows, ring.TILE_ROWS * m_warps), max(1, ctas // passes))


def _choose_ring(kernel: str, problem: Problem, chip: Chip, overlap: bool) -> RingConfig:
    """As few waves of thread blocks as shared memory allows, since each of them has to read all of x."""
    tiles_along_k = ceil_div(problem.columns, ring.TILE_COLUMNS)
    many_rows = _bands(problem, chip.sm_count, 1) >= 8
    k_warps = next(
        warps
        for warps in (8, 4, 2, 1)
        if ceil_div(tiles_along_k, warps) * warps <= 1.2 * tiles_along_k + 0.5 and not (warps == 8 and many_rows)
    )
    shapes = [(1, 8), (1, 4), (1, 2)]  # (thread blocks on an SM, consumer warps in each)
    if many_rows and not overlap and ring.vectors_per_pass(problem) <= 8:
        shapes.insert(0, (2, 4))  # which hide each other's starts and ends
    for ctas_per_sm, warps in shapes:
        across = min(k_warps, warps)
        down = max(1, warps // across // (1 if many_rows else 2))
        one_wave = _bands(problem, ctas_per_sm * chip.sm_count, down)
        for bands in sorted({ceil_div(one_wave, waves) for waves in range(1, one_wave + 1)}, reverse=True):
            config = RingConfig(kernel, across, down, bands, stages=4)
            roomy = config.shared_bytes(problem) <= chip.shared_bytes_each(ctas_per_sm)
            if roomy and config.fits(problem, chip) and (bands >= min(one_wave, 4) or warps == 2):
                return _alone_on_its_sm(config, problem, chip) if overlap else config
    raise AssertionError(f"no ring fits {chip}")


def _alone_on_its_sm(config: RingConfig, problem: Problem, chip: Chip) -> RingConfig:
    """Deepens a long-running ring until two cannot share an SM, as overlapped launches would make some do."""
    slabs = ceil_div(problem.columns, config.k_warps * ring.TILE_COLUMNS)
    if slabs * config.bands * len(problem.weights) <= 2 * config.stages:
        return config
    deeper = (replace(config, stages=stages) for stages in range(config.stages, 9))
    return next((each for each in deeper if each.shared_bytes(problem) > chip.shared_bytes_each(2)), config)
