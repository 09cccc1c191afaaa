// All of a model's blocks for one token, in one cooperative launch with a thread block on each SM.
//
// Every thread block walks the same table of phases. Four warps fetch its weights, and run as far ahead as the rings
// allow. The other 16 wait for each phase's input, compute, and send their results to all the others.

#include "decoder/resident/layers.cuh"
#include "decoder/resident/router.cuh"
#include "decoder/token_attention.cuh"
#include "wrappers/warpgroup.cuh"

namespace {

__shared__ BatchToken token;

// The page table of a short context, whose loads would be much of its attention.
constexpr int NEAR_PAGES = 16;
__shared__ u16* near_pages[NEAR_PAGES];

DEVICE void fetch(const ResidentParams& p, const Maps& maps, u32 group) {
  __shared__ Phase copies[2];
  Cursor cursor(p, group);
  const auto synchronize = [] { bar_sync(3, 32 * GROUPS); };
  for_each_phase(p, copies, WARPS, synchronize, [&](const Phase& phase, int n) {
    if (phase.work == Work::route) meet_after_routing();
    if (phase.work == Work::product) fetch_layer(p, maps, cursor, phase.task.layer, n);
  });
}

// The last thread blocks have the least of the products, so they come first here.
template <int SIZE>
DEVICE void attend(Worker& worker, const AttentionParams& p) {
  __shared__ Split split;  // which leaves registers for the keys and values
  if (threadIdx.x == 0) {
    u16* const* pages = token.position < NEAR_PAGES * PAGE_TOKENS ? near_pages : p.page_table + token.first_page;
    split = Split::of(p, pages, token.position, gridDim.x - 1 - blockIdx.x);
  }
  bar_sync(0, THREADS);
  if (!split.has_work()) return;
  const TokenAttention<SIZE, WARPS> attention = {p, split};
  attention.run(worker.handoff, worker.scratch());
  if (split.count > 1 && split.number == 0) attention.join_splits(worker.handoff);
}

template <int SIZE>
DEVICE void compute(const ResidentParams& p, u32 warp) {
  __shared__ Phase copies[2];
  Worker worker = {p, {p.failure, p.patience}, {p, warp / BOX_TILES}};
  const auto synchronize = [] { bar_sync(0, THREADS); };
  for_each_phase(p, copies, WARPS - 1, synchronize, [&](const Phase& phase, int n) {
    worker.mark(n, 0);
    if (phase.work == Work::product) {
      Product(worker, phase.task.layer).run(n);
    } else if (phase.work == Work::attend) {
      attend<SIZE>(worker, phase.task.attend);
    } else if (phase.work == Work::scores) {
      find_scores(worker, phase.task.layer);
    } else {
      route(worker, phase.task.route);
    }
  });
  worker.mark(p.phases, 0);
}

template <int SIZE>
DEVICE void resident(const ResidentParams& p, const Maps& maps) {
  if (threadIdx.x < GROUPS * MOST_SLOTS) {
    const u32 is_full = shared_address(ring_barriers) + 16 * threadIdx.x;
    mbarrier_init(is_full, 1), mbarrier_init(is_full + 8, BOX_TILES);
    fence_mbarrier_init();
  }
  if (const u32 page = threadIdx.x - 32; page < NEAR_PAGES) {
    const BatchToken own = p.step->tokens[0];
    if (page == 0) token = own, multiplied_phase = -1;
    if (int(page) * PAGE_TOKENS <= own.position) near_pages[page] = p.page_table[own.first_page + page];
  }
  __syncthreads();
  // Steps are still queued when a sequence stops. A return here would make ptxas spill registers.
  const auto is_running = [] { return __shfl_sync(ALL_LANES, token.position, 0) >= 0; };
  if (const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); warp < WARPS) {
    setmaxnreg_inc<112>();
    if (is_running()) compute<SIZE>(p, warp);
  } else {
    setmaxnreg_dec<32>();
    if (is_running()) fetch(p, maps, warp - WARPS);
  }
}

}  // namespace

// Named by the head size.
#define KERNEL(size)                                                                      \
  extern "C" __global__ __launch_bounds__(THREADS + 32 * GROUPS, 1) void resident_##size( \
      const __grid_constant__ ResidentParams p, const __grid_constant__ Maps maps) {      \
    resident<size>(p, maps);                                                              \
  }

KERNEL(64)
KERNEL(128)
KERNEL(256)
