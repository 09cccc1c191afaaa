// The 8-bit KV cache. One head of one token is a row of int8 codes, and a scale that they are multiplied by.
//
//   a layer's part of a page:   codes [keys, values][kv head][PAGE_TOKENS][head_size]
//                               scales [keys, values][kv head][PAGE_TOKENS]
//
// A scale has the type that its row is widened to: float16 for a key, and bfloat16 for a value. It is stored twice in a
// word, so that one instruction multiplies two columns by it.
//
// Keys have a few large columns, which would leave the others few codes. So keys and queries are both rotated first,
// which spreads those out and changes no score.
#pragma once

#include "core/decode.cuh"
#include "decoder/kv_cache.cuh"

// One head of one token, across a warp. A lane has every 32nd column, with zeros past the end of the head.
template <int SIZE>
struct HeadInLanes {
  float values[SIZE / 32];

  DEVICE HeadInLanes(const u16* row, int head_size, Type type) {
#pragma unroll
    for (int n = 0; n < SIZE / 32; n++) {
      const int column = 32 * n + threadIdx.x % 32;
      values[n] = column < head_size ? load_float(reinterpret_cast<const u8*>(row + column), type) : 0;
    }
  }

  // Applies an orthonormal Hadamard transform to each block of columns. A block's size is the largest power of two that
  // divides the head's.
  DEVICE void rotate(int head_size) {
    const int block = head_size & -head_size;
#pragma unroll
    for (int bit = 1; bit < SIZE; bit *= 2) {
      if (bit >= block) break;
      float others[SIZE / 32];  // These are the columns that differ from this lane's in that bit.
#pragma unroll
      for (int n = 0; n < SIZE / 32; n++) {
        others[n] = bit < 32 ? __shfl_xor_sync(ALL_LANES, values[n], bit) : values[n ^ bit / 32];
      }
#pragma unroll
      for (int n = 0; n < SIZE / 32; n++) {
        values[n] = (32 * n + threadIdx.x % 32) & bit ? others[n] - values[n] : others[n] + values[n];
      }
    }
#pragma unroll
    for (float& value : values) value *= rsqrtf(block);
  }
};

// The heads count as in KvCache. The later positions of a page follow each address.
struct Int8Cache : KvCache {
  DEVICE u8* codes(int head, u32 position) const {
    return layer_in_page(position) + row_of(head, position) * p.head_size;
  }

  DEVICE u8* scale(int head, u32 position) const {
    return layer_in_page(position) + 2 * value_offset() + row_of(head, position) * sizeof(u32);
  }

  // A warp stores one head. A NaN or an infinity makes the scale one too, so it is not lost.
  template <int SIZE>
  DEVICE void write(int head, u32 position, const HeadInLanes<SIZE>& row) const {
    const int lane = threadIdx.x % 32;
    const Type type = head < p.kv_heads ? Type::float16 : Type::bfloat16;
    u32 largest = 0;  // Magnitudes are compared by their bits, since fmaxf would skip a NaN.
#pragma unroll
    for (const float value : row.values) largest = max(largest, bit_cast<u32>(value) & 0x7FFFFFFF);
    // The scale is rounded up, so that no code exceeds 127.
    const float exact = bit_cast<float>(__reduce_max_sync(ALL_LANES, largest)) * (1.f / 127);
    const half as_half = __float2half_ru(exact);
    const nv_bfloat16 as_bfloat16 = __float2bfloat16_ru(exact);
    const u32 bits = type == Type::float16 ? bit_cast<u16>(as_half) : bit_cast<u16>(as_bfloat16);
    const float rounded = type == Type::float16 ? __half2float(as_half) : __bfloat162float(as_bfloat16);
    if (lane == 0) store(scale(head, position), bits << 16 | bits);
    u8* out = codes(head, position);
#pragma unroll
    for (int n = 0; n < SIZE / 32; n++) {
      // In a row of zeros this divides 0 by 0, and the conversion turns that NaN into 0.
      const int code = __float2int_rn(__fdividef(row.values[n], rounded));
      if (32 * n + lane < p.head_size) out[32 * n + lane] = u8(max(-127, min(code, 127)));
    }
  }
};

// Returns eight codes times their scale, as float16 for a key or as bfloat16 for a value.
//
// An integer becomes a float by being put in the mantissa of one whose last place is worth 1. bfloat16 has room for
// only seven bits, so there the sign bit, which is worth -128, goes into a second number that is then subtracted.
template <bool IS_VALUE>
DEVICE uint4 widen_codes(uint2 codes, u32 scale) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 two =
        prmt(i < 2 ? codes.x : codes.y, 0, i % 2 ? 0x4342 : 0x4140);  // Each half has a code in its low byte.
    if constexpr (IS_VALUE) {
      const auto plus_128 = [&](u32 mask) { return bit_cast<nv_bfloat162>(two & mask | 0x43004300); };
      const nv_bfloat162 whole = __hsub2_rn(plus_128(0x007F007F), plus_128(0x00800080));
      words[i] = bit_cast<u32>(__hmul2_rn(whole, bit_cast<nv_bfloat162>(scale)));
    } else {
      constexpr u32 OFFSET = 0x64806480;  // Each half is 1024 + 128, and the XOR adds a code to it.
      const half2 whole = __hsub2_rn(bit_cast<half2>(two ^ OFFSET), bit_cast<half2>(OFFSET));
      words[i] = bit_cast<u32>(__hmul2_rn(whole, bit_cast<half2>(scale)));
    }
  }
  return {words[0], words[1], words[2], words[3]};
}
