// Reductions in a fixed order, which give every thread the result.
#pragma once

#include "wrappers/async_copy.cuh"

struct Sum {
  DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Largest {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  DEVICE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Reduces within each run of LANES consecutive lanes.
template <int LANES = 32, class T, class Combine>
DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

template <class T, class Combine>
DEVICE T across_block(T value, Combine combine) {
  __shared__ T of_warps[32];
  const u32 lane = threadIdx.x % 32;
  value = across_lanes(value, combine);
  __syncthreads();  // The previous call may still be reading `of_warps`.
  if (lane == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(lane < blockDim.x / 32 ? of_warps[lane] : T{}, combine);
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

// Returns 1 / rms, or NaN if the sum of squares overflowed. The inverse would then be zero, and would silently make
// every result zero.
DEVICE float inverse_rms(float squares, int count, float epsilon) {
  const float inverse = rsqrtf(__fdividef(squares, count) + epsilon);
  return isfinite(squares) ? inverse : not_a_number();
}

// Returns an integer that is larger for a larger value. Unlike floats, these are totally ordered, even for NaN.
DEVICE u32 sort_key(float value) {
  const u32 bits = bit_cast<u32>(value + 0.f);  // Adding zero turns -0 into +0.
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Returns a key that sorts by value, and of equal values makes the one with the lower index the larger.
DEVICE u64 ranked(float value, u32 index) { return u64{sort_key(value)} << 32 | ~index; }
DEVICE u32 index_of(u64 ranked) { return ~u32(ranked); }
