"""Plans ask for exactly the shared memory that the ring's own code lays out.

That code is compiled with a plan's numbers as constants. The compiler then works out every offset, and a
complaint is left in the PTX only where its condition is not certainly false.
"""

import itertools
import re

import pytest

from cubin_build import toolchain
from nvfp4._plan.kernels.ring import Tma

from tests.helpers.problems import CHIPS, problem
from tests.helpers.sources import read_sources, write_sources

ELEMENTS = {"nvfp4": "Nvfp4", "float16": "half", "bfloat16": "nv_bfloat16", "float32": "float"}
SHAPES = (1, 1, 2), (8, 1, 3), (2, 4, 8), (4, 8, 1)  # bands, teams and stages. The last has more sums than stages
PROBE = """
extern "C" __global__ void probe_{number}(u8* memory) {{
  Gemv p = {{}};
  p.bands = {bands}, p.stages = {stages}, p.vectors = {vectors}, p.tables_offset = {tables_offset};
  p.expert_count = {experts};
  const Ring ring(p, VectorForm<{element}>::Piece::TERMS, memory);
  const auto offset = [&](const void* address) {{ return static_cast<const u8*>(address) - memory; }};
  if (max(offset(ring.units({stages})), offset(ring.sums({teams}, 0))) != p.tables_offset) {{
    asm volatile("// wrong offset {number}");
  }}
  const i64 end = {experts} ? offset(ExpertPasses(p, ring).bin_of + {ids}) : offset(&ring.tables + 1);
  if (end != {shared_bytes} || p.tables_offset % 16) asm volatile("// wrong size {number}");
}}
"""


def complaints(folder, edit=("", "")):
    if toolchain.find_nvcc() is None:
        pytest.skip("needs nvcc 13")
    probes = []
    for vectors, x_type, (bands, teams, stages), routed in itertools.product((1, 9, 40, 64), ELEMENTS, SHAPES, (0, 1)):
        call = problem(4096, 4096, 5, 1000 // vectors, x_type, experts=routed)
        plan = Tma(vectors, bands, teams, 3, stages, 1, 1).plan(call, CHIPS["H100"])
        kind = {"element": ELEMENTS[x_type], "experts": call.experts, "ids": min(call.places, plan.fields["window"])}
        probes.append(PROBE.format(number=len(probes), shared_bytes=plan.shared_bytes, **kind, **plan.fields))
    write_sources(read_sources(edit), folder)
    (folder / "probe.cu").write_text("".join(['#include "products/ring/ring_experts.cuh"', *probes]))
    toolchain.run_nvcc(folder / "probe.cu", folder / "probe.ptx", "sm_90a", folder)
    return re.findall(r"// (wrong \w+) \d+", (folder / "probe.ptx").read_text())


def test_plans_agree_with_the_kernel(tmp_path):
    assert complaints(tmp_path) == []


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (("2 * half_rows + 4", "2 * half_rows + 8"), "wrong offset"),
        (("stage * RUNS * x_rows", "stage * x_rows"), "wrong offset"),
        (("MAX_STAGES = 16", "MAX_STAGES = 32"), "wrong size"),
    ],
    ids=["sums", "units", "barriers"],
)
def test_an_edit_of_the_layout_would_be_caught(tmp_path, edit, complaint):
    assert complaint in complaints(tmp_path, edit)
