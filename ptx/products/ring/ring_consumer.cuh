// A consumer warp, which multiplies the stages of the ring. Lane 4g+t has two chunks of a stage, in rows g and g+8 of
// each of its tiles. It ends with the sums of those rows for vectors 2t and 2t+1 of each group of eight.
#pragma once

#include "products/ring/ring.cuh"
#include "wrappers/warpgroup.cuh"

// Each warp has this many tiles of 16 rows. WIDTH is the most vectors that a kernel takes. More warps hide latency
// better, but the sums of many vectors leave no registers for them.
template <int WIDTH>
constexpr int TILES = WIDTH <= 16 ? 1 : 2;

// A pass may have fewer vectors than its kernel takes. Most kernels have a copy of the loop for each number of groups.
// Those with SKIPS_GROUPS have one loop with branches, which also keep ptxas from loading so far ahead that it runs out
// of registers.
template <int WIDTH>
constexpr bool SKIPS_GROUPS = !HAS_WARPGROUP_MMA && WIDTH > 16;
constexpr int GROUPS_IN_A_BRANCH = NATIVE_FP4 ? 2 : 1;

template <int WIDTH, int GROUPS, class Format, class Element>
struct Consumer {
  using Piece = typename VectorForm<Format, Element>::Piece;
  using Pair = typename VectorForm<Format, Element>::Pair;
  static constexpr bool HAS_UNITS = VectorForm<Format, Element>::HAS_UNITS;
  static constexpr int TERMS = Piece::TERMS, ROWS = 2 * TILES<WIDTH>;
  static constexpr int X_GROUP_BYTES = TERMS * RUNS * X_RUN_BYTES;

  const Ring& ring;
  u32 vectors;
  u32 codes_at, scales_at, x_at, units_at;  // These are the addresses of this lane's first reads in stage 0.
  float sums[TILES<WIDTH>][GROUPS][4] = {};

  DEVICE Consumer(const Ring& ring, u32 vectors, u32 member) : ring(ring), vectors(vectors) {
    const u32 g = ring.lane() / 4, t = ring.lane() % 4, row = member * TILE_ROWS + g;
    // ptxas would recompute these addresses for every stage, unless they come from a shuffle.
    const auto once = [&](const void* base, u32 offset) {
      return __shfl_sync(ALL_LANES, shared_address(base) + offset, ring.lane());
    };
    codes_at = once(ring.codes(0), row * BOX_ROW_BYTES + 16 * (2 * t ^ g));
    scales_at = Format::HAS_SCALES ? once(ring.scales(0), row * TILE_ROW_SCALES + 4 * t) : 0;
    x_at = HAS_WARPGROUP_MMA ? shared_address(ring.x(0)) : once(ring.x(0), 16 * ring.lane());
    units_at = HAS_UNITS ? once(ring.units(0), 2 * t * sizeof(float)) : 0;
  }

  // Returns how far a lane's row i is below its first.
  DEVICE u32 row(int i) const { return i / 2 * ring.half_rows + i % 2 * 8; }

  DEVICE Chunk<Format, Pair> read(u32 stage, u32 run, int i) const {
    if constexpr (Format::HAS_SCALES) {
      const u32 down = stage * 2 * ring.half_rows + row(i);
      return {ld_shared<uint4>((codes_at ^ 16 * run) + down * BOX_ROW_BYTES),
              Decoder<Pair>::scales(ld_shared<u16>(scales_at + 2 * run + down * TILE_ROW_SCALES))};
    } else {
      const u32 down = ((stage * RUNS + run) * 2 * ring.half_rows + row(i)) * BOX_ROW_BYTES;
      return {ld_shared<uint4>(codes_at + down), ld_shared<uint4>((codes_at ^ 16) + down)};
    }
  }

  DEVICE float2 units(u32 stage, u32 run, int group) const {
    if constexpr (!HAS_UNITS) return {Piece::FIXED_UNIT, Piece::FIXED_UNIT};
    return ld_shared<float2>(units_at + ((stage * RUNS + run) * ring.x_rows + 8 * group) * sizeof(float));
  }

  DEVICE static void add(float (&sums)[4], const float (&products)[4], float2 units) {
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = fmaf(products[i], i % 2 ? units.y : units.x, sums[i]);
  }

  DEVICE void multiply_by_warp(u32 stage, u32 run) {
    // A run is taken in halves if many vectors leave no registers for all of its products, or if its two terms would
    // exceed RUN_COLUMNS, as they do before Hopper.
    constexpr int OCTETS = WIDTH > 16 || TERMS * TILE_COLUMNS / RUNS > RUN_COLUMNS ? 2 : 4;
    const u32 x = x_at + stage * ring.x_bytes + run * TERMS * X_RUN_BYTES;
    Chunk<Format, Pair> blocks[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i++) blocks[i] = read(stage, run, i);
#pragma unroll 1
    for (int first = 0; first < 4; first += OCTETS) {
      Octet<Pair> w[OCTETS][ROWS];
#pragma unroll
      for (int n = 0; n < OCTETS * ROWS; n++) w[n / ROWS][n % ROWS] = blocks[n % ROWS].octet(n / ROWS);
#pragma unroll
      for (auto& row : blocks) row.drop_first();
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        if (SKIPS_GROUPS<WIDTH> && group % GROUPS_IN_A_BRANCH == 0 && 8 * group >= vectors) break;
        float products[TILES<WIDTH>][4] = {};
#pragma unroll
        for (int n = 0; n < OCTETS * TERMS; n++) {
          const int i = n / TERMS, term = n % TERMS;
          const auto values = bit_cast<Octet<Pair>>(
              ldmatrix_x4(x + group * X_GROUP_BYTES + term * X_RUN_BYTES + (first + i) * X_OCTET_BYTES));
#pragma unroll
          for (int tile = 0; tile < TILES<WIDTH>; tile++) {
            multiply_add(products[tile], w[i][2 * tile], w[i][2 * tile + 1], values);
          }
        }
        const float2 unit = units(stage, run, group);
#pragma unroll
        for (int tile = 0; tile < TILES<WIDTH>; tile++) add(sums[tile][group], products[tile], unit);
      }
    }
  }

  // Multiplies with Hopper's wgmma, which takes half the time for 64 vectors. The tensor cores read x from shared
  // memory themselves.
  DEVICE void multiply_by_warpgroup(u32 stage, int tile) {
    // If both runs have one unit, they are summed in the tensor core as one, which saves moving the sums out twice.
    constexpr bool ONE_RUN = !VectorForm<Format, Element>::HAS_UNIT_FOR_EACH_RUN;
    static_assert(TERMS * TILE_COLUMNS / (ONE_RUN ? 1 : RUNS) <= RUN_COLUMNS);
    const u64 x = matrix_descriptor(x_at + stage * ring.x_bytes, 128, X_GROUP_BYTES);
    float products[GROUPS][4];
#pragma unroll(TERMS == 1 ? RUNS : 1)
    for (int run = 0; run < RUNS; run++) {
      const auto upper_blocks = read(stage, run, 2 * tile), lower_blocks = read(stage, run, 2 * tile + 1);
      Pair w[8][4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const Octet<Pair> upper = upper_blocks.octet(i), lower = lower_blocks.octet(i);
#pragma unroll
        for (int j = 0; j < 8; j++) w[2 * i + j / 4][j % 4] = (j % 2 ? lower : upper).pairs[j / 2];
      }
      wgmma_fence(w);
#pragma unroll
      for (int n = 0; n < 8 * TERMS; n++) {
        const u32 offset = run * TERMS * X_RUN_BYTES + n * X_OCTET_BYTES / 2;
        wgmma(products, w[n % 8], x + offset / 16, n > 0 || (ONE_RUN && run > 0));
      }
      wgmma_commit(), wgmma_wait(products);
      if (ONE_RUN && run + 1 < RUNS) continue;
#pragma unroll
      for (int group = 0; group < GROUPS; group++) add(sums[tile][group], products[group], units(stage, run, group));
    }
  }

  DEVICE void multiply(u32 stage) {
    if constexpr (HAS_WARPGROUP_MMA) {
#pragma unroll
      for (int tile = 0; tile < TILES<WIDTH>; tile++) multiply_by_warpgroup(stage, tile);
    } else {
      // In any other case, two runs at once would not fit in the registers.
#pragma unroll(WIDTH <= 16 && NATIVE_FP4 && Format::HAS_SCALES ? RUNS : 1)
      for (u32 run = 0; run < RUNS; run++) multiply_by_warp(stage, run);
    }
  }

  // Frees a stage. An arrival at the barrier can overtake an ldmatrix, and the next copy would then overwrite what that
  // was to read. So the arrival depends on sums that need all of the loads. Its condition always holds, since no
  // arithmetic gives a NaN with these bits.
  DEVICE void release(u32 stage) const {
    float total = 0;
#pragma unroll
    for (int n = 0; n < TILES<WIDTH> * GROUPS; n++) total += sums[n / GROUPS][n % GROUPS][0];
    if (HAS_WARPGROUP_MMA || bit_cast<u32>(total) != 0xFFFFFFFF) mbarrier_arrive(ring.empty(stage));
  }

  DEVICE void store_sums(u32 team_warps) const {
    const u32 thread = fresh_thread_x(), warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
    float* first = ring.sums(warp / team_warps, 2 * t) + warp % team_warps * TILE_ROWS + g;
#pragma unroll
    for (int n = 0; n < GROUPS * ROWS * 2; n++) {
      const int group = n / 2 / ROWS, i = n / 2 % ROWS, column = n % 2;
      if (SKIPS_GROUPS<WIDTH> && 8 * group >= vectors) break;
      first[(8 * group + column) * ring.sum_pitch() + row(i)] =
          sums[i / 2][group][i % 2 * 2 + column] * Chunk<Format, Pair>::UNIT;
    }
  }
};

template <int WIDTH>
DEVICE u32 team_warps(const Gemv& p) {
  return p.bands * 2 / TILES<WIDTH>;
}

// Leaves the warp's sums in `ring.sums`.
template <int WIDTH, class Format, class Element, int GROUPS = WIDTH / 8>
DEVICE void consume(const Gemv& p, const Pass& pass, const Ring& ring, u32 warp) {
  if constexpr (!SKIPS_GROUPS<WIDTH> && GROUPS > (WIDTH > 16 ? 2 : 1)) {
    constexpr int FEWER = GROUPS == 2 ? 1 : GROUPS - 2;
    if (pass.vectors <= 8 * FEWER) return consume<WIDTH, Format, Element, FEWER>(p, pass, ring, warp);
  }
  const u32 team = __shfl_sync(ALL_LANES, warp / team_warps<WIDTH>(p), 0), member = warp - team * team_warps<WIDTH>(p);
  Consumer<WIDTH, GROUPS, Format, Element> consumer(ring, pass.vectors, member);
  ring.for_each_turn(pass, team, p.teams, [&](u32, u32 stage, u32 lap) {
    mbarrier_wait(ring.has_x(stage), lap);
    mbarrier_wait(ring.has_weights(stage), lap);
    consumer.multiply(stage);
    consumer.release(stage);
  });
  // The sums overwrite the stages, so all consumers must have finished with those. This is an mbarrier because after a
  // named barrier here, racecheck would miss the __syncthreads that follows.
  mbarrier_arrive(ring.all_consumed());
  mbarrier_wait(ring.all_consumed(), 0);
  consumer.store_sums(team_warps<WIDTH>(p));
}
