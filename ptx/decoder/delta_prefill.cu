// Gated DeltaNet and Mamba-2 for any batch, in four launches: delta_convolve, delta_solve, delta_scan and delta_finish.

#include "decoder/delta_chunks.cuh"

namespace {

DEVICE bool is_of_sequence(const DeltaNetParams& p, int index, const BatchToken& token) {
  return u32(index) < MAX_STEP_TOKENS && p.step->tokens[index].first_page == token.first_page;
}

}  // namespace

// grid x: tokens     y: heads of q, k and v, a warp for each
extern "C" __global__ __launch_bounds__(32 * SCAN_WARPS) void delta_convolve(const __grid_constant__ DeltaNetParams p) {
  const BatchToken token = p.step->tokens[blockIdx.x];
  const int head = blockIdx.y * SCAN_WARPS + threadIdx.x / 32, value_head = head - 2 * p.key_heads;
  griddepcontrol_wait();
  if (token.position < 0 || head >= convolved_heads(p)) return;
  int batched = 0;
  while (batched < p.taps - 1 && is_of_sequence(p, blockIdx.x - batched - 1, token)) batched++;
  Convolution convolution = {p, int(blockIdx.x), token, head};
  HeadVector x;
  convolution.read_input(x);
  convolution.add_earlier_inputs(batched);
  convolution.finish(x, mixed_at(p, blockIdx.x, head));
  if (value_head >= 0 && threadIdx.x % 32 == 0) {
    const Gates gates(p, value_head, is_mamba(p));
    const float* inputs = p.inputs + blockIdx.x * p.inputs_pitch;
    p.gates[blockIdx.x * p.value_heads + value_head] = gates.of(inputs[gates.b], inputs[gates.a]);
  }
}

// grid x: chunks     y: key heads, a warp for each
extern "C" __global__ __launch_bounds__(32 * SCAN_WARPS) void delta_solve(const __grid_constant__ DeltaNetParams p) {
  extern __shared__ __align__(16) ChunkSolver::Products products[];
  static_assert(SCAN_WARPS * sizeof products[0] == SOLVE_SHARED_BYTES);
  const int chunk = blockIdx.x, warp = threadIdx.x / 32, key_head = blockIdx.y * SCAN_WARPS + warp;
  int started = 0;
#pragma unroll
  for (int own = threadIdx.x % 32; own < MAX_SEQUENCES; own += 32) {
    started += own < p.step->segment_count && first_chunk(p, own) <= chunk;
  }
  const int segment = __reduce_add_sync(ALL_LANES, started) - 1;
  const auto [start, tokens] = p.step->segments[segment];
  const int done = (chunk - first_chunk(p, segment)) * CHUNK_TOKENS;
  griddepcontrol_wait();
  if (done >= tokens || key_head >= p.key_heads) return;
  ChunkSolver{p, products[warp], chunk, start + done, min(tokens - done, CHUNK_TOKENS), key_head}.run();
}

// grid x: value heads     y: their columns     z: any number, which share the segments
//
// A thread block keeps its columns of the state in registers, and takes a segment's chunks in turn. It does not overlap
// the launch before, whose stragglers would crowd its few thread blocks onto some of the SMs.
extern "C" __global__ __launch_bounds__(32 * SCAN_WARPS, 2) void delta_scan(const __grid_constant__ DeltaNetParams p) {
  extern __shared__ __align__(128) ScanStage stages[];
  static_assert(SCAN_STAGES * sizeof(ScanStage) == SCAN_SHARED_BYTES);
  const int column = blockIdx.y * ScanStage::COLUMNS + threadIdx.x / 4 * 2;
  griddepcontrol_wait();
#pragma unroll 1
  for (int segment = blockIdx.z; segment < p.step->segment_count; segment += gridDim.z) {
    const BatchSegment own = p.step->segments[segment];
    const BatchToken token = p.step->tokens[own.first_token];
    const int first = first_chunk(p, segment);
    const auto fetch = [&](u32 chunk) {
      const int done = chunk * CHUNK_TOKENS;
      if (done < own.tokens)
        stages[chunk % SCAN_STAGES].fetch(p, first + chunk, own.first_token + done, own.tokens - done);
      cp_async_commit_group();
    };
#pragma unroll 1
    for (int chunk = 0; chunk < SCAN_STAGES - 1; chunk++) fetch(chunk);
    float* stored = column_of(p, state_of(p, token), blockIdx.x, column);
    ScannedColumns columns;
    if (token.position > 0) columns.load(stored);
    const PendingUpdates& pending = pending_of(p, state_of(p, token), blockIdx.x);
    columns.catch_up(pending, count_before(pending, token.position), column);
    float* out = mixed_at(p, own.first_token, 2 * p.key_heads + blockIdx.x) + column;
#pragma unroll 1
    for (u32 chunk = 0; chunk * CHUNK_TOKENS < own.tokens; chunk++) {
      cp_async_wait_group<SCAN_STAGES - 2>();
      __syncthreads();
      fetch(chunk + SCAN_STAGES - 1);
      columns.advance(stages[chunk % SCAN_STAGES], is_mamba(p), [&](int in_chunk, float2 results) {
        const int index = chunk * CHUNK_TOKENS + in_chunk;
        if (index < own.tokens) *reinterpret_cast<float2*>(out + index * convolved_heads(p) * STATE_SIZE) = results;
      });
    }
    columns.store(stored);
    __syncthreads();
  }
}

// Applies the norm and the gate, and stores the convolution's latest inputs and the position that S has reached. The
// earlier kernels could not store those, since their other thread blocks might still have been reading the old ones.
// The grid is delta_convolve's.
extern "C" __global__ __launch_bounds__(32 * SCAN_WARPS) void delta_finish(const __grid_constant__ DeltaNetParams p) {
  griddepcontrol_launch_dependents();
  const BatchToken token = p.step->tokens[blockIdx.x];
  const int head = blockIdx.y * SCAN_WARPS + threadIdx.x / 32;
  griddepcontrol_wait();
  if (token.position < 0 || head >= convolved_heads(p)) return;
  if (!is_of_sequence(p, blockIdx.x + p.taps, token)) {
    const Convolution convolution = {p, int(blockIdx.x), token, head};
    HeadVector x;
    convolution.read_input(x);
    convolution.keep(x);
  }
  if (head < 2 * p.key_heads) return;
  if (threadIdx.x % 32 == 0 && !is_of_sequence(p, blockIdx.x + 1, token)) {
    pending_of(p, state_of(p, token), head - 2 * p.key_heads).position = token.position + 1;
  }
  const float* z = p.inputs + blockIdx.x * p.inputs_pitch + first_channel(p, head + p.value_heads);
  HeadVector gains;
#pragma unroll
  for (int n = 0; n < LANE_COLUMNS; n++) {
    const int column = min(lane_column(n), p.value_size - 1);
    gains[n] = (is_mamba(p) ? 1 : p.norm[column]) * times_sigmoid(p.has_sigmoid_gate ? 1 : z[column], z[column]);
  }
  finish_head(p, is_mamba(p), mixed_at(p, blockIdx.x, head), gains, threadIdx.x, [&](int column, float y) {
    write_result(p, is_mamba(p), blockIdx.x, head - 2 * p.key_heads, column, y);
  });
}
