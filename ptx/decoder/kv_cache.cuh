// The paged KV cache, and how a token's heads get there. SIZE is the head size, rounded up to 64, 128, 256 or 512.
#pragma once

#include "decoder/links.cuh"
#include "decoder/params.cuh"
#include "decoder/reduce.cuh"

// The cached keys and values of one sequence in one layer.
struct KvCache {
  const AttentionParams& p;
  u16* const* pages;

  // Returns the address of one head at one position, which the page's later positions follow. `head` counts the heads
  // of keys, and then those of values.
  DEVICE u16* at(int head, u32 position) const {
    return reinterpret_cast<u16*>(layer_in_page(position)) + row_of(head, position) * p.head_size;
  }

  // Returns the distance from a key to its value, in elements.
  DEVICE int value_offset() const { return p.kv_heads * PAGE_TOKENS * p.head_size; }

  DEVICE u8* layer_in_page(u32 position) const {
    return reinterpret_cast<u8*>(pages[position / PAGE_TOKENS]) + p.cache_offset;
  }
  DEVICE static u32 row_of(int head, u32 position) { return head * PAGE_TOKENS + position % PAGE_TOKENS; }
};

// A warp rounds one head of a token's `qkv` to 16 bits, and calls write(column, bits) for each column. It first gets any
// RMS norm. A query or a key then gets RoPE, which pairs each column of its first half with one of its second.
template <int SIZE, class Link, class Write>
DEVICE void prepare_head(const AttentionParams& p, Link& link, int token, int head, int position, Write write) {
  const int lane = fresh_thread_x() % 32, pairs = p.head_size / 2;
  const bool is_value = head >= p.heads + p.kv_heads;
  const float* norm = is_value ? nullptr : head < p.heads ? p.query_norm : p.key_norm;
  const bool has_offset = p.key_offset && head >= p.heads && !is_value;
  float2 gains[SIZE / 64], offsets[SIZE / 64], rotations[SIZE / 64], values[SIZE / 64];
#pragma unroll
  for (int n = 0; n < SIZE / 64; n++) {
    const int i = min(32 * n + lane, pairs - 1), key_column = (head - p.heads) * p.head_size + i;
    gains[n] = norm ? float2{norm[i], norm[pairs + i]} : float2{1, 1};
    offsets[n] = has_offset ? float2{p.key_offset[key_column], p.key_offset[key_column + pairs]} : float2{};
    const double cycles = position * p.frequencies[i];
    const float angle = 6.2831853f * float(cycles - rint(cycles));
    rotations[n] = is_value ? float2{1, 0} : float2{p.rope_gain * __cosf(angle), p.rope_gain * __sinf(angle)};
  }

  const int source = is_value && p.keys_are_values ? head - p.kv_heads : head;
  const u32* words = p.qkv + token * p.qkv_pitch + source * p.head_size + lane;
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
  const bool is_normed = is_value ? p.norms_values : norm != nullptr;
  const float scale = is_normed ? inverse_rms(across_lanes(squares, Sum{}), p.head_size, p.epsilon) : 1;
#pragma unroll
  for (int n = 0; n < SIZE / 64; n++) {
    const float a = values[n].x * scale * gains[n].x, b = values[n].y * scale * gains[n].y;
    const auto [cosine, sine] = rotations[n];
    const Type type = is_value ? Type::bfloat16 : Type::float16;
    if (const int i = 32 * n + lane; i < pairs) {
      write(i, round_to_16_bits(a * cosine - b * sine - offsets[n].x, type));
      write(pairs + i, round_to_16_bits(b * cosine + a * sine - offsets[n].y, type));
    }
  }
}
