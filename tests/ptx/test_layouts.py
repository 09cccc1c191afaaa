"""Plans ask for exactly the shared memory that each kernel's own code lays out.

That code is compiled with a plan's numbers as constants. The compiler then works out every offset, and a
complaint is left in the PTX only where its condition is not certainly false.
"""

import itertools
import re

import pytest

from cubin_build import toolchain
from nvfp4._plan.kernels.gemm import Gemm
from nvfp4._plan.kernels.persistent import Persistent
from nvfp4._plan.kernels.ring import Tma
from nvfp4._tools.reference.cases import TYPES

from tests.helpers.problems import CHIPS, problem
from tests.helpers.sources import read_sources, write_sources

STRUCTS = {"nvfp4": "Nvfp4", "fp8": "Fp8", "float16": "half", "bfloat16": "nv_bfloat16", "float32": "float"}
SHAPES = (1, 1, 2), (8, 1, 3), (2, 4, 8), (4, 8, 1)  # bands, teams and stages. The last has more sums than stages
RING_PROBE = """
extern "C" __global__ void probe_{number}(u8* memory) {{
  Gemv p = {{}};
  p.bands = {bands}, p.stages = {stages}, p.vectors = {vectors}, p.tables_offset = {tables_offset};
  p.expert_count = {experts};
  const Ring ring(p, {format}(), VectorPiece<{element}, 1>::TERMS, memory);
  const auto offset = [&](const void* address) {{ return static_cast<const u8*>(address) - memory; }};
  if (max(offset(ring.units({stages})), offset(ring.sums({teams}, 0))) != p.tables_offset) {{
    asm volatile("// wrong offset {number}");
  }}
  const i64 end = {experts} ? offset(ExpertPasses(p, ring).bin_of + {ids}) : offset(&ring.tables + 1);
  if (end != {shared_bytes} || p.tables_offset % 16) asm volatile("// wrong size {number}");
}}
"""
PERSISTENT_PROBE = """
extern "C" __global__ void probe_{number}() {{
  Gemv p = {{}};
  p.columns = {columns}, p.team_warps = {team_warps}, p.teams = {teams}, p.stages = {stages};
  p.row_stages = {row_stages}, p.parts = {parts};
  const Layout<{format}, VectorPiece<{element}, 1>::TERMS> layout(p, 0);
  if (layout.scales(1) % 128 || layout.x(0) % 16 || layout.full(0) % 8) asm volatile("// wrong offset {number}");
  if (layout.sum({all_bands}, 0) != {shared_bytes}) asm volatile("// wrong size {number}");
}}
"""
GEMM_PROBE = """
extern "C" __global__ void probe_{number}(u8* memory) {{
  Gemv p = {{}};
  p.stages = {stages}, p.vectors = {vectors};
  const Stages<{format}> stages(p, memory);
  if (stages.bytes % 1024 || stages.X % 1024) asm volatile("// wrong offset {number}");
  if (reinterpret_cast<u8*>(&stages.tables + 1) - memory != {shared_bytes}) asm volatile("// wrong size {number}");
}}
"""


def ring_probes():
    yield '#include "products/ring/ring_experts.cuh"'
    for number, case in enumerate(itertools.product((1, 9, 40, 64), TYPES, SHAPES, (0, 1))):
        vectors, (format, x_type), (bands, teams, stages), routed = case
        call = problem(4096, 4096, 5, 1000 // vectors, x_type, experts=routed, format=format)
        plan = Tma(vectors, bands, teams, 3, stages, 1, 1).plan(call, CHIPS["H100"])
        types = {"format": STRUCTS[format], "element": STRUCTS[x_type]}
        ids = {"experts": call.experts, "ids": min(call.batch_size, plan.fields["window"])}
        yield RING_PROBE.format(number=number, shared_bytes=plan.shared_bytes, **types, **ids, **plan.fields)


def persistent_probes():
    yield '#include "products/persistent/layout.cuh"'
    configs = Persistent(4, 3, 11, 5), Persistent(7, 2, 5, 3), Persistent(2, 8, 16, 9)
    for number, ((format, x_type), columns, config) in enumerate(itertools.product(TYPES, (256, 2304, 9216), configs)):
        call, chip = problem(3 * 8 * 132, columns, x_type=x_type, gated=True, format=format), CHIPS["H100"]
        sizes = {"columns": columns, "all_bands": 6, "shared_bytes": config.shared_bytes(call, chip)}
        types = {"format": STRUCTS[format], "element": STRUCTS[x_type]}
        yield PERSISTENT_PROBE.format(number=number, **types, **sizes, **config.plan(call, chip).fields)


def gemm_probes():
    yield '#include "products/gemm/gemm.cuh"'
    for number, (format, config) in enumerate(itertools.product(("nvfp4", "fp8"), (Gemm(16, 8), Gemm(112, 3)))):
        plan = config.plan(problem(4096, 4096, vectors=999, format=format), CHIPS["H100"])
        yield GEMM_PROBE.format(number=number, format=STRUCTS[format], shared_bytes=plan.shared_bytes, **plan.fields)


def complaints(folder, probes, edit=("", "")):
    write_sources(read_sources(edit), folder)
    (folder / "probe.cu").write_text("".join(probes()))
    toolchain.run_nvcc(folder / "probe.cu", folder / "probe.ptx", "sm_90a", folder)
    return re.findall(r"// (wrong \w+) \d+", (folder / "probe.ptx").read_text())


@pytest.mark.parametrize("probes", [ring_probes, persistent_probes, gemm_probes])
def test_plans_agree_with_the_kernel(has_nvcc, tmp_path, probes):
    assert complaints(tmp_path, probes) == []


@pytest.mark.parametrize(
    ("probes", "edit", "complaint"),
    [
        (ring_probes, ("2 * half_rows + 4", "2 * half_rows + 8"), "wrong offset"),
        (ring_probes, ("stage * RUNS * x_rows", "stage * x_rows"), "wrong offset"),
        (ring_probes, ("MAX_STAGES = 16", "MAX_STAGES = 32"), "wrong size"),
        (persistent_probes, ("has_x() + 8 +", "has_x() + 16 +"), "wrong size"),
        (gemm_probes, ("X = SCALES + GEMM_ROWS", "X = SCALES + 2 * GEMM_ROWS"), "wrong size"),
    ],
    ids=["sums", "units", "barriers", "persistent", "gemm"],
)
def test_an_edit_of_the_layout_would_be_caught(has_nvcc, tmp_path, probes, edit, complaint):
    assert complaint in complaints(tmp_path, probes, edit)
