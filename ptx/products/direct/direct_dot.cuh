// The arithmetic of direct.cu. Each lane has its own columns of x, and of several rows. A `Dot`
// converts the lane's x once, and adds its products with each row to `sums`. A row's total is the
// sum of those over the lanes for which `holds_sums` is true.
#pragma once

#include "products/vector.cuh"

// Consecutive blocks of one row.
template <int BLOCKS>
struct Blocks {
  u32 codes[2 * BLOCKS];
  u32 scales;

  template <class Pair>
  DEVICE Octet<Pair> octet(int index) const {
    return decode(codes[index], Decoder<Pair>::scales(scales >> index / 4 * 16), index / 2 % 2);
  }
};

template <int BLOCKS>
DEVICE VectorPiece<Nvfp4, 2 * BLOCKS> convert(const Blocks<BLOCKS>& raw) {
  VectorPiece<Nvfp4, 2 * BLOCKS> x;
#pragma unroll
  for (int i = 0; i < 2 * BLOCKS; i++) x.terms[0][i] = raw.template octet<half2>(i);
  return x;
}

// A tensor core multiplies the weights of all eight quads in a warp by the x of all eight. Only
// the diagonal is wanted, where a quad (four lanes) meets its own x. One lane of the quad holds it.
template <int BLOCKS, class Element>
struct TensorCoreDot {
  using Piece = VectorPiece<Element, 2 * BLOCKS>;
  using Pair = Piece::Pair;
  static constexpr int TERMS = Piece::TERMS;
  static_assert(4 * BLOCKS * BLOCK_COLUMNS <= RUN_COLUMNS);

  Piece x;

  template <class Raw>
  DEVICE explicit TensorCoreDot(const Raw& raw) : x(convert(raw)) {}

  template <int ROWS>
  DEVICE void add(float (&sums)[ROWS], const Blocks<BLOCKS> (&w)[ROWS], u32 lane) const {
#pragma unroll
    for (int row = 0; row < ROWS; row += 2) {
      float products[TERMS][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * BLOCKS; i++) {
        const Octet<Pair> upper = w[row].template octet<Pair>(i), lower = w[row + 1].template octet<Pair>(i);
#pragma unroll
        for (int term = 0; term < TERMS; term++) multiply_add(products[term], upper, lower, x.terms[term][i]);
      }
#pragma unroll
      for (int i = 0; i < 2 * TERMS; i++) {
        const float* two_columns = products[i / 2] + i % 2 * 2;
        sums[row + i % 2] = fmaf(lane & 4 ? two_columns[1] : two_columns[0], x.unit, sums[row + i % 2]);
      }
    }
  }

  DEVICE static bool holds_sums(u32 lane) { return lane % 4 == lane / 8; }
};

// NVFP4 times NVFP4, in integers, for chips that cannot convert FP4 natively. Twice a code's value
// is an integer, and prmt looks up four of them at once. It gives zero for a negative code, so
// each word is looked up again with its signs flipped, and that sum is taken away.
template <int BLOCKS>
struct IntegerDot {
  static constexpr float BIAS = 0x1.8p23f;  // an integer added to its bits is added to its value

  int x[4 * BLOCKS];
  float x_scales[BLOCKS];

  // dp2a does the shift, because the unit that would do it is the one that prmt keeps busy.
  DEVICE static u32 positives(u32 codes, int half) {
    return prmt(opaque(0x03020100), 0x0C080604, half ? __dp2a_lo(codes, 0x0100u, 0u) : codes);
  }
  DEVICE static u32 negatives(u32 codes, int half) { return positives(codes ^ 0x88888888, half); }

  DEVICE static float scale(u32 scales, int block) {
    const half2 two = unpack_scales(scales >> block / 2 * 16);
    return block % 2 ? __high2float(two) : __low2float(two);
  }

  DEVICE explicit IntegerDot(const Blocks<BLOCKS>& raw) {
    constexpr u32 TOP_BITS = 0x80808080;  // they keep bytes from borrowing from each other
#pragma unroll
    for (int i = 0; i < 4 * BLOCKS; i++) {
      const u32 above = positives(raw.codes[i / 2], i % 2), below = negatives(raw.codes[i / 2], i % 2);
      x[i] = (above + TOP_BITS - below) ^ TOP_BITS;
    }
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      x_scales[block] = scale(raw.scales, block) * (UNPACKED_UNIT * UNPACKED_UNIT / 4);
    }
  }

  template <int ROWS>
  DEVICE void add(float (&sums)[ROWS], const Blocks<BLOCKS> (&w)[ROWS], u32) const {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
      for (int block = 0; block < BLOCKS; block++) {
        int below = 0;
#pragma unroll
        for (int i = 4 * block; i < 4 * block + 4; i++) {
          below = __dp4a(int(negatives(w[row].codes[i / 2], i % 2)), x[i], below);
        }
        int total = bit_cast<int>(BIAS) - below;
#pragma unroll
        for (int i = 4 * block; i < 4 * block + 4; i++) {
          total = __dp4a(int(positives(w[row].codes[i / 2], i % 2)), x[i], total);
        }
        const float product = fmaf(bit_cast<float>(total), x_scales[block], -BIAS * x_scales[block]);
        sums[row] = fmaf(product, scale(w[row].scales, block), sums[row]);
      }
    }
  }

  DEVICE static bool holds_sums(u32) { return true; }
};
