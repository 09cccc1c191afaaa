// What one warp does for attention. It needs no shared memory and no barrier. SIZE is the head size, rounded up to 64,
// 128 or 256.
#pragma once

#include "core/decode.cuh"
#include "decoder/links.cuh"
#include "decoder/params.cuh"
#include "decoder/reduce.cuh"

constexpr int TILE_KEYS = 16;

DEVICE i64 cache_offset(const Attend& p, int kv_head, int position) {
  return (i64{kv_head} * p.capacity + position) * p.head_size;
}

// Where a head of keys or of values, counted as in `qkv`, has a position in the cache.
DEVICE u16* cached_head(const Attend& p, int head, int position) {
  const int kv_head = head - p.heads;
  return kv_head < p.kv_heads ? p.keys + cache_offset(p, kv_head, position)
                              : p.values + cache_offset(p, kv_head - p.kv_heads, position);
}

// Rounds one head of `qkv`, for write(column, bits). A query or a key first gets its RMS norm, if it has a gain, and
// RoPE, which pairs each half of it with the other.
template <int SIZE, class Link, class Write>
DEVICE void prepare_head(const Attend& p, Link& link, int token, int head, int position, Write write) {
  const int lane = fresh_thread_x() % 32, pairs = p.head_size / 2;
  const bool is_value = head >= p.heads + p.kv_heads;
  const float* gain = is_value ? nullptr : head < p.heads ? p.query_gain : p.key_gain;
  float2 gains[SIZE / 64], turned[SIZE / 64], values[SIZE / 64];
#pragma unroll
  for (int n = 0; n < SIZE / 64; n++) {
    const int i = min(32 * n + lane, pairs - 1);
    gains[n] = gain ? float2{gain[i], gain[pairs + i]} : float2{1, 1};
    const double turns = position * p.turns[i];
    const float angle = 6.2831853f * float(turns - rint(turns));
    turned[n] = is_value ? float2{1, 0} : float2{p.rope_gain * __cosf(angle), p.rope_gain * __sinf(angle)};
  }

  const u32* words = p.qkv + (token * (p.heads + 2 * p.kv_heads) + head) * p.head_size + lane;
  link.receive([&] {
#pragma unroll
    for (int n = 0; n < SIZE / 64; n++) {
      const auto value = [&](int start) { return bit_cast<float>(link.read(words + start, 32 * n + lane < pairs)); };
      values[n] = {value(32 * n), value(pairs + 32 * n)};
    }
  });
  float squares = 0;
#pragma unroll
  for (const auto [a, b] : values) squares += a * a + b * b;
  const float scale = gain ? inverse_rms(across_lanes(squares, Sum{}), p.head_size, p.epsilon) : 1;
#pragma unroll
  for (int n = 0; n < SIZE / 64; n++) {
    const float a = values[n].x * scale * gains[n].x, b = values[n].y * scale * gains[n].y;
    const auto [cosine, sine] = turned[n];
    const Type type = is_value ? Type::bfloat16 : Type::float16;
    if (const int i = 32 * n + lane; i < pairs) {
      write(i, round_to_16_bits(a * cosine - b * sine, type));
      write(pairs + i, round_to_16_bits(b * cosine + a * sine, type));
    }
  }
}

struct Query {
  const u16* values;
  int position;
};

// A lane's share of a tile of keys and of their values: octets that go from memory straight into a tensor core's
// registers. That permutes the columns of a head, which a score does not mind.
//
//   keys     n: one of 2 keys     run: of 32 columns
//   values   n: one of 4 keys     run: of 64 columns
struct Tile {
  const Attend& p;
  int kv_head, first;
  const int g = fresh_thread_x() % 32 / 4, t = fresh_thread_x() % 4;

  DEVICE int key(bool is_value, int n) const { return first + (is_value ? n / 2 * 8 + 2 * t + n % 2 : 8 * n + g); }

  // Those past the head's repeat others, and count for nothing.
  DEVICE int column(bool is_value, int run) const {
    const int column = is_value ? 64 * run + 8 * g : 32 * run + 8 * t;
    return column < p.head_size ? column : 0;
  }

  DEVICE uint4 read(bool is_value, int key, int run) const {
    const u16* start = (is_value ? p.values : p.keys) + cache_offset(p, kv_head, first);
    return ld_global(reinterpret_cast<const uint4*>(start + ((key - first) * p.head_size + column(is_value, run))));
  }

  // With zeros for keys from `end` on.
  DEVICE uint4 read_before(int end, bool is_value, int n, int run) const {
    return key(is_value, n) < end ? read(is_value, key(is_value, n), run) : uint4{};
  }
};

// A softmax that takes its keys a tile at a time, for 8 or 16 queries that share them. Lane 4g+t has query g, and with
// QUERIES = 2 also g+8. It sums PIECES runs of the values, and ends up with columns 16t to 16t+15 of each.
template <int SIZE, int QUERIES, int PIECES>
struct Attention {
  float largest[2] = {-1e30f, -1e30f};      // of the scores so far, which are powers of two
  float total[2] = {};                      // of this lane's odds, relative to that
  float sums[PIECES][4 * QUERIES][4] = {};  // with one query, the places of the second hold further columns

  DEVICE float& sum(int query, int piece, int i) {
    return QUERIES == 2 ? sums[piece][i % 8][2 * query + i / 8] : sums[piece][i % 8 / 2][i % 2 * 2 + i / 8];
  }

  // read(is_value, n, run) gives the tile's octets.
  template <class Read>
  DEVICE void take(const Query (&queries)[QUERIES], const Tile& tile, Read read) {
    const Attend& p = tile.p;
    float scores[2][4] = {};
    find_scores(scores, queries, tile, read);
    nv_bfloat162 odds[4] = {};
#pragma unroll
    for (int query = 0; query < QUERIES; query++) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const bool is_seen = u32(queries[query].position - tile.key(true, i)) < u32(p.window);
        own[i] = is_seen ? scores[i / 2][2 * query + i % 2] * (1.442695f * rsqrtf(p.head_size)) : -INFINITY;
      }
      raise_largest(query, across_lanes<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])), Largest{}));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        odds[i + query] =
            __floats2bfloat162_rn(ex2_approx(own[i] - largest[query]), ex2_approx(own[i + 1] - largest[query]));
        total[query] += __low2float(odds[i + query]) + __high2float(odds[i + query]);
      }
    }
    add_values(odds, read);
  }

 private:
  template <class Read>
  DEVICE void find_scores(float (&scores)[2][4], const Query (&queries)[QUERIES], const Tile& tile, Read read) const {
#pragma unroll 4  // with more, the largest heads run out of registers
    for (int start = 0; start < SIZE; start += 32) {
      const int column = start + 8 * tile.t;
      const auto octet = [&](const Query& query) {
        if (column >= tile.p.head_size) return Octet<half2>{};
        // One token's are in shared memory. Reading them each time leaves their registers free.
        return bit_cast<Octet<half2>>(QUERIES == 1 ? ld_shared<uint4>(shared_address(query.values + column))
                                                   : *reinterpret_cast<const uint4*>(query.values + column));
      };
      const Octet<half2> upper = octet(queries[0]), lower = QUERIES == 1 ? upper : octet(queries[QUERIES - 1]);
#pragma unroll
      for (int n = 0; n < 2; n++) {
        multiply_add(scores[n], upper, lower, bit_cast<Octet<half2>>(read(false, n, start / 32)));
      }
    }
  }

  DEVICE void raise_largest(int query, float score) {
    const float raised = fmaxf(largest[query], score), factor = ex2_approx(largest[query] - raised);
    largest[query] = raised, total[query] *= factor;
#pragma unroll
    for (int n = 0; n < 16 * PIECES; n++) sum(query, n / 16, n % 16) *= factor;
  }

  template <class Read>
  DEVICE void add_values(const nv_bfloat162 (&odds)[4], Read read) {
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
        const int swap = QUERIES == 1 && i % 2;
        mma_m16n8k16(sums[piece][i * QUERIES / 2], {odds[swap], odds[1 ^ swap], odds[2 ^ swap], odds[3 ^ swap]},
                     {of_two_keys(0), of_two_keys(2)});
      }
    }
  }
};
