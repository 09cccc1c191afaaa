// The ring of ring.cuh, with codes fetched by cp.async: for chips without TMA, and for
// rows that are aligned to 4 bytes but not to 16.

#include "products/ring/ring_kernel.cuh"

namespace {

// FP4 codes past K are left as they were: any is finite, and its scale and its x are zero. An FP8 code could be NaN, so
// those are filled with zeros.
template <class Format>
struct CodeFetcher {
  const Gemv& p;
  const Pass& pass;
  const Ring& ring;

  template <int WIDTH>
  DEVICE void fetch_half(u32 tile, u32 stage, int which) const {
    constexpr int ROW_BYTES = BOXES<Format> * BOX_ROW_BYTES;
    constexpr int PIECES = BOX_ROW_BYTES / WIDTH;  // A row of a box has this many pieces, one for each lane.
    const Half half(p, pass, ring, which % 2);
    const Strided& codes = p.w[half.side].codes;
    const u32 first_row = ring.lane() / PIECES, offset = ring.thread % PIECES * WIDTH;
    const u32 column = tile * ROW_BYTES + which / 2 * BOX_ROW_BYTES + offset;
    const bool wanted = column < u32(p.columns) / BLOCK_COLUMNS * Format::BLOCK_BYTES;
    if (Format::HAS_SCALES && !wanted) return;
    const u8* source = codes.at(pass.weights, half.first_row + first_row) + (wanted ? column : 0);
    const u32 target = shared_address(ring.codes(stage)) + which * ring.half_rows * BOX_ROW_BYTES;
    const i64 step = 32 / PIECES * codes.step;
#pragma unroll 4
    for (int row = first_row; row < half.rows; row += 32 / PIECES, source += step) {
      const u32 place = target + row * BOX_ROW_BYTES + (offset ^ (row & 7) * 16);
      wanted ? cp_async_streaming<WIDTH>(place, source) : cp_async<WIDTH>(place, source, 0);
    }
  }

  DEVICE void fetch(u32 tile, u32 stage) const {
    const bool ends_whole = !Format::HAS_SCALES || p.columns % 32 == 0 || (tile + 1) * TILE_COLUMNS <= p.columns;
#pragma unroll 1
    for (int which = 0; which < 2 * BOXES<Format>; which++) {
      (p.wide_codes && ends_whole) ? fetch_half<16>(tile, stage, which) : fetch_half<4>(tile, stage, which);
    }
  }
};

}  // namespace

#define CP_ASYNC_KERNEL(name, width, Format, Element, registers)                                    \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p) {          \
    run_ring<width, Format, Element>(                                                               \
        p, [&](const Pass& pass, const Ring& ring) { return CodeFetcher<Format>{p, pass, ring}; }); \
  }

RING_KERNELS(CP_ASYNC_KERNEL, cp_async)
