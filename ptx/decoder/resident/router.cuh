// The resident kernel's choice of experts. Every thread block makes the same choice for itself, with a warp for each
// token.
#pragma once

#include "decoder/resident/worker.cuh"
#include "decoder/route.cuh"

DEVICE void route_one(Worker& worker, const RouterParams& p) {
  meet_for_routing();
  if (warp_number() == 0) {
    choose_experts(p, worker.handoff, p.logits, worker.scratch(), [&](int slot, int expert, float weight) {
      const int chosen = slot == p.slots ? 0 : slot + p.has_shared;
      routing.experts[chosen] = expert, routing.slots[chosen][0] = slot, routing.topk_weights[0][slot] = weight;
      if (slot == 0) routing.count = p.slots + p.has_shared;
    });
  }
  meet_for_routing();
}

// Lists each expert that any token chose once. Each sets a bit, and its place in the list is the number of set bits
// before that one. Bit 0 is the shared expert's.
DEVICE void route_several(Worker& worker, const RouterParams& p) {
  __shared__ u32 bits[(MOST_EXPERTS + 1) / 32];
  __shared__ u16 experts[FEW_TOKENS][MOST_CHOSEN];
  const auto bit_of = [&](u32 expert) { return expert == p.experts ? 0 : expert + 1; };
  const auto bits_before = [&](u32 bit) {
    int count = 0;
#pragma unroll 4
    for (u32 word = 0; 32 * word < bit; word++) count += __popc(bits[word] << 32 - min(32, bit - 32 * word));
    return count;
  };
  const u32 thread = fresh_thread_x();
  if (thread < sizeof bits / 4) bits[thread] = 0;
  if (thread < sizeof routing.slots / 4) reinterpret_cast<u32*>(routing.slots)[thread] = 0x01010101u * Routing::NO_SLOT;
  meet_for_routing();

  if (const u32 token = warp_number(); tokens.is_running(token)) {
    u8* scratch = worker.scratch() + token * ROUTE_BYTES * (p.experts + p.has_shared);
    const u32* logits = p.logits + token * worker.p.handoff_pitch;
    choose_experts(p, worker.handoff, logits, scratch, [&](int slot, int expert, float weight) {
      experts[token][slot] = expert, routing.topk_weights[token][slot] = weight;
      atomicOr(bits + bit_of(expert) / 32, 1u << bit_of(expert) % 32);
    });
  }
  bar_sync(0, THREADS);

  const u32 token = thread / MOST_CHOSEN, slot = thread % MOST_CHOSEN;
  if (tokens.is_running(token) && slot < p.slots + p.has_shared) {
    routing.slots[bits_before(bit_of(experts[token][slot]))][token] = slot;
  }
#pragma unroll 1
  for (u32 bit = THREADS - 1 - thread; bit <= p.experts; bit += THREADS) {
    const int before = bits_before(bit), is_set = bits[bit / 32] >> bit % 32 & 1;
    if (is_set) routing.experts[before] = bit ? bit - 1 : p.experts;
    if (bit == p.experts) routing.count = before + is_set;
  }
  meet_for_routing();
}
