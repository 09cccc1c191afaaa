// The scan with which a thread block turns counts into places.
#pragma once

#include "wrappers/types.cuh"

// Returns the sum over the threads before this one, and that over all. `warp_totals` is shared memory with a word for
// each warp, and a barrier must come before it is used again.
DEVICE uint2 prefix_sums(u32 own, u32* warp_totals, u32 thread) {
  const u32 lane = thread % 32, warp = thread / 32;
  u32 so_far = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, so_far, distance);
    if (lane >= distance) so_far += earlier;
  }
  if (lane == 31) warp_totals[warp] = so_far;
  __syncthreads();
  const u32 total = lane < blockDim.x / 32 ? warp_totals[lane] : 0;
  return {so_far - own + __reduce_add_sync(ALL_LANES, lane < warp ? total : 0), __reduce_add_sync(ALL_LANES, total)};
}
