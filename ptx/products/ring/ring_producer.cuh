// Fills the ring: one warp fetches codes and another scales.
//
// A fetcher is made for each slab of each matrix, so that its addresses are worked out once.
// `fetch(stage, row, rows)` then brings one band, whose first row is `row`.
#pragma once

#include "products/ring/ring.cuh"

struct Slab {
  const Gemv& p;
  const Task& task;
  const Ring& ring;
  int side;
  u32 first_column, lane;
};

// Scales come by cp.async in both kernels. A tensor map could not take rows that are aligned to
// only 4 bytes, nor 16 rows of the blocked layout. Zeros fill in past K, so padding is never read.
template <int WIDTH>
struct ScaleFetcher {
  const Ring& ring;
  Matrix w;
  const u8* column;
  u32 first_row, row_step, offset;
  int bytes;

  DEVICE explicit ScaleFetcher(const Slab& slab) : ring(slab.ring), w(slab.p.w[slab.side]) {
    const u32 pieces_log2 = slab.p.k_warps_log2 + (WIDTH == 4 ? 2 : 0);
    first_row = slab.lane >> pieces_log2;
    row_step = 32 >> pieces_log2;
    offset = (slab.lane - (first_row << pieces_log2)) * WIDTH;
    const u32 block = slab.first_column / BLOCK_COLUMNS + offset;
    bytes = max(0, min(WIDTH, (slab.p.columns >> 4) - int(block)));
    column = w.scales.at(slab.task.weights) + (bytes ? w.scale_column(block) : 0);
  }

  DEVICE void fetch(u32 stage, u32 band_row, u32 rows) const {
    const u32 target = shared_address(ring.scales(stage)) + offset;
#pragma unroll 4
    for (u32 row = first_row; row < rows; row += row_step) {
      if constexpr (WIDTH == 16) {
        cp_async_streaming<16>(target + row * ring.scale_pitch, column + (band_row + row) * w.scales.step, bytes);
      } else {
        copy_partial_word(target + row * ring.scale_pitch, column + w.scale_row(band_row + row), bytes);
      }
    }
  }
};

template <class MakeFetcher>
DEVICE void produce(const Gemv& p, const Task& task, const Ring& ring, MakeFetcher make_fetcher) {
  RingPosition at;
  for (u32 column = 0; column < p.columns; column += ring.k_warps * TILE_COLUMNS) {
#pragma unroll 1
    for (int side = 0; side <= p.gated; side++) {
      const auto fetcher = make_fetcher(Slab{p, task, ring, side, column, threadIdx.x % 32});
#pragma unroll 1
      for (u32 row = 0; row < task.rows; row += ring.band_rows, at.advance(ring)) {
        mbarrier_wait(ring.empty(at.stage), at.lap ^ 1);
        fetcher.fetch(at.stage, task.first_row + row, min(ring.band_rows, task.rows - row));
        cp_async_mbarrier_arrive(ring.full(at.stage));
        mbarrier_arrive(ring.full(at.stage));
      }
    }
  }
}

// Runs `produce` with the widest copies that `wide` allows.
template <template <int> class Fetcher>
DEVICE void produce_by_cp_async(const Gemv& p, const Task& task, const Ring& ring, bool wide) {
  if (wide) {
    produce(p, task, ring, [](const Slab& slab) { return Fetcher<16>(slab); });
  } else {
    produce(p, task, ring, [](const Slab& slab) { return Fetcher<4>(slab); });
  }
}
