// One thread block's share of attention for any batch: FlashAttention-2 for a tile of queries that share a KV head.
//
// A segment's queries for one head of keys are rows, token by token, and within a token head by head. Each warp has
// 16 or 32 of a tile's rows. Keys come in blocks that start at a multiple of their size, and so lie within a page.
//
// With a cache of 16 bits, values are fetched while scores are found, and the next keys while the values are summed.
// With 8 bits, the next block's codes are fetched during both, and are then widened into the same tiles of 16 bits.
#pragma once

#include "decoder/int8_cache.cuh"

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

template <int SIZE, int BITS>
struct FlashAttention {
  // Each warp has BANDS bands of 16 rows.
  static constexpr int THREADS = 32 * FLASH_WARPS, BANDS = SIZE > 128 ? 1 : 2;
  static constexpr int ROWS = 16 * BANDS * FLASH_WARPS, KEYS = 32 * BANDS;
  static constexpr int ROW_BYTES = 2 * SIZE, PIECES = ROW_BYTES / 16;
  static constexpr int PART_WORDS = SIZE + 4;  // A part has a split's sums, its largest score and its denominator.

  // With 8 bits, each thread fetches this many pieces of 16 codes from a block's keys, and as many from its values.
  static constexpr int CODE_PIECES = SIZE / 16, PIECES_EACH = KEYS * CODE_PIECES / THREADS;

  const AttentionParams& p;
  const volatile QueryTile& tile;
  // Shared memory has queries, keys and values, with each row's 16-byte pieces XORed with row % 8.
  const u32 queries, keys = queries + ROWS * ROW_BYTES, values = keys + KEYS * ROW_BYTES;
  // With 8 bits, each thread's own pieces of codes follow, and then the scale of each piece.
  const u32 codes = values + KEYS * ROW_BYTES, scales = codes + 2 * PIECES_EACH * THREADS * 16;

  // Lane 4g+t has rows g and g+8 of each band. Scores are in base 2 once multiplied by p.score_scale.
  float sums[BANDS][SIZE / 8][4] = {}, largest[BANDS][2], total[BANDS][2] = {};

  DEVICE static u32 first_own_row() { return fresh_thread_x() / 32 * 16 * BANDS; }
  DEVICE u32 own_row(int band, int half) const {
    return tile.first_row + first_own_row() + 16 * band + 8 * half + fresh_thread_x() % 32 / 4;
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
      const u32 row = first + step;
      cp_async<16>(target + row * ROW_BYTES + 16 * (piece ^ row % 8),
                   reinterpret_cast<const u8*>(source(first, step) + column), step < own_count ? 16 : 0);
    }
  }

  DEVICE void fetch_queries() const {
    const int first_row = tile.first_row, rows = tile.rows;
    fetch<ROWS>(queries, rows - first_row, [&](int first, int step) {
      return p.queries + head_of(min(first_row + first + step, rows - 1)) * p.head_size;
    });
  }

  DEVICE void fetch_block(bool is_values, int first_key) const {
    const u16* start = KvCache{p, tile.pages}.at(tile.kv_head + (is_values ? p.kv_heads : 0), first_key);
    fetch<KEYS>(is_values ? values : keys, tile.latest + 1 - first_key,
                [&](u32 first, u32 step) { return start + first * p.head_size + u64{step} * u32(p.head_size); });
  }

  // Fetches the codes and scales of a block's keys and values, with zeros where `fetch` would write them.
  DEVICE void fetch_codes(int first_key) const {
    const u32 thread = fresh_thread_x(), piece = thread % CODE_PIECES, first = thread / CODE_PIECES;
    const bool has_columns = 16 * piece < p.head_size;
    const int own_count = has_columns ? tile.latest + 1 - first_key - int(first) : 0;
    const Int8Cache cache = {p, tile.pages};
#pragma unroll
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
      const u32 scale = ld_shared<u32>(scales + 4 * slot), target = (IS_VALUES ? values : keys) + row * ROW_BYTES;
      st_shared(target + 16 * (2 * piece ^ row % 8), widen_codes<IS_VALUES>({own.x, own.y}, scale));
      st_shared(target + 16 * (2 * piece + 1 ^ row % 8), widen_codes<IS_VALUES>({own.z, own.w}, scale));
    }
  }

  DEVICE void find_scores(float (&scores)[BANDS][KEYS / 8][4]) const {
    const u32 lane = fresh_thread_x() % 32;
    const u32 query = queries + (first_own_row() + lane % 16) * ROW_BYTES + 16 * (lane / 16 ^ lane % 8);
    const u32 key = keys + (lane / 16 * 8 + lane % 8) * ROW_BYTES + 16 * (lane / 8 % 2 ^ lane % 8);
#pragma unroll
    for (u32 step = 0; step < SIZE / 16; step++) {
      const auto at_step = [&](u32 address) { return (address ^ step % 4 * 32) + step / 4 * 128; };
      Octet<half2> a[BANDS];
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        a[band] = bit_cast<Octet<half2>>(ldmatrix_x4(at_step(query) + 16 * band * ROW_BYTES));
#pragma unroll
      for (int n = 0; n < KEYS / 8; n += 2) {
        const auto b = bit_cast<Octet<half2>>(ldmatrix_x4(at_step(key) + 8 * n * ROW_BYTES));
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
          mma_m16n8k16(scores[band][n], a[band].pairs, {b.pairs[0], b.pairs[1]});
          mma_m16n8k16(scores[band][n + 1], a[band].pairs, {b.pairs[2], b.pairs[3]});
        }
      }
    }
  }

  DEVICE void mask(float (&scores)[BANDS][KEYS / 8][4], int first_key) const {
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

  // Turns scores into weights, relative to the largest score so far.
  DEVICE void exponentiate(float (&scores)[BANDS][KEYS / 8][4]) {
#pragma unroll
    for (int row = 0; row < 2 * BANDS; row++) {
      const int band = row / 2, half = row % 2;
      const auto score = [&](int i) -> float& { return scores[band][i / 2][2 * half + i % 2]; };
      float new_largest = largest[band][half];
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) new_largest = fmaxf(new_largest, score(i));
      new_largest = across_lanes<4>(new_largest, Largest{});
      const float factor = ex2_approx((largest[band][half] - new_largest) * p.score_scale);
      largest[band][half] = new_largest, total[band][half] *= factor;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++)
        total[band][half] += score(i) = ex2_approx(fmaf(score(i), p.score_scale, -new_largest * p.score_scale));
#pragma unroll
      for (int i = 0; i < SIZE / 4; i++) sums[band][i / 2][2 * half + i % 2] *= factor;
    }
  }

  // Heads of 128 use every register. ptxas spills some unless it is kept from moving loads up across this step.
#if __CUDA_ARCH__ == 1000
  static constexpr int FENCED_STEP = 1;
#else
  static constexpr int FENCED_STEP = 2;
#endif

  DEVICE void add_values(const float (&weights)[BANDS][KEYS / 8][4]) {
    const u32 lane = fresh_thread_x() % 32, value = values + lane % 16 * ROW_BYTES + 16 * (lane / 16 ^ lane % 8);
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
      if (SIZE == 128 && step == FENCED_STEP) __syncwarp();
      nv_bfloat162 a[BANDS][4];
#pragma unroll
      for (int i = 0; i < 4 * BANDS; i++) {
        const float* pair = &weights[i / 4][2 * step + i / 2 % 2][i % 2 * 2];
        a[i / 4][i % 4] = __floats2bfloat162_rn(pair[0], pair[1]);
      }
#pragma unroll
      for (u32 n = 0; n < SIZE / 8; n += 2) {
        const u32 address = (value ^ n % 8 * 16) + n / 8 * 128 + 16 * step * ROW_BYTES;
        const auto b = bit_cast<Octet<nv_bfloat162>>(ldmatrix_x4_trans(address));
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
          mma_m16n8k16(sums[band][n], a[band], {b.pairs[0], b.pairs[1]});
          mma_m16n8k16(sums[band][n + 1], a[band], {b.pairs[2], b.pairs[3]});
        }
      }
    }
  }

  DEVICE void write_results() const {
#pragma unroll
    for (int i = 0; i < 2 * BANDS; i++) {
      const int band = i / 2, half = i % 2, row = own_row(band, half), t = fresh_thread_x() % 4;
      const float denominator = across_lanes<4>(total[band][half], Sum{}), factor = 1 / denominator;
      if (row >= tile.rows) continue;
      const int head = head_of(row), split = tile.split, splits = tile.splits;
      u32* out = p.out + head * (p.head_size / 2) + t;
      float2* part = reinterpret_cast<float2*>(p.parts + (head * p.most_splits + split) * PART_WORDS);
#pragma unroll
      for (int n = 0; n < SIZE / 8; n++) {
        const float low = sums[band][n][2 * half], high = sums[band][n][2 * half + 1];
        if (8 * n >= p.head_size) break;
        if (splits == 1) out[4 * n] = bit_cast<u32>(__floats2bfloat162_rn(low * factor, high * factor));
        if (splits > 1) part[4 * n + t] = {low, high};
      }
      if (splits > 1 && t == 0) part[SIZE / 2] = {largest[band][half] * p.score_scale, denominator};
      if (split + t + head % p.heads == 0) p.counts[head / p.heads] = splits;
    }
  }

  DEVICE void run() {
    const auto has_rows = [&] { return tile.first_row + first_own_row() < tile.rows; };
#pragma unroll
    for (auto& halves : largest) halves[0] = halves[1] = -1e30f;
    int first_key = tile.first_key;
    fetch_queries();
    if (first_key < tile.end_key) BITS == 8 ? fetch_codes(first_key) : fetch_block(false, first_key);
#pragma unroll 1
    for (; first_key < tile.end_key; first_key += KEYS) {
      cp_async_wait_all();
      __syncthreads();
      if constexpr (BITS == 8) {
        widen_block<false>(), widen_block<true>();
        if (first_key + KEYS < tile.end_key) fetch_codes(first_key + KEYS);
        __syncthreads();
      } else {
        fetch_block(true, first_key);
      }
      float scores[BANDS][KEYS / 8][4] = {};
      if (has_rows()) find_scores(scores);
      if constexpr (BITS == 16) {
        cp_async_wait_all();
        __syncthreads();
        if (first_key + KEYS < tile.end_key) fetch_block(false, first_key + KEYS);
      }
      if (!has_rows()) continue;
      if (first_key + KEYS - 1 > tile.earliest || tile.latest - first_key >= tile.window) mask(scores, first_key);
      exponentiate(scores);
      add_values(scores);
    }
    cp_async_wait_all();  // If this split had no blocks, its queries are still in flight.
    write_results();
  }
};
