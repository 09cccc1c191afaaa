// Brings a thread's share of x into registers as fp16, in the order of the decoded weights.
//
//   float16    as it is
//   NVFP4      decoded like a weight
//   bfloat16   times a power of two that puts its largest magnitude in [2^14, 2^15)
//   float32    likewise, as the sum of two fp16 terms
//
// The power of two belongs to a quad: the four lanes whose columns a tensor core sums together.
#pragma once

#include "decode.cuh"
#include "memory.cuh"
#include "params.cuh"

template <int OCTETS, int TERMS>
struct VectorPiece {
  Octet terms[TERMS][OCTETS];
  float unit;  // turns a sum of products with decoded weights into its true value
};

// Returns the power of two for a quad, given each lane's largest magnitude, and sets `unit` to undo it.
DEVICE float normalize(float largest, float& unit) {
  largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
  largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
  const int exponent = max(bit_cast<int>(largest) >> 23, 16);  // the floor keeps both factors normal
  unit = bit_cast<float>((exponent - 14) << 23) * DECODED_UNIT;
  return bit_cast<float>((2 * 127 + 14 - exponent) << 23);
}

// Reads OCTETS octets, STEP columns apart. Those at or past `end` are zeros.
// Unless ALIGNED, x may have any address and any column stride.
template <int OCTETS, int STEP, bool ALIGNED>
struct VectorReader {
  const Gemv& p;
  Batch batch;
  int first_column, end;

  DEVICE int column(int octet) const { return first_column + octet * STEP; }

  // Octets that are side by side end together, since K is a multiple of their total.
  DEVICE bool has(int octet) const { return column(STEP == 8 ? 0 : octet) < end; }

  template <class Element>
  DEVICE void read_dense(Element (&values)[OCTETS][8]) const {
    const u8* start = p.x.codes.at(batch);
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
      if constexpr (ALIGNED) {
        const uint4* source = reinterpret_cast<const uint4*>(start + i64{first_column} * sizeof(Element));
        uint4 words[sizeof(Element) / 2] = {};
#pragma unroll
        for (int j = 0; j < sizeof(Element) / 2; j++) {
          if (has(i)) words[j] = source[i * STEP * sizeof(Element) / 16 + j];
        }
        memcpy(values[i], words, sizeof words);
      } else {
#pragma unroll
        for (int j = 0; j < 8; j++) {
          values[i][j] = has(i) ? load<Element>(start + (column(i) + j) * p.x.codes.step) : Element{};
        }
      }
    }
  }

  DEVICE void read_float16(VectorPiece<OCTETS, 1>& x) const {
    half values[OCTETS][8];
    read_dense(values);
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++) x.terms[0][i].pairs[j] = {values[i][low_column(j)], values[i][high_column(j)]};
    }
    x.unit = DECODED_UNIT;
  }

  DEVICE static void convert_bfloat16(VectorPiece<OCTETS, 1>& x, const nv_bfloat16 (&values)[OCTETS][8]) {
    nv_bfloat162 pairs[OCTETS][4], largest = {};
    memcpy(pairs, values, sizeof pairs);
#pragma unroll
    for (int i = 0; i < OCTETS * 4; i++) largest = __hmax2(largest, __habs2(pairs[i / 4][i % 4]));
    const nv_bfloat162 gain = __float2bfloat162_rn(normalize(__hmax(largest.x, largest.y), x.unit));
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
      float scaled[8];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const u32 bits = bit_cast<u32>(pairs[i][j] * gain);
        scaled[2 * j] = bit_cast<float>(bits << 16);
        scaled[2 * j + 1] = bit_cast<float>(bits & 0xFFFF0000);
      }
#pragma unroll
      for (int j = 0; j < 4; j++) {
        x.terms[0][i].pairs[j] = __floats2half2_rn(scaled[low_column(j)], scaled[high_column(j)]);
      }
    }
  }

  DEVICE void read_float32(VectorPiece<OCTETS, 2>& x) const {
    float values[OCTETS][8], largest = 0;
    read_dense(values);
#pragma unroll
    for (int i = 0; i < OCTETS * 8; i++) largest = fmaxf(largest, fabsf(values[i / 8][i % 8]));
    const float gain = normalize(largest, x.unit);
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float low = values[i][low_column(j)] * gain, high = values[i][high_column(j)] * gain;
        const half2 head = __floats2half2_rn(low, high);
        x.terms[0][i].pairs[j] = head;
        x.terms[1][i].pairs[j] = __floats2half2_rn(low - __low2float(head), high - __high2float(head));
      }
    }
  }

  DEVICE void read_nvfp4(VectorPiece<OCTETS, 1>& x) const {
    const u8* codes = p.x.codes.at(batch) + first_column / 2;
    const u8* scales = p.x.scales.at(batch) + p.x.scale_column(first_column >> 4) +
                       p.x.scale_row(batch.outer * p.x_row.outer + batch.inner * p.x_row.inner);
    u32 words[OCTETS] = {};
    if constexpr (STEP == 8) {
      u32 bytes = 0;
      if (has(0)) {
        if constexpr (ALIGNED) {
#pragma unroll
          for (int i = 0; i < OCTETS; i += 4) {
            const uint4 four = load<uint4>(codes + 4 * i);
            memcpy(words + i, &four, sizeof four);
          }
          bytes = OCTETS == 4 ? load<u16>(scales) : load<u32>(scales);
        } else {
          const uint2 block = load_unaligned_block(codes);
          words[0] = block.x, words[1] = block.y, bytes = *scales;
        }
      }
#pragma unroll
      for (int i = 0; i < OCTETS; i++) x.terms[0][i] = decode_nth(i, words[i], bytes);
    } else {
      static_assert(STEP == 32);  // so every second octet is four blocks on: the next tile, if blocked
      const int tile_bytes = p.x.scale_column(4);
      u32 bytes[OCTETS] = {};
#pragma unroll
      for (int i = 0; i < OCTETS; i++) {
        if (has(i)) words[i] = load<u32>(codes + i * STEP / 2), bytes[i] = scales[i / 2 * tile_bytes + i % 2 * 2];
      }
#pragma unroll
      for (int i = 0; i < OCTETS; i++) x.terms[0][i] = decode_nth(0, words[i], bytes[i]);
    }
    x.unit = DECODED_UNIT * DECODED_UNIT;
  }
};

// Reads pieces of COUNT vectors. The whole warp must call this. The type is tested once, outside
// the loops, so that all of the loads are in flight together.
template <int COUNT, int OCTETS, int TERMS, class Reader>
DEVICE void read_vectors(VectorPiece<OCTETS, TERMS> (&x)[COUNT], const Reader (&readers)[COUNT], Type type) {
  if constexpr (TERMS == 2) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) readers[i].read_float32(x[i]);
  } else if (type == Type::bfloat16) {
    nv_bfloat16 values[COUNT][OCTETS][8];
#pragma unroll
    for (int i = 0; i < COUNT; i++) readers[i].read_dense(values[i]);
#pragma unroll
    for (int i = 0; i < COUNT; i++) Reader::convert_bfloat16(x[i], values[i]);
  } else if (type == Type::float16) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) readers[i].read_float16(x[i]);
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) readers[i].read_nvfp4(x[i]);
  }
}
