// The body that tma.cu and cp_async.cu share. The consumers come first, then a warp for weights, then those for x.
//
//   without ids   grid x: clusters, for cta_rows each    y: the inner axis, `vectors` at a time    z: the outer axis
//   with ids      grid x: any number of thread blocks, which share the passes of ring_experts.cuh
#pragma once

#include "products/ring/ring_consumer.cuh"
#include "products/ring/ring_experts.cuh"
#include "products/ring/ring_results.cuh"
#include "products/ring/ring_vectors.cuh"
#include "products/ring/ring_weights.cuh"

DEVICE Pass pass_without_ids(const Gemv& p, Tables& tables) {
  const Batch first = {p.origin.outer + blockIdx.z, p.origin.inner + blockIdx.y * p.vectors};
  const u32 vectors = min(p.vectors, p.sizes.inner - first.inner);
  if (threadIdx.x < padded_vectors(vectors)) tables.enter(p, threadIdx.x, first.after(threadIdx.x % vectors));
  const u32 splits_log2 = 31 - __clz(p.splits), tiles = (p.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
  const u32 first_tile = cluster_rank() * tiles >> splits_log2, end_tile = (cluster_rank() + 1) * tiles >> splits_log2;
  return {.weights = first,
          .first_row = (blockIdx.x >> splits_log2) * p.cta_rows,
          .vectors = vectors,
          .first_tile = first_tile,
          .tiles = end_tile - first_tile,
          .expert = 0};
}

// make_fetcher(pass, ring) gives what fetches the codes.
template <int WIDTH, class Element, class MakeFetcher>
DEVICE void run_pass(const Gemv& p, const Pass& pass, const Ring& ring, MakeFetcher make_fetcher) {
  if (ring.thread < ring.stages) {
    mbarrier_init(ring.has_weights(ring.thread), 2 * 32);  // for copies, and for stores
    mbarrier_init(ring.has_raw_x(ring.thread), 32 * p.x_warps);
    mbarrier_init(ring.has_x(ring.thread), 32 * p.x_warps);
    mbarrier_init(ring.empty(ring.thread), 32 * team_warps<WIDTH>(p));
    if (ring.thread == 0) mbarrier_init(ring.all_consumed(), 32 * team_warps<WIDTH>(p) * p.teams);
    fence_mbarrier_init();
  }
  if (ring.thread == 0) ring.tables.pass = pass;
  __syncthreads();

  const u32 warp = __shfl_sync(ALL_LANES, ring.thread / 32, 0);  // so the compiler knows that lanes agree
  const u32 consumers = team_warps<WIDTH>(p) * p.teams;
  if (warp == consumers) {
    produce_weights(p, pass, ring, make_fetcher(pass, ring));
    // For a pass so short that produce_weights has not done it. Without the wait, several small launches would queue
    // up, spread unevenly over the SMs.
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    cp_async_wait_all();
  } else if (warp > consumers) {
    griddepcontrol_wait();
    VectorProducer<Element>{p, pass, ring}.produce(warp - consumers - 1);
  } else {
    const u32 row = pass.first_row + ring.thread;
    if (p.has_epilogue_arrays && pass.tiles && ring.thread < p.cta_rows && row < p.rows) {
      prefetch_epilogue(p, pass.weights, row);
    }
    griddepcontrol_wait();
    consume<WIDTH, Element>(p, pass, ring, warp);
  }
}

template <int WIDTH>
DEVICE void finish_pass(const Gemv& p, const Ring& ring) {
  const Pass pass = ring.tables.pass;
  ResultWriter(p, pass, ring).write<WIDTH>();
  if (ring.thread < ring.stages) {
    for (u64& barrier : ring.tables.barriers[ring.thread]) mbarrier_inval(shared_address(&barrier));
    if (ring.thread == 0) mbarrier_inval(ring.all_consumed());
  }
}

template <int WIDTH, class Element, class MakeFetcher>
DEVICE void run_ring(const Gemv& p, MakeFetcher make_fetcher) {
  extern __shared__ __align__(1024) u8 memory[];  // as the 128-byte swizzle demands
  constexpr int TERMS = VectorPiece<Element, 4>::TERMS;
  if (p.expert_count) {
    ExpertPasses(p, Ring(p, TERMS, memory)).start();
    griddepcontrol_wait();
  }
  do {
    const Ring ring(p, TERMS, memory);
    Pass pass;
    if (!p.expert_count) {
      pass = pass_without_ids(p, ring.tables);
    } else if (!ExpertPasses(p, ring).next(pass)) {
      return;
    }
    run_pass<WIDTH, Element>(p, pass, ring, make_fetcher);
    finish_pass<WIDTH>(p, Ring(p, TERMS, memory));
  } while (p.expert_count);
}

constexpr int NARROW_REGISTERS = HAS_WARPGROUP_MMA ? 80 : 96;

// Named by the most vectors in a pass and the type of x. nvfp4/_plan/kernels/ring.py has the same registers.
#define RING_KERNELS(KERNEL, name)                              \
  KERNEL(name##_16_nvfp4, 16, Nvfp4, NARROW_REGISTERS)          \
  KERNEL(name##_16_float16, 16, half, NARROW_REGISTERS)         \
  KERNEL(name##_16_bfloat16, 16, nv_bfloat16, NARROW_REGISTERS) \
  KERNEL(name##_16_float32, 16, float, NARROW_REGISTERS + 16)   \
  KERNEL(name##_64_nvfp4, 64, Nvfp4, 168)                       \
  KERNEL(name##_64_float16, 64, half, 168)                      \
  KERNEL(name##_64_bfloat16, 64, nv_bfloat16, 168)              \
  KERNEL(name##_64_float32, 64, float, 168)
