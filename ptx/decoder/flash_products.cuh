// Flash attention's two products: queries times keys, and weights times values. Hopper starts them with wgmma and waits
// later. With mma.sync they have ended by the time that they return.
#pragma once

#include "core/decode.cuh"
#include "decoder/params.cuh"
#include "wrappers/async_copy.cuh"
#include "wrappers/warpgroup.cuh"

// Returns the offset of a row's 16-byte piece in a tile of COUNT rows. A tile is [128 bytes of columns][row], and each
// row's pieces are XORed with row % 8.
template <int COUNT>
DEVICE u32 place_of(u32 row, u32 piece) {
  return piece / 8 * COUNT * 128 + row * 128 + 16 * (piece % 8 ^ row % 8);
}

// The sums of a head of 512 would not fit in a warp's registers. Two warps then have the same rows, and each takes half
// of the columns in both products. nvfp4/llm/_gpu/attention.py has the same sizes.
template <int SIZE, int BITS, int WARPS>
struct FlashProducts {
  static constexpr int HALVES = SIZE > 256 ? 2 : 1, COLUMNS = SIZE / HALVES, ROW_WARPS = WARPS / HALVES;
#if __CUDA_ARCH__ >= 900
  static constexpr int TALL_KEYS = HALVES == 2 && BITS == 8 ? 32 : 64;
#else
  static constexpr int TALL_KEYS = 32;
#endif
  static constexpr int BANDS = SIZE > 128 ? 1 : 2, ROWS = 16 * BANDS * ROW_WARPS;
  static constexpr int KEYS = WARPS == TALL_FLASH_WARPS ? TALL_KEYS : 32 * BANDS / HALVES;
  static constexpr bool BY_WARPGROUPS = HAS_WARPGROUP_MMA && KEYS == 64;

  using Scores = float[BANDS][KEYS / 8][4];
  using Sums = float[BANDS][COLUMNS / 8][4];
  using Weights = nv_bfloat162[BANDS][KEYS / 16][4];

  DEVICE static u32 first_row(int band) {
    return 16 * (ROW_WARPS * band + (HALVES == 1 ? fresh_thread_x() / 32 : fresh_thread_x() / 32 % ROW_WARPS));
  }
  DEVICE static u32 first_column() { return HALVES == 1 ? 0 : warp_number() / ROW_WARPS * COLUMNS; }
  // A team is the warps that must multiply together.
  DEVICE static u32 first_row_of_team() {
    return !BY_WARPGROUPS ? first_row(0) : HALVES == 1 ? warp_number() / 4 * 64 : 0;
  }

  // Unless BY_WARPGROUPS, `scores` must be zeros.
  DEVICE static void start_scores(Scores& scores, u32 queries, u32 keys) {
    queries += place_of<ROWS>(0, first_column() / 8), keys += place_of<KEYS>(0, first_column() / 8);
    if constexpr (BY_WARPGROUPS) {
      const u64 a = swizzled_descriptor(queries + first_row_of_team() * 128, 8 * 128),
                b = swizzled_descriptor(keys, 8 * 128);
      wgmma_fence(scores);
#pragma unroll
      for (int n = 0; n < BANDS * COLUMNS / 16; n++) {
        const int band = n / (COLUMNS / 16), step = n % (COLUMNS / 16);
        wgmma(scores[band], a + place_of<ROWS>(16 * WARPS * band, 2 * step) / 16, b + place_of<KEYS>(0, 2 * step) / 16,
              step > 0);
      }
      wgmma_commit();
    } else {
      const u32 lane = fresh_thread_x() % 32;
      const u32 query = queries + place_of<ROWS>(first_row(0) + lane % 16, lane / 16);
      const u32 key = keys + place_of<KEYS>(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
      for (u32 step = 0; step < COLUMNS / 16; step++) {
        Octet<half2> a[BANDS];
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
          a[band] = bit_cast<Octet<half2>>(ldmatrix_x4(moved<ROWS>(query, 16 * WARPS * band, 2 * step)));
        }
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
          const auto b = bit_cast<Octet<half2>>(ldmatrix_x4(moved<KEYS>(key, 8 * n, 2 * step)));
#pragma unroll
          for (int band = 0; band < BANDS; band++) {
            mma_m16n8k16(scores[band][n], a[band].pairs, {b.pairs[0], b.pairs[1]});
            mma_m16n8k16(scores[band][n + 1], a[band].pairs, {b.pairs[2], b.pairs[3]});
          }
        }
      }
    }
  }

  DEVICE static void round(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int n = 0; n < BANDS * KEYS / 4; n++) {
      const int band = n / (KEYS / 4), step = n / 4 % (KEYS / 16), i = n % 4;
      const float* pair = &scores[band][2 * step + i / 2][i % 2 * 2];
      weights[band][step][i] = __floats2bfloat162_rn(pair[0], pair[1]);
    }
  }

  DEVICE static void start_sums(Sums& sums, Weights& weights, u32 values) {
    values += place_of<KEYS>(0, first_column() / 8);
    if constexpr (BY_WARPGROUPS) {
      constexpr int WIDTH = COLUMNS < 128 ? COLUMNS : 128, RUNS = COLUMNS / WIDTH;
      const u64 b = swizzled_descriptor(values, 8 * 128, KEYS * 128);
      wgmma_fence(sums, weights);
#pragma unroll
      for (int n = 0; n < KEYS / 16 * BANDS * RUNS; n++) {
        const int step = n / (BANDS * RUNS), band = n % BANDS, column = n / BANDS % RUNS * WIDTH;
        wgmma<true>(reinterpret_cast<float (&)[WIDTH / 8][4]>(sums[band][column / 8]), weights[band][step],
                    b + place_of<KEYS>(16 * step, column / 8) / 16, true);
      }
      wgmma_commit();
    } else {
      const u32 lane = fresh_thread_x() % 32, value = values + place_of<KEYS>(lane % 16, lane / 16);
#pragma unroll
      for (int step = 0; step < KEYS / 16; step++) {
#pragma unroll
        for (u32 n = 0; n < COLUMNS / 8; n += 2) {
          const auto b = bit_cast<Octet<nv_bfloat162>>(ldmatrix_x4_trans(moved<KEYS>(value, 16 * step, n)));
#pragma unroll
          for (int band = 0; band < BANDS; band++) {
            mma_m16n8k16(sums[band][n], weights[band][step], {b.pairs[0], b.pairs[1]});
            mma_m16n8k16(sums[band][n + 1], weights[band][step], {b.pairs[2], b.pairs[3]});
          }
        }
      }
    }
  }

  // Waits for all but the latest PENDING products, which then no longer use these registers.
  template <int PENDING = 0, class... Registers>
  DEVICE static void wait(Registers&... registers) {
    if constexpr (BY_WARPGROUPS) wgmma_wait<PENDING>(registers...);
  }

 private:
  // Moves the address of one of a row's first two pieces, by a multiple of 8 rows and an even number of pieces.
  template <int COUNT>
  DEVICE static u32 moved(u32 address, u32 rows, u32 pieces) {
    return (address ^ pieces % 8 * 16) + pieces / 8 * COUNT * 128 + rows * 128;
  }
};
