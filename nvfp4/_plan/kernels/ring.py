"""Plans for ptx/products/ring/ring.cuh, which is both `tma` and `cp_async`."""

from dataclasses import dataclass

from ..._core.chips import Chip, warps_per_sm
from ..._core.formats import ceil_div
from ..launch import Plan, TensorMap
from ..problem import Matrix, Problem

TILE_ROWS, TILE_COLUMNS = 16, 256
PRODUCER_WARPS = 2
MAX_VECTORS = 16
_TILE_ROW_BYTES, _TILE_ROW_SCALES = 128, 16
# A tile's columns of x, padded so that neighbouring vectors are in different banks.
_X_PITCH = {"nvfp4": 128 + 16, "float16": 512 + 64, "bfloat16": 512 + 64, "float32": 1024 + 16}


def vectors_per_pass(problem: Problem) -> int:
    return min(problem.inner, MAX_VECTORS) if problem.shared else 1


def _width(problem: Problem) -> int:
    return 8 if vectors_per_pass(problem) <= 8 else 16


def registers(width: int, x_type: str) -> int:
    """As in ptx/products/ring/ring_kernel.cuh."""
    return (96, 168, 255)[(width == 16) + (x_type == "float32")]


def refusal(kernel: str, problem: Problem, chip: Chip) -> str | None:
    """Why `kernel` cannot read these operands in place, if it cannot."""
    x = problem.x
    if kernel == "tma" and not chip.has_tma:
        return f"it needs sm_90 or later, and this is {chip.target}"
    code_alignment = 16 if kernel == "tma" else 4
    for w in problem.weights:
        if w.codes.alignment < code_alignment:
            return f"rows of codes must be aligned to {code_alignment} bytes, got {w.codes.alignment}"
        if w.scale_alignment < 4:
            return f"rows of scales must be aligned to 4 bytes, got {w.scale_alignment}"
        forwards = min(w.codes.outer, w.codes.inner) >= 0 and (
            problem.rows == 1 or w.codes.step >= problem.columns // 2
        )
        if kernel == "tma" and not forwards:
            return f"codes must run forwards in distinct rows, got strides {w.codes.outer, w.codes.inner, w.codes.step}"
    if isinstance(x, Matrix):
        if (alignment := min(x.codes.start_alignment, x.scale_alignment)) < 4:
            return f"the codes and scales of x must be aligned to 4 bytes, got {alignment}"
    elif x.start_alignment < 16 or x.step != x.dtype.itemsize:
        return f"vectors of x must be contiguous and aligned to 16 bytes, got {x.start_alignment} and stride {x.step}"
    return None


@dataclass(frozen=True)
class RingConfig:
    kernel: str
    k_warps: int  # consumer warps side by side along K
    m_warps: int  # and above each other
    bands: int  # of 16 × m_warps rows, for each thread block
    stages: int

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
            self.kernel in ("tma", "cp_async")
            and refusal(self.kernel, problem, chip) is None
            and self.k_warps in (1, 2, 4, 8)
            and self.m_warps in (1, 2, 4, 8)
            and self.warps <= warps_per_sm(registers(_width(problem), problem.x_type))
            and self.bands > 0
            and 0 < self.stages <= 32
            and self.shared_bytes(problem) <= chip.shared_bytes_each(1)
        )

    def plan(self, problem: Problem, chip: Chip) -> Plan:
        vectors, cta_rows = vectors_per_pass(problem), self.bands * self.band_rows
        gate_and_up = problem.weights[0], problem.weights[-1]  # the kernel always takes two maps
        return Plan(
            kernel=self.kernel,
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
            tensor_maps=tuple(self._tensor_map(problem, w) for w in gate_and_up) if self.kernel == "tma" else (),
        )

    def _tensor_map(self, problem: Problem, w: Matrix) -> TensorMap:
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
        return TensorMap(tuple(shape), tuple(strides), (_TILE_ROW_BYTES, TILE_ROWS, 1, 1))
