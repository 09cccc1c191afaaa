// Chooses one token's experts from a router's logits, with one warp.
#pragma once

#include "decoder/links.cuh"
#include "decoder/params.cuh"
#include "decoder/reduce.cuh"

// Calls choose(slot, expert, top-k weight) for each slot. `scratch` is shared memory, ROUTE_BYTES for each logit.
//
// With k slots, an expert can be chosen only if it is at least as good as the k-th best of the lanes' own best. Each of
// those few rivals finds its slot by counting the rivals that are better.
template <class Link, class Choose>
DEVICE void choose_experts(const RouterParams& p, Link& link, const u32* logits, u8* scratch, Choose choose) {
  constexpr int IN_FLIGHT = 9;  // This many loads are in flight together, enough for 256 experts and a shared one.
  const int lane = fresh_thread_x() % 32, experts = p.experts, slots = p.slots, all = experts + p.has_shared;
  u64* rivals = reinterpret_cast<u64*>(scratch);
  float* scores = reinterpret_cast<float*>(rivals + all);
  int* chosen = reinterpret_cast<int*>(scores + all);

  u32 best = 0;
  bool has_nan = false;
#pragma unroll 1
  for (int first = lane; first - lane < all; first += 32 * IN_FLIGHT) {
    u32 bits[IN_FLIGHT];
    link.receive([&] {
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) bits[i] = link.read(logits + first + 32 * i, first + 32 * i < all);
    });
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const float score = bit_cast<float>(bits[i]);
      if (first + 32 * i < all) scores[first + 32 * i] = score;
      best = max(best, first + 32 * i < experts ? sort_key(score) : 0), has_nan |= isnan(score);
    }
  }
  __syncwarp();
  u32 least = 0;
#pragma unroll 1
  for (int n = 0; n < slots; n++) {
    least = __reduce_max_sync(ALL_LANES, best);
    best = best == least ? 0 : best;
  }

  int count = 0;
#pragma unroll 4
  for (int expert = lane; expert - lane < experts; expert += 32) {
    const u64 rank = ranked(scores[min(expert, experts - 1)], expert);
    const bool is_rival = expert < experts && rank >> 32 >= least;
    const u32 lanes = __ballot_sync(ALL_LANES, is_rival);
    if (is_rival) rivals[count + __popc(lanes & (1u << lane) - 1)] = rank;
    count += __popc(lanes);
  }
  __syncwarp();
#pragma unroll 1
  for (int own = lane; own - lane < count; own += 32) {
    const u64 rank = rivals[min(own, count - 1)];
    int slot = 0;
#pragma unroll 4
    for (int other = 0; other < count; other++) slot += rivals[other] > rank;
    if (own < count && slot < slots) chosen[slot] = index_of(rank);
  }
  __syncwarp();

  const float largest = __any_sync(ALL_LANES, has_nan) ? not_a_number() : scores[chosen[0]];
  const auto weight = [&](int expert) { return __expf(scores[expert] - largest); };
  float total = 0;
#pragma unroll 1
  for (int i = lane; i < (p.normalize ? slots : experts); i += 32) total += weight(p.normalize ? chosen[i] : i);
  total = across_lanes(total, Sum{});
#pragma unroll 1
  for (int slot = lane; slot < slots + all - experts; slot += 32) {
    const int expert = slot < slots ? chosen[slot] : experts;
    const float own = __expf(slot < slots ? scores[expert] - largest : -scores[expert]);
    choose(slot, expert, __fdividef(slot < slots ? own : 1, slot < slots ? total : 1 + own));
  }
}
