// The body that tma.cu and cp_async.cu share.
#pragma once

#include "products/ring/ring_consumer.cuh"
#include "products/ring/ring_producer.cuh"

// One warp calls produce_codes(task, ring).
template <int GROUPS, class Element, class ProduceCodes>
DEVICE void run_ring(const Gemv& p, ProduceCodes produce_codes) {
  extern __shared__ __align__(1024) u8 memory[];  // as the 128-byte swizzle demands
  const Task task(p, p.vectors);
  if (task.done) return;
  const Ring ring(p, task, memory);
  if (threadIdx.x < ring.stages) {
    mbarrier_init(ring.full(threadIdx.x), 2 * 32 * PRODUCER_WARPS);  // for its copies, and for its stores
    mbarrier_init(ring.empty(threadIdx.x), 32 * ring.warps);
    fence_mbarrier_init();
  }
  __syncthreads();

  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // so the compiler knows that lanes agree
  if (warp >= PRODUCER_WARPS) {
    const Consumer<GROUPS, Element> consumer(p, task, ring, warp - PRODUCER_WARPS);
#pragma unroll 1
    for (u32 row = threadIdx.x - 32 * PRODUCER_WARPS; row < task.rows; row += 32 * ring.warps) {
      task.prefetch_epilogue(p, row);
    }
    griddepcontrol_wait();
    consumer.accumulate();
    bar_sync(1, 32 * ring.warps);
    consumer.finish();
    return;
  }
  if (warp == 0) {
    produce_codes(task, ring);
  } else {
    produce_by_cp_async<ScaleFetcher>(p, task, ring, p.wide_scales);
  }
  // Any sooner, and the next kernel would have filled its ring long before memory falls idle,
  // or several small launches would queue up, spread unevenly over the SMs.
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  cp_async_wait_all();
}

// Named by the vectors in a pass and the type of x. nvfp4/_plan/kernels/ring.py has the same registers.
#define RING_KERNELS(KERNEL, name)                \
  KERNEL(name##_8_nvfp4, 1, Nvfp4, 96)            \
  KERNEL(name##_8_float16, 1, half, 96)           \
  KERNEL(name##_8_bfloat16, 1, nv_bfloat16, 96)   \
  KERNEL(name##_8_float32, 1, float, 168)         \
  KERNEL(name##_16_nvfp4, 2, Nvfp4, 168)          \
  KERNEL(name##_16_float16, 2, half, 168)         \
  KERNEL(name##_16_bfloat16, 2, nv_bfloat16, 168) \
  KERNEL(name##_16_float32, 2, float, 255)
