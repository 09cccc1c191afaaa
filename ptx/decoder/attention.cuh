// What one warp does for attention. It needs no shared memory and no barrier. SIZE is the head size, rounded up to 64,
// 128 or 256.
#pragma once

#include "core/decode.cuh"
#include "decoder/params.cuh"
#include "decoder/reduce.cuh"
#include "wrappers/memory.cuh"

constexpr int TILE_KEYS = 16;

DEVICE const float* head_of(const Attend& p, int token, int head) {
  return p.qkv + (token * (p.heads + 2 * p.kv_heads) + head) * p.head_size;
}

DEVICE i64 cache_offset(const Attend& p, int kv_head, int position) {
  return (i64{kv_head} * p.capacity + position) * p.head_size;
}

// The RMS norm of a query or a key, if it has a `gain`, and then RoPE, which pairs each half of it with the other.
template <int SIZE>
DEVICE void rotate(const Attend& p, const float* head, const float* gain, int position, half* out) {
  const int lane = threadIdx.x % 32, pairs = p.head_size / 2;
  float2 values[SIZE / 64];
  float angles[SIZE / 64], squares = 0;
#pragma unroll
  for (int n = 0; n < SIZE / 64; n++) {
    const int i = min(32 * n + lane, pairs - 1);
    const float a = head[i], b = head[pairs + i];
    if (i == 32 * n + lane) squares += a * a + b * b;
    values[n] = {gain ? a * gain[i] : a, gain ? b * gain[pairs + i] : b};
    const double turns = position * p.turns[i];
    angles[n] = 6.2831853f * float(turns - rint(turns));
  }
  const float scale = p.rope_gain * (gain ? rsqrtf(across_lanes(squares, Sum{}) / p.head_size + p.epsilon) : 1);
#pragma unroll
  for (int n = 0; n < SIZE / 64; n++) {
    const float cosine = scale * __cosf(angles[n]), sine = scale * __sinf(angles[n]);
    const auto [a, b] = values[n];
    if (const int i = 32 * n + lane; i < pairs) out[i] = a * cosine - b * sine, out[pairs + i] = b * cosine + a * sine;
  }
}

template <int SIZE>
DEVICE void cache_key(const Attend& p, int token, int kv_head, int position) {
  rotate<SIZE>(p, head_of(p, token, p.heads + kv_head), p.key_gain, position,
               p.keys + cache_offset(p, kv_head, position));
}

DEVICE void cache_value(const Attend& p, int token, int kv_head, int position) {
  const float* value = head_of(p, token, p.heads + p.kv_heads + kv_head);
  nv_bfloat16* out = p.values + cache_offset(p, kv_head, position);
  for (int i = 8 * (threadIdx.x % 32); i < p.head_size; i += 256) {
    float quads[2][4];
    load_aligned(quads, reinterpret_cast<const u8*>(value + i));
    const uint2 low = round_to_16_bits(quads[0], Type::bfloat16), high = round_to_16_bits(quads[1], Type::bfloat16);
    *reinterpret_cast<uint4*>(out + i) = {low.x, low.y, high.x, high.y};
  }
}

struct Query {
  const half* values;
  int position;
};

// A softmax that takes its keys a tile at a time, for 16 queries that share them. Lane 4g+t has queries g and g+8.
//
// Keys and values go from memory straight into a tensor core's registers, 16 bytes at a time. That permutes the columns
// of a head, which a score does not mind. Of each 64 columns of a result, a lane ends up with 16t to 16t+15.
template <int SIZE>
struct Attention {
  const Attend& p;
  int kv_head;
  int last_key;  // that may be read. Those after it, and columns past the head's, repeat others and count for nothing

  float largest[2] = {-1e30f, -1e30f};  // of the scores so far, which are powers of two
  float total[2] = {};                  // of this lane's odds, relative to that
  float sums[SIZE / 64][8][4] = {};

  // Of query g or g+8, column 64 * piece + 16t + i.
  DEVICE float sum(int query, int piece, int i) const { return sums[piece][i % 8][2 * query + i / 8]; }

  template <class Element>
  DEVICE uint4 read(const Element* cache, int key, int column) const {
    const Element* row = cache + cache_offset(p, kv_head, min(key, last_key));
    return *reinterpret_cast<const uint4*>(row + (column < p.head_size ? column : 0));
  }

  // Only a hint, so it may come before griddepcontrol_wait.
  DEVICE void prefetch(int first) const {
    const int lane = threadIdx.x % 32, key = first + lane % TILE_KEYS;
    const u8* cache = lane < TILE_KEYS ? reinterpret_cast<u8*>(p.keys) : reinterpret_cast<u8*>(p.values);
#pragma unroll
    for (int column = 0; column < SIZE; column += 64) {
      if (key <= last_key && column < p.head_size) prefetch_l2(cache + 2 * (cache_offset(p, kv_head, key) + column));
    }
  }

  DEVICE void take(const Query (&queries)[2], int first) {
    float scores[2][4] = {};
    find_scores(scores, queries, first);
    nv_bfloat162 odds[4];
#pragma unroll
    for (int query = 0; query < 2; query++) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int key = first + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
        const bool is_seen = key <= last_key && u32(queries[query].position - key) < u32(p.window);
        own[i] = is_seen ? scores[i / 2][2 * query + i % 2] * (1.442695f * rsqrtf(p.head_size)) : -INFINITY;
      }
      raise_largest(query, across_lanes<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])), Largest{}));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        odds[i + query] = __floats2bfloat162_rn(exp2f(own[i] - largest[query]), exp2f(own[i + 1] - largest[query]));
        total[query] += __low2float(odds[i + query]) + __high2float(odds[i + query]);
      }
    }
    add_values(odds, first);
  }

 private:
  DEVICE void find_scores(float (&scores)[2][4], const Query (&queries)[2], int first) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll 4  // with more, the largest heads run out of registers
    for (int start = 0; start < SIZE; start += 32) {
      const int column = start + 8 * t;
      const auto octet = [&](const Query& query) {
        return bit_cast<Octet<half2>>(column < p.head_size ? *reinterpret_cast<const uint4*>(query.values + column)
                                                           : uint4{});
      };
      const Octet<half2> upper = octet(queries[0]), lower = octet(queries[1]);
#pragma unroll
      for (int n = 0; n < 2; n++) {
        multiply_add(scores[n], upper, lower, bit_cast<Octet<half2>>(read(p.keys, first + 8 * n + g, column)));
      }
    }
  }

  DEVICE void raise_largest(int query, float score) {
    const float raised = fmaxf(largest[query], score), factor = exp2f(largest[query] - raised);
    largest[query] = raised, total[query] *= factor;
#pragma unroll
    for (int n = 0; n < SIZE / 4; n++) sums[n / 16][n / 2 % 8][2 * query + n % 2] *= factor;
  }

  DEVICE void add_values(const nv_bfloat162 (&odds)[4], int first) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int piece = 0; piece < SIZE / 64; piece++) {
      u32 words[4][4];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const uint4 octet = read(p.values, first + n / 2 * 8 + 2 * t + n % 2, 64 * piece + 8 * g);
        memcpy(words[n], &octet, sizeof octet);
      }
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const auto of_two_keys = [&](int n) {
          return bit_cast<nv_bfloat162>(prmt(words[n][i / 2], words[n + 1][i / 2], i % 2 ? 0x7632 : 0x5410));
        };
        mma_m16n8k16(sums[piece][i], odds, {of_two_keys(0), of_two_keys(2)});
      }
    }
  }
};
