// The GEMM's kernels, which gemm.cuh describes. The grid may have any number of thread blocks.

#include "products/gemm/gemm_consumer.cuh"
#include "products/gemm/gemm_producers.cuh"

namespace {

template <class Format>
DEVICE void gemm(const Gemv& p, const Gemm& g, const TensorMaps<4>& maps) {
  extern __shared__ __align__(1024) u8 memory[];  // The 128-byte swizzle needs this alignment.
  const Stages<Format> stages(p, memory);
  const auto start = [](Barriers& barriers, int arrivals) {
    mbarrier_init(shared_address(&barriers.full), arrivals);
    mbarrier_init(shared_address(&barriers.empty), CONSUMER_WARPS);
  };
  if (threadIdx.x < p.stages) start(stages.tables.of_stages[threadIdx.x], stage_arrivals<Format>(g));
  if (threadIdx.x < 2) start(stages.tables.of_tiles[threadIdx.x], 1);
  fence_mbarrier_init();
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (const u32 warp = warp_number(); warp < CONSUMER_WARPS) {
    setmaxnreg_inc<224>();
    consume(p, stages);
  } else {
    setmaxnreg_dec<56>();
    produce(p, g, maps, stages, warp - CONSUMER_WARPS);
  }
}

}  // namespace

#define KERNEL(name, Format)                                                                                        \
  extern "C" __global__ __launch_bounds__(32 * GEMM_WARPS, 1) void name(                                            \
      const __grid_constant__ Gemv p, const __grid_constant__ Gemm g, const __grid_constant__ TensorMaps<4> maps) { \
    gemm<Format>(p, g, maps);                                                                                       \
  }

KERNEL(gemm_nvfp4, Nvfp4)
KERNEL(gemm_fp8, Fp8)
