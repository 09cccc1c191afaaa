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

// Among each run of LANES lanes.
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
  __syncthreads();  // the call before may still be reading
  if (lane == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(lane < blockDim.x / 32 ? of_warps[lane] : T{}, combine);
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

// After an overflow it would be zero, and so would every result.
DEVICE float inverse_rms(float squares, int count, float epsilon) {
  const float inverse = rsqrtf(__fdividef(squares, count) + epsilon);
  return isfinite(squares) ? inverse : not_a_number();
}

// An integer that is larger for a larger value. Unlike floats these are always in order, NaN too.
DEVICE u32 in_order(float value) {
  const u32 bits = bit_cast<u32>(value + 0.f);  // which makes minus zero plus
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// The same with an index, so that of equal values the first is the larger.
DEVICE u64 ranked(float value, u32 index) { return u64{in_order(value)} << 32 | ~index; }
DEVICE u32 index_of(u64 ranked) { return ~u32(ranked); }
