// The ring of ring.cuh, with codes fetched by cp.async: for chips without a copy engine, and for
// rows that are aligned to 4 bytes but not to 16.

#include "products/ring/ring_kernel.cuh"

namespace {

// Codes past K are left as they were. Any code is finite, and its scale and its x are zero.
template <int WIDTH>
struct CodeFetcher {
  static constexpr int PIECES = TILE_ROW_BYTES / WIDTH;  // of a tile's row, one for each lane

  const Ring& ring;
  const u8* column;
  i64 step;
  u32 first_row, offset;
  int bytes_left;

  DEVICE explicit CodeFetcher(const Slab& slab) : ring(slab.ring) {
    const Strided& codes = slab.p.w[slab.side].codes;
    first_row = slab.lane / PIECES;
    offset = slab.lane % PIECES * WIDTH;
    column = codes.at(slab.task.weights) + slab.first_column / 2 + offset;
    step = codes.step;
    bytes_left = min(slab.p.columns - slab.first_column, ring.k_warps * TILE_COLUMNS) / 2 - offset;
  }

  DEVICE void fetch(u32 stage, u32 band_row, u32 rows) const {
#pragma unroll 2
    for (u32 row = first_row; row < rows; row += 32 / PIECES) {
      const u8* source = column + (band_row + row) * step;
      const u32 target = ring.codes(stage) + row / TILE_ROWS * ring.k_warps * TILE_BYTES +
                         row % TILE_ROWS * TILE_ROW_BYTES + (offset ^ row % 8 * 16);
#pragma unroll
      for (int tile = 0; tile < MAX_K_WARPS; tile++) {
        if (tile * TILE_ROW_BYTES >= bytes_left) continue;
        cp_async_streaming<WIDTH>(target + tile * TILE_BYTES, source + tile * TILE_ROW_BYTES, true);
      }
    }
  }
};

template <int GROUPS, class Element>
DEVICE void cp_async_ring(const Gemv& p) {
  run_ring<GROUPS, Element>(
      p, [&](const Task& task, const Ring& ring) { produce_by_cp_async<CodeFetcher>(p, task, ring, p.wide_codes); });
}

}  // namespace

#define CP_ASYNC_KERNEL(name, groups, Element, registers)                                  \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p) { \
    cp_async_ring<groups, Element>(p);                                                     \
  }

RING_KERNELS(CP_ASYNC_KERNEL, cp_async)
