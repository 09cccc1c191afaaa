// Fetches the weights, as one stream that runs on from each layer into the next.
//
// The weights come in boxes. A box is 4 tiles of 16 rows by 128 bytes, followed by any scales. TMA swizzles both, and
// fills with zeros past the last row and tile. A thread block's boxes take the slots of a ring in shared memory in
// turn. Each of four warps fills every fourth slot.
#pragma once

#include "decoder/resident/batch.cuh"

// All matrices with one coding and shape share a pair of tensor maps, for their codes and their scales. A map's axes
// are (bytes, rows, tiles, matrices).
struct Maps {
  CUtensorMap of_shape[MOST_SHAPES][2];
};

extern __shared__ __align__(1024) u8 dynamic_memory[];  // The ring comes first, and then the phases' scratch.
__shared__ u64 ring_barriers[GROUPS * MOST_SLOTS][2];
// This is the number of the last phase that has started to multiply. Only atomics touch it.
__shared__ int multiplied_phase;

__host__ __device__ constexpr int box_columns(Coding coding) { return 1024 >> int(coding); }

// Returns the boxes in a chunk. With several tokens x is in registers, which hold only one chunk of its columns. All of
// a thread block's bands are multiplied by that chunk before the next is loaded.
__host__ __device__ constexpr int chunk_boxes(Coding coding) {
  return coding == Coding::nvfp4 ? 6 : coding == Coding::fp8 ? 12 : 8;
}

// Waits on one of the thread block's own mbarriers. Only a fault could keep that from completing, and nothing can go on
// after one. So after about a minute, this ends the launch with an error.
DEVICE void wait_or_trap(u32 barrier, u32 parity) {
  if (__builtin_expect(mbarrier_try_wait(barrier, parity), true)) return;
  for (const i64 start = clock64(); !mbarrier_try_wait(barrier, parity);) {
    if (clock64() - start > i64{1} << 37) __trap();
  }
}

// A warp's place in the ring.
struct Cursor {
  u32 slots, barriers;  // These are the shared addresses of the ring's slots and of its barriers.
  // This is the warp's next box, counted from the start of the band, or of the chunk of it, that the warp is in.
  int box;
  u32 number, lap;  // These are that box's slot, and the parity of the number of laps around the ring.

  // Between products a cursor is packed into one word of shared memory, which leaves the registers to other phases. The
  // shuffles keep the compiler from recomputing each address wherever it is used.
  DEVICE explicit Cursor(u32 word)
      : slots(__shfl_sync(ALL_LANES, shared_address(dynamic_memory), 0)),
        barriers(__shfl_sync(ALL_LANES, shared_address(ring_barriers), 0)),
        box(word >> 16),
        number(word & 0xFF),
        lap(word >> 8 & 1) {}

  DEVICE u32 word() const { return box << 16 | lap << 8 | number; }
  DEVICE static u32 word_for(u32 first) { return first << 16 | first; }

  DEVICE u32 slot() const { return slots + number * SLOT_BYTES; }
  DEVICE u32 is_full() const { return barriers + 16 * number; }
  DEVICE u32 is_free() const { return is_full() + 8; }

  DEVICE void advance(const ResidentParams& p, int boxes) {
    box += boxes, number += boxes;
    if (number >= p.slots) number -= p.slots, lap ^= 1;
  }

  // Frees the slot. An arrival at the barrier can overtake a load from the slot, and the next copy would then overwrite
  // what that load was to read. So the arrival's address depends on `loaded`, which combines a word of every load, by
  // way of a zero that the compiler cannot see.
  DEVICE void release(u32 lane, u32 loaded) const {
    const u32 zero = opaque(0) & loaded;
    __syncwarp();
    if (lane == 0) mbarrier_arrive(is_free() + zero);
  }
};

// All warps, those that fetch too, meet here twice for each router: before the experts are chosen, so that none still
// reads the previous choice, and again once the new one is written.
DEVICE void meet_for_routing() { bar_sync(1, THREADS + 32 * GROUPS); }

template <bool SEVERAL>
struct Fetcher {
  const ResidentParams& p;
  const Maps& maps;
  Cursor next;

  DEVICE void fetch_layer(const ProductParams& layer, const int& phase) {
    int done = 0;
    if (layer.router.logits) {
      // A shared expert is always used, so its first band is fetched before the router has chosen. Nothing frees a slot
      // until the choice is made, so that band must fit in the ring.
      const bool fits = layer.sides * layer.boxes <= p.slots && layer.boxes <= chunk_boxes(layer.coding);
      done = layer.router.has_shared && blockIdx.x < layer.bands && fits;
      if (done) fetch_band(layer, phase, layer.router.experts, blockIdx.x * BOX_ROWS, 0, layer.boxes);
      meet_for_routing(), meet_for_routing();
    }
    const AssignedBands assigned(layer);
    const int chunk = SEVERAL ? chunk_boxes(layer.coding) : assigned.length;
#pragma unroll 1
    for (int start = 0; start < assigned.length; start += chunk) {
#pragma unroll 1
      for (int band = done; band < assigned.bands; band++) {
        const auto [chosen, row] = assigned.place(layer, band);
        const int expert = layer.has_slots ? routing.experts[chosen] : 0;
        fetch_band(layer, phase, expert, row, start, min(chunk, assigned.length - start));
      }
    }
  }

 private:
  DEVICE void fetch_band(const ProductParams& layer, const int& phase, int expert, int row, int start, int boxes) {
#pragma unroll 1
    for (int side = 0; side < layer.sides; side++, next.box -= boxes) {
#pragma unroll 1
      for (; next.box < boxes; next.advance(p, GROUPS)) {
        const u32 summed = layer.by_boxes.of(start + next.box), box = start + next.box - summed * layer.boxes;
        if (layer.is_summed) expert = routing.experts[summed];
        fetch_box(layer, phase, layer.matrices[side] + expert, row, box * BOX_TILES);
        __syncwarp();
      }
    }
  }

  // Every request that waits for DRAM also delays this SM's reads of hand-offs, so few boxes are in flight at a time.
  // An SM that is already multiplying this layer expects no hand-off, and the others are waiting for it, so it may have
  // more.
  DEVICE void fetch_box(const ProductParams& layer, const int& phase, int matrix, int row, int tile) const {
    const CUtensorMap* own = maps.of_shape[layer.maps];
    const bool has_scales = layer.coding == Coding::nvfp4;
    wait_or_trap(next.is_free(), next.lap ^ 1);
    const bool is_awaited = __any_sync(ALL_LANES, threadIdx.x % 32 == 0 && atomicOr(&multiplied_phase, 0) == phase);
    const u32 in_flight = p.in_flight[is_awaited], is_full = next.is_full();
    const bool wraps = next.number < in_flight;
    wait_or_trap(is_full + 16 * (wraps * p.slots - in_flight), next.lap ^ wraps);
    if (!elect_one()) return;
    fence_proxy_async();
    mbarrier_expect_tx(is_full, has_scales ? SLOT_BYTES : SCALES_OFFSET);
    const u64 policy = createpolicy_evict_first();
    cp_async_bulk_tensor_4d(next.slot(), own, {0, row, tile, matrix}, is_full, policy);
    if (has_scales) {
      cp_async_bulk_tensor_4d(next.slot() + SCALES_OFFSET, own + 1, {16 * tile, row, 0, matrix}, is_full, policy);
    }
    mbarrier_arrive(is_full);
  }
};
