// The stream of weights, which runs on across the ends of layers.
//
// It comes in boxes: 4 tiles of 16 rows by 256 columns, and then their scales. TMA swizzles both, and fills
// with zeros past the last row and column. A thread block's boxes are dealt in turn to four rings in shared memory.
// Each ring has a thread that fills it, and a group of four warps that empties it.
#pragma once

#include "decoder/resident/table.cuh"

// Of the codes and the scales of all matrices with one shape. Their axes are (bytes, rows, tiles, matrices).
struct Maps {
  CUtensorMap of_shape[MOST_SHAPES][2];
};

extern __shared__ __align__(1024) u8 dynamic_memory[];  // the rings, and then each phase's scratch
__shared__ u64 ring_barriers[GROUPS][MOST_SLOTS][2];
__shared__ int chosen_experts[MOST_CHOSEN];
__shared__ float topk_weights[MOST_CHOSEN];
__shared__ int multiplied_phase;  // only ever touched by atomics

// Only a fault could keep a thread block's own barrier from opening, and nothing can go on after it. So after about a
// minute, this ends the launch with an error.
DEVICE void wait_or_trap(u32 barrier, u32 parity) {
  if (mbarrier_try_wait(barrier, parity)) return;
  for (const i64 start = clock64(); !mbarrier_try_wait(barrier, parity);) {
    if (clock64() - start > i64{1} << 37) __trap();
  }
}

// One side's place in a ring.
struct Cursor {
  u32 slots, barriers;  // where the ring's are
  int box;              // the next that is this ring's, counted from the start of the present band of weights
  u32 number = 0, lap = 0;

  // The shuffles keep the compiler from working out each address again wherever it is used.
  DEVICE Cursor(const ResidentParams& p, u32 group)
      : slots(__shfl_sync(ALL_LANES, shared_address(dynamic_memory) + group * p.slots * SLOT_BYTES, 0)),
        barriers(__shfl_sync(ALL_LANES, shared_address(ring_barriers[group]), 0)),
        box(group) {}

  DEVICE u32 slot() const { return slots + number * SLOT_BYTES; }
  DEVICE u32 is_full() const { return barriers + 16 * number; }
  DEVICE u32 is_free() const { return is_full() + 8; }

  DEVICE void advance(const ResidentParams& p) {
    box += GROUPS;
    if (++number == p.slots) number = 0, lap ^= 1;
  }
};

// All warps pass this once the experts have been chosen.
DEVICE void meet_after_routing() { bar_sync(1, THREADS + 32 * GROUPS); }

// Every request that waits for DRAM also delays the hand-offs to this SM, so few are on their way at a time. An SM that
// is still multiplying expects no hand-off, and the others are waiting for it, so it may have more.
DEVICE void fetch_box(const ResidentParams& p, const Cursor& next, const CUtensorMap (&maps)[2], int matrix, int row,
                      int phase) {
  wait_or_trap(next.is_free(), next.lap ^ 1);
  const bool is_awaited = __any_sync(ALL_LANES, threadIdx.x % 32 == 0 && atomicOr(&multiplied_phase, 0) == phase);
  const u32 in_flight = p.in_flight[is_awaited];
  const bool wraps = next.number < in_flight;
  wait_or_trap(next.is_full() + 16 * (wraps * p.slots - in_flight), next.lap ^ wraps);
  if (!elect_one()) return;
  fence_proxy_async();
  mbarrier_expect_tx(next.is_full(), SLOT_BYTES);
  const u64 policy = createpolicy_evict_first();
  const int tile = next.box * BOX_TILES;
  cp_async_bulk_tensor_4d(next.slot(), maps, {0, row, tile, matrix}, next.is_full(), policy);
  cp_async_bulk_tensor_4d(next.slot() + SCALES_OFFSET, maps + 1, {16 * tile, row, 0, matrix}, next.is_full(), policy);
  mbarrier_arrive(next.is_full());
}

DEVICE void fetch_layer(const ResidentParams& p, const Maps& maps, Cursor& next, const Layer& layer, int phase) {
#pragma unroll 1
  for (int band = 0; band < layer.own_bands(); band++) {
    const auto [slot, row] = layer.place(band);
#pragma unroll 1
    for (int term = 0; term < layer.terms; term++, next.box -= layer.boxes) {
#pragma unroll 1
      for (; next.box < layer.boxes; next.advance(p)) {
        const int expert = layer.has_experts ? chosen_experts[layer.is_gated() ? slot : term] : 0;
        const int matrix = layer.matrices[layer.is_gated() ? term : 0] + expert;
        fetch_box(p, next, maps.of_shape[layer.maps], matrix, row, phase);
        __syncwarp();
      }
    }
  }
}
