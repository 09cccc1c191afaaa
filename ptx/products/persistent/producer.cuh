// The warp that fills the ring, by TMA.
//
// A map of codes has the axes (128 bytes, rows, lines along a row, inner, outer), and one of scales (bytes of a row,
// rows, inner, outer). Both are filled with zeros past the last row and column.
#pragma once

#include "products/persistent/layout.cuh"

// The tensor maps are those of gate's and up's codes, and then those of their scales if the format has any.
template <class Format>
using Maps = TensorMaps<Format::HAS_SCALES ? 4 : 2>;

// A broadcast axis has length 1 in a map.
DEVICE int2 place_in_map(const Strided& part, BatchIndex place) {
  return make_int2(part.inner ? place.inner : 0, part.outer ? place.outer : 0);
}

constexpr int SMS = 256;
// Each SM's lock names the launch that is fetching weights there, or is 0. Each lock has a 32-byte sector to itself.
__device__ u32 fetch_locks[SMS][8];

// Two launches share an SM. The later should fill its ring while the earlier finishes and memory would stand idle, and
// no sooner. So each holds a lock while it fetches. The lock affects only timing, and no launch waits for it once the
// launch before has ended. So neither another stream nor a failed launch that left it held can do harm.
class FetchLock {
 public:
  DEVICE FetchLock() : word(fetch_locks[sm_id() % SMS]), own(grid_id() << 1 | 1), holder(atomicCAS(word, 0, own)) {}

  // Waits for the lock, and lets the next launch start as soon as this one has. That launch then finds room for just
  // one thread block on each SM, whereas later it might put two on an SM that had finished early.
  //
  // If this launch already holds the lock, it has two thread blocks on this SM. Another SM is then empty, and the same
  // would happen to every launch that follows. So in that case the next launch must wait for this one to end.
  DEVICE void acquire(u32 has_x) {
    if (holder != own) griddepcontrol_launch_dependents();
    while (holder && holder != own && !mbarrier_test_wait(has_x, 0)) holder = atomicCAS(word, 0, own);
  }

  DEVICE void release() const { st_relaxed_gpu(word, 0); }

 private:
  u32* word;
  u32 own, holder;
};

// Fetches all of the thread block's stages, on one thread. Every instruction here delays the stages, so there are as
// few as possible.
template <class Format, int TERMS>
DEVICE void produce(const Gemv& p, const Maps<Format>& maps, const Layout<Format, TERMS>& layout,
                    const Assignment& assigned) {
  FetchLock lock;
  const u64 policy = createpolicy_evict_first();
  u32 stage = 0, lap = 0;
  const auto wait_for_earlier = [&](u32 stages) {
    const bool wraps = stage < stages;
    mbarrier_wait(layout.full(stage - stages + (wraps ? p.stages : 0)), lap ^ wraps);
  };
#pragma unroll 1
  for (int band = 0; band < assigned.bands; band++) {
    const int side = band & p.gated, row = assigned.first_row + (band >> p.gated) * assigned.row_step;
    const int2 codes = place_in_map(p.w[side].codes, assigned.place),
               scales = place_in_map(p.w[side].scales, assigned.place);
#pragma unroll 1
    for (int slice = 0; slice < layout.slices; slice += p.team_warps) {
      const u32 full = layout.full(stage);
      mbarrier_wait(layout.empty(stage), lap ^ 1);
      // Loads of x queue behind those of weights, so only enough stages are in flight to keep memory busy.
      wait_for_earlier(p.in_flight);
      fence_proxy_async();
      mbarrier_arrive_expect_tx(full, layout.stage_bytes());
      const int line = slice * (SLICE_ROW_BYTES / LINE_BYTES), block = slice * layout.TILES * TILE_BLOCKS;
      cp_async_bulk_tensor_5d(layout.codes(stage), maps.of + side, {0, row, line, codes.x}, codes.y, full, policy);
      if (Format::HAS_SCALES) {
        cp_async_bulk_tensor_4d(layout.scales(stage), maps.of + 2 + side, {block, row, scales.x, scales.y}, full,
                                policy);
      }
      // The first stage is requested before the lock is acquired, to hide the lock's latency.
      if (band + slice == 0) lock.acquire(layout.has_x());
      if (++stage == p.stages) stage = 0, lap ^= 1;
    }
  }
  if (assigned.bands == 0) return griddepcontrol_launch_dependents(), lock.release();
  // If the lock were released any sooner, the next launch's first stages would delay the last of this one.
  wait_for_earlier((p.in_flight + 1) / 2);
  lock.release();
}
