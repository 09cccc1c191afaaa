// Codes times their scale, as fp16. The product has six significant bits, so nothing is rounded.
//
// A sum does not care in which order it takes its columns. So each chip decodes in the order that
// is cheapest for it, and x is put in the same order:
//
//   pair                  0       1       2       3
//   native conversion   (0, 1)  (2, 3)  (4, 5)  (6, 7)
//   bit shuffling       (0, 4)  (1, 5)  (2, 6)  (3, 7)
#pragma once

#include "arithmetic.cuh"

// Eight consecutive columns: one 32-bit word of codes.
struct Octet {
  half2 pairs[4];
};

#if __CUDA_ARCH__ >= 1000
constexpr float SCALE_GAIN = 1;
constexpr float DECODED_UNIT = 1;  // what a decoded 1.0 stands for

DEVICE int low_column(int pair) { return 2 * pair; }
DEVICE int high_column(int pair) { return 2 * pair + 1; }

DEVICE Octet decode_codes(u32 codes) {
  Octet octet;
  cvt_f16x2_e2m1x2(octet.pairs, codes);
  return octet;
}
#else
// A code seem, spread to the fp16 bits s000eem0 00000000, is its value times 2^-14. The scale
// gives back as much of that as fits, so that the smallest product is still exact.
constexpr float SCALE_GAIN = 128;
constexpr float DECODED_UNIT = 16384 / SCALE_GAIN;

DEVICE int low_column(int pair) { return pair; }
DEVICE int high_column(int pair) { return pair + 4; }

DEVICE Octet decode_codes(u32 codes) {
  constexpr u32 KEEP = 0x8E008E00;
  // Adding 0x70 to 000seem0 carries s to the top bit, and a multiply-add also does the shift.
  const u32 even = codes & 0x0F0F0F0F;
  const u32 odd = lop3_select(0x80808080, codes, codes >> 3);
  return {{bit_cast<half2>(mad_lo(even, 512, 0x70007000) & KEEP), bit_cast<half2>(odd << 8 & KEEP),
           bit_cast<half2>(mad_lo(even, 2, 0x70007000) & KEEP), bit_cast<half2>(odd & KEEP)}};
}
#endif

// Two e4m3 scales, times SCALE_GAIN. NaN stays NaN.
DEVICE half2 decode_scales(u16 bytes) {
#if __CUDA_ARCH__ >= 890
  const half2 scales = cvt_f16x2_e4m3x2(bytes);
  return SCALE_GAIN == 1 ? scales : scales * __float2half2_rn(SCALE_GAIN);
#else
  const u32 spread = prmt(bytes, 0, 0x1404);
  const u32 magnitudes = spread >> 1 & 0x3F803F80;         // as fp16, the scale times 2^-8
  const u32 nan = (magnitudes + 0x00800080) & 0x40004000;  // only 0x7F carries this far
  return bit_cast<half2>((spread & 0x80008000) | magnitudes | nan) * __float2half2_rn(256 * SCALE_GAIN);
#endif
}

// `which` picks one of the two `scales`.
DEVICE Octet decode(u32 codes, half2 scales, int which) {
  const half2 scale = which ? __high2half2(scales) : __low2half2(scales);
  Octet octet = decode_codes(codes);
#pragma unroll
  for (half2& pair : octet.pairs) pair *= scale;
  return octet;
}

// Octet `index` of consecutive blocks whose scales are the bytes of `scales`.
DEVICE Octet decode_nth(int index, u32 codes, u32 scales) {
  return decode(codes, decode_scales(scales >> index / 4 * 16), index / 2 % 2);
}

// Adds the products of two rows' octets with an octet of x. See mma_m16n8k16 for who holds what.
// Tensor cores truncate as they add, so `sums` may take at most 256 columns before it is moved
// into an ordinary float32 sum.
DEVICE void multiply_add(float (&sums)[4], const Octet& upper, const Octet& lower, const Octet& x) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    mma_m16n8k16(sums, upper.pairs[i], lower.pairs[i], upper.pairs[i + 1], lower.pairs[i + 1], x.pairs[i],
                 x.pairs[i + 1]);
  }
}
