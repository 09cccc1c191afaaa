// Turns a thread's share of x into what a tensor core takes, in the order of the decoded weights.
//
//   float16    as it is, or times 2^10 if all of it is below 2
//   NVFP4      decoded like a weight
//   bfloat16   as it is, except where FP4 converts natively, which is only to float16. There, times
//              a power of two that puts its largest magnitude in [2^14, 2^15), as float16
//   float32    times such a power of two, as the sum of two float16 terms
//
// The power of two belongs to a quad: the four lanes whose columns a tensor core sums together.
// So the whole warp must convert at once.
#pragma once

#include <type_traits>

#include "core/decode.cuh"

struct Nvfp4 {};  // as a type of x

template <class Element, int OCTETS>
struct VectorPiece {
  using Pair = std::conditional_t<std::is_same_v<Element, nv_bfloat16> && !NATIVE_FP4, nv_bfloat162, half2>;
  static constexpr int TERMS = std::is_same_v<Element, float> ? 2 : 1;
  static constexpr bool NORMALIZED = std::is_same_v<Pair, half2> && !std::is_same_v<Element, Nvfp4>;

  Octet<Pair> terms[TERMS][OCTETS];
  // Turns a sum of products with decoded weights into its true value. It varies only if NORMALIZED.
  float unit = std::is_same_v<Element, Nvfp4> ? DECODED_UNIT * DECODED_UNIT : DECODED_UNIT;

  // Returns the quad's power of two, given each lane's largest magnitude, and makes `unit` undo it.
  DEVICE float normalize(float largest) {
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
    const int exponent = max(bit_cast<int>(largest) >> 23, 16);  // the floor keeps both factors normal
    unit *= bit_cast<float>((exponent - 14) << 23);
    return bit_cast<float>((2 * 127 + 14 - exponent) << 23);
  }
};

// Eight consecutive values, as they lie in memory.
template <class Element>
struct DenseOctet {
  u32 words[2 * sizeof(Element)];
};

// 16-bit values, as they are.
template <class Element, int OCTETS>
DEVICE VectorPiece<Element, OCTETS> reorder(const DenseOctet<Element> (&raw)[OCTETS]) {
  VectorPiece<Element, OCTETS> x;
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
template <int OCTETS>
DEVICE VectorPiece<half, OCTETS> convert(const DenseOctet<half> (&raw)[OCTETS]) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; i++) bits |= raw[i / 4].words[i % 4];
  bits |= __shfl_xor_sync(ALL_LANES, bits, 1);
  bits |= __shfl_xor_sync(ALL_LANES, bits, 2);
  const bool below_two = !(bits & 0x40004000);  // the exponent's top bit
  const half2 gain = below_two ? __float2half2_rn(0x1p10f) : __float2half2_rn(1);

  VectorPiece<half, OCTETS> x = reorder(raw);
  x.unit *= below_two ? 0x1p-10f : 1;
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; i++) x.terms[0][i / 4].pairs[i % 4] *= gain;
  return x;
}

#if __CUDA_ARCH__ < 1000
template <int OCTETS>
DEVICE VectorPiece<nv_bfloat16, OCTETS> convert(const DenseOctet<nv_bfloat16> (&raw)[OCTETS]) {
  return reorder(raw);
}
#else
template <int OCTETS>
DEVICE VectorPiece<nv_bfloat16, OCTETS> convert(const DenseOctet<nv_bfloat16> (&raw)[OCTETS]) {
  VectorPiece<nv_bfloat16, OCTETS> x;
  nv_bfloat162 pairs[4 * OCTETS];
  memcpy(pairs, raw, sizeof pairs);
  nv_bfloat162 largest = pairs[0];
#pragma unroll
  for (int i = 1; i < 4 * OCTETS; i++) largest = max_xorsign_abs(largest, pairs[i]);
  const float2 two = __bfloat1622float2(largest);
  const nv_bfloat162 gain = __float2bfloat162_rn(x.normalize(fmaxf(fabsf(two.x), fabsf(two.y))));
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; i++) {
    const u32 bits = bit_cast<u32>(pairs[i] * gain);
    x.terms[0][i / 4].pairs[i % 4] = __floats2half2_rn(bit_cast<float>(bits << 16), bit_cast<float>(bits & 0xFFFF0000));
  }
  return x;
}
#endif

template <int OCTETS>
DEVICE VectorPiece<float, OCTETS> convert(const DenseOctet<float> (&raw)[OCTETS]) {
  VectorPiece<float, OCTETS> x;
  float values[OCTETS][8], largest = 0;
  memcpy(values, raw, sizeof values);
#pragma unroll
  for (int i = 0; i < OCTETS * 8; i++) largest = fmaxf(largest, fabsf(values[i / 8][i % 8]));
  const float gain = x.normalize(largest);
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
