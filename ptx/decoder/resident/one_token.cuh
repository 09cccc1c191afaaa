// Computes a product's sums for one token, whose x is kept in shared memory. Four groups of four warps take the ring's
// boxes in turn, and each warp of a group takes one tile of the box.
#pragma once

#include "decoder/resident/float16_bands.cuh"
#include "decoder/resident/worker.cuh"
#include "products/tile.cuh"

class OneToken {
  // x is scaled in pieces, each with as many columns as an NVFP4 tile.
  static constexpr int PIECE_BYTES = 2 * TILE_COLUMNS;

  Worker& worker;
  const ProductParams& layer;
  const AssignedBands& assigned;
  const u32 warp = warp_number(), lane = fresh_thread_x() % 32;
  const bool is_float16 = layer.x_is_float16;
  Cursor cursor = Cursor(cursors_of_warps[warp]);
  const int box_pieces = BOX_TILES >> int(layer.coding), pieces = assigned.length * box_pieces;
  const int parts = BOX_TILES * min(assigned.length, GROUPS);  // This many warps have a partial sum of each band.

  // Scratch memory has x, the sums [band][side][part][row], the unit of each piece of x, and any scales of rows.
  u8* const x = worker.scratch();
  float* const sums = reinterpret_cast<float*>(x + pieces * PIECE_BYTES);
  float* const units = sums + assigned.bands * layer.sides * parts * BOX_ROWS;

  // A lane's eight columns of a piece of x, converted to the form that the weights need.
  struct Converted {
    uint4 octet;
    float unit;
  };

  DEVICE static Converted of_bfloat16(uint4 raw, bool is_packed) {
    const RawOctet<nv_bfloat16> octet[1] = {bit_cast<RawOctet<nv_bfloat16>>(raw)};
    const auto scaled = normalize<WHOLE_WARP>(octet);
    return {is_packed ? bit_cast<uint4>(scaled.terms[0][0]) : raw, is_packed ? scaled.unit : 1};
  }

  DEVICE static Converted of_float16(uint4 raw, BandWord band, bool is_packed) {
    const CommonUnit<WHOLE_WARP> common({band});
    RawOctet<half> octet[1] = {bit_cast<RawOctet<half>>(raw)};
#pragma unroll
    for (u32& word : octet[0].words) scale_pair(word, common.factor(band));
    return {is_packed ? bit_cast<uint4>(reorder(octet).terms[0][0]) : bit_cast<uint4>(octet[0]),
            is_packed ? common.unit * DECODED_UNIT : common.unit};
  }

  // Polls for x, and stores it in shared memory. If x is float16 or the weights are packed, each piece is scaled to fit
  // float16, and its unit is the factor that undoes that. A piece past the end of the row has a unit of 0.
  DEVICE void receive_x() {
    constexpr int IN_FLIGHT = 4;
    const u32 row_pieces = layer.boxes * box_pieces;
    const bool is_packed = layer.coding != Coding::bfloat16;
    float squares = 0;
#pragma unroll 1
    for (int first = warp; first < pieces; first += IN_FLIGHT * WARPS) {
      u32 octets[IN_FLIGHT];
      BandWord bands[IN_FLIGHT];
      int columns_left[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const u32 own = min(first + i * WARPS, pieces - 1), summed = layer.by_boxes.of(own >> 2 - int(layer.coding));
        const int column = (own - summed * row_pieces) * TILE_COLUMNS, slot = routing.slots[summed][0];
        octets[i] = ((layer.is_summed ? slot * layer.columns : 0) + column) / 8u + lane;
        columns_left[i] = first + i * WARPS < pieces ? layer.columns - column : 0;
      }
      uint4 raw[IN_FLIGHT];
      const uint4* values = reinterpret_cast<const uint4*>(layer.x);
      const u32* x_squares = layer.x_squares;
      worker.handoff.receive([&] {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
          const bool is_wanted = 8 * int(lane) < columns_left[i];
          raw[i] = worker.handoff.read(values + octets[i], is_wanted);
          bands[i].word = worker.handoff.read(x_squares + octets[i] / 2, is_wanted && x_squares);
        }
      });
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const int piece = first + i * WARPS;
        if (piece >= pieces) break;
        const auto [octet, unit] =
            is_float16 ? of_float16(raw[i], bands[i], is_packed) : of_bfloat16(raw[i], is_packed);
        store(x + piece * PIECE_BYTES + 16 * lane, octet);
        if (lane == 0) units[piece] = columns_left[i] <= 0 ? 0 : unit;
        squares += bands[i].squares();
      }
    }
    bar_sync(0, THREADS);
    squares = across_lanes(lane % 2 ? 0 : squares, Sum{});  // Two lanes have read each band's sum.
    if (lane == 0) squares_of_warps[0][warp] = squares;
  }

  // Loads this warp's tile from the ring, undoing the swizzle, and frees the slot. Lane 4g+t gets 32 bytes of rows g
  // and g + 8. Only NVFP4 has scales.
  template <Coding CODING>
  DEVICE void take_tile(Blocks<Nvfp4> (&w)[2]) {
    const u32 g = lane / 4, t = lane % 4, tile = warp % BOX_TILES;
    const u32 codes = cursor.slot() + tile * TILE_BYTES + 128 * g + 16 * (2 * t ^ g);
    const u32 scales = cursor.slot() + SCALES_OFFSET + 64 * g + 16 * (tile ^ g / 2) + 4 * t;
    wait_or_trap(cursor.is_full(), cursor.lap);
    u32 loaded = ~0u;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const uint4 halves[2] = {ld_shared<uint4>(codes + 1024 * row), ld_shared<uint4>((codes ^ 16) + 1024 * row)};
      memcpy(w[row].codes, halves, sizeof halves);
      loaded &= halves[0].x & halves[1].x;
      if (CODING == Coding::nvfp4) loaded &= w[row].scales = ld_shared<u32>(scales + 512 * row);
    }
    cursor.release(lane, loaded);
  }

  // Multiplies a tile of FP8 or bfloat16. All of the tensor core's columns have the same x, so each of a row's four
  // lanes gets the row's whole sum. UNIT in `multiply` makes up for adding the four.
  template <Coding CODING>
  DEVICE void multiply_unscaled(float (&products)[2], const Blocks<Nvfp4> (&w)[2], u32 own_x) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < (CODING == Coding::fp8 ? 4 : 2); i++) {
      const uint4 octet = ld_shared<uint4>(own_x + 16 * i);
      if constexpr (CODING == Coding::fp8) {
        const auto of = [&](const auto& row) { return decode_fp8(row.codes[2 * i], row.codes[2 * i + 1]); };
        multiply_add(sums, of(w[0]), of(w[1]), bit_cast<Octet<half2>>(octet));
      } else {
        const auto of = [&](const auto& row) { return reinterpret_cast<const Octet<nv_bfloat162>*>(row.codes)[i]; };
        if (is_float16) {
          multiply_add(sums, of(w[0]), of(w[1]), bit_cast<Octet<half2>>(octet));
        } else {
          multiply_add(sums, of(w[0]), of(w[1]), bit_cast<Octet<nv_bfloat162>>(octet));
        }
      }
    }
    products[0] = sums[0], products[1] = sums[2];
  }

  template <Coding CODING>
  DEVICE void multiply(const RowScales& row_scales) {
    constexpr int TILE_X_BYTES = PIECE_BYTES >> int(CODING);
    constexpr float UNIT = CODING == Coding::nvfp4 ? Blocks<Nvfp4>::UNIT
                           : CODING == Coding::fp8 ? Blocks<Fp8>::UNIT / 4
                                                   : 1.f / 4;
    const u32 g = lane / 4, t = lane % 4;
    const u32 own_x =
        shared_address(x) + (CODING == Coding::nvfp4 ? own_x_offset<Nvfp4>(g, t, 0) : t * TILE_X_BYTES / 4);
    const int length = assigned.length, bands = assigned.bands * layer.sides;
    uint4 own[1][2] = {};
    int& box = cursor.box;
#pragma unroll 1
    for (int band = 0; band < bands; band++, box -= length) {
      if (box >= length) continue;
      float* rows = sums + (band * parts + box * BOX_TILES + warp % BOX_TILES) * BOX_ROWS;
      float upper = 0, lower = 0;
#pragma unroll 1
      do {
        const u32 tile = box * BOX_TILES + warp % BOX_TILES, address = own_x + tile * TILE_X_BYTES;
        const float unit = units[tile >> int(CODING)];
        Blocks<Nvfp4> w[2];
        take_tile<CODING>(w);
        if (unit != 0) {
          float products[2] = {};
          if constexpr (CODING == Coding::nvfp4) {
#pragma unroll
            for (int first = 0; first < LANE_BLOCKS; first += 2) {
              if (t == g / 2) own[0][0] = ld_shared<uint4>(address + 32 * first);
              if (t == g / 2) own[0][1] = ld_shared<uint4>(address + 32 * first + 16);
              multiply_two_blocks(products, w, first, own);
            }
          } else {
            multiply_unscaled<CODING>(products, w, address);
          }
          const float2 scales = CODING == Coding::fp8 ? row_scales.at(band * length + box, g) : float2{1, 1};
          upper += products[0] * scales.x * unit, lower += products[1] * scales.y * unit;
        }
        cursor.advance(worker.p, GROUPS);
      } while (box < length);
      float total = (t % 2 ? lower : upper) + __shfl_xor_sync(ALL_LANES, t % 2 ? upper : lower, 1);
      total += __shfl_xor_sync(ALL_LANES, total, 2);
      if (t < 2) rows[8 * t + g] = total * UNIT;
    }
  }

 public:
  DEVICE OneToken(Worker& worker, const ProductParams& layer, const AssignedBands& assigned)
      : worker(worker), layer(layer), assigned(assigned) {}

  DEVICE void run(const int& phase) {
    const RowScales row_scales(layer, units + pieces);
    row_scales.load(layer, assigned);
    receive_x();
    worker.start_multiplying(phase);
    if (layer.coding == Coding::nvfp4) {
      multiply<Coding::nvfp4>(row_scales);
    } else if (layer.coding == Coding::fp8) {
      multiply<Coding::fp8>(row_scales);
    } else {
      multiply<Coding::bfloat16>(row_scales);
    }
    if (lane == 0) cursors_of_warps[warp] = cursor.word();
    bar_sync(0, THREADS);
  }

  DEVICE float sum_of(int band_and_side, int row, int) const {
    const float* own = sums + band_and_side * parts * BOX_ROWS + row;
    float sum = 0;
#pragma unroll
    for (int group = 0; group < GROUPS; group++, own += BOX_TILES * BOX_ROWS) {
      if (group < assigned.length) sum += (own[0] + own[BOX_ROWS]) + (own[2 * BOX_ROWS] + own[3 * BOX_ROWS]);
    }
    return sum;
  }
};
