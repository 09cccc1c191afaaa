// Gated DeltaNet and Mamba-2 in a decode step, which has one token of each sequence and any drafts. delta_prefill.cu
// takes any other batch.

#include "decoder/delta_step.cuh"

namespace {

// grid x: value heads     y: sequences
template <int TOKENS, bool IS_MAMBA>
DEVICE void step(const DeltaNetParams& p) {
  extern __shared__ __align__(16) u8 scratch[];
  griddepcontrol_launch_dependents();
  const int width = TOKENS == 1 ? 1 : p.step->width, first = blockIdx.y * width;
  const BatchToken token = p.step->tokens[first];
  if (token.position < 0) return griddepcontrol_wait();
  const int count = TOKENS == 1 ? 1 : min(width, p.step->progress[blockIdx.y].end - token.position);
  Launches link;
  DeltaStep<TOKENS, IS_MAMBA, true>{p, int(blockIdx.x), first, count, token.position, state_of(p, token)}.run(
      link, scratch, [&](int index, int column, float y) { write_result(p, IS_MAMBA, index, blockIdx.x, column, y); });
}

}  // namespace

// Each kernel is named by the most tokens of one sequence that it takes. With 64 registers, two thread blocks share an
// SM, and one loads its state while the other computes.
#define KERNEL(name, tokens, is_mamba, registers)                                                    \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ DeltaNetParams p) { \
    step<tokens, is_mamba>(p);                                                                       \
  }

KERNEL(delta_step_1, 1, false, 64)
KERNEL(delta_step_8, 8, false, 128)
KERNEL(mamba_step_1, 1, true, 64)
KERNEL(mamba_step_8, 8, true, 128)
