// Reads bytes and does nothing with them, which gives the benchmark the speed of memory to compare with.

#include "wrappers/memory.cuh"

constexpr int LOADS_IN_FLIGHT = 4;

// `count` is in pieces of 16 bytes. Any grid covers them all.
extern "C" __global__ void plain_read(const uint4* pieces, i64 count, u32* sink) {
  griddepcontrol_launch_dependents();
  const i64 cta_pieces = blockDim.x * LOADS_IN_FLIGHT;
  u32 digest = 0;
  for (i64 first = blockIdx.x * cta_pieces + threadIdx.x; first < count; first += gridDim.x * cta_pieces) {
    uint4 loaded[LOADS_IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
      if (first + i * blockDim.x < count) loaded[i] = ld_global_no_allocate(pieces + first + i * blockDim.x);
    }
#pragma unroll
    for (const uint4& piece : loaded) digest ^= piece.x ^ piece.y ^ piece.z ^ piece.w;
  }
  griddepcontrol_wait();
  if (digest == 0x9E3779B9) *sink = digest;  // This almost never holds, but makes the compiler keep the loads.
}
