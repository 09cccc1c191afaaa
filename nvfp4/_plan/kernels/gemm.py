"""Plans launches of ptx/products/gemm/gemm.cuh, which multiplies hundreds or thousands of vectors.

A tile is 128 rows of weights times the vectors of one pass. Each SM has one thread block, which takes tiles in turn.
Before that, one launch groups the expert ids if there are any, and one copies x to scratch memory. There each vector
has a seat, and those of a pass have consecutive ones.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

from ..._core.chips import Chip
from ..._core.formats import BLOCK_COLUMNS
from ..._core.sizes import ceil_div, round_up
from ..launch import GemvPlan, Plan, Scratch, TensorMap
from ..problem import Problem, Strided
from . import ring, tensor_maps
from .interface import Alignments, Config, alignment_refusal

# These must match ptx/core/params.cuh.
TILE_ROWS, STAGE_COLUMNS, MOST_VECTORS = 128, 128, 160
WARPS, MOST_STAGES, SORT_WARPS, MOST_CONVERT_WARPS = 12, 8, 32, 24
TABLES_BYTES = 16 * MOST_STAGES + 32 + 2 * (16 + 8 * TILE_ROWS + 20 * MOST_VECTORS)
_ROW_SCALES = 16  # A stage has room for this many scales of each row.
_SEAT_BYTES = _PASS_BYTES = 12
_MOST_EXPERTS, _MOST_TILES = 4096, 2**31 - 1

# The rest come from timings on an H100. These two are times, in units of what one more vector adds to a stage.
_STAGE_COST, _TILE_COST = 80, 300
# The ring is faster up to this many multiplications for each SM, counting only the vectors beyond its first pass.
_FEWEST_PRODUCTS = 22e6
# With experts, it is faster until there are this many tokens, and this many ids for each expert.
_FEWEST_TOKENS, _FEWEST_IDS_EACH = 128, 4


@dataclass(frozen=True)
class Gemm(Config):
    vectors: int  # the most vectors in one pass
    stages: int

    kernel = cubin = "gemm"
    least_alignments = Alignments(codes=4, scales=4, x=16)

    @classmethod
    def refusal(cls, problem: Problem, chip: Chip) -> str | None:
        if problem.weighted:
            return "it cannot sum over slots itself"
        if problem.experts > _MOST_EXPERTS:
            return f"it takes {_MOST_EXPERTS} experts, got {problem.experts}"
        if _seats(problem) * _row_tiles(problem) > _MOST_TILES:
            return f"{problem.batch_size} vectors of {problem.rows} results each are too many"
        terms = [problem.operands.bias, *(w.global_scale for w in problem.weights)]
        has_own_weights = problem.inner > 1 and not problem.shared
        if not problem.experts and (has_own_weights or any(each and each.inner for each in terms)):
            return "the vectors along one axis must share their weights, global scales and bias"
        return alignment_refusal(problem, cls.least_alignments)

    @classmethod
    def is_meant_for(cls, problem: Problem, chip: Chip, overlap: bool) -> bool:
        if problem.experts:
            return (
                problem.sharing_vectors >= _FEWEST_TOKENS and problem.batch_size >= _FEWEST_IDS_EACH * problem.experts
            )
        weights = problem.outer * len(problem.weights) * problem.rows * problem.columns
        return weights * (round_up(problem.sharing_vectors, 32) - ring.MAX_VECTORS) >= _FEWEST_PRODUCTS * chip.sm_count

    @classmethod
    def default(cls, problem: Problem, chip: Chip, overlap: bool) -> Self:
        return min(cls.candidates(problem, chip), key=lambda config: config.cost(problem, chip))

    @classmethod
    def candidates(cls, problem: Problem, chip: Chip) -> Iterator[Self]:
        if cls.refusal(problem, chip):
            return
        for vectors in range(16, min(_most_vectors(chip), round_up(problem.sharing_vectors, 16)) + 1, 16):
            stages = (chip.shared_bytes_each(1) - TABLES_BYTES) // _stage_bytes(problem, vectors)
            if (config := cls(vectors, min(stages, MOST_STAGES))).fits(problem, chip):
                yield config

    def fits(self, problem: Problem, chip: Chip) -> bool:
        return (
            self.refusal(problem, chip) is None
            and self.vectors in range(16, _most_vectors(chip) + 1, 16)
            and 2 <= self.stages <= MOST_STAGES
            and self.shared_bytes(problem) <= chip.shared_bytes_each(1)
        )

    def cost(self, problem: Problem, chip: Chip) -> float:
        """Estimates the time of the busiest SM. Expert ids are taken to give half of the experts twice their share."""
        matrices, vectors = problem.outer, problem.inner
        if problem.experts:
            vectors = min(2 * ceil_div(problem.batch_size, problem.experts), problem.sharing_vectors)
            matrices = ceil_div(problem.batch_size, vectors)
        passes = ceil_div(vectors, self.vectors)
        rounds = ceil_div(matrices * passes * _row_tiles(problem), chip.sm_count)
        # Over many rounds, an SM gets its share of the narrower last passes.
        widest, mean = min(self.vectors, round_up(vectors, 16)), round_up(vectors, 16) / passes
        stages = _k_stages(problem.columns, problem.x_terms)
        return stages * (widest + (rounds - 1) * mean) + rounds * (stages * _STAGE_COST + _TILE_COST)

    def shared_bytes(self, problem: Problem) -> int:
        return self.stages * _stage_bytes(problem, self.vectors) + TABLES_BYTES

    def plan(self, problem: Problem, chip: Chip) -> GemvPlan:
        passes = _seats(problem) // 8 if problem.experts else problem.outer * ceil_div(problem.inner, self.vectors)
        maps = _tensor_maps(problem, chip)
        return GemvPlan(
            cubin=self.cubin,
            symbol=f"gemm_{problem.format.name}",
            grid=(min(passes * _row_tiles(problem), chip.sm_count), 1, 1),
            threads=(32 * WARPS, 1),
            shared_bytes=self.shared_bytes(problem),
            shared_percent=100,
            fields={
                **asdict(self),
                "wide_codes": all(w.codes.alignment >= 16 for w in problem.weights),
                "wide_results": _has_pairs_of_results(problem),
            },
            tensor_maps=maps,
            scratch=self._scratch(problem, bool(maps)),
        )

    def _scratch(self, problem: Problem, has_maps: bool) -> Scratch:
        seats, stages = _seats(problem), _k_stages(problem.columns, problem.x_terms)
        before = [
            _input_launch(
                f"gemm_convert_{problem.x_type}",
                problem.batch_size,
                min(round_up(4 * stages // problem.x_terms, 32), 32 * MOST_CONVERT_WARPS),
            )
        ]
        if problem.experts:
            before.insert(0, _input_launch("gemm_sort", 1, 32 * SORT_WARPS, counts=problem.experts + 2))
        sizes = _scratch_sizes(seats, stages)
        *offsets, nbytes = itertools.accumulate(sizes.values(), initial=0)
        fields = {
            "outer_seats": round_up(problem.inner, 8),
            "groups": seats // 8,
            "k_stages": stages,
            "terms": problem.x_terms,
            "has_maps": has_maps,
            "row_tiles": _row_tiles(problem),
        }
        return Scratch(nbytes, dict(zip(sizes, offsets, strict=True)), fields, tuple(before))


def most_scratch_bytes(vectors: int, columns: int, experts: int) -> int:
    """Returns enough scratch memory for up to this many 16-bit vectors, with one matrix or with `experts`."""
    return sum(_scratch_sizes(_seats_with_ids(vectors, experts), _k_stages(columns, 1)).values())


def _scratch_sizes(seats: int, stages: int) -> dict[str, int]:
    """Returns the bytes that each pointer of the `Gemm` parameter needs. A pass has at least one group of 8 seats."""
    sizes = {
        "x": seats * stages * 2 * STAGE_COLUMNS,
        "seats": seats * _SEAT_BYTES,
        "seat_of": seats * 4,
        "passes": seats // 8 * _PASS_BYTES,
        "pass_count": 4,
    }
    return {name: round_up(nbytes, 256) for name, nbytes in sizes.items()}


def _tensor_maps(problem: Problem, chip: Chip) -> tuple[TensorMap, ...]:
    """Returns the maps of each half's codes and then of its scales, or none if TMA cannot fetch all of those."""
    format, rows, halves = problem.format, problem.rows, (problem.weights[0], problem.weights[-1])
    parts = [([w.codes for w in halves], format.code_bytes(problem.columns), format.code_bytes(STAGE_COLUMNS))]
    if format.has_scales:
        parts.append(([w.scales for w in halves], problem.columns // BLOCK_COLUMNS, _ROW_SCALES))
    are_suitable = all(
        each.alignment >= 16 and tensor_maps.runs_forwards(each, rows, length)
        for both, length, _ in parts
        for each in both
    )
    if not (chip.has_tma and are_suitable) or rows == 1 or any(w.tile_step for w in halves):
        return ()

    def map_of(half: int, part: Strided, row_bytes: int, box_bytes: int) -> TensorMap:
        # Without a gate, one half has the even rows and the other the odd ones.
        first, every = (0, 1) if problem.gated else (half, 2)
        axes = (row_bytes, 1), (ceil_div(rows - first, every), every * part.step)
        return tensor_maps.of(problem, part, axes, (box_bytes, TILE_ROWS // 2), chip)._replace(offset=first * part.step)

    return tuple(map_of(half, each, *sizes) for both, *sizes in parts for half, each in enumerate(both))


def _input_launch(symbol: str, ctas: int, threads: int, counts: int = 0) -> Plan:
    # It asks for the GEMM's share of shared memory, since an SM has to drain between two kernels whose shares differ.
    return Plan(
        "gemm_inputs", symbol, (ctas, 1, 1), (threads, 1), shared_bytes=8 * SORT_WARPS + 4 * counts, shared_percent=100
    )


def _most_vectors(chip: Chip) -> int:
    """Returns the most vectors in a pass. Only wgmma reads x from shared memory, which leaves registers for more."""
    return MOST_VECTORS if chip.has_warpgroup_mma else 128


def _row_tiles(problem: Problem) -> int:
    return ceil_div(problem.rows * len(problem.weights), TILE_ROWS)


def _k_stages(columns: int, terms: int) -> int:
    """Returns the number of stages along K. They come in pairs, and each of x's terms has its own."""
    return 2 * terms * ceil_div(columns, 2 * STAGE_COLUMNS)


def _stage_bytes(problem: Problem, vectors: int) -> int:
    scales = _ROW_SCALES if problem.format.has_scales else 0
    return TILE_ROWS * (problem.format.code_bytes(STAGE_COLUMNS) + scales) + vectors * 2 * STAGE_COLUMNS


def _seats(problem: Problem) -> int:
    """Returns how many seats there may be. Each matrix's are padded to a multiple of 8."""
    if problem.experts:
        return _seats_with_ids(problem.batch_size, problem.experts)
    return problem.outer * round_up(problem.inner, 8)


def _seats_with_ids(ids: int, experts: int) -> int:
    # Negative ids have seats as one more expert does, and so do ids that are too large.
    return round_up(ids + 7 * min(experts + 2, ids), 8)


def _has_pairs_of_results(problem: Problem) -> bool:
    """Returns whether two adjacent rows of `out`, and of `residual`, can be moved with one aligned access."""
    arrays = [each for each in (problem.operands.out, problem.operands.residual) if each]
    return problem.rows % 2 == 0 and all(
        each.step == each.dtype.itemsize and each.start_alignment >= 2 * each.step for each in arrays
    )
