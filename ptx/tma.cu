// The ring of ring.cuh, with codes fetched by the copy engine.
//
// A tensor map's axes are (bytes of a row, rows, inner, outer), and its box is one column of
// tiles. The engine swizzles the box, and fills with zeros past the last row and column.

#include "ring.cuh"

namespace {

template <int GROUPS, int TERMS>
DEVICE void tma(const Gemv& p, const CUtensorMap* first, const CUtensorMap* second) {
  run_ring<GROUPS, TERMS>(p, [&](const Task& task, const Ring& ring, int stage, StageSource source) {
    if (threadIdx.x != 0) return;
    const Strided& codes = p.w[source.side].codes;
    const int boxes = min(ring.k_warps, ceil_div(p.columns - source.first_column, TILE_COLUMNS));
    const int box_bytes = ring.band_rows * TILE_ROW_BYTES;
    // A broadcast axis has length 1 in the map.
    int4 corner = make_int4(source.first_column / 2, source.first_row, codes.inner ? task.weights.inner : 0,
                            codes.outer ? task.weights.outer : 0);
    mbarrier_expect_tx(ring.full(stage), boxes * box_bytes);
#pragma unroll 1
    for (int box = 0; box < boxes; box++, corner.x += TILE_ROW_BYTES) {
      cp_async_bulk_tensor_4d(ring.codes(stage) + box * box_bytes, source.side ? second : first, corner,
                              ring.full(stage), createpolicy_evict_first());
    }
  });
}

}  // namespace

#define TMA_KERNEL(name, groups, terms, registers)                                        \
  extern "C" __global__ __maxnreg__(registers) void name(                                 \
      const __grid_constant__ Gemv p, const __grid_constant__ CUtensorMap first,          \
      const __grid_constant__ CUtensorMap second) {                                       \
    tma<groups, terms>(p, &first, &second);                                               \
  }

RING_KERNELS(TMA_KERNEL, tma)
