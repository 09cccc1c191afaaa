// The ring of ring.cuh, with codes fetched by the copy engine.
//
// A tensor map's axes are (bytes of a row, rows, inner, outer), and its box is one tile. The engine
// swizzles the box, and fills with zeros past the last row and column.

#include "products/ring/ring_kernel.cuh"

namespace {

// Lane i fetches the tile of consumer warp i.
struct TileFetcher {
  const Ring& ring;
  const CUtensorMap* map;
  int4 corner;  // its row counts from the top of the band
  u32 offset;
  bool has_tile;

  DEVICE TileFetcher(const Slab& slab, const CUtensorMap* map) : ring(slab.ring), map(map) {
    const Strided& codes = slab.p.w[slab.side].codes;
    const Batch batch = slab.task.weights;
    const u32 column = slab.first_column + (slab.lane & (ring.k_warps - 1)) * TILE_COLUMNS;
    const u32 row = (slab.lane >> slab.p.k_warps_log2) * TILE_ROWS;
    // A broadcast axis has length 1 in the map.
    corner = make_int4(column / 2, row, codes.inner ? batch.inner : 0, codes.outer ? batch.outer : 0);
    offset = slab.lane * TILE_BYTES;
    has_tile = column < slab.p.columns;
  }

  DEVICE void fetch(u32 stage, u32 band_row, u32 rows) const {
    if (!has_tile || corner.y >= rows) return;
    // This lane has seen the consumers free the stage, and the fence carries that order over to the copy engine.
    // In the consumers it would be as right, but cost up to 2%.
    fence_proxy_async();
    mbarrier_expect_tx(ring.full(stage), TILE_BYTES);
    cp_async_bulk_tensor_4d(ring.codes(stage) + offset, map,
                            make_int4(corner.x, band_row + corner.y, corner.z, corner.w), ring.full(stage),
                            createpolicy_evict_first());
  }
};

template <int GROUPS, class Element>
DEVICE void tma(const Gemv& p, const CUtensorMap* first, const CUtensorMap* second) {
  if (threadIdx.x == 0) prefetch_tensormap(first);
  run_ring<GROUPS, Element>(p, [&](const Task& task, const Ring& ring) {
    produce(p, task, ring, [&](const Slab& slab) { return TileFetcher(slab, slab.side ? second : first); });
  });
}

}  // namespace

#define TMA_KERNEL(name, groups, Element, registers)                                                   \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p,               \
                                                         const __grid_constant__ CUtensorMap first,    \
                                                         const __grid_constant__ CUtensorMap second) { \
    tma<groups, Element>(p, &first, &second);                                                          \
  }

RING_KERNELS(TMA_KERNEL, tma)
