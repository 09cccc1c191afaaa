// Turns a thread's share of x into what a tensor core takes, in the order of the decoded weights.
//
//   reorder           16-bit values, as they are
//   lift_subnormals   float16 that has been reordered, times 2^10 if all of it is below 2
//   normalize         bfloat16 or float32, times a power of two that puts its largest magnitude in [2^14, 2^15),
//                     as one or two float16 terms
//
// The power of two belongs to all the lanes whose columns are summed together. So the whole warp must convert at once.
#pragma once

#include <type_traits>

#include "core/decode.cuh"

enum Lanes { WHOLE_WARP, EVERY_EIGHTH, FOUR_IN_A_ROW };

template <Lanes LANES>
DEVICE u32 largest_among(u32 value) {
  if (LANES == WHOLE_WARP) return __reduce_max_sync(ALL_LANES, value);
  constexpr int APART = LANES == EVERY_EIGHTH ? 8 : 1;
  value = max(value, __shfl_xor_sync(ALL_LANES, value, APART));
  return max(value, __shfl_xor_sync(ALL_LANES, value, 2 * APART));
}

template <class Element, int OCTETS, class Pair = half2>
struct VectorPiece {
  static constexpr int TERMS = std::is_same_v<Element, float> ? 2 : 1;
  static constexpr float FIXED_UNIT = std::is_same_v<Element, Nvfp4> ? DECODED_UNIT * DECODED_UNIT : DECODED_UNIT;

  Octet<Pair> terms[TERMS][OCTETS];
  float unit = FIXED_UNIT;  // A sum of products with decoded weights, times this, is its true value.

  // Returns the power of two, given the bits of each lane's largest magnitude, and makes `unit` undo it.
  template <Lanes LANES>
  DEVICE float choose_gain(u32 largest) {
    // The lower limit on the exponent keeps both the gain and the unit normal numbers.
    const u32 exponent = largest_among<LANES>(max(largest & 0x7F800000, 16 << 23));
    unit *= bit_cast<float>(exponent - (14 << 23));
    return bit_cast<float>((2 * 127u + 14 << 23) - exponent);
  }
};

// Eight consecutive values, as they lie in memory.
template <class Element>
struct RawOctet {
  u32 words[2 * sizeof(Element)];
};

template <>
struct RawOctet<Nvfp4> {
  u32 codes, scale;
};

template <class Element, int OCTETS>
DEVICE auto reorder(const RawOctet<Element> (&raw)[OCTETS]) {
  VectorPiece<Element, OCTETS, std::conditional_t<std::is_same_v<Element, half>, half2, nv_bfloat162>> x;
#pragma unroll
  for (int i = 0; i < OCTETS; i++) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
      const u32* words = raw[i].words;
      const u32 pair = NATIVE_FP4 ? words[j] : prmt(words[j / 2], words[j / 2 + 2], j % 2 ? 0x7632 : 0x5410);
      memcpy(&x.terms[0][i].pairs[j], &pair, sizeof pair);
    }
  }
  return x;
}

// A tensor core lines up its products as if a subnormal factor were 2^-14, and so may cut ten more bits from the
// others: up to 2^-35 of that factor's weight. Times 2^10, no float16 is subnormal. Where that could overflow, some
// |x| is 2 or more, and the accuracy bound's term of 2^-36 max|x| for each weight covers the loss.
//
// All of the pieces get the same unit.
template <Lanes LANES, int OCTETS, int PIECES>
DEVICE void lift_subnormals(VectorPiece<half, OCTETS> (&pieces)[PIECES]) {
  u32 bits = 0;
#pragma unroll
  for (const auto& x : pieces) {
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; i++) bits |= bit_cast<u32>(x.terms[0][i / 4].pairs[i % 4]);
  }
  const bool below_two = !largest_among<LANES>(bits & 0x40004000);  // That is each exponent's top bit.
  const half2 gain = below_two ? __float2half2_rn(0x1p10f) : __float2half2_rn(1);
#pragma unroll
  for (auto& x : pieces) {
    x.unit *= below_two ? 0x1p-10f : 1;
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; i++) x.terms[0][i / 4].pairs[i % 4] *= gain;
  }
}

// Only the first `count` octets are converted, and the others must be zeros.
template <Lanes LANES, int OCTETS>
DEVICE VectorPiece<nv_bfloat16, OCTETS> normalize(const RawOctet<nv_bfloat16> (&raw)[OCTETS], int count = OCTETS) {
  VectorPiece<nv_bfloat16, OCTETS> x;
  u32 largest = raw[0].words[0];
#pragma unroll
  for (int i = 1; i < 4 * OCTETS; i++) largest = max_abs_bf16x2(largest, raw[i / 4].words[i % 4]);
  const float wide_gain = x.template choose_gain<LANES>(max_abs_bf16x2(largest, largest << 16));
  const nv_bfloat162 gain = __high2bfloat162(bit_cast<nv_bfloat162>(wide_gain));
#pragma unroll
  for (int i = 0; i < OCTETS; i++) {
    x.terms[0][i] = bit_cast<Octet<half2>>(raw[i]);
    if (i >= count) continue;
    const auto value = [&](int column) {
      const u32 two = bit_cast<u32>(bit_cast<nv_bfloat162>(raw[i].words[column / 2]) * gain);
      return bit_cast<float>(column % 2 ? two & 0xFFFF0000 : two << 16);
    };
#pragma unroll
    for (int j = 0; j < 4; j++) x.terms[0][i].pairs[j] = __floats2half2_rn(value(low_column(j)), value(high_column(j)));
  }
  return x;
}

template <Lanes LANES, int OCTETS>
DEVICE VectorPiece<float, OCTETS> normalize(const RawOctet<float> (&raw)[OCTETS]) {
  VectorPiece<float, OCTETS> x;
  float values[OCTETS][8], largest = 0;
  memcpy(values, raw, sizeof values);
#pragma unroll
  for (int i = 0; i < OCTETS * 8; i++) largest = fmaxf(largest, fabsf(values[i / 8][i % 8]));
  const float gain = x.template choose_gain<LANES>(bit_cast<u32>(largest));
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
  return x;
}
