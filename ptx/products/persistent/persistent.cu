// The persistent kernel multiplies one vector by each matrix. It has a thread block on each SM, and its weights arrive
// by TMA through a ring in shared memory.
//
// A thread block takes half of an SM, so that the next launch can fill its own ring while it waits for this one.
// Memory then stays busy between the two. The consumers come first, and the last warp is the producer.

#include "products/persistent/consumer.cuh"
#include "products/persistent/producer.cuh"

namespace {

template <class Format, class Element>
DEVICE void run(const Gemv& p, const Maps<Format>& maps) {
  extern __shared__ __align__(1024) u8 memory[];  // The 128-byte swizzle needs this alignment.
  const Layout<Format, VectorPiece<Element, 1>::TERMS> layout(p, shared_address(memory));
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32,
            consumers = blockDim.x / 32 - 1;
  // Prefetching a map and initializing a barrier are both slow, so they are spread over the warps.
  if (elect_one()) {
    const u32 map = consumers - warp;
    if (map < (Format::HAS_SCALES ? 4 : 2) && map % 2 <= p.gated) prefetch_tensormap(maps.of + map);
    for (u32 stage = warp; stage < p.stages; stage += consumers + 1) {
      mbarrier_init(layout.full(stage), 1), mbarrier_init(layout.empty(stage), p.team_warps);
    }
    if (warp == 0) mbarrier_init(layout.has_x(), 1);
    fence_mbarrier_init();
  }
  const Assignment assigned(p);
  __syncthreads();
  if (warp < consumers) {
    Consumer<Format, Element>{p, layout, assigned, warp, consumers, lane}.run();
  } else if (elect_one()) {
    produce(p, maps, layout, assigned);
  }
}

}  // namespace

// Each kernel is named by the format and the type of x. nvfp4/_plan/kernels/persistent.py has the same counts of
// registers.
#define KERNEL(name, Format, Element, registers)                                                      \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p,              \
                                                         const __grid_constant__ Maps<Format> maps) { \
    run<Format, Element>(p, maps);                                                                    \
  }

KERNEL(persistent_nvfp4_nvfp4, Nvfp4, Nvfp4, 56)
KERNEL(persistent_nvfp4_float16, Nvfp4, half, 56)
KERNEL(persistent_nvfp4_bfloat16, Nvfp4, nv_bfloat16, 56)
KERNEL(persistent_nvfp4_float32, Nvfp4, float, 72)
KERNEL(persistent_fp8_float16, Fp8, half, 56)
KERNEL(persistent_fp8_bfloat16, Fp8, nv_bfloat16, 56)
KERNEL(persistent_fp8_float32, Fp8, float, 72)
