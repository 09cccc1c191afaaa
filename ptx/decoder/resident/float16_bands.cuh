// How a norm's result goes from one phase to the next as float16.
//
// The SMs that send it do not yet know the norm's factor, and a residual stream can exceed float16's range. So each
// band of 16 values is divided by a power of two of its own, its unit. The unit is sent in the same word as the band's
// sum of squares:
//
//   bits 31 to 9   the sum of the squares of the band's residual stream, as the upper bits of a float32
//   bits 8 to 0    the unit, as the sign and the exponent of a float32
#pragma once

#include "decoder/reduce.cuh"
#include "decoder/resident/table.cuh"
#include "products/vector.cuh"

struct BandWord {
  // A band's largest value is sent in [2^7, 2^8), and a reader multiplies it by at most 2^7. Either step loses only
  // what is below 2^-31 of the largest value.
  static constexpr u32 EXPONENT_OF_LARGEST = 7 << 23;

  u32 word;

  // Returns the word for a band that is sent as bfloat16. A whole warp calls it, with one value of a band in each lane.
  DEVICE static BandWord without_unit(float residual) {
    return {bit_cast<u32>(across_lanes<BOX_ROWS>(residual * residual, Sum{}))};
  }

  // Returns the word for a band that is sent as float16, and is called in the same way. `weighted` is the residual
  // stream times the norm's weight, which is the value that is sent.
  DEVICE static BandWord with_unit(float residual, float weighted) {
    const float largest = across_lanes<BOX_ROWS>(fabsf(weighted), Largest{});
    const u32 unit = max(bit_cast<u32>(largest) & 0x7F800000, 16 << 23) - EXPONENT_OF_LARGEST;
    return {without_unit(residual).word & ~511u | unit >> 23};
  }

  // The unit's bits are left in, since they change the sum by less than 2^-14 of itself.
  DEVICE float squares() const { return bit_cast<float>(word); }
  DEVICE float unit() const { return bit_cast<float>(word << 23); }
  DEVICE float inverse_unit() const { return bit_cast<float>((254 << 23) - (word << 23)); }
};

// Finds one unit for all the bands that a group of lanes holds, so that a tensor core can sum their products. The whole
// warp must construct it together. A band that was not read must have a word of zero.
template <Lanes LANES>
struct CommonUnit {
  float unit;  // A sum of products with weights, times this, is its true value.
  float gain;

  template <int COUNT>
  DEVICE explicit CommonUnit(const BandWord (&bands)[COUNT]) {
    u32 largest = 0;
#pragma unroll
    for (const BandWord band : bands) largest = max(largest, bit_cast<u32>(band.unit()));
    VectorPiece<half, 1> piece;
    piece.unit = 1;
    gain = piece.template choose_gain<LANES>(largest + BandWord::EXPONENT_OF_LARGEST);
    unit = piece.unit;
  }

  // Returns the factor that takes a band's values from its own unit to the common one.
  DEVICE half2 factor(BandWord band) const { return __float2half2_rn(band.unit() * gain); }
};

DEVICE void scale_pair(u32& word, half2 factor) { word = bit_cast<u32>(bit_cast<half2>(word) * factor); }
