// A warp of the GEMM that decodes weights and multiplies them. Lane 4g+t has chunk t of each stage, in one or two rows
// of both halves.
#pragma once

#include <initializer_list>

#include "products/gemm/gemm_results.cuh"
#include "wrappers/warpgroup.cuh"

constexpr int STAGE_STEPS = GEMM_COLUMNS / 16, MOST_GROUPS_BY_WARPS = 16;
using Fragments = half2[STAGE_STEPS][4];  // These are a tensor core's first operand, for each step of a stage.

// Decodes a lane's row of both halves, stage after stage.
template <class Format>
struct RowDecoder {
  using Layout = Stages<Format>;

  u32 row;
  u16 next_scales[2];  // These came with an even stage, for the odd one after it.

  DEVICE void decode_stage(Fragments& a, u32 stage, bool is_odd) {
    const u32 t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const auto read = [&](u32 piece) {
        return ld_shared<uint4>(stage + Layout::codes(row, piece) + half * HALF_ROWS * Layout::ROW_BYTES);
      };
      Octet<half2> octets[4];
      if constexpr (Format::HAS_SCALES) {
        const uint4 codes = read(t);
        const u32 at = stage + Layout::SCALES + (row + half * HALF_ROWS) * Layout::ROW_SCALES + 2 * t;
        u16 bytes = next_scales[half];
        if (!is_odd) bytes = ld_shared<u16>(at), next_scales[half] = ld_shared<u16>(at + Layout::ROW_SCALES / 2);
        const half2 scales = Decoder<half2>::scales(bytes);
        octets[0] = decode(codes.x, scales, 0), octets[1] = decode(codes.y, scales, 0);
        octets[2] = decode(codes.z, scales, 1), octets[3] = decode(codes.w, scales, 1);
      } else {
        const uint4 first = read(2 * t), second = read(2 * t + 1);
        octets[0] = decode_fp8(first.x, first.y), octets[1] = decode_fp8(first.z, first.w);
        octets[2] = decode_fp8(second.x, second.y), octets[3] = decode_fp8(second.z, second.w);
      }
#pragma unroll
      for (int n = 0; n < 16; n++) a[n / 8 * 4 + n % 4][n / 4 % 2 * 2 + half] = octets[n / 4].pairs[n % 4];
    }
  }
};

// With Hopper's wgmma, each warp has 16 rows and all of the vectors. The tensor cores read x from shared memory
// themselves. They sum a pair of stages, which is as long a run as the accuracy bound allows.
template <class Format>
struct WarpgroupConsumer {
  static_assert(!HAS_WARPGROUP_MMA || 2 * GEMM_COLUMNS <= RUN_COLUMNS);

  const Stages<Format>& stages;
  Cursor& cursor;
  RowDecoder<Format> decoder = {threadIdx.x / 4};
  float sums[MOST_GROUPS][4] = {};

  // Returns the stage, with its weights decoded, and moves on to the next.
  DEVICE Cursor take(Fragments& a, bool is_odd) {
    const Cursor taken = cursor;
    cursor.wait_until_full();
    decoder.decode_stage(a, stages.at(cursor), is_odd);
    cursor.advance();
    return taken;
  }

  template <int GROUPS>
  DEVICE void start(float (&products)[GROUPS][4], Fragments& a, const Cursor& stage, bool accumulate) const {
    const u64 x = swizzled_descriptor(stages.at(stage) + Stages<Format>::X, X_GROUP_BYTES);
    wgmma_fence(a, products);
#pragma unroll
    for (int step = 0; step < STAGE_STEPS; step++) {
      wgmma(products, a[step], x + x_piece_offset(0, step / 4, step % 4 * 2) / 16, accumulate || step > 0);
    }
    wgmma_commit();
  }

  template <int GROUPS>
  DEVICE void flush(const float (&products)[GROUPS][4]) {
#pragma unroll
    for (int n = 0; n < 4 * GROUPS; n++) sums[n / 4][n % 4] += products[n / 4][n % 4];
  }

  // Decodes each stage while the tensor cores multiply the one before.
  template <int GROUPS>
  DEVICE void multiply_overlapped(u32 k_stages) {
    float products[GROUPS][4];
    Fragments even, odd;
    Cursor first = take(even, false);
#pragma unroll 1
    for (u32 left = k_stages; left > 0; left -= 2) {
      start(products, even, first, false);
      const Cursor second = take(odd, true);
      start(products, odd, second, true);
      wgmma_wait<1>(even), arrive_as_a_warp(first.empty());
      if (left > 2) first = take(even, false);
      wgmma_wait(odd, products), arrive_as_a_warp(second.empty());
      flush(products);
    }
  }

  // Decodes a stage and then multiplies it, for passes so wide that there are no registers to do both at once. The
  // tensor cores stay busy meanwhile with the other warpgroup's products.
  template <int GROUPS>
  DEVICE void multiply_in_turn(u32 k_stages) {
    float products[GROUPS][4];
#pragma unroll 1
    for (u32 left = k_stages; left > 0; left -= 2) {
#pragma unroll
      for (const bool is_odd : {false, true}) {
        Fragments a;
        const Cursor stage = take(a, is_odd);
        start(products, a, stage, is_odd);
        wgmma_wait(a, products), arrive_as_a_warp(stage.empty());
      }
      flush(products);
    }
  }

  // There is a copy of the loop for each width of wgmma.
  template <int GROUPS = MOST_GROUPS>
  DEVICE void multiply(u32 groups, u32 k_stages) {
    if constexpr (GROUPS > 2) {
      if (groups < GROUPS) return multiply<GROUPS - 2>(groups, k_stages);
    }
    if (!k_stages) return;
    if constexpr (GROUPS <= 16) {
      multiply_overlapped<GROUPS>(k_stages);
    } else {
      multiply_in_turn<GROUPS>(k_stages);
    }
  }

  DEVICE void write(const Gemv& p, const TileTable& table) {
    ResultWriter<MOST_GROUPS, 1>{p, table, sums, decoder.row, threadIdx.x % 4 * 2}.write();
  }
};

// With mma.sync, x has to pass through registers. So each warp has two tiles of 16 rows and every second group of
// vectors, and uses each load of x twice. Chips before Hopper cannot take the producers' registers for that, and there
// a warp has one tile and every group. It holds a whole stage's weights, and so needs products for only a few groups.
template <class Format>
struct WarpConsumer {
#if __CUDA_ARCH__ >= 900
  static constexpr int TILES = 2;
#else
  static constexpr int TILES = 1;
#endif
  static constexpr int GROUPS = MOST_GROUPS_BY_WARPS / TILES;
  static_assert(GEMM_COLUMNS <= RUN_COLUMNS);

  const Stages<Format>& stages;
  Cursor& cursor;
  const u32 lane = threadIdx.x % 32, first_group = threadIdx.x / 32 / (CONSUMER_WARPS / TILES);
  const u32 row = threadIdx.x / 32 % (CONSUMER_WARPS / TILES) * 8 * TILES + lane / 4;
  float sums[TILES][GROUPS][4] = {};

  // Multiplies COUNT of this warp's groups, from number `first` on. The result depends on all of their loads.
  template <int COUNT>
  DEVICE float multiply_groups(const Fragments (&a)[TILES], u32 x, int first) {
    float products[TILES][COUNT][4] = {}, witness = 0;
#pragma unroll
    for (int n = 0; n < STAGE_STEPS / 2 * COUNT; n++) {
      const int step = n / COUNT * 2, group = n % COUNT;
      const u32 address = (x ^ step % 4 * 32) + step / 4 * X_GROUP_BYTES / 2 + TILES * (first + group) * X_GROUP_BYTES;
      const auto b = bit_cast<Octet<half2>>(ldmatrix_x4(address));
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) {
        const int tile = i % TILES, later = i / TILES;
        mma_m16n8k16(products[tile][group], a[tile][step + later], {b.pairs[2 * later], b.pairs[2 * later + 1]});
      }
    }
#pragma unroll
    for (int n = 0; n < 4 * TILES * COUNT; n++) {
      const int tile = n / 4 % TILES, group = n / 4 / TILES;
      sums[tile][first + group][n % 4] += products[tile][group][n % 4];
      if (n % (4 * TILES) == 0) witness += products[tile][group][0];
    }
    return witness;
  }

  DEVICE void multiply(u32 groups, u32 k_stages) {
    RowDecoder<Format> decoders[TILES];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) decoders[tile] = {row + 8 * tile};
#pragma unroll 1
    for (u32 k = 0; k < k_stages; k++, cursor.advance()) {
      cursor.wait_until_full();
      Fragments a[TILES];
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) decoders[tile].decode_stage(a[tile], stages.at(cursor), k % 2);
      const u32 x =
          stages.at(cursor) + Stages<Format>::X + first_group * X_GROUP_BYTES + x_piece_offset(lane, 0, lane / 8);
      float witness;
      // Vectors are taken 32 at a time, and the last may be 16.
#pragma unroll
      for (int first = 0; first < MOST_GROUPS_BY_WARPS; first += 4) {
        const bool has_all = first + 4 <= groups;
        witness =
            has_all ? multiply_groups<4 / TILES>(a, x, first / TILES) : multiply_groups<2 / TILES>(a, x, first / TILES);
        if (first + 4 >= groups) break;
      }
      // An arrival can overtake an ldmatrix, so this one depends on the last. No sum is a NaN with these bits.
      if (__all_sync(ALL_LANES, bit_cast<u32>(witness) != 0xFFFFFFFF) && lane == 0) mbarrier_arrive(cursor.empty());
    }
  }

  DEVICE void write(const Gemv& p, const TileTable& table) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      ResultWriter<GROUPS, TILES>{p, table, sums[tile], row + 8 * tile, 8 * first_group + lane % 4 * 2}.write();
    }
  }
};

template <class Format>
DEVICE void consume(const Gemv& p, const Stages<Format>& stages) {
  Cursor cursor = {shared_address(stages.tables.of_stages), u32(p.stages)};
#pragma unroll 1
  for (Cursor tiles = {shared_address(stages.tables.of_tiles), 2};; tiles.advance()) {
    tiles.wait_until_full();
    const TileTable& table = stages.tables.tiles[tiles.slot];
    // The shuffles tell the compiler that all lanes have the same values.
    const u32 vectors = __shfl_sync(ALL_LANES, table.vectors, 0);
    if (!vectors) return;
    std::conditional_t<HAS_WARPGROUP_MMA, WarpgroupConsumer<Format>, WarpConsumer<Format>> consumer = {stages, cursor};
    consumer.multiply(padded_groups(vectors), __shfl_sync(ALL_LANES, table.k_stages, 0));
    consumer.write(p, table);
    arrive_as_a_warp(tiles.empty());
  }
}
