// Decodes weights to 16-bit floats. An FP4 code times its scale has six significant bits and an FP8 code has four, so
// nothing is rounded, in float16 or in bfloat16.
//
// A value "in units of U" must be multiplied by U to get its true value. An octet is eight consecutive columns.
//
// The order of the columns does not matter to a sum. So each chip decodes in the order that is cheapest for it, and x
// is put in the same order:
//
//   pair                  0       1       2       3
//   native conversion   (0, 1)  (2, 3)  (4, 5)  (6, 7)
//   bit shuffling       (0, 4)  (1, 5)  (2, 6)  (3, 7)
#pragma once

#include "wrappers/arithmetic.cuh"

// Eight consecutive columns. A Pair is half2 or nv_bfloat162.
template <class Pair>
struct Octet {
  Pair pairs[4];
};

// unpack_e4m3 converts two e4m3 values to float16, in units of UNPACKED_UNIT. NaN stays NaN.
#if __CUDA_ARCH__ >= 890
constexpr float UNPACKED_UNIT = 1;

DEVICE half2 unpack_e4m3(u16 bytes) { return cvt_f16x2_e4m3x2(bytes); }
#else
constexpr float UNPACKED_UNIT = 256;

DEVICE half2 unpack_e4m3(u16 bytes) {
  const u32 spread = prmt(bytes, 0, 0x1404);
  const u32 magnitudes = spread >> 1 & 0x3F803F80;
  const u32 nan = (magnitudes + 0x00800080) & 0x40004000;  // Only 0x7F, which is NaN, carries this far.
  return bit_cast<half2>((spread & 0x80008000) | magnitudes | nan);
}
#endif

// Decoder<Pair>::codes times Decoder<Pair>::scales gives weights in units of DECODED_UNIT.
template <class Pair>
struct Decoder;

#if __CUDA_ARCH__ >= 1000
constexpr bool NATIVE_FP4 = true;
constexpr float DECODED_UNIT = 1;

DEVICE int low_column(int pair) { return 2 * pair; }
DEVICE int high_column(int pair) { return 2 * pair + 1; }

template <>
struct Decoder<half2> {
  static constexpr float CODE_UNIT = 1;

  DEVICE static half2 scales(u16 bytes) { return unpack_e4m3(bytes); }

  DEVICE static Octet<half2> codes(u32 word) {
    Octet<half2> octet;
    cvt_f16x2_e2m1x2(octet.pairs, word);
    return octet;
  }
};
#else
// A code's four bits are s, e, e and m. With s as a float's sign, and eem across the boundary between its exponent and
// its mantissa, that float is the code's value times a tiny power of two. The scale is multiplied by as much of the
// inverse of that power as fits.
constexpr bool NATIVE_FP4 = false;
constexpr float DECODED_UNIT = 128;

DEVICE int low_column(int pair) { return pair; }
DEVICE int high_column(int pair) { return pair + 4; }

template <>
struct Decoder<half2> {
  static constexpr float CODE_UNIT = 0x1p14f;

  DEVICE static half2 scales(u16 bytes) {
    return unpack_e4m3(bytes) * __float2half2_rn(UNPACKED_UNIT * CODE_UNIT / DECODED_UNIT);
  }

  DEVICE static Octet<half2> codes(u32 word) {
    const auto pair = [](u32 bits) { return bit_cast<half2>(bits & 0x8E008E00); };  // s000eem0 00000000
    // Adding 0x70 to 000seem0 carries s to the top bit. A multiply-add does both that and the shift, and runs on
    // another unit than the masks do. `opaque` keeps the compiler from turning it back into a shift and an add.
    const auto moved = [&](u32 nibbles, u32 factor) { return pair(mad_lo(nibbles, opaque(factor), 0x70007000)); };
    const u32 even = word & 0x0F0F0F0F, odd = mad_lo(even, opaque(~0u), word);
    return {{moved(even, 512), moved(odd, 32), moved(even, 2), pair(odd | odd >> 3)}};
  }
};

// Decoding to bfloat16 saves converting a bfloat16 x to float16.
template <>
struct Decoder<nv_bfloat162> {
  static constexpr float CODE_UNIT = 0x1p126f;

  DEVICE static nv_bfloat162 scales(u16 bytes) {
    return __float22bfloat162_rn(__half22float2(unpack_e4m3(bytes))) *
           __float2bfloat162_rn(CODE_UNIT / DECODED_UNIT * UNPACKED_UNIT);
  }

  DEVICE static Octet<nv_bfloat162> codes(u32 word) {
    const auto pair = [](u32 bits) { return bit_cast<nv_bfloat162>(bits & 0x81C081C0); };  // s000000e em000000
    // Two neighbouring codes fit in 16 bits with their signs moved up: s...s..e em.eem..
    const u32 first = lop3_select(0x88008800, word << 8, word << 2);
    const u32 second = lop3_select(0x88008800, word, word >> 6);
    return {{pair(first << 4), pair(first), pair(second << 4), pair(second)}};
  }
};
#endif

// Returns eight FP4 codes times a scale. `which` picks one of the two `scales`.
template <class Pair>
DEVICE Octet<Pair> decode(u32 codes, Pair scales, int which) {
  const Pair scale = which ? Pair{scales.y, scales.y} : Pair{scales.x, scales.x};
  Octet<Pair> octet = Decoder<Pair>::codes(codes);
#pragma unroll
  for (Pair& pair : octet.pairs) pair *= scale;
  return octet;
}

// Decodes eight FP8 codes, in units of UNPACKED_UNIT. They take the order of FP4's pairs, so that x has one form for
// both formats.
DEVICE Octet<half2> decode_fp8(u32 low, u32 high) {
  const u32 first = NATIVE_FP4 ? low : prmt(low, high, 0x5140), second = NATIVE_FP4 ? high : prmt(low, high, 0x7362);
  return {{unpack_e4m3(first), unpack_e4m3(first >> 16), unpack_e4m3(second), unpack_e4m3(second >> 16)}};
}

// The formats of weights. In every kernel four lanes share 256 columns of a row, in chunks of 32. Lane t has two of
// those, placed so that it always reads 32 adjacent bytes of 128.
struct Nvfp4 {  // This is also a type that x may have.
  static constexpr bool HAS_SCALES = true;
  static constexpr int BLOCK_BYTES = 8;
  DEVICE static u32 chunk(u32 t, u32 which) { return 2 * t + which; }
};

struct Fp8 {
  static constexpr bool HAS_SCALES = false;
  static constexpr int BLOCK_BYTES = 16;
  DEVICE static u32 chunk(u32 t, u32 which) { return t + 4 * which; }
};

constexpr int CHUNK_COLUMNS = 32;

// A tensor core truncates each product to 25 bits below the largest term, or 24 before Hopper. So a sum over this many
// columns loses at most 2^-17 of its terms' magnitudes, which is half of what the accuracy bound allows.
#if __CUDA_ARCH__ >= 900
constexpr int RUN_COLUMNS = 256;
#else
constexpr int RUN_COLUMNS = 128;
#endif

// Adds the products of two rows' octets with an octet of x. See mma_m16n8k16 for who holds what.
// `sums` may take at most RUN_COLUMNS before it is moved into an ordinary float32 sum.
template <class Pair, class XPair>
DEVICE void multiply_add(float (&sums)[4], const Octet<Pair>& upper, const Octet<Pair>& lower, const Octet<XPair>& x) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    mma_m16n8k16(sums, {upper.pairs[i], lower.pairs[i], upper.pairs[i + 1], lower.pairs[i + 1]},
                 {x.pairs[i], x.pairs[i + 1]});
  }
}
