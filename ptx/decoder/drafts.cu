// The small kernels that only drafts need.

#include "decoder/reduce.cuh"
#include "decoder/segments.cuh"

// grid x: sequences
//
// Finds the longest earlier match of the last few tokens, or the latest of several, and drafts the tokens that followed
// it, as nvfp4/llm/_drafts/lookup.py does. If those run into the end of the text, they repeat.
extern "C" __global__ __launch_bounds__(1024) void draft_from_text(StepInputs* step) {
  griddepcontrol_wait();
  BatchToken* tokens = step->tokens + blockIdx.x * step->width;
  const int position = tokens[0].position, known = min(position + 1, HISTORY_TOKENS);
  if (position < 0) return;
  const int* history = step->progress[blockIdx.x].history;
  const auto ago = [&](int age) { return history[u32(position - age) % HISTORY_TOKENS]; };
  const auto ranked = [](int length, int distance) { return u64(length) << 32 | ~u32(distance); };
  const int last = ago(0);
  u64 best = ranked(0, 1);
#pragma unroll 8
  for (int distance = 1 + threadIdx.x; distance < known; distance += blockDim.x) {
    if (ago(distance) != last) continue;
    int length = 1;
    while (length < min(LONGEST_MATCH, known - distance) && ago(distance + length) == ago(length)) length++;
    best = Largest{}(best, ranked(length, distance));
  }
  const int distance = index_of(across_block(best, Largest{}));
  if (threadIdx.x + 1 < step->width) tokens[1 + threadIdx.x].id = ago(distance - 1 - threadIdx.x % distance);
}

// grid x: tokens     y: quads of values, one for each thread
//
// Gives each token the x of the token before it. The threads of a segment's first token are the only ones to touch its
// state.
extern "C" __global__ void shift(const __grid_constant__ ShiftParams p) {
  griddepcontrol_launch_dependents();
  const int index = blockIdx.x, quad = blockIdx.y * blockDim.x + threadIdx.x, quads = p.pitch / 4;
  const BatchToken token = p.step->tokens[index];
  const auto [first_token, count] = segment_of(*p.step, index);
  griddepcontrol_wait();
  if (token.position < 0 || quad >= quads) return;
  const float4* x = reinterpret_cast<const float4*>(p.x) + index * quads + quad;
  float4& out = reinterpret_cast<float4*>(p.out)[index * quads + quad];
  if (index != first_token) return void(out = x[-quads]);

  u8* page = reinterpret_cast<u8*>(p.page_table[token.first_page + p.state_page]);
  const auto kept = [&](u32 position) -> float4& {
    return reinterpret_cast<float4*>(page + p.state_offset)[position % (FEW_TOKENS + 1) * quads + quad];
  };
  out = token.position ? kept(token.position - 1) : float4{};
#pragma unroll 1
  for (int i = max(count - FEW_TOKENS, 0); i < count; i++) kept(token.position + i) = x[i * quads];
}
