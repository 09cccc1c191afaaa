// Gated DeltaNet in a decode step, which has one token of each sequence and any drafts. delta_prefill.cu takes any
// other batch.

#include "decoder/delta_step.cuh"

namespace {

// grid x: value heads     y: sequences
template <int TOKENS>
DEVICE void step(const DeltaNetParams& p) {
  extern __shared__ __align__(16) u8 scratch[];
  griddepcontrol_launch_dependents();
  const int width = TOKENS == 1 ? 1 : p.step->width, first = blockIdx.y * width;
  const BatchToken token = p.step->tokens[first];
  if (token.position < 0) return griddepcontrol_wait();
  const int count = TOKENS == 1 ? 1 : min(width, p.step->progress[blockIdx.y].end - token.position);
  Launches link;
  DeltaStep<TOKENS>{p, int(blockIdx.x), first, count, token.position, state_of(p, token), true}.run(
      link, scratch, [&](int index, int column, float y) {
        if (column < p.value_size) p.out[index * p.out_pitch + blockIdx.x * p.value_size + column] = y;
      });
}

}  // namespace

// Each kernel is named by the most tokens of one sequence that it takes.
extern "C" __global__ __maxnreg__(88) void delta_step_1(const __grid_constant__ DeltaNetParams p) { step<1>(p); }
extern "C" __global__ __maxnreg__(128) void delta_step_8(const __grid_constant__ DeltaNetParams p) { step<8>(p); }

// grid x: value heads     y: layers     z: sequences
//
// After a step with drafts, applies the updates of the accepted tokens to the state.
extern "C" __global__ __launch_bounds__(32 * STATE_WARPS, 2) void delta_commit(const DeltaNetParams* layers) {
  __shared__ __align__(16) DeltaUpdate updates[FEW_TOKENS];
  constexpr int PIECES = sizeof(DeltaUpdate) / 16;
  griddepcontrol_wait();
  const DeltaNetParams& p = layers[blockIdx.y];
  const Progress& progress = p.step->progress[blockIdx.z];
  const int first = blockIdx.z * p.step->width, column = threadIdx.x / 8 * 2;
  const BatchToken token = p.step->tokens[first];
  if (token.position < 0 || blockIdx.x >= p.value_heads) return;  // A finished sequence needs no state.
  float4* stored = StateColumns::place(state_of(p, token), blockIdx.x, column);
  StateColumns state(stored, progress.kept_from == 0, threadIdx.x);
  for (int i = threadIdx.x; i < progress.kept * PIECES; i += blockDim.x) {
    const DeltaUpdate* update = p.updates + (first + i / PIECES) * p.value_heads + blockIdx.x;
    reinterpret_cast<float4*>(updates)[i] = reinterpret_cast<const float4*>(update)[i % PIECES];
  }
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < progress.kept; i++) {
    state.update(updates[i].key, reinterpret_cast<const float2&>(updates[i].deltas[column]), updates[i].decay);
  }
  state.store(stored);
}
