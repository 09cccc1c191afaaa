// The ring of ring.cuh, with codes fetched by cp.async: for chips without a copy engine, and for
// rows that are aligned to 4 bytes but not to 16.

#include "products/ring/ring_kernel.cuh"

namespace {

// Codes past K are left as they were. Any code is finite, and its scale and its x are zero.
struct CodeFetcher {
  const Gemv& p;
  const Pass& pass;
  const Ring& ring;

  template <int WIDTH>
  DEVICE void fetch_half(u32 tile, u32 stage, int which) const {
    constexpr int PIECES = TILE_ROW_BYTES / WIDTH;  // of a row, one for each lane
    const Half half(p, pass, ring, which);
    const Strided& codes = p.w[half.side].codes;
    const u32 first_row = ring.lane() / PIECES, offset = ring.thread % PIECES * WIDTH;
    if (tile * TILE_ROW_BYTES + offset >= p.columns / 2) return;
    const u8* source = codes.at(pass.weights, half.first_row + first_row) + tile * TILE_ROW_BYTES + offset;
    const u32 target = shared_address(ring.codes(stage)) + which * ring.half_rows * TILE_ROW_BYTES;
    const i64 step = 32 / PIECES * codes.step;
#pragma unroll 4
    for (int row = first_row; row < half.rows; row += 32 / PIECES, source += step) {
      cp_async_streaming<WIDTH>(target + row * TILE_ROW_BYTES + (offset ^ (row & 7) * 16), source);
    }
  }

  DEVICE void fetch(u32 tile, u32 stage) const {
    const bool wide = p.wide_codes && (p.columns % 32 == 0 || (tile + 1) * TILE_COLUMNS <= p.columns);
#pragma unroll 1
    for (int half = 0; half < 2; half++) wide ? fetch_half<16>(tile, stage, half) : fetch_half<4>(tile, stage, half);
  }
};

}  // namespace

#define CP_ASYNC_KERNEL(name, width, Element, registers)                                                         \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p) {                       \
    run_ring<width, Element>(p, [&](const Pass& pass, const Ring& ring) { return CodeFetcher{p, pass, ring}; }); \
  }

RING_KERNELS(CP_ASYNC_KERNEL, cp_async)
