// What a thread block of direct.cu works on, and how its warps' sums become results.
//
//   grid x: groups of cta_rows rows     y: the inner axis     z: the outer axis
//
// The warps along threadIdx.x divide K among them. Each threadIdx.y has its own group_rows rows. With expert weights it
// has its own slot instead, so that one thread block sums over all the slots.
#pragma once

#include "products/epilogue.cuh"
#include "wrappers/arithmetic.cuh"

// Shared memory has WARP_SUMS for each warp: those of its rows, or 8 of gate's and 8 of up's. After all of those, each
// warp has room for its x. nvfp4/_plan/kernels/direct.py has the same sizes.
constexpr int WARP_SUMS = 16;
extern __shared__ __align__(16) float shared_sums[];

// The index is recomputed wherever it is needed, so that it takes no register during the loop.
DEVICE u32 thread_index() { return fresh_thread_y() * blockDim.x + fresh_thread_x(); }
DEVICE float* warp_sums() { return shared_sums + thread_index() / 32 * WARP_SUMS; }

template <bool WEIGHTED>
struct Task {
  const Gemv& p;
  BatchIndex vector;   // This indexes x and out.
  BatchIndex weights;  // This indexes the weights, their global scales and the bias.
  int expert = 0;
  u32 first_row;

  DEVICE explicit Task(const Gemv& p) : p(p) {
    vector = {p.origin.outer + blockIdx.z, WEIGHTED ? threadIdx.y : p.origin.inner + blockIdx.y};
    weights = vector;
    first_row = blockIdx.x * p.cta_rows;
    if (WEIGHTED || p.expert_count) {
      // A prefetch may come before the wait, since L2 will still see whatever the kernel before writes there.
      if (first_row + thread_index() == 0) prefetch_l2(p.experts.at(vector));
      griddepcontrol_wait();
      expert = expert_at(p, vector);
      weights = {u32(expert), 0};
    }
  }

  // Returns the row, within the thread block, that this thread finishes. The first threads have one each, or with
  // expert weights the first threads of each slot.
  DEVICE static u32 result_index() { return WEIGHTED ? fresh_thread_x() : thread_index(); }
  DEVICE bool has_result(u32 index) const { return index < p.cta_rows && first_row + index < p.rows; }
  DEVICE u32 group_first_row() const { return first_row + (WEIGHTED ? 0 : threadIdx.y * p.group_rows); }

  DEVICE void prefetch() const {
    if (!p.has_epilogue_arrays) return;
    if (const u32 index = result_index(); has_result(index)) prefetch_epilogue(p, weights, first_row + index);
  }

  DEVICE float product(u32 index) const {
    if (expert < 0) return product_without_weights(expert);
    const u32 k_warps = blockDim.x / 32, group = WEIGHTED ? threadIdx.y : index >> p.group_rows_log2;
    const float* parts = shared_sums + group * k_warps * WARP_SUMS + (index & ((1 << p.group_rows_log2) - 1));
    const RowTerms<1> terms(p, vector, weights, first_row + index);
    const auto total = [&](int offset) {
      float sum = 0;
#pragma unroll 4
      for (u32 warp = 0; warp < k_warps; warp++) sum += parts[warp * WARP_SUMS + offset];
      return sum;
    };
    return !WEIGHTED && p.gated ? terms.gated(p, 0, total(0), total(WARP_SUMS / 2)) : terms.plain(p, 0, total(0));
  }

  DEVICE void finish() const {
    griddepcontrol_wait();  // A thread that had no columns has not waited yet.
    __syncthreads();
    const u32 index = result_index();
    float y[1] = {};
    if constexpr (WEIGHTED) {
      const u32 slot_pitch = blockDim.x / 32 * WARP_SUMS;
      if (has_result(index))
        shared_sums[threadIdx.y * slot_pitch + index] = weighted(p, vector, expert, product(index));
      __syncthreads();
      if (!has_result(index) || threadIdx.y > 0) return;
      for (u32 slot = 0; slot < blockDim.y; slot++) y[0] += shared_sums[slot * slot_pitch + index];
    } else {
      if (!has_result(index)) return;
      y[0] = product(index);
    }
    write_results(p, vector, first_row + index, y);
  }
};
