// The operands of kernels in which each column of a tensor core has a vector of its own. A run is 128 columns, of which
// each of four lanes has a chunk.
#pragma once

#include "products/vector.cuh"

// The form that x is converted to. bfloat16 can stay as it is where weights are decoded by shuffling bits, but a native
// conversion gives only float16.
template <class Format, class Element>
struct VectorForm {
  static constexpr bool KEEPS_BFLOAT16 = std::is_same_v<Element, nv_bfloat16> && Format::HAS_SCALES && !NATIVE_FP4;
  using Pair = std::conditional_t<KEEPS_BFLOAT16, nv_bfloat162, half2>;
  using Piece = VectorPiece<Element, 4, Pair>;
  static constexpr bool HAS_UNITS = std::is_same_v<Pair, half2> && !std::is_same_v<Element, Nvfp4>;
  // With float16, both runs of a stage have the same unit.
  static constexpr bool HAS_UNIT_FOR_EACH_RUN = HAS_UNITS && !std::is_same_v<Element, half>;
};

// A lane's two blocks of one row in one run.
template <class Format, class Pair>
struct Chunk {
  uint4 codes;
  Pair scales;

  // This is the unit of the decoded weights, divided by the one that x's unit includes.
  static constexpr float UNIT = 1;

  DEVICE Octet<Pair> octet(int i) const {
    return decode(i == 0 ? codes.x : i == 1 ? codes.y : i == 2 ? codes.z : codes.w, scales, i / 2);
  }
  DEVICE void drop_first() { codes.x = codes.z, codes.y = codes.w, scales.x = scales.y; }
};

template <>
struct Chunk<Fp8, half2> {
  uint4 first, second;

  static constexpr float UNIT = UNPACKED_UNIT / DECODED_UNIT;

  DEVICE Octet<half2> octet(int i) const {
    const uint4& codes = i < 2 ? first : second;
    return i % 2 ? decode_fp8(codes.z, codes.w) : decode_fp8(codes.x, codes.y);
  }
  DEVICE void drop_first() { first = second; }
};
