// The loop of direct.cu for NVFP4 x, in integers, on chips that cannot convert FP4 natively. It takes only calls that
// are aligned and not gated, with row-major scales, K a multiple of 64 and M of 4.
//
// A thread loads two blocks from each of four rows, and the same columns of x. So a warp reads 512 adjacent bytes of a
// row, which memory serves a little faster than a tile.
//
// Twice a code's value is an integer, and prmt looks up four of them at once. It gives zero for a negative code, so
// each word is looked up again with its signs flipped, and that sum is subtracted.
#pragma once

#include "core/decode.cuh"
#include "products/direct/direct_task.cuh"

struct TwoBlocks {
  u32 codes[4];
  u32 scales;

  // dp2a does the shift, because the unit that would do it is the one that prmt keeps busy.
  DEVICE static u32 look_up(u32 word, int half) {
    return prmt(opaque(0x03020100), 0x0C080604, half ? __dp2a_lo(word, 0x0100u, 0u) : word);
  }
  DEVICE int positives(int quarter) const { return look_up(codes[quarter / 2], quarter % 2); }
  DEVICE int negatives(int quarter) const { return look_up(codes[quarter / 2] ^ 0x88888888, quarter % 2); }

  DEVICE float scale(int block) const {
    const half2 two = unpack_e4m3(scales);
    return block ? __high2float(two) : __low2float(two);
  }
};

struct IntegerVector {
  static constexpr float BIAS = 0x1.8p23f;  // An integer that is added to this float's bits is added to its value.

  int values[8];
  float scales[2];

  DEVICE explicit IntegerVector(const TwoBlocks& x) {
    constexpr u32 TOP_BITS = 0x80808080;  // These keep the bytes from borrowing from each other.
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = (x.positives(i) + TOP_BITS - x.negatives(i)) ^ TOP_BITS;
    scales[0] = x.scale(0), scales[1] = x.scale(1);
  }

  DEVICE void add_products(float& sum, const TwoBlocks& w) const {
#pragma unroll
    for (int block = 0; block < 2; block++) {
      int below = 0;
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; i++) below = __dp4a(w.negatives(i), values[i], below);
      int total = bit_cast<int>(BIAS) - below;
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; i++) total = __dp4a(w.positives(i), values[i], total);
      sum = fmaf(fmaf(bit_cast<float>(total), scales[block], -BIAS * scales[block]), w.scale(block), sum);
    }
  }
};

// Leaves the total for row r in the lanes with lane % 4 = r. Each of the first exchanges halves the rows that a lane
// keeps.
DEVICE float total_within_warp(float (&sums)[4], u32 lane) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
#pragma unroll
    for (int row = 0; row < 4; row += 2 * bit) {
      const float low = sums[row], high = sums[row + bit];
      sums[row] = (lane & bit ? high : low) + __shfl_xor_sync(ALL_LANES, lane & bit ? low : high, bit);
    }
  }
#pragma unroll
  for (int bit = 4; bit < 32; bit *= 2) sums[0] += __shfl_xor_sync(ALL_LANES, sums[0], bit);
  return sums[0];
}

// Writes the sums of the warp's four rows to warp_sums(). Row strides must be in [0, 2^28), and every warp must have
// some of K.
DEVICE void sum_integers(const Task<false>& task) {
  const Gemv& p = task.p;
  const Matrix& matrix = p.w[0];
  const u32 row = min(task.group_first_row(), p.rows - 4), code_step = matrix.codes.step,
            scale_step = matrix.scales.step;
  const u8* codes = matrix.codes.at(task.weights) + u64{row} * code_step + 16 * threadIdx.x;
  const u8* scales = matrix.scales.at(task.weights) + u64{row} * scale_step + 2 * threadIdx.x;
  const u8 *x_codes = p.x.codes.at(task.vector) + 16 * threadIdx.x,
           *x_scales = p.x.scales.at(task.vector) + 2 * threadIdx.x;
  task.prefetch();

  float sums[4] = {};
#pragma unroll 1
  for (int columns = p.columns - 32 * threadIdx.x; columns > 0; columns -= 32 * blockDim.x) {
    TwoBlocks w[4], raw;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      ld_global_streaming(w[i].codes, codes + i * code_step);
      w[i].scales = ld_global_two_scales(scales + i * scale_step);
    }
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    load_aligned(raw.codes, x_codes);
    raw.scales = load<u16>(x_scales);
    const IntegerVector x(raw);
#pragma unroll
    for (int i = 0; i < 4; i++) x.add_products(sums[i], w[i]);
    codes += 16 * blockDim.x, x_codes += 16 * blockDim.x, scales += 2 * blockDim.x, x_scales += 2 * blockDim.x;
  }
  const float total = total_within_warp(sums, threadIdx.x % 32);
  if (threadIdx.x % 32 < 4) warp_sums()[threadIdx.x % 32] = total * (UNPACKED_UNIT * UNPACKED_UNIT / 4);
}
