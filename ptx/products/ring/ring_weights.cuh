// The warp that fills the ring with codes and scales.
#pragma once

#include "products/ring/ring.cuh"

// Where half of a stage's rows come from.
struct Half {
  int side;  // This is an index into p.w.
  u32 first_row;
  int rows;  // This is zero or negative if the half lies past the end of the matrix.

  DEVICE Half(const Gemv& p, const Pass& pass, const Ring& ring, int half)
      : side(p.gated ? half : 0),
        first_row(pass.first_row + (p.gated ? 0 : half * ring.half_rows)),
        rows(min(int(ring.half_rows), p.rows - int(first_row))) {}
};

// Scales come by cp.async in both kernels. A tensor map could take neither rows that are aligned to only 4 bytes, nor
// the blocked layout. Zeros fill in past K, so padding never reaches a result.
struct ScaleFetcher {
  const Gemv& p;
  const Ring& ring;
  Half half;  // Each half has 16 lanes, which take whole rows.
  Matrix w;
  const u8* scales;

  DEVICE ScaleFetcher(const Gemv& p, const Pass& pass, const Ring& ring)
      : p(p), ring(ring), half(p, pass, ring, ring.lane() / 16), w(p.w[half.side]), scales(w.scales.at(pass.weights)) {}

  // Calls copy(target, column, row) for this lane's rows.
  template <class Copy>
  DEVICE void for_own_rows(u32 tile, u32 stage, Copy copy) const {
    const u32 target = shared_address(ring.scales(stage)) + ring.lane() / 16 * ring.half_rows * TILE_ROW_SCALES;
    const u8* column = scales + w.scale_column(tile * TILE_ROW_SCALES);
#pragma unroll 1
    for (int row = ring.lane() % 16; row < half.rows; row += 16) {
      copy(target + row * TILE_ROW_SCALES, column, half.first_row + row);
    }
  }

  DEVICE void fetch(u32 tile, u32 stage) const {
    const int bytes = p.columns / BLOCK_COLUMNS - tile * TILE_ROW_SCALES;
    const u32 word_step = w.scale_column(4);
    if (p.wide_scales && bytes >= TILE_ROW_SCALES) {
      for_own_rows(tile, stage, [&](u32 target, const u8* column, u32 row) {
        cp_async_streaming<16>(target, column + row * w.scales.step);
      });
    } else if (bytes >= TILE_ROW_SCALES) {
      for_own_rows(tile, stage, [&](u32 target, const u8* column, u32 row) {
        const u8* source = column + w.scale_row(row);
#pragma unroll
        for (int word = 0; word < 4; word++) cp_async<4>(target + 4 * word, source + word * word_step);
      });
    } else {
      for_own_rows(tile, stage, [&](u32 target, const u8* column, u32 row) {
        const bool may_end_the_buffer = row + 1 == p.rows || w.scales.step <= 0;
#pragma unroll 1
        for (int word = 0; word < 4; word++) {
          const int own = max(0, min(4, bytes - 4 * word));
          const u8* source = column + w.scale_row(row) + (own ? word * word_step : 0);
          may_end_the_buffer ? copy_partial_word(target + 4 * word, source, own)
                             : cp_async<4>(target + 4 * word, source, own);
        }
      });
    }
  }
};

// The next launch may start once only this many stages are left to request.
constexpr int TRIGGER_LEAD = 4;

// Fills the stages of one pass. `codes` has a fetch(tile, stage), like ScaleFetcher's.
template <class Format, class CodeFetcher>
DEVICE void produce_weights(const Gemv& p, const Pass& pass, const Ring& ring, const CodeFetcher& codes) {
  const ScaleFetcher scales(p, pass, ring);
  ring.for_each_turn(pass, 0, 1, [&](u32 tile, u32 stage, u32 lap) {
    mbarrier_wait(ring.empty(stage), lap ^ 1);
    // Loads of x queue behind those of weights, so only enough stages are in flight to keep memory busy.
    const bool wraps = stage < p.in_flight;
    mbarrier_wait(ring.has_weights(stage - p.in_flight + (wraps ? ring.stages : 0)), lap ^ wraps);
    // By now the kernel before has ended, since a stage has been freed. If the next launch started any sooner, it would
    // have filled its ring long before memory falls idle.
    if (tile >= pass.first_tile + ring.stages && tile + TRIGGER_LEAD >= pass.first_tile + pass.tiles) {
      griddepcontrol_launch_dependents();
    }
    codes.fetch(tile, stage);
    if (Format::HAS_SCALES) scales.fetch(tile, stage);
    cp_async_mbarrier_arrive(ring.has_weights(stage));
    mbarrier_arrive(ring.has_weights(stage));
  });
}
