// One thread block's share of attention for any batch: FlashAttention-2 for a tile of queries that share a KV head.
//
// A segment's queries for one head of keys are rows, token by token, and within a token head by head. Each warp has
// one or two bands of 16 of a tile's rows. Keys come in blocks that start at a multiple of their size, and so lie
// within a page.
//
// With a cache of 16 bits, values are fetched while scores are found, and the next keys while the values are summed.
// A tall thread block has its SM to itself, so no other hides those waits. With heads of 256 it has two blocks.
// With 8 bits, the next block's codes are fetched during both, and are then widened into the same tiles of 16 bits.
#pragma once

#include "decoder/flash_products.cuh"
#include "decoder/int8_cache.cuh"
#include "decoder/splits.cuh"

// The rows and the keys that a thread block is working on. It lies in shared memory and is read again at each use,
// since the sums leave no registers for it.
struct QueryTile {
  u16* const* pages;
  int first_token, first_position, rows;  // These describe the whole segment.
  int kv_head, group, first_row;
  int earliest, latest;  // These are the first and the last position among the tile's rows.
  int window, split, splits, first_key, end_key;
  int item;  // This is its number among all splits of all tiles.
};

template <int SIZE, int BITS, int WARPS>
struct FlashAttention {
  using Products = FlashProducts<SIZE, BITS, WARPS>;
  static constexpr int THREADS = 32 * WARPS, BANDS = Products::BANDS, ROWS = Products::ROWS, KEYS = Products::KEYS;
  static constexpr int ROW_BYTES = 2 * SIZE, PIECES = ROW_BYTES / 16, BLOCK_BYTES = KEYS * ROW_BYTES;
  static constexpr int HALVES = Products::HALVES, COLUMNS = Products::COLUMNS;
  static constexpr int BUFFERS = WARPS == TALL_FLASH_WARPS && BITS == 16 && HALVES == 1 ? 2 : 1;

  // With 8 bits, each thread fetches this many pieces of 16 codes from a block's keys, and as many from its values.
  static constexpr int CODE_PIECES = SIZE / 16, PIECES_EACH = KEYS * CODE_PIECES / THREADS;

  const AttentionParams& p;
  const volatile QueryTile& tile;
  // Shared memory has queries, keys and values, each laid out by place_of.
  const u32 queries, keys = queries + ROWS * ROW_BYTES, values = keys + BUFFERS * BLOCK_BYTES;
  // With 8 bits, each thread's own pieces of codes follow, and then the scale of each piece.
  const u32 codes = values + BLOCK_BYTES, scales = codes + 2 * PIECES_EACH * THREADS * 16;
  // Where two warps have half of the columns each, they exchange their scores after all of that.
  const u32 half_scores = BITS == 16 ? codes : scales + 2 * PIECES_EACH * THREADS * 4;

  // Lane 4g+t has rows g and g+8 of each band. Scores are in base 2 once multiplied by p.score_scale.
  typename Products::Sums sums = {};
  float largest[BANDS][2], total[BANDS][2] = {};
  using Scores = typename Products::Scores;
  using Weights = typename Products::Weights;

  DEVICE u32 own_row(int band, int half) const {
    return tile.first_row + Products::first_row(band) + 8 * half + fresh_thread_x() % 32 / 4;
  }
  // Returns the index of a row's query among the heads of all tokens.
  DEVICE int head_of(u32 row) const {
    const u32 group = tile.group;
    return (tile.first_token + row / group) * p.heads + tile.kv_head * group + row % group;
  }

  // Copies COUNT rows to shared memory. It writes zeros past the end of the head, and for rows from `count` on, where a
  // page may hold anything.
  template <int COUNT, class Source>
  DEVICE void fetch(u32 target, int count, Source source) const {
    const u32 piece = fresh_thread_x() % PIECES, first = fresh_thread_x() / PIECES;
    const bool has_columns = 8 * piece < p.head_size;
    const int own_count = has_columns ? count - first : 0, column = has_columns ? 8 * piece : 0;
#pragma unroll
    for (int step = 0; step < COUNT; step += THREADS / PIECES) {
      cp_async<16>(target + place_of<COUNT>(first + step % 8, piece) + step / 8 * 8 * 128,
                   reinterpret_cast<const u8*>(source(first, step) + column), step < own_count ? 16 : 0);
    }
  }

  DEVICE void fetch_queries() const {
    const int first_row = tile.first_row, rows = tile.rows;
    fetch<ROWS>(queries, rows - first_row, [&](int first, int step) {
      return p.queries + head_of(min(first_row + first + step, rows - 1)) * p.head_size;
    });
  }

  DEVICE u32 block_at(bool is_values, u32 first_key) const {
    return (is_values ? values : keys) + first_key / KEYS % BUFFERS * BLOCK_BYTES;
  }

  DEVICE void fetch_block(bool is_values, int first_key) const {
    if (first_key >= tile.end_key) return;
    const u16* start = KvCache{p, tile.pages}.at(tile.kv_head + (is_values ? p.kv_heads : 0), first_key);
    fetch<KEYS>(block_at(is_values, first_key), tile.latest + 1 - first_key,
                [&](u32 first, u32 step) { return start + first * p.head_size + u64{step} * u32(p.head_size); });
  }

  // Fetches the codes and scales of a block's keys and values, with zeros where `fetch` would write them.
  DEVICE void fetch_codes(int first_key) const {
    if (first_key >= tile.end_key) return;
    const u32 thread = fresh_thread_x(), piece = thread % CODE_PIECES, first = thread / CODE_PIECES;
    const bool has_columns = 16 * piece < p.head_size;
    const int own_count = has_columns ? tile.latest + 1 - first_key - int(first) : 0;
    const Int8Cache cache = {p, tile.pages};
    // Two bands of sums leave no registers for the addresses of both sides at once.
#pragma unroll(BANDS == 2 && !Products::BY_WARPGROUPS ? 1 : 2)
    for (int side = 0; side < 2; side++) {
      const int head = tile.kv_head + side * p.kv_heads;
      const u8* own_codes = cache.codes(head, first_key + first) + (has_columns ? 16 * piece : 0);
      const u8* own_scales = cache.scale(head, first_key + first);
#pragma unroll
      for (int n = 0; n < PIECES_EACH; n++) {
        const int step = n * THREADS / CODE_PIECES, slot = (side * PIECES_EACH + n) * THREADS + thread;
        cp_async<16>(codes + 16 * slot, own_codes + step * p.head_size, step < own_count ? 16 : 0);
        cp_async<4>(scales + 4 * slot, own_scales + 4 * step, step < own_count ? 4 : 0);
      }
    }
  }

  // Each thread widens the pieces that it fetched itself, so it needs no barrier to see them.
  template <bool IS_VALUES>
  DEVICE void widen_block() const {
    const u32 thread = fresh_thread_x(), piece = thread % CODE_PIECES, first = thread / CODE_PIECES;
#pragma unroll
    for (int n = 0; n < PIECES_EACH; n++) {
      const u32 row = first + n * THREADS / CODE_PIECES, slot = ((IS_VALUES ? PIECES_EACH : 0) + n) * THREADS + thread;
      const uint4 own = ld_shared<uint4>(codes + 16 * slot);
      const u32 scale = ld_shared<u32>(scales + 4 * slot), target = IS_VALUES ? values : keys;
      st_shared(target + place_of<KEYS>(row, 2 * piece), widen_codes<IS_VALUES>({own.x, own.y}, scale));
      st_shared(target + place_of<KEYS>(row, 2 * piece + 1), widen_codes<IS_VALUES>({own.z, own.w}, scale));
    }
  }

  DEVICE void mask(Scores& scores, int first_key) const {
    if (first_key + KEYS - 1 <= tile.earliest && tile.latest - first_key < tile.window) return;
    const u32 window = tile.window;
#pragma unroll
    for (int row = 0; row < 2 * BANDS; row++) {
      const int position = tile.first_position + own_row(row / 2, row % 2) / tile.group;
      const int age = position - first_key - 2 * (fresh_thread_x() % 4);
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        if (u32(age - i / 2 * 8 - i % 2) >= window) scores[row / 2][i / 2][row % 2 * 2 + i % 2] = -INFINITY;
      }
    }
  }

  // Turns scores into weights, relative to the largest score so far. The sums must then be multiplied by `factors`.
  DEVICE void exponentiate(Scores& scores, float (&factors)[2 * BANDS]) {
#pragma unroll
    for (int row = 0; row < 2 * BANDS; row++) {
      const int band = row / 2, half = row % 2;
      const auto score = [&](int i) -> float& { return scores[band][i / 2][2 * half + i % 2]; };
      float new_largest = largest[band][half];
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) new_largest = fmaxf(new_largest, score(i));
      new_largest = across_lanes<4>(new_largest, Largest{});
      factors[row] = ex2_approx((largest[band][half] - new_largest) * p.score_scale);
      largest[band][half] = new_largest, total[band][half] *= factors[row];
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++)
        total[band][half] += score(i) = ex2_approx(fmaf(score(i), p.score_scale, -new_largest * p.score_scale));
    }
  }

  // Far into a context, few blocks have a row's largest score.
  DEVICE void rescale(const float (&factors)[2 * BANDS]) {
    // In one kernel for mma.sync, the branch would make sm_103a spill registers.
    constexpr bool MAY_SKIP = Products::BY_WARPGROUPS || SIZE != 128 || BITS != 16;
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      if (MAY_SKIP && __all_sync(ALL_LANES, factors[2 * band] == 1 && factors[2 * band + 1] == 1)) continue;
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; i++) sums[band][i / 4][i % 4] *= factors[2 * band + i % 4 / 2];
    }
  }

  DEVICE void weigh(Weights& weights, Scores& scores, int first_key) {
    float factors[2 * BANDS];
    mask(scores, first_key), exponentiate(scores, factors), rescale(factors);
    Products::round(weights, scores);
  }

  // A split's results go to a part, as splits.cuh lays that out.
  DEVICE void write_results() const {
    const int first_column = Products::first_column();
#pragma unroll
    for (int i = 0; i < 2 * BANDS; i++) {
      const int band = i / 2, half = i % 2, row = own_row(band, half), t = fresh_thread_x() % 4;
      // A row may see none of a split's keys.
      const float denominator = across_lanes<4>(total[band][half], Sum{}), factor = denominator ? 1 / denominator : 0;
      if (row >= tile.rows) continue;
      const int head = head_of(row), split = tile.split, splits = tile.splits;
      u32* part = p.parts + ((head - p.first_token * p.heads) * p.most_splits + split) * Joined<SIZE>::PART_WORDS;
      u32* out = (splits == 1 ? p.out + head * (p.head_size / 2) : part) + first_column / 2 + t;
#pragma unroll
      for (int n = 0; n < COLUMNS / 8; n++) {
        const float low = sums[band][n][2 * half], high = sums[band][n][2 * half + 1];
        if (first_column + 8 * n >= p.head_size) break;
        out[4 * n] = bit_cast<u32>(__floats2bfloat162_rn(low * factor, high * factor));
      }
      if (splits > 1 && first_column + t == 0)
        part[SIZE / 2] = bit_cast<u32>(largest[band][half] * p.score_scale + __log2f(denominator));
      if (split + first_column + t + head % p.heads == 0) p.counts[head / p.heads] = splits;
    }
  }

  // Waits until all that has been fetched or widened can be multiplied, and all that was multiplied can be replaced.
  DEVICE static void meet() {
    if (BITS == 16) cp_async_wait_all();
    if (Products::BY_WARPGROUPS) fence_proxy_async();
    __syncthreads();
  }

  DEVICE bool has_rows() const { return tile.first_row + Products::first_row_of_team() < tile.rows; }

  DEVICE void send_half(const Scores& scores) const {
#pragma unroll
    for (int n = 0; n < KEYS / 8; n++) {
      const auto& [a, b, c, d] = scores[0][n];
      st_shared(half_scores + 16 * (n * THREADS + fresh_thread_x()), bit_cast<uint4>(float4{a, b, c, d}));
    }
  }

  DEVICE void add_other_half(Scores& scores) const {
#pragma unroll
    for (int n = 0; n < KEYS / 8; n++) {
      const u32 other = n * THREADS + (fresh_thread_x() ^ THREADS / 2);
      const auto [a, b, c, d] = bit_cast<float4>(ld_shared<uint4>(half_scores + 16 * other));
      scores[0][n][0] += a, scores[0][n][1] += b, scores[0][n][2] += c, scores[0][n][3] += d;
    }
  }

  DEVICE void add_block(int first_key) {
    if constexpr (BITS == 8) {
      cp_async_wait_all();
      __syncthreads();
      widen_block<false>(), widen_block<true>();
      fetch_codes(first_key + KEYS);
    }
    meet();
    if (BITS == 16 && BUFFERS == 2) fetch_block(false, first_key + KEYS), fetch_block(true, first_key + KEYS);
    if (BITS == 16 && BUFFERS == 1) fetch_block(true, first_key);
    Scores scores = {};
    if (has_rows()) Products::start_scores(scores, queries, block_at(false, first_key)), Products::wait(scores);
    if (HALVES == 2) send_half(scores);
    if (BITS == 16 && BUFFERS == 1) meet(), fetch_block(false, first_key + KEYS);
    if (BITS == 8 && HALVES == 2) __syncthreads();
    if (!has_rows()) return;
    if (HALVES == 2) add_other_half(scores);
    Weights weights;
    weigh(weights, scores, first_key);
    Products::start_sums(sums, weights, block_at(true, first_key)), Products::wait(sums, weights);
  }

  // Hopper's tensor cores work while their warps go on. So there each block's values are summed during the next one's
  // softmax. They are fetched a block later than its keys.
  DEVICE void add_blocks_staggered() {
    Scores scores;
    Weights weights;
    int first_key = tile.first_key;
    meet();
    fetch_block(false, first_key + KEYS);
    Products::start_scores(scores, queries, block_at(false, first_key)), Products::wait(scores);
    weigh(weights, scores, first_key);
#pragma unroll 1
    while ((first_key += KEYS) < tile.end_key) {
      meet();
      Products::start_scores(scores, queries, block_at(false, first_key));
      fetch_block(false, first_key + KEYS), fetch_block(true, first_key);
      Products::start_sums(sums, weights, block_at(true, first_key - KEYS));
      Products::template wait<1>(scores);
      float factors[2 * BANDS];
      mask(scores, first_key), exponentiate(scores, factors);
      Products::wait(sums, weights);
      rescale(factors), Products::round(weights, scores);
    }
    meet();
    Products::start_sums(sums, weights, block_at(true, first_key - KEYS)), Products::wait(sums, weights);
  }

  DEVICE void run() {
#pragma unroll
    for (auto& halves : largest) halves[0] = halves[1] = -1e30f;
    fetch_queries();
    BITS == 8 ? fetch_codes(tile.first_key) : fetch_block(false, tile.first_key);
    if (BUFFERS == 2) fetch_block(true, tile.first_key);
    if constexpr (BUFFERS == 2 && Products::BY_WARPGROUPS) {
      if (tile.first_key < tile.end_key) add_blocks_staggered();
    } else {
#pragma unroll 1
      for (int first_key = tile.first_key; first_key < tile.end_key; first_key += KEYS) add_block(first_key);
    }
    cp_async_wait_all();  // If this split had no blocks, its queries are still in flight.
    write_results();
  }
};
