// A router's choice for one token, by one warp.
#pragma once

#include "decoder/links.cuh"
#include "decoder/params.cuh"
#include "decoder/reduce.cuh"

// Calls choose(slot, expert, top-k weight) for each slot. `scratch` is shared memory, ROUTE_BYTES for each logit.
//
// With k slots, only an expert that is as good as the k-th best of the lanes' own best can be chosen. Those few rivals
// find their slots by counting the better ones.
template <class Link, class Choose>
DEVICE void choose_experts(const RouterParams& p, Link& link, const u32* logits, u8* scratch, Choose choose) {
  constexpr int BATCH = 9;  // of loads in flight together: enough for 256 experts and a shared one
  const int lane = fresh_thread_x() % 32, all = p.experts + p.has_shared;
  float* scores = reinterpret_cast<float*>(scratch);
  u16 *rivals = reinterpret_cast<u16*>(scores + all), *chosen = rivals + all;

  u32 best = 0;
  float largest = -INFINITY;
#pragma unroll 1
  for (int first = lane; first < all; first += 32 * BATCH) {
    u32 bits[BATCH];
    link.receive([&] {
#pragma unroll
      for (int i = 0; i < BATCH; i++) bits[i] = link.read(logits + first + 32 * i, first + 32 * i < all);
    });
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const float score = bit_cast<float>(bits[i]);
      if (first + 32 * i < all) scores[first + 32 * i] = score;
      if (first + 32 * i < p.experts) best = max(best, in_order(score)), largest = fmaxf(largest, score);
    }
  }
  __syncwarp();
  largest = across_lanes(largest, Largest{});
  const auto weight = [&](int expert) { return __expf(scores[expert] - largest); };
  u32 least = 0;
#pragma unroll 1
  for (int n = 0; n < p.slots; n++) {
    if (best == (least = __reduce_max_sync(ALL_LANES, best))) best = 0;
  }

  int count = 0;
  float of_all = 0, of_chosen = 0;
#pragma unroll 4
  for (int first = 0; first < p.experts; first += 32) {
    const int expert = min(first + lane, p.experts - 1);
    const bool is_expert = first + lane < p.experts, is_rival = is_expert && in_order(scores[expert]) >= least;
    const u32 lanes = __ballot_sync(ALL_LANES, is_rival);
    if (is_rival) rivals[count + __popc(lanes & (1u << lane) - 1)] = expert;
    count += __popc(lanes), of_all += is_expert ? weight(expert) : 0;
  }
  __syncwarp();
#pragma unroll 1
  for (int own = lane; own < count; own += 32) {
    const auto rank = [&](int rival) { return ranked(scores[rivals[rival]], rival); };
    int slot = 0;
#pragma unroll 4
    for (int other = 0; other < count; other++) slot += rank(other) > rank(own);
    if (slot < p.slots) chosen[slot] = rivals[own], of_chosen += weight(rivals[own]);
  }
  __syncwarp();

  of_all = across_lanes(of_all, Sum{}), of_chosen = across_lanes(of_chosen, Sum{});
  const float total = p.normalize && !isnan(of_all) ? of_chosen : of_all;
#pragma unroll 1
  for (int slot = lane; slot < p.slots + p.has_shared; slot += 32) {
    const int expert = slot < p.slots ? chosen[slot] : p.experts;
    choose(slot, expert, slot < p.slots ? __fdividef(weight(expert), total) : sigmoid(scores[expert]));
  }
}
