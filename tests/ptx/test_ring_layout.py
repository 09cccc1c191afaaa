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
CONFIGS = Tma(1, 1, 1, 2), Tma(8, 1, 3, 4), Tma(2, 4, 2, 3), Tma(4, 2, 7, 6)
PROBE = """
extern "C" __global__ void probe_{number}(u8* memory) {{
  Gemv p = {{}};
  p.gated = {gated}, p.k_warps_log2 = {k_warps_log2}, p.m_warps_log2 = {m_warps_log2}, p.stages = {stages};
  p.vectors = {vectors}, p.x_pitch = {x_pitch};
  Task task(p, p.vectors);
  task.rows = {cta_rows};
  const Ring ring(p, task, memory);
  const Consumer<{groups}, {element}> consumer(p, task, ring, 0);
  const float4* end = ring.partial() + consumer.partial_tiles() * consumer.tile_slots;
  if (reinterpret_cast<const u8*>(end) - memory != {shared_bytes}) asm volatile("// wrong size {number}");
  if (p.x_pitch < consumer.X_BYTES || p.x_pitch % 16) asm volatile("// wrong pitch {number}");
}}
"""


def complaints(folder, edit=("", "")):
    if toolchain.find_nvcc() is None:
        pytest.skip("needs nvcc 13")
    probes = []
    for vectors, x_type, config in zip([1, 2, 5, 8, 9, 16] * 4, sorted([*ELEMENTS] * 6), itertools.cycle(CONFIGS)):
        for gated in 0, 1:
            plan = config.plan(problem(4096, 4096, 1, vectors, x_type, gated), CHIPS["H100"])
            kind = {"groups": int(plan.symbol.split("_")[1]) // 8, "element": ELEMENTS[x_type], "gated": gated}
            probes.append(PROBE.format(number=len(probes), shared_bytes=plan.shared_bytes, **kind, **plan.fields))
    write_sources(read_sources(edit), folder)
    (folder / "probe.cu").write_text("".join(['#include "products/ring/ring_consumer.cuh"', *probes]))
    toolchain.run_nvcc(folder / "probe.cu", folder / "probe.ptx", "sm_90a", folder)
    return re.findall(r"// (wrong \w+) \d+", (folder / "probe.ptx").read_text())


def test_plans_agree_with_the_kernel(tmp_path):
    assert complaints(tmp_path) == []


@pytest.mark.parametrize(
    "edit",
    [("(k_warps | 1) * TILE_ROW_SCALES", "(k_warps + 1) * TILE_ROW_SCALES"), ("+ 16 * stages +", "+ 32 * stages +")],
    ids=["scales", "barriers"],
)
def test_an_edit_of_the_layout_would_be_caught(tmp_path, edit):
    assert "wrong size" in complaints(tmp_path, edit)
