// The ring of ring.cuh, with codes fetched by cp.async: for chips without a copy engine, and for
// rows that are aligned to 4 bytes but not to 16.

#include "ring.cuh"

namespace {

// Codes past K are left as they were. Any code is finite, and its scale and its x are zero.
template <int WIDTH>
DEVICE void fetch_codes(const Gemv& p, const Task& task, const Ring& ring, int stage, StageSource source) {
  constexpr int PIECES = TILE_ROW_BYTES / WIDTH, ROW_STEP = PRODUCER_THREADS / PIECES;
  const Strided& codes = p.w[source.side].codes;
  const int offset = threadIdx.x % PIECES * WIDTH;
  const int bytes_left = min((p.columns - source.first_column) / 2, ring.k_warps * TILE_ROW_BYTES) - offset;
#pragma unroll 1
  for (int row = threadIdx.x / PIECES; row < source.rows; row += ROW_STEP) {
    const u8* from = codes.at(task.weights, source.first_row + row) + source.first_column / 2 + offset;
    const u32 to = ring.codes(stage) + row * TILE_ROW_BYTES + (offset ^ row % 8 * 16);
#pragma unroll
    for (int tile = 0; tile < MAX_K_WARPS; tile++) {
      const int bytes = min(WIDTH, bytes_left - tile * TILE_ROW_BYTES);
      if (bytes > 0) {
        cp_async<WIDTH>(to + tile * ring.band_rows * TILE_ROW_BYTES, from + tile * TILE_ROW_BYTES, bytes,
                        createpolicy_evict_first());
      }
    }
  }
}

template <int GROUPS, int TERMS>
DEVICE void cp_async_ring(const Gemv& p) {
  const bool wide = rows_are_aligned(p.w[0].codes) && rows_are_aligned(p.w[1].codes);
  run_ring<GROUPS, TERMS>(p, [&](const Task& task, const Ring& ring, int stage, StageSource source) {
    if (wide) {
      fetch_codes<16>(p, task, ring, stage, source);
    } else {
      fetch_codes<4>(p, task, ring, stage, source);
    }
  });
}

}  // namespace

#define CP_ASYNC_KERNEL(name, groups, terms, registers)                                    \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p) { \
    cp_async_ring<groups, terms>(p);                                                       \
  }

RING_KERNELS(CP_ASYNC_KERNEL, cp_async)
