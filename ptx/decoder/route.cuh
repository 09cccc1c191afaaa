// A router's choice for one token.
#pragma once

#include "decoder/links.cuh"
#include "decoder/params.cuh"
#include "decoder/reduce.cuh"

// The first `threads` each have an expert, and find its slot by counting those with better scores. `ranks` is shared
// memory for each of them.
template <class Link>
DEVICE void choose_experts(const RouterParams& p, Link& link, u32 threads, const u32* scores, u64* ranks, int* ids,
                           float* topk_weights) {
  const bool is_expert = threadIdx.x < p.experts;
  u32 bits;
  link.receive([&] { bits = link.read(scores + threadIdx.x, is_expert); });
  const float score = is_expert ? bit_cast<float>(bits) : -INFINITY;
  const u64 own = ranks[threadIdx.x] = is_expert ? ranked(score, threadIdx.x) : 0;
  const float weight = __expf(score - across_threads(threads, score, Largest{}, -INFINITY));
  int slot = 0;
#pragma unroll 1
  for (int first = 0; first < threads; first += 32) {
#pragma unroll
    for (int i = 0; i < 32; i++) slot += ranks[first + i] > own;
  }
  const bool is_chosen = slot < p.slots;
  const float total = across_threads(threads, is_chosen || !p.normalize || isnan(weight) ? weight : 0, Sum{});
  if (is_chosen) ids[slot] = threadIdx.x, topk_weights[slot] = __fdividef(weight, total);
}
