"""Plans for ptx/products/ring/ring.cuh, which is both `tma` and `cp_async`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ..._core.chips import Chip, warps_per_sm
from ..._core.formats import ceil_div
from ..launch import GemvPlan, TensorMap
from ..problem import Matrix, Problem
from .interface import Alignments, Config

TILE_ROWS, TILE_COLUMNS = 16, 256
PRODUCER_WARPS = 2
MAX_VECTORS = 16
_TILE_ROW_BYTES, _TILE_ROW_SCALES = 128, 16
# A tile's columns of x, padded so that neighbouring vectors are in different banks.
_X_PITCH = {"nvfp4": 128 + 16, "float16": 512 + 64, "bfloat16": 512 + 64, "float32": 1024 + 16}
_SMALL_MAP_BYTES = 128 * 1024

# The rules' thresholds, which come from timings on an H100. `nvfp4 tune` shows where they lose on another chip.
_MANY_BANDS = 8  # for each SM; from here on, warps do better above each other, where they need less of x
_FEWEST_BANDS = 4  # to share a thread block's reading of x; rather than have fewer, it gets fewer warps
_MOST_PADDING = 1.2  # tiles in whole slabs over tiles in K, with half a tile's grace
_STAGES, _MOST_STAGES = 4, 8


def vectors_per_pass(problem: Problem) -> int:
    return min(problem.sharing_vectors, MAX_VECTORS)


def _width(problem: Problem) -> int:
    return 8 if vectors_per_pass(problem) <= 8 else 16


def registers(width: int, x_type: str) -> int:
    """As in ptx/products/ring/ring_kernel.cuh."""
    return (96, 168, 255)[(width == 16) + (x_type == "float32")]


def _bands(problem: Problem, ctas: int, m_warps: int) -> int:
    """The fewest for each thread block, if there are to be no more than `ctas` of them."""
    passes = problem.outer * ceil_div(problem.inner, vectors_per_pass(problem))
    return ceil_div(ceil_div(problem.rows, TILE_ROWS * m_warps), max(1, ctas // passes))


@dataclass(frozen=True)
class Ring(Config):
    k_warps: int  # consumer warps side by side along K
    m_warps: int  # and above each other
    bands: int  # of 16 × m_warps rows, for each thread block
    stages: int

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        x, least = problem.x, cls.least_alignments
        for w in problem.weights:
            if w.codes.alignment < least.codes:
                return f"rows of codes must be aligned to {least.codes} bytes, got {w.codes.alignment}"
            if w.scale_alignment < least.scales:
                return f"rows of scales must be aligned to {least.scales} bytes, got {w.scale_alignment}"
        if isinstance(x, Matrix):
            if (alignment := min(x.codes.start_alignment, x.scale_alignment)) < 4:
                return f"the codes and scales of x must be aligned to 4 bytes, got {alignment}"
        elif x.start_alignment < least.x or x.step != x.dtype.itemsize:
            return (
                f"vectors of x must be contiguous and aligned to {least.x} bytes, "
                f"got {x.start_alignment} and stride {x.step}"
            )
        return None

    @classmethod
    def is_meant_for(cls, problem: Problem) -> bool:
        return problem.sharing_vectors > 1

    @classmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        """As few waves of thread blocks as shared memory allows, since each of them has to read all of x."""
        tiles = ceil_div(problem.columns, TILE_COLUMNS)
        many_rows = _bands(problem, chip.sm_count, 1) >= _MANY_BANDS
        k_warps = next(
            warps
            for warps in (8, 4, 2, 1)
            if ceil_div(tiles, warps) * warps <= _MOST_PADDING * tiles + 0.5 and not (warps == 8 and many_rows)
        )
        shapes = [(1, 8), (1, 4), (1, 2)]  # (thread blocks on an SM, consumer warps in each)
        if many_rows and not overlap and vectors_per_pass(problem) <= 8:
            shapes.insert(0, (2, 4))  # which hide each other's starts and ends
        for ctas_per_sm, warps in shapes:
            across = min(k_warps, warps)
            down = max(1, warps // across // (1 if many_rows else 2))
            one_wave = _bands(problem, ctas_per_sm * chip.sm_count, down)
            for bands in sorted({ceil_div(one_wave, waves) for waves in range(1, one_wave + 1)}, reverse=True):
                config = cls(across, down, bands, _STAGES)
                roomy = config.shared_bytes(problem) <= chip.shared_bytes_each(ctas_per_sm)
                if roomy and config.fits(problem, chip) and (bands >= min(one_wave, _FEWEST_BANDS) or warps == 2):
                    return config._alone_on_its_sm(problem, chip) if overlap else config
        raise AssertionError(f"no ring fits {chip}")

    def _alone_on_its_sm(self, problem: Problem, chip: Chip) -> Self:
        """Deepens a ring that goes round more than twice until two cannot share an SM, as overlap would make some."""
        slabs = ceil_div(problem.columns, self.k_warps * TILE_COLUMNS)
        if slabs * self.bands * len(problem.weights) <= 2 * self.stages:
            return self
        deeper = (replace(self, stages=stages) for stages in range(self.stages, _MOST_STAGES + 1))
        return next((each for each in deeper if each.shared_bytes(problem) > chip.shared_bytes_each(2)), self)

    @classmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        for k_warps, m_warps in (8, 1), (4, 1), (4, 2), (2, 2), (2, 4), (8, 2), (4, 4), (1, 4):
            for bands in sorted({_bands(problem, chip.sm_count * per_sm, m_warps) for per_sm in (1, 2, 4)}):
                configs = (cls(k_warps, m_warps, bands, stages) for stages in (2, 3, 4, 6))
                yield from (config for config in configs if config.fits(problem, chip))

    @property
    def band_rows(self) -> int:
        return TILE_ROWS * self.m_warps

    @property
    def warps(self) -> int:
        return self.k_warps * self.m_warps + PRODUCER_WARPS

    @property
    def stage_bytes(self) -> int:
        """Codes, padded scales and two barriers."""
        return self.band_rows * (self.k_warps * _TILE_ROW_BYTES + (self.k_warps | 1) * _TILE_ROW_SCALES) + 16

    def shared_bytes(self, problem: Problem) -> int:
        vectors = vectors_per_pass(problem)
        held_vectors = MAX_VECTORS if vectors > 8 else vectors + vectors % 2
        partial_sums = len(problem.weights) * self.bands * self.band_rows * self.k_warps * held_vectors
        next_x = self.k_warps * self.m_warps * vectors * _X_PITCH[problem.x_type]
        return self.stages * self.stage_bytes + next_x + 4 * partial_sums

    def fits(self, problem: Problem, chip: Chip) -> bool:
        return (
            self.refusal(problem, chip) is None
            and self.k_warps in (1, 2, 4, 8)
            and self.m_warps in (1, 2, 4, 8)
            and self.warps <= warps_per_sm(registers(_width(problem), problem.x_type))
            and self.bands > 0
            and 0 < self.stages <= 32
            and self.shared_bytes(problem) <= chip.shared_bytes_each(1)
        )

    def plan(self, problem: Problem, chip: Chip) -> GemvPlan:
        vectors, cta_rows = vectors_per_pass(problem), self.bands * self.band_rows
        return GemvPlan(
            cubin=self.kernel,
            symbol=f"{self.kernel}_{_width(problem)}_{problem.x_type}",
            grid=(ceil_div(problem.rows, cta_rows), ceil_div(problem.inner, vectors), problem.outer),
            threads=(32 * self.warps, 1),
            shared_bytes=self.shared_bytes(problem),
            shared_percent=100,
            fields={
                "cta_rows": cta_rows,
                "vectors": vectors,
                "k_warps_log2": self.k_warps.bit_length() - 1,
                "m_warps_log2": self.m_warps.bit_length() - 1,
                "x_pitch": _X_PITCH[problem.x_type],
                "wide_codes": problem.columns % 32 == 0 and all(w.codes.alignment >= 16 for w in problem.weights),
                "wide_scales": problem.columns % 256 == 0 and all(w.scale_alignment >= 16 for w in problem.weights),
                "stages": self.stages,
            },
            tensor_maps=self._tensor_maps(problem, chip),
        )

    def _tensor_maps(self, problem: Problem, chip: Chip) -> tuple[TensorMap, ...]:
        return ()


class CpAsync(Ring):
    kernel = "cp_async"
    least_alignments = Alignments(codes=4, scales=4, x=16)


class Tma(Ring):
    kernel = "tma"
    least_alignments = Alignments(codes=16, scales=4, x=16)

    @classmethod
    def runs_on(cls, chip: Chip) -> bool:
        return chip.has_tma

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        if not cls.runs_on(chip):
            return f"it needs sm_90 or later, and this is {chip.target}"
        for codes in (w.codes for w in problem.weights):
            if min(codes.outer, codes.inner) < 0 or (problem.rows > 1 and codes.step < problem.columns // 2):
                return f"codes must run forwards in distinct rows, got strides {codes.outer, codes.inner, codes.step}"
        return super().refusal(problem, chip)

    def _tensor_maps(self, problem: Problem, chip: Chip) -> tuple[TensorMap, ...]:
        """The kernel always takes two, for gate and up."""
        return tuple(self._tensor_map(problem, chip, problem.weights[at]) for at in (0, -1))

    @staticmethod
    def _tensor_map(problem: Problem, chip: Chip, w: Matrix) -> TensorMap:
        row_bytes = problem.columns // 2
        shape, strides = [row_bytes], []
        reach = row_bytes + -row_bytes % 16
        axes = (
            (problem.rows, w.codes.step),
            (problem.inner, w.codes.inner),
            (problem.experts or problem.outer, w.codes.outer),
        )
        for size, stride in axes:
            # A broadcast axis gets length 1, and a stride as if it held all of the axes before it.
            shape.append(size if stride else 1)
            strides.append(stride or reach)
            reach = max(reach, shape[-1] * strides[-1])
        # The fault needs a tensor that is not dense too, but the workaround does no harm to one that is.
        span = row_bytes + sum((size - 1) * stride for size, stride in zip(shape[1:], strides, strict=True))
        small = chip.is_blackwell and span < _SMALL_MAP_BYTES
        return TensorMap(tuple(shape), tuple(strides), (_TILE_ROW_BYTES, TILE_ROWS, 1, 1), small)
