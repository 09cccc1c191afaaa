// The warps that feed the GEMM's consumers. Each goes through the thread block's tiles by itself.
#pragma once

#include "products/chunk.cuh"
#include "products/gemm/gemm.cuh"
#include "wrappers/warpgroup.cuh"

struct Tile : GemmPass {
  u32 first_row;

  DEVICE BatchIndex weights() const { return {u32(matrix), 0}; }
  DEVICE u32 k_stages(const Gemm& g) const { return matrix < 0 ? 0 : g.k_stages; }

  // Returns which row of the matrix a row of a half is. Those past the last are read as if they were the last.
  DEVICE u32 row_of(const Gemv& p, u32 half, u32 row) const {
    return min(first_row + (p.gated ? row : 2 * row + half), p.rows - 1);
  }
};

DEVICE GemmPass pass_without_ids(const Gemv& p, const Gemm& g, u32 number, u32 passes_each) {
  const u32 outer = number / passes_each, first = number % passes_each * p.vectors;
  return {int(outer), outer * g.outer_seats + first, min(p.vectors, p.sizes.inner - first)};
}

// Calls visit(tile) for each tile of this thread block.
//
// Passes are taken in bands, and a band's passes all take some rows before any takes the next. So the tiles that run
// at once have few rows and few vectors between them, and find most of both in L2.
template <class Visit>
DEVICE void for_each_tile(const Gemv& p, const Gemm& g, Visit visit) {
  constexpr u32 BAND = 16;
  const u32 passes_each = (p.sizes.inner + p.vectors - 1) / p.vectors;
  const u32 passes = p.expert_count ? *g.pass_count : p.sizes.outer * passes_each;
#pragma unroll 1
  for (u32 number = blockIdx.x; number < passes * g.row_tiles; number += gridDim.x) {
    const u32 first = number / (BAND * g.row_tiles) * BAND, in_band = number - first * g.row_tiles;
    const u32 width = min(BAND, passes - first), pass = first + in_band % width;
    visit(Tile{p.expert_count ? g.passes[pass] : pass_without_ids(p, g, pass, passes_each),
               in_band / width * (p.gated ? HALF_ROWS : GEMM_ROWS)});
  }
}

// Fetches one half of a tile's weights by cp.async. Past K it writes zeros, since a scale or an FP8 code could be NaN.
template <class Format>
struct WeightCopier {
  using Layout = Stages<Format>;
  static constexpr int ARRIVALS = 32 + 1;

  const Gemv& p;
  const Tile& tile;
  const u32 half, lane = threadIdx.x % 32;
  const Matrix& w = p.w[p.gated ? half : 0];
  const u8 *first_codes = w.codes.at(tile.weights()), *first_scales = w.scales.at(tile.weights());

  // This is for any stage that lies within K, with codes that are aligned to 16 bytes.
  DEVICE void fetch_whole_codes(u32 stage, u32 k) const {
    constexpr int PIECES = Layout::ROW_BYTES / 16;
    const u32 piece = lane % PIECES;
    const u8* column = first_codes + k * Layout::ROW_BYTES + 16 * piece;
#pragma unroll 4
    for (int step = 0; step < HALF_ROWS; step += 32 / PIECES) {
      const u32 row = step + lane / PIECES;
      cp_async_prefetching(stage + Layout::codes(half * HALF_ROWS + row, piece),
                           column + tile.row_of(p, half, row) * w.codes.step);
    }
  }

  DEVICE void fetch_any_codes(u32 stage, u32 k) const {
    constexpr int WORDS = Layout::ROW_BYTES / 4;
    const u32 word = lane % WORDS, column = k * Layout::ROW_BYTES + 4 * word;
    const bool is_wanted = column < u32(p.columns) / BLOCK_COLUMNS * Format::BLOCK_BYTES;
#pragma unroll 1
    for (u32 row = lane / WORDS; row < HALF_ROWS; row += 32 / WORDS) {
      cp_async<4>(stage + Layout::codes(half * HALF_ROWS + row, word / 4) + word % 4 * 4,
                  first_codes + tile.row_of(p, half, row) * w.codes.step + (is_wanted ? column : 0), is_wanted ? 4 : 0);
    }
  }

  DEVICE void fetch_scales(u32 stage, u32 k) const {
    const u32 block = k / 2 * Layout::ROW_SCALES + lane % 4 * 4;
    const u32 target = stage + Layout::SCALES + half * HALF_ROWS * Layout::ROW_SCALES + lane % 4 * 4;
    const int bytes = max(0, min(4, p.columns / BLOCK_COLUMNS - int(block)));
    const u8* column = first_scales + (bytes ? w.scale_column(block) : 0);
#pragma unroll 2
    for (u32 row = lane / 4; row < HALF_ROWS; row += 8) {
      copy_partial_word(target + row * Layout::ROW_SCALES, column + w.scale_row(tile.row_of(p, half, row)), bytes);
    }
  }

  DEVICE void fetch(u32 stage, u32 k, u32 barrier) const {
    (k + 1) * GEMM_COLUMNS <= p.columns&& p.wide_codes ? fetch_whole_codes(stage, k) : fetch_any_codes(stage, k);
    if (Format::HAS_SCALES && k % 2 == 0) fetch_scales(stage, k);
    cp_async_mbarrier_arrive(barrier);
    arrive_as_a_warp(barrier);  // This one is for the stores in copy_partial_word.
  }
};

#if __CUDA_ARCH__ >= 900
constexpr int X_ARRIVALS = 1;

DEVICE void copy_x(u32 target, const u8* source, u32 bytes, u32 barrier) {
  if (!elect_one()) return;
  fence_proxy_async();
  mbarrier_arrive_expect_tx(barrier, bytes);
  cp_async_bulk(target, source, bytes, barrier);
}

// Fetches one half of a tile's weights by TMA. Each half has tensor maps of its own, whose axes are (bytes of a row,
// rows, inner, outer). The engine fills with zeros past the last row and column.
template <class Format>
struct BoxFetcher {
  using Layout = Stages<Format>;

  const Gemv& p;
  const Tile& tile;
  const u32 half;
  const TensorMaps<4>& maps;

  DEVICE void fetch(u32 stage, u32 k, u32 barrier) const {
    if (!elect_one()) return;
    const bool has_scales = Format::HAS_SCALES && k % 2 == 0;
    const Matrix& w = p.w[p.gated ? half : 0];
    const auto copy = [&](int part, const Strided& strides, u32 offset, int row_bytes, int box) {
      // A broadcast axis has length 1 in the map.
      const int4 corner = {box * row_bytes, int(tile.first_row) >> !p.gated, 0, strides.outer ? tile.matrix : 0};
      cp_async_bulk_tensor_4d(stage + offset + half * HALF_ROWS * row_bytes, &maps.of[2 * part + half], corner, barrier,
                              createpolicy_evict_normal());
    };
    fence_proxy_async();
    mbarrier_arrive_expect_tx(barrier, HALF_ROWS * (Layout::ROW_BYTES + (has_scales ? Layout::ROW_SCALES : 0)));
    copy(0, w.codes, 0, Layout::ROW_BYTES, k);
    if (has_scales) copy(1, w.scales, Layout::SCALES, Layout::ROW_SCALES, k / 2);
  }
};
#else
constexpr int X_ARRIVALS = 32;

DEVICE void copy_x(u32 target, const u8* source, u32 bytes, u32 barrier) {
#pragma unroll 4
  for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) cp_async<16>(target + at, source + at);
  cp_async_mbarrier_arrive(barrier);
}
#endif

// A stage is full after the arrivals for x, and those for each half of the weights.
template <class Format>
DEVICE int stage_arrivals(const Gemm& g) {
  return X_ARRIVALS + 2 * (g.has_maps ? 1 : WeightCopier<Format>::ARRIVALS);
}

// The places of a last group that the pass does not fill may hold anything, since they reach only sums that are
// dropped.
template <class Format>
DEVICE void fetch_x(const Gemm& g, const Tile& tile, const Stages<Format>& stages, Cursor& cursor) {
  const u8* source = g.x + u64{tile.first_seat / 8} * X_GROUP_BYTES;
#pragma unroll 1
  for (u32 k = 0; k < tile.k_stages(g); k++, cursor.advance(), source += u64(g.groups) * X_GROUP_BYTES) {
    cursor.wait_until_empty();
    copy_x(stages.at(cursor) + Stages<Format>::X, source, (tile.vectors + 7) / 8 * X_GROUP_BYTES, cursor.full());
  }
}

template <class Format>
DEVICE void fill_table(const Gemv& p, const Gemm& g, const Tile& tile, TileTable& table) {
  constexpr float unit = Chunk<Format, half2>::UNIT;
  const u32 lane = threadIdx.x % 32, tile_rows = min(p.gated ? HALF_ROWS : GEMM_ROWS, p.rows - tile.first_row);
  if (lane == 0) table.vectors = tile.vectors, table.k_stages = tile.k_stages(g), table.first_row = tile.first_row;
#pragma unroll
  for (u32 row = lane; row - lane < HALF_ROWS; row += 32) {
    float scales[2] = {product_without_weights(tile.matrix), product_without_weights(tile.matrix)}, biases[2] = {};
#pragma unroll
    for (int half = 0; half < 2 && tile.matrix >= 0; half++) {
      scales[half] = p.w_scale[p.gated ? half : 0].at(tile.weights(), tile.row_of(p, half, row));
      if (p.bias.data) biases[half] = load_float(p.bias.at(tile.weights(), tile.row_of(p, half, row)), p.bias_type);
    }
    table.row_terms[row] = {scales[0] * unit, scales[1] * unit, biases[0], biases[1]};
  }
#pragma unroll
  for (u32 vector = lane; vector - lane < GEMM_MOST_VECTORS; vector += 32) {
    const Seat seat = g.seats[tile.first_seat + min(vector, tile.vectors - 1)];
    table.out[vector] = vector < tile.vectors ? p.out.at(seat.place, tile.first_row) : nullptr;
    table.residual[vector] = p.residual.at(seat.place, tile.first_row), table.units[vector] = seat.unit;
  }
  // The tensor cores idle while results are written, so the residual should not have to come from DRAM then.
#pragma unroll 1
  for (u32 vector = lane; p.residual.data && vector < tile.vectors; vector += 32) {
    for (u32 row = 0; row < tile_rows; row += 32) prefetch_l2(table.residual[vector] + row * p.residual.step);
  }
}

template <class Format>
DEVICE void produce(const Gemv& p, const Gemm& g, const TensorMaps<4>& maps, const Stages<Format>& stages, u32 role) {
  Cursor cursor = {shared_address(stages.tables.of_stages), u32(p.stages)};
  if (role < 2) {
    for_each_tile(p, g, [&](const Tile& tile) {
      const auto fetch_with = [&](const auto& fetcher) {
#pragma unroll 1
        for (u32 stage = 0; stage < tile.k_stages(g); stage++, cursor.advance()) {
          cursor.wait_until_empty();
          fetcher.fetch(stages.at(cursor), k_of(g, stage), cursor.full());
        }
      };
#if __CUDA_ARCH__ >= 900
      if (g.has_maps) return fetch_with(BoxFetcher<Format>{p, tile, role, maps});
#endif
      fetch_with(WeightCopier<Format>{p, tile, role});
    });
  } else if (role == 2) {
    for_each_tile(p, g, [&](const Tile& tile) { fetch_x(g, tile, stages, cursor); });
  } else {
    cursor = {shared_address(stages.tables.of_tiles), 2};
    const auto publish = [&](auto fill) {
      cursor.wait_until_empty();
      fill(stages.tables.tiles[cursor.slot]);
      arrive_as_a_warp(cursor.full());
      cursor.advance();
    };
    for_each_tile(p, g,
                  [&](const Tile& tile) { publish([&](TileTable& table) { fill_table<Format>(p, g, tile, table); }); });
    publish([](TileTable& table) { table.vectors = 0; });
  }
  cp_async_wait_all();
}
