// The resident kernel's choice of experts. Thread blocks share the finding of scores, and then each makes the same
// choice.
#pragma once

#include "decoder/resident/worker.cuh"
#include "decoder/route.cuh"

// A thread block has one of a router's rows at a time.
DEVICE void find_scores(Worker& worker, const Layer& layer) {
  const int size = layer.dense_type == Type::float32 ? 4 : 2;
#pragma unroll 1
  for (int row = blockIdx.x; row < layer.rows; row += gridDim.x) {
    const u32 threads = min(THREADS, (layer.columns + 255) / 256 * 32);
    if (fresh_thread_x() >= threads) return;
    float sum = 0, squares = 0;
#pragma unroll 1
    for (int octet = fresh_thread_x(); octet < layer.columns / 8; octet += THREADS) {
      const u8* address = layer.dense + (row * layer.columns + 8 * octet) * size;
      const float4 w[2] = {load_floats(address, layer.dense_type), load_floats(address + 4 * size, layer.dense_type)};
      uint4 raw;
      u32 own_squares;
      worker.handoff.receive([&] {
        raw = worker.handoff.read(layer.x + octet), own_squares = worker.handoff.read(layer.x_squares + octet);
      });
      squares += bit_cast<float>(own_squares);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const float4 x = load_floats(reinterpret_cast<const u8*>(&raw) + 8 * i, Type::bfloat16);
        sum += w[i].x * x.x + w[i].y * x.y + w[i].z * x.z + w[i].w * x.w;
      }
    }
    sum = across_threads(threads, sum, Sum{}), squares = across_threads(threads, squares, Sum{});
    if (fresh_thread_x() == 0)
      worker.handoff.send(layer.out + row, bit_cast<u32>(sum * inverse_rms(squares, layer.columns, layer.epsilon)));
  }
}

DEVICE void route(Worker& worker, const RouterParams& p) {
  if (const u32 threads = (p.experts + 31) / 32 * 32; threadIdx.x < threads) {
    choose_experts(p, worker.handoff, threads, p.logits, reinterpret_cast<u64*>(worker.scratch()), chosen_experts,
                   topk_weights);
  }
  meet_after_routing();
}
