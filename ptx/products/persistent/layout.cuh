// What a thread block of persistent.cu works on, and its shared memory.
//
// Rows come in bands of 8, which go to the thread blocks round-robin. A band is cut into slices of 256 bytes a row. A
// team is the consumer warps that share a stage, which holds one slice for each of them. Teams take the stages in turn,
// across the ends of bands:
//
//                 team_warps slices
//              +----+----+----+----+----+----+----+----+----+----+----+----+
//     band 0   |      team 0       |      team 1       |      team 2       |
//              +-------------------+-------------------+-------------------+
//     band 1   |      team 3       |      team 0       |      team 1       |     in a gated call, up's band 0
//              +-------------------+-------------------+-------------------+
#pragma once

#include "products/epilogue.cuh"
#include "products/tile.cuh"
#include "wrappers/async_copy.cuh"

constexpr int BAND_ROWS = 8, SLICE_ROW_BYTES = 256, SLICE_BYTES = BAND_ROWS * SLICE_ROW_BYTES;
constexpr int LINE_BYTES = 128;  // This is the width of the swizzle.
constexpr int TILE_X_BYTES = 2 * TILE_COLUMNS;

template <class Format>
constexpr int SLICE_TILES = SLICE_ROW_BYTES / (TILE_BLOCKS * Format::BLOCK_BYTES);

// The matrix and the bands that this thread block computes. The thread blocks are first divided among the matrices,
// since each has room for only one x.
struct Assignment {
  BatchIndex place = {};
  u32 first_row, row_step;  // `row_step` goes from one of its bands to the next.
  int bands;                // In a gated call, gate's bands and up's both count.

  DEVICE explicit Assignment(const Gemv& p) {
    const u32 places = p.sizes.outer * p.sizes.inner, all_bands = (p.rows + BAND_ROWS - 1) / BAND_ROWS;
    u32 rank = blockIdx.x, ranks = gridDim.x, each = p.bands;
    if (places > 1) {
      const u32 own = rank % places;
      place = place_of(p, own);
      rank /= places, ranks = (ranks - own + places - 1) / places, each = all_bands / ranks;
    }
    first_row = rank * BAND_ROWS, row_step = ranks * BAND_ROWS;
    bands = each + (each * ranks + rank < all_bands) << p.gated;
  }

  // Returns the row of the matrix for one of this thread block's results.
  DEVICE u32 row(u32 index) const { return first_row + index / BAND_ROWS * row_step + index % BAND_ROWS; }
};

// Shared memory, in order; nvfp4/_plan/kernels/persistent.py adds up the same sizes.
//   codes     [stage][slice][line][row][128 bytes], each row's 16-byte pieces XORed with the row
//   scales    [stage][row][slice][32 bytes], with 16 more after each row to keep lanes in different banks
//   x         [tile][term][256] half
//   barriers  [stage][full, empty], and then has_x
//   units     [tile] float
//   sums      [band][part][row] float, with a part for each warp that has some of a band
template <class Format, int TERMS>
struct Layout {
  static constexpr int TILES = SLICE_TILES<Format>;

  u32 start, slices, row_stages, parts, stages, code_bytes, scale_pitch;

  DEVICE Layout(const Gemv& p, u32 start)
      : start(start),
        slices((u32(p.columns) / TILE_COLUMNS + TILES - 1) / TILES),
        row_stages(p.row_stages),
        parts(p.parts),
        stages(p.stages),
        code_bytes(p.team_warps * SLICE_BYTES),
        scale_pitch(Format::HAS_SCALES ? p.team_warps * TILES * TILE_BLOCKS + 16 : 0) {}

  DEVICE u32 stage_bytes() const { return code_bytes + BAND_ROWS * scale_pitch; }
  DEVICE u32 codes(u32 stage) const { return start + stage * code_bytes; }
  DEVICE u32 scales(u32 stage) const { return codes(stages) + stage * BAND_ROWS * scale_pitch; }
  DEVICE u32 x(u32 tile) const { return scales(stages) + tile * TERMS * TILE_X_BYTES; }
  DEVICE u32 full(u32 stage) const { return x(slices * TILES) + 16 * stage; }
  DEVICE u32 empty(u32 stage) const { return full(stage) + 8; }
  DEVICE u32 has_x() const { return full(stages); }
  DEVICE u32 unit(u32 tile) const { return has_x() + 8 + sizeof(float) * tile; }
  DEVICE u32 sum(u32 band, u32 part) const {
    return unit(slices * TILES) + (band * parts + part) * BAND_ROWS * sizeof(float);
  }
};
