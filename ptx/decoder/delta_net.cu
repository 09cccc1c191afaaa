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
  DeltaStep<TOKENS>{p, int(blockIdx.x), first, count, token.position, state_of(p, token)}.run(
      link, scratch, [&](int index, int column, float y) {
        if (column < p.value_size) p.out[index * p.out_pitch + blockIdx.x * p.value_size + column] = y;
      });
}

}  // namespace

// Each kernel is named by the most tokens of one sequence that it takes.
extern "C" __global__ __maxnreg__(64) void delta_step_1(const __grid_constant__ DeltaNetParams p) { step<1>(p); }
extern "C" __global__ __maxnreg__(128) void delta_step_8(const __grid_constant__ DeltaNetParams p) { step<8>(p); }
