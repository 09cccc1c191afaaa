// Sums over experts, after a product that wrote a result for each slot. Those float32 results are passed in p.x.
//
//   grid x: rows, four for each thread     y: any number, which share the tokens

#include "products/epilogue.cuh"

extern "C" __global__ void sum_slots(const __grid_constant__ Gemv p) {
  const u32 first_row = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (first_row >= p.rows) return;
  for (u32 token = blockIdx.y; token < p.sizes.outer; token += gridDim.y) {
    float y[4] = {};
#pragma unroll 4
    for (u32 index = 0; index < p.sizes.inner; index++) {
      const BatchIndex slot = {token, index};
      float products[4];
      load_aligned(products, p.x.codes.at(slot, first_row));  // The rows are padded to a multiple of four.
      const int expert = expert_at(p, slot);
#pragma unroll
      for (int i = 0; i < 4; i++) y[i] += weighted(p, slot, expert, products[i]);
    }
    write_results(p, {token, 0}, first_row, y);
  }
}
