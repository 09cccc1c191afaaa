// What one warp does for one token's attention: a tile of 16 keys, for up to 8 queries that share them.
#pragma once

#include "core/decode.cuh"
#include "decoder/kv_cache.cuh"

constexpr int TILE_KEYS = 16;  // a tile starts at a multiple of this, and so lies within a page

// A lane's share of a tile of keys and of their values: octets that go from memory straight into a tensor core's
// registers. That permutes the columns of a head, which a score does not mind.
//
//   keys     n: one of 2 keys     run: of 32 columns
//   values   n: one of 4 keys     run: of 64 columns
struct Tile {
  const AttentionParams& p;
  int first;
  const u16* keys;  // from the first on
  const int g = fresh_thread_x() % 32 / 4, t = fresh_thread_x() % 4;

  DEVICE int key(bool is_value, int n) const { return first + (is_value ? n / 2 * 8 + 2 * t + n % 2 : 8 * n + g); }

  // Those past the head's repeat others, and count for nothing.
  DEVICE int column(bool is_value, int run) const {
    const int column = is_value ? 64 * run + 8 * g : 32 * run + 8 * t;
    return column < p.head_size ? column : 0;
  }

  DEVICE uint4 read(bool is_value, int key, int run) const {
    const u16* start = keys + (is_value ? KvCache{p}.value_offset() : 0);
    return ld_global(reinterpret_cast<const uint4*>(start + ((key - first) * p.head_size + column(is_value, run))));
  }

  // With zeros for keys from `end` on.
  DEVICE uint4 read_before(int end, bool is_value, int n, int run) const {
    return key(is_value, n) < end ? read(is_value, key(is_value, n), run) : uint4{};
  }
};

// The softmax over one tile. Lane 4g+t has query g. It sums PIECES runs of the values, and ends up with columns 16t to
// 16t+15 of each.
template <int SIZE, int PIECES>
struct TileAttention {
  float largest;                  // of the scores, which are powers of two
  float total = 0;                // of this lane's weights, relative to that
  float sums[PIECES][4][4] = {};  // the places of a tensor core's rows 8 to 15 hold further columns

  DEVICE float sum(int piece, int i) const { return sums[piece][i % 8 / 2][i % 2 * 2 + i / 8]; }

  // `query` is in shared memory, and read(is_value, n, run) gives the tile's octets.
  template <class Read>
  DEVICE TileAttention(const u16* query, int position, const Tile& tile, Read read) {
    const AttentionParams& p = tile.p;
    float scores[2][4] = {}, own[4];
    find_scores(scores, query, tile, read);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const bool is_seen = u32(position - tile.key(true, i)) < u32(p.window);
      own[i] = is_seen ? scores[i / 2][i % 2] * p.score_scale : -INFINITY;
    }
    largest = fmaxf(-1e30f, across_lanes<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])), Largest{}));
    nv_bfloat162 weights[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      weights[i] = __floats2bfloat162_rn(ex2_approx(own[i] - largest), ex2_approx(own[i + 1] - largest));
      total += __low2float(weights[i]) + __high2float(weights[i]);
    }
    add_values(weights, read);
  }

 private:
  template <class Read>
  DEVICE void find_scores(float (&scores)[2][4], const u16* query, const Tile& tile, Read read) const {
#pragma unroll 4  // with more, the largest heads run out of registers
    for (int start = 0; start < SIZE; start += 32) {
      const int column = start + 8 * tile.t;
      Octet<half2> octet = {};
      if (column < tile.p.head_size) octet = bit_cast<Octet<half2>>(ld_shared<uint4>(shared_address(query + column)));
#pragma unroll
      for (int n = 0; n < 2; n++)
        multiply_add(scores[n], octet, octet, bit_cast<Octet<half2>>(read(false, n, start / 32)));
    }
  }

  template <class Read>
  DEVICE void add_values(const nv_bfloat162 (&weights)[4], Read read) {
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      u32 words[4][4];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const uint4 octet = read(true, n, piece);
        memcpy(words[n], &octet, sizeof octet);
      }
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
