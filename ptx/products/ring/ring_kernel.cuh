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
  const BatchIndex first = {p.origin.outer + blockIdx.z, p.origin.inner + blockIdx.y * p.vectors};
  const u32 vectors = min(p.vectors, p.sizes.inner - first.inner);
  if (threadIdx.x < padded_vectors(vectors)) tables.enter(p, threadIdx.x, first.after(threadIdx.x % vectors));
  const u32 rank = cluster_rank(), first_tile = rank * p.split_tiles + min(rank, p.longer_splits);
  return {.weights = first,
          .first_row = cluster_index() * p.cta_rows,
          .vectors = vectors,
          .first_tile = first_tile,
          .tiles = u32(p.split_tiles) + (rank < p.longer_splits),
          .expert = 0};
}

// make_fetcher(pass, ring) returns the object that fetches the codes.
template <int WIDTH, class Format, class Element, class MakeFetcher>
DEVICE void run_pass(const Gemv& p, const Pass& pass, const Ring& ring, MakeFetcher make_fetcher) {
  if (ring.thread < ring.stages) {
    // Each lane of the warp that fetches weights arrives twice: for its copies, and for its stores.
    mbarrier_init(ring.has_weights(ring.thread), 2 * 32);
    mbarrier_init(ring.has_raw_x(ring.thread), 32 * p.x_warps);
    mbarrier_init(ring.has_x(ring.thread), 32 * p.x_warps);
    mbarrier_init(ring.empty(ring.thread), 32 * team_warps<WIDTH>(p));
    if (ring.thread == 0) mbarrier_init(ring.all_consumed(), 32 * team_warps<WIDTH>(p) * p.teams);
    fence_mbarrier_init();
  }
  if (ring.thread == 0) ring.tables.pass = pass;
  __syncthreads();

  // The shuffle tells the compiler that all lanes have the same value.
  const u32 warp = __shfl_sync(ALL_LANES, ring.thread / 32, 0);
  const u32 consumers = team_warps<WIDTH>(p) * p.teams;
  if (warp == consumers) {
    produce_weights<Format>(p, pass, ring, make_fetcher(pass, ring));
    // In a very short pass, produce_weights has not yet let the next launch start. Without the wait, several small
    // launches would queue up, spread unevenly over the SMs.
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    cp_async_wait_all();
  } else if (warp > consumers) {
    griddepcontrol_wait();
    VectorProducer<Format, Element>{p, pass, ring}.produce(warp - consumers - 1);
  } else {
    const u32 row = pass.first_row + ring.thread;
    if (p.has_epilogue_arrays && pass.tiles && ring.thread < p.cta_rows && row < p.rows) {
      prefetch_epilogue(p, pass.weights, row);
    }
    griddepcontrol_wait();
    consume<WIDTH, Format, Element>(p, pass, ring, warp);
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

template <int WIDTH, class Format, class Element, class MakeFetcher>
DEVICE void run_ring(const Gemv& p, MakeFetcher make_fetcher) {
  extern __shared__ __align__(1024) u8 memory[];  // The 128-byte swizzle needs this alignment.
  constexpr int TERMS = VectorPiece<Element, 4>::TERMS;
  if (p.expert_count) ExpertPasses(p, Ring(p, Format{}, TERMS, memory)).start();
  do {
    const Ring ring(p, Format{}, TERMS, memory);
    Pass pass;
    if (!p.expert_count) {
      pass = pass_without_ids(p, ring.tables);
    } else {
      griddepcontrol_wait();
      if (!ExpertPasses(p, ring).next(pass)) return;
    }
    run_pass<WIDTH, Format, Element>(p, pass, ring, make_fetcher);
    finish_pass<WIDTH>(p, Ring(p, Format{}, TERMS, memory));
  } while (p.expert_count);
}

constexpr int NARROW_REGISTERS = HAS_WARPGROUP_MMA ? 80 : 96;

// Each kernel is named by the most vectors in a pass, the format and the type of x. nvfp4/_plan/kernels/ring.py has the
// same counts of registers.
#define RING_WIDTHS(KERNEL, name, types, Format, Element, narrow_registers) \
  KERNEL(name##_16_##types, 16, Format, Element, narrow_registers)          \
  KERNEL(name##_64_##types, 64, Format, Element, 168)
#define RING_KERNELS(KERNEL, name)                                                \
  RING_WIDTHS(KERNEL, name, nvfp4_nvfp4, Nvfp4, Nvfp4, NARROW_REGISTERS)          \
  RING_WIDTHS(KERNEL, name, nvfp4_float16, Nvfp4, half, NARROW_REGISTERS)         \
  RING_WIDTHS(KERNEL, name, nvfp4_bfloat16, Nvfp4, nv_bfloat16, NARROW_REGISTERS) \
  RING_WIDTHS(KERNEL, name, nvfp4_float32, Nvfp4, float, NARROW_REGISTERS + 16)   \
  RING_WIDTHS(KERNEL, name, fp8_float16, Fp8, half, NARROW_REGISTERS)             \
  RING_WIDTHS(KERNEL, name, fp8_bfloat16, Fp8, nv_bfloat16, NARROW_REGISTERS)     \
  RING_WIDTHS(KERNEL, name, fp8_float32, Fp8, float, NARROW_REGISTERS + 16)
