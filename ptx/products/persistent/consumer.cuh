// The consumer warps, which multiply the stages of the ring. Lane 4g+t has row g of a slice, and in each of the slice's
// tiles the blocks that tile.cuh gives it.
#pragma once

#include "products/persistent/layout.cuh"

template <class Format, class Element>
struct Consumer {
  static constexpr int TERMS = VectorPiece<Element, 1>::TERMS, TILES = SLICE_TILES<Format>;

  const Gemv& p;
  const Layout<Format, TERMS>& layout;
  const Assignment& assigned;
  u32 warp, warps, lane;

  DEVICE RawOctet<Element> read_x(u32 octet) const {
    RawOctet<Element> raw;
    if constexpr (std::is_same_v<Element, Nvfp4>) {
      raw = {load<u32>(p.x.codes.at(assigned.place) + 4 * octet), p.x.scales.at(assigned.place)[octet / 2]};
    } else {
      load_aligned(raw, p.x.codes.at(assigned.place) + sizeof raw * octet);
    }
    return raw;
  }

  // Converts all of x into shared memory. K may end in the middle of the last slice, whose second tile then gets zeros.
  DEVICE void convert_x() const {
    constexpr int IN_FLIGHT = 4 / TERMS;  // The loads of this many tiles are in flight together.
    const u32 tiles = layout.slices * TILES;
#pragma unroll 1
    for (u32 first = warp; first < tiles; first += IN_FLIGHT * warps) {
      RawOctet<Element> raw[IN_FLIGHT][1] = {};
#pragma unroll
      for (u32 i = 0, tile = first; i < IN_FLIGHT; i++, tile += warps) {
        if (tile * TILE_COLUMNS < p.columns) raw[i][0] = read_x(32 * tile + lane);
      }
#pragma unroll
      for (u32 i = 0, tile = first; i < IN_FLIGHT; i++, tile += warps) {
        if (tile >= tiles) break;
        const auto piece = tile_x<Format>(raw[i]);
#pragma unroll
        for (int term = 0; term < TERMS; term++) {
          st_shared(layout.x(tile) + term * TILE_X_BYTES + 16 * lane, bit_cast<uint4>(piece.terms[term][0]));
        }
        if (lane == 0) st_shared(layout.unit(tile), piece.unit);
      }
    }
  }

  // Waits for a stage, loads this warp's slice of it, and releases it. `codes` and `scales` are the addresses of this
  // lane's first, and `barriers` that of the stage's pair.
  DEVICE void take_slice(Blocks<Format> (&w)[TILES], u32 codes, u32 scales, u32 barriers, u32 lap) const {
    uint4 pieces[4];
    mbarrier_wait(barriers, lap);
#pragma unroll
    for (int i = 0; i < 4; i++) pieces[i] = ld_shared<uint4>((codes ^ 16 * (i % 2)) + i / 2 * BAND_ROWS * LINE_BYTES);
    // An arrival at the barrier can overtake a load from the stage, and the next copy would then overwrite what that
    // load was to read. So the arrival's address depends on every load, by way of a zero that the compiler cannot see.
    u32 zero = opaque(0) & pieces[0].x & pieces[1].x & pieces[2].x & pieces[3].x;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      memcpy(w[tile].codes, pieces + 2 * tile, sizeof w[tile].codes);
      if (Format::HAS_SCALES) zero &= w[tile].scales = ld_shared<u32>(scales + tile * TILE_BLOCKS);
    }
    __syncwarp();
    if (lane == 0) mbarrier_arrive(barriers + 8 + zero);
  }

  DEVICE void multiply_bands() const {
    // ptxas would recompute these addresses for every slice, unless they come from a shuffle.
    const auto once = [&](u32 value) { return __shfl_sync(ALL_LANES, value, lane); };
    const u32 g = lane / 4, t = lane % 4, team = warp / p.team_warps, member = warp - team * p.team_warps;
    const u32 codes = once(layout.codes(0) + member * SLICE_BYTES + g * LINE_BYTES + 16 * (2 * t ^ g));
    const u32 scales = once(layout.scales(0) + g * layout.scale_pitch + member * TILES * TILE_BLOCKS + 4 * t);
    const u32 own_x = once(layout.x(0) + own_x_offset<Format>(g, t, 0));
    const u32 barriers = once(layout.full(0)), units = once(layout.unit(0));
    const u32 all_slices = layout.row_stages * p.team_warps;
    u32 sums = once(layout.sum(0, 0) + sizeof(float) * g);

    uint4 x[TERMS][2] = {};
    u32 slice = warp, stage = team, lap = 0;
#pragma unroll 1
    for (int band = 0; band < assigned.bands;
         band++, slice -= all_slices, sums += layout.sum(1, 0) - layout.sum(0, 0)) {
      if (slice >= all_slices) continue;
      const u32 part = slice;
      float sum = 0;
#pragma unroll 1
      do {
        Blocks<Format> w[TILES];
        take_slice(w, codes + stage * layout.code_bytes, scales + stage * BAND_ROWS * layout.scale_pitch,
                   barriers + 16 * stage, lap);
        if (slice < layout.slices) {
#pragma unroll
          for (int tile = 0; tile < TILES; tile++) {
            float products = 0;
#pragma unroll
            for (int first = 0; first < LANE_BLOCKS; first += 2) {
              const u32 address =
                  own_x + (slice * TILES + tile) * TERMS * TILE_X_BYTES + own_x_offset<Format>(0, 0, first);
#pragma unroll
              for (int i = 0; i < 2 * TERMS; i++) {
                if (t == g / 2) x[i / 2][i % 2] = ld_shared<uint4>(address + i / 2 * TILE_X_BYTES + 16 * (i % 2));
              }
              multiply_two_blocks(products, w[tile], first, x);
            }
            sum = fmaf(products, bit_cast<float>(ld_shared<u32>(units + sizeof(float) * (slice * TILES + tile))), sum);
          }
        }
        slice += warps, stage += p.teams;
        if (stage >= p.stages) stage -= p.stages, lap ^= 1;
      } while (slice < all_slices);
      sum += __shfl_xor_sync(ALL_LANES, sum, 1);
      sum += __shfl_xor_sync(ALL_LANES, sum, 2);
      if (t == 0) st_shared(sums + part * BAND_ROWS * sizeof(float), sum);
    }
  }

  DEVICE float total(u32 band, u32 row) const {
    float sum = 0;
#pragma unroll 4
    for (u32 part = 0; part < layout.parts; part++) {
      sum += bit_cast<float>(ld_shared<u32>(layout.sum(band, part) + sizeof(float) * row));
    }
    return sum * Blocks<Format>::UNIT;
  }

  // A thread finishes one row. The plan gives a thread block no more rows than threads.
  DEVICE void run() const {
    const auto has_row = [&](u32 index) {
      return index / BAND_ROWS << p.gated < assigned.bands && assigned.row(index) < p.rows;
    };
    if (p.has_epilogue_arrays && has_row(threadIdx.x)) prefetch_epilogue(p, assigned.place, assigned.row(threadIdx.x));
    griddepcontrol_wait();
    convert_x();
    bar_sync(1, 32 * warps);
    if (threadIdx.x == 0) mbarrier_arrive(layout.has_x());
    multiply_bands();

    const u32 index = fresh_thread_x(), row = assigned.row(index), band = index / BAND_ROWS << p.gated;
    const RowTerms<1> terms(p, assigned.place, assigned.place, has_row(index) ? row : 0);
    // fresh_thread_y() is zero. Adding it keeps the count of threads out of a register until now.
    bar_sync(1, 32 * warps + fresh_thread_y());
    if (!has_row(index)) return;
    const float sum = total(band, index % BAND_ROWS);
    float y[1] = {p.gated ? terms.gated(p, 0, sum, total(band + 1, index % BAND_ROWS)) : terms.plain(p, 0, sum)};
    write_results(p, assigned.place, row, y);
  }
};
