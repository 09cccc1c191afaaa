// A warp multiplies one vector by a tile of 16 rows by 256 columns. Lane 4g+t has two chunks, which are four blocks, of
// rows g and g+8.
//
// One vector would leave seven of a tensor core's eight columns idle. Here each column has one block of x, and zeros in
// place of the others. So codes go in without their scales, each result is one block's sum, and it comes back to the
// lane that has that block's scale:
//
//                    column  0   1   2   3   4   5   6   7
//   x for lanes with t = 0   a   b   .   .   .   .   .   .      a, b: two blocks of that lane
//                    t = 1   .   .   a   b   .   .   .   .
//                    t = 2   .   .   .   .   a   b   .   .      The codes of a meet b too, so a and b have sums of
//                    t = 3   .   .   .   .   .   .   a   b      their own, and half of each are dropped.
#pragma once

#include "products/vector.cuh"

constexpr int TILE_COLUMNS = 256, TILE_BLOCKS = 16, LANE_BLOCKS = 4;

// A lane's two chunks of one row.
template <class Format>
struct Blocks {
  u32 codes[LANE_BLOCKS * Format::BLOCK_BYTES / 4];
  u32 scales;

  // A sum of codes times their scales, and times the unit of x, must be multiplied by this to get its true value.
  static constexpr float UNIT = (Format::HAS_SCALES ? Decoder<half2>::CODE_UNIT : 1) * UNPACKED_UNIT / DECODED_UNIT;

  DEVICE Octet<half2> octet(int block, int which) const {
    const int index = 2 * block + which;
    if constexpr (Format::HAS_SCALES) {
      return Decoder<half2>::codes(codes[index]);
    } else {
      return decode_fp8(codes[2 * index], codes[2 * index + 1]);
    }
  }

  DEVICE float2 two_scales(int first) const {
    return Format::HAS_SCALES ? __half22float2(unpack_e4m3(scales >> 8 * first)) : float2{1, 1};
  }
};

// Returns the byte offset, in a tile's x as float16, of the block that lane 4g+t supplies for the two blocks from
// `first` on. The lane supplies one only if t == g / 2.
template <class Format>
DEVICE u32 own_x_offset(u32 g, u32 t, int first) {
  return 2 * (Format::chunk(t, first / 2) * CHUNK_COLUMNS + g % 2 * BLOCK_COLUMNS);
}

// Adds the products of blocks `first` and `first + 1` of two rows.
template <class Format, int TERMS>
DEVICE void multiply_two_blocks(float (&sums)[2], const Blocks<Format> (&w)[2], int first, const uint4 (&x)[TERMS][2]) {
  float products[2][4] = {};
#pragma unroll
  for (int n = 0; n < 4; n++) {
    const int block = n % 2, octet = n / 2;
    const Octet<half2> upper = w[0].octet(first + block, octet), lower = w[1].octet(first + block, octet);
#pragma unroll
    for (int term = 0; term < TERMS; term++) {
      multiply_add(products[block], upper, lower, bit_cast<Octet<half2>>(x[term][octet]));
    }
  }
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const float2 scales = w[row].two_scales(first);
    sums[row] = fmaf(products[0][2 * row], scales.x, fmaf(products[1][2 * row + 1], scales.y, sums[row]));
  }
}

// Adds the products of the same two blocks for a single row, whose block b takes the place of row g+8. That takes twice
// the loads of x, but lets a tile have only 8 rows.
template <class Format, int TERMS>
DEVICE void multiply_two_blocks(float& sum, const Blocks<Format>& w, int first, const uint4 (&x)[TERMS][2]) {
  float products[4] = {};
#pragma unroll
  for (int octet = 0; octet < 2; octet++) {
    const Octet<half2> a = w.octet(first, octet), b = w.octet(first + 1, octet);
#pragma unroll
    for (int term = 0; term < TERMS; term++) multiply_add(products, a, b, bit_cast<Octet<half2>>(x[term][octet]));
  }
  const float2 scales = w.two_scales(first);
  sum = fmaf(products[0], scales.x, fmaf(products[3], scales.y, sum));
}

// Turns one octet for each lane of a warp into a tile's x.
template <class Format, class Element>
DEVICE auto tile_x(const RawOctet<Element> (&raw)[1]) {
  if constexpr (!std::is_same_v<Element, half>) {
    return normalize<WHOLE_WARP>(raw);
  } else if constexpr (Format::HAS_SCALES) {
    // Subnormals need no lifting here: a block of FP4 codes spans so few binades that its sum keeps every bit of one.
    return reorder(raw);
  } else {
    VectorPiece<half, 1> x[1] = {reorder(raw)};
    lift_subnormals<WHOLE_WARP>(x);
    return x[0];
  }
}

template <class Format>
DEVICE VectorPiece<Nvfp4, 1> tile_x(const RawOctet<Nvfp4> (&raw)[1]) {
  return {{decode(raw[0].codes, Decoder<half2>::scales(raw[0].scale), 0)}};
}
