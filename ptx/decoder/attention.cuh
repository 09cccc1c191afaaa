// One warp's share of one token's attention. It takes tiles of 16 keys, for up to 8 query heads that share them.
#pragma once

#include "core/decode.cuh"
#include "decoder/kv_cache.cuh"

constexpr int TILE_KEYS = 16;  // A tile starts at a multiple of this, and so lies within one page.

// Returns whether the span that starts at `position` is one that sparse attention leaves to flash attention.
DEVICE bool is_dense_span(const AttentionParams& p, int position) {
  return position + PAGE_TOKENS <= p.dense_positions;
}

// A lane's octets of a tile's keys or values, for PIECES times 64 columns. Their loads are in flight together.
template <int PIECES>
struct Octets {
  uint4 words[4 * PIECES];
};

// A tile of keys and their values, whose octets go from memory straight into a tensor core's registers. That permutes
// the columns of a head, which does not change a score.
//
//   octet i of keys     is of key i % 2 of a lane's 2, in run i / 2 of 32 columns
//   octet i of values   is of key i % 4 of a lane's 4, in run i / 4 of 64 columns
struct Tile {
  const AttentionParams& p;
  int first;
  const u16* keys;  // This points to key number `first`.
  const int g = fresh_thread_x() % 32 / 4, t = fresh_thread_x() % 4;

  DEVICE int key(bool is_value, int i) const {
    return first + (is_value ? i % 4 / 2 * 8 + 2 * t + i % 2 : i % 2 * 8 + g);
  }

  DEVICE int column(bool is_value, int i, int start) const {
    return start + (is_value ? i / 4 * 64 + 8 * g : i / 2 * 32 + 8 * t);
  }

  // Loads keys or values from column `start` on, with zeros past the end of the head and for keys that are not wanted.
  template <int PIECES, class IsWanted>
  DEVICE Octets<PIECES> read(bool is_value, int start, IsWanted is_wanted) const {
    const u16* rows = keys + ((is_value ? KvCache{p}.value_offset() : 0) + column(is_value, 0, start));
    Octets<PIECES> octets;
#pragma unroll
    for (int i = 0; i < 4 * PIECES; i++) {
      const u16* row = rows + (key(is_value, i) - first) * p.head_size;
      const uint4* address = reinterpret_cast<const uint4*>(row) + (is_value ? i / 4 * 8 : i / 2 * 4);
      const bool is_there = column(is_value, i, start) < p.head_size && is_wanted(key(is_value, i));
      octets.words[i] = is_there ? ld_global_evict_first(address) : uint4{};
    }
    return octets;
  }
};

// An online softmax over some tiles. Lane 4g+t has query g. It sums PIECES runs of the values, and ends up with columns
// 16t to 16t+15 of each.
template <int SIZE, int PIECES>
struct WarpAttention {
  float largest = -1e30f;         // This is the largest score so far. Scores are in base 2.
  float total = 0;                // This sums this lane's weights, relative to the largest.
  float sums[PIECES][4][4] = {};  // The tensor core's rows 8 to 15 hold further columns.

  DEVICE float sum(int piece, int i) const { return sums[piece][i % 8 / 2][i % 2 * 2 + i / 8]; }

  // Writes this lane's sums times `scale` as bfloat16, for those of its columns that are less than `columns`.
  DEVICE void write(u32* out, float scale, int columns) const {
#pragma unroll
    for (int n = 0; n < 2 * PIECES; n++) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const auto value = [&](int half) { return sum(n / 2, n % 2 * 8 + 2 * i + half) * scale; };
        words[i] = bit_cast<u32>(__floats2bfloat162_rn(value(0), value(1)));
      }
      const u32 pair = n / 2 * 32 + fresh_thread_x() % 4 * 8 + n % 2 * 4;
      if (2 * pair < columns) *reinterpret_cast<uint4*>(out + pair) = {words[0], words[1], words[2], words[3]};
    }
  }

  // Adds one tile. `query` is in shared memory, and read(is_value, start) returns the tile's Octets from a column on.
  template <bool IS_FIRST, class Read>
  DEVICE void add(const u16* query, int position, int window, const Tile& tile, Read read) {
    const AttentionParams& p = tile.p;
    float scores[2][4] = {}, own[4];
    find_scores(scores, query, tile, read);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool is_seen = u32(position - tile.key(true, i)) < u32(window);
      own[i] = is_seen ? scores[i / 2][i % 2] * p.score_scale : -INFINITY;
    }
    const float before = largest;
    largest = fmaxf(before, across_lanes<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])), Largest{}));
    if constexpr (!IS_FIRST) rescale(ex2_approx(before - largest));
    nv_bfloat162 weights[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      weights[i] = __floats2bfloat162_rn(ex2_approx(own[i] - largest), ex2_approx(own[i + 1] - largest));
      total += __low2float(weights[i]) + __high2float(weights[i]);
    }
    add_values(weights, read(true, 0));
  }

 private:
  DEVICE void rescale(float factor) {
    total *= factor;
#pragma unroll
    for (int i = 0; i < 16 * PIECES; i++) sums[i / 16][i / 4 % 4][i % 4] *= factor;
  }

  template <class Read>
  DEVICE void find_scores(float (&scores)[2][4], const u16* query, const Tile& tile, Read read) const {
#pragma unroll 1
    for (int start = 0; start < SIZE; start += 64 * PIECES) {
      const Octets<PIECES> keys = read(false, start);
#pragma unroll
      for (int run = 0; run < 2 * PIECES; run++) {
        const int column = start + 32 * run + 8 * tile.t;
        Octet<half2> own = {};
        if (column < tile.p.head_size) own = bit_cast<Octet<half2>>(ld_shared<uint4>(shared_address(query + column)));
#pragma unroll
        for (int n = 0; n < 2; n++) multiply_add(scores[n], own, own, bit_cast<Octet<half2>>(keys.words[2 * run + n]));
      }
    }
  }

  DEVICE void add_values(const nv_bfloat162 (&weights)[4], const Octets<PIECES>& values) {
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      u32 words[4][4];
      memcpy(words, values.words + 4 * piece, sizeof words);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const auto of_two_keys = [&](int n) {
          return bit_cast<nv_bfloat162>(prmt(words[n][i / 2], words[n + 1][i / 2], i % 2 ? 0x7632 : 0x5410));
        };
        const int swap = i % 2;
        mma_m16n8k16(sums[piece][i / 2], {weights[swap], weights[1 ^ swap], weights[2 ^ swap], weights[3 ^ swap]},
                     {of_two_keys(0), of_two_keys(2)});
      }
    }
  }
};
