// Groups the vectors that chose the same expert, with no launch of its own and no global memory.
//
// Every thread block reads all the ids, a window of them at a time, and counts each expert's. So all of them agree on a
// list of passes: by expert, then by p.vectors of its vectors, then by rows. They take the passes in turn.
#pragma once

#include "products/prefix_sums.cuh"
#include "products/ring/ring.cuh"

// This follows the Tables in shared memory. nvfp4/_plan/kernels/ring.py adds up the same sizes.
struct ExpertTables {
  u32 warp_totals[32];
  u32 next_window, next_pass, passes;  // `next_pass` and `passes` count within the present window.
  u32 bin, skipped;  // These are the next pass's bin, and how many of its vectors earlier groups have.
  // After this struct come u32 first_group[bins + 1] and u16 bin_of[p.window].
};

// Finds a thread block's passes.
struct ExpertPasses {
  const Gemv& p;
  Tables& tables;
  ExpertTables& state;
  u32 thread, bins;
  u32* first_group;
  u16* bin_of;

  DEVICE ExpertPasses(const Gemv& p, const Ring& ring)
      : p(p),
        tables(ring.tables),
        state(*reinterpret_cast<ExpertTables*>(&tables + 1)),
        thread(ring.thread),
        bins(FIRST_EXPERT_BIN + p.expert_count),
        first_group(reinterpret_cast<u32*>(&state + 1)),
        bin_of(reinterpret_cast<u16*>(first_group + bins + 1)) {}

  DEVICE void start() const {
    if (thread == 0) state.next_window = 0, state.next_pass = blockIdx.x, state.passes = 0;
    // x is read for a whole group of eight, so all must be valid.
    if (thread < MAX_VECTORS) tables.enter(p, thread, {});
  }

  DEVICE u32 row_groups() const { return (p.rows + p.cta_rows - 1) / p.cta_rows; }
  DEVICE u32 window_size(u32 start) const { return min(p.window, p.sizes.outer * p.sizes.inner - start); }

  // Each thread visits its own run of indices below `size`, and the runs are in the order of the threads.
  template <class Visit>
  DEVICE void for_own_run(u32 size, Visit visit) const {
    const u32 length = (size + blockDim.x - 1) / blockDim.x;
#pragma unroll 1
    for (u32 i = thread * length; i < min(size, (thread + 1) * length); i++) visit(i);
  }

  // Counts a window's ids, and returns how many groups of up to p.vectors they form. Counts are integers, so the order
  // of the atomic additions cannot matter.
  DEVICE u32 read_window(u32 start) const {
    for_own_run(bins + 1, [&](u32 bin) { first_group[bin] = 0; });
    __syncthreads();
#pragma unroll 4
    for (u32 i = thread; i < window_size(start); i += blockDim.x) {
      bin_of[i] = FIRST_EXPERT_BIN + expert_at(p, place_of(p, start + i));
    }
#pragma unroll 1
    for (u32 i = thread; i < window_size(start); i += blockDim.x) atomicAdd(first_group + bin_of[i], 1);
    __syncthreads();

    const auto groups_in = [&](u32 bin) { return (first_group[bin] + p.vectors - 1) / p.vectors; };
    u32 own = 0;
    for_own_run(bins + 1, [&](u32 bin) { own += groups_in(bin); });
    uint2 sums = prefix_sums(own, state.warp_totals, thread);
    for_own_run(bins + 1, [&](u32 bin) {
      const u32 groups = groups_in(bin);
      first_group[bin] = sums.x;
      sums.x += groups;
    });
    __syncthreads();
    return sums.y;
  }

  // Returns whether this thread block has another pass. Its vectors go into the tables, in the order of their ids.
  // The state is kept in shared memory, where it costs the consumers no registers.
  DEVICE bool next(Pass& pass) const {
    __syncthreads();
    u32 next_window = state.next_window, number = state.next_pass, passes = state.passes;
    while (number >= passes) {
      if (next_window >= p.sizes.outer * p.sizes.inner) return false;
      number -= passes;
      passes = read_window(next_window) * row_groups();
      next_window += p.window;
    }
    const u32 start = next_window - p.window, group = number / row_groups();
    for_own_run(bins, [&](u32 bin) {
      if (first_group[bin] > group || group >= first_group[bin + 1]) return;
      state.bin = bin, state.skipped = (group - first_group[bin]) * p.vectors;
    });
    __syncthreads();
    if (thread == 0) state.next_window = next_window, state.next_pass = number + gridDim.x, state.passes = passes;

    const u32 bin = state.bin, skipped = state.skipped;
    u32 own = 0;
    for_own_run(window_size(start), [&](u32 i) { own += bin_of[i] == bin; });
    const uint2 sums = prefix_sums(own, state.warp_totals, thread);
    u32 vector = sums.x - skipped;  // For the skipped vectors, this wraps around to a huge number.
    for_own_run(own ? window_size(start) : 0, [&](u32 i) {
      if (bin_of[i] != bin) return;
      if (vector < p.vectors) tables.enter(p, vector, place_of(p, start + i));
      vector++;
    });

    pass.expert = int(bin) - FIRST_EXPERT_BIN;
    pass.weights = {u32(pass.expert), 0};
    pass.first_row = (number - group * row_groups()) * p.cta_rows;
    pass.vectors = min(p.vectors, sums.y - skipped);
    pass.first_tile = 0;
    pass.tiles = pass.expert < 0 ? 0 : (p.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
    return true;
  }
};
