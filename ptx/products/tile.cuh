// One vector times a tile of 16 rows by 256 columns, by one warp. Lane 4g+t has four blocks, from column 64t, of rows g
// and g+8.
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

#include "core/decode.cuh"

constexpr int TILE_COLUMNS = 256, TILE_BLOCKS = 16, LANE_BLOCKS = 4;

// A lane's share of one row in one step.
struct Blocks {
  u32 codes[2 * LANE_BLOCKS];
  u32 scales;
};

// Adds the products of blocks `first` and `first + 1` of two rows.
template <int TERMS>
DEVICE void multiply_two_blocks(float (&sums)[2], const Blocks (&w)[2], int first, const uint4 (&x)[TERMS][2]) {
  float products[2][4] = {};
#pragma unroll
  for (int n = 0; n < 4; n++) {
    const int block = n % 2, octet = n / 2, word = 2 * (first + block) + octet;
    const Octet<half2> upper = Decoder<half2>::codes(w[0].codes[word]), lower = Decoder<half2>::codes(w[1].codes[word]);
#pragma unroll
    for (int term = 0; term < TERMS; term++) {
      multiply_add(products[block], upper, lower, bit_cast<Octet<half2>>(x[term][octet]));
    }
  }
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const float2 scales = __half22float2(unpack_e4m3(w[row].scales >> 8 * first));
    sums[row] = fmaf(products[0][2 * row], scales.x, fmaf(products[1][2 * row + 1], scales.y, sums[row]));
  }
}
