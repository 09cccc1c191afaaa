// The kernels of Gated DeltaNet. A decode step, with one token of each sequence and any drafts, takes one launch. Any
// other batch takes three: delta_convolve, delta_scan and delta_finish.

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

DEVICE float* mixed_at(const DeltaNetParams& p, int token, int head) {
  return p.mixed + (token * convolved_heads(p) + head) * STATE_SIZE;
}

DEVICE bool is_of_sequence(const DeltaNetParams& p, int index, const BatchToken& token) {
  return u32(index) < PAGE_TOKENS && p.step->tokens[index].first_page == token.first_page;
}

// The inputs of a few tokens that one thread block of the scan needs, in shared memory.
struct ScanTile {
  static constexpr int TOKENS = SCAN_TOKENS, COLUMNS = SCAN_WARPS * StateColumns::WARP_COLUMNS,
                       THREADS = 32 * SCAN_WARPS;
  float queries_and_keys[TOKENS][2][STATE_SIZE], values[TOKENS][COLUMNS];
  float2 gates[TOKENS];

  DEVICE void fetch(const DeltaNetParams& p, int first, int end) {
    const auto copy = [](const float* target, const float* source) {
      cp_async<16>(shared_address(target), reinterpret_cast<const u8*>(source));
    };
    const int key_head = blockIdx.x / (p.value_heads / p.key_heads), count = min(TOKENS, end - first);
#pragma unroll 4
    for (int i = threadIdx.x; i < count * STATE_SIZE / 2; i += THREADS) {
      const int token = i / (STATE_SIZE / 2), which = i / (STATE_SIZE / 4) % 2, column = i % (STATE_SIZE / 4) * 4;
      copy(queries_and_keys[token][which] + column,
           mixed_at(p, first + token, which * p.key_heads + key_head) + column);
    }
    static_assert(TOKENS * COLUMNS == 4 * THREADS);
    const int token = threadIdx.x / (COLUMNS / 4), piece = threadIdx.x % (COLUMNS / 4);
    if (token >= count) return;
    const float* own = mixed_at(p, first + token, 2 * p.key_heads + blockIdx.x) + blockIdx.y * COLUMNS;
    copy(values[token] + 4 * piece, own + 4 * piece);
    const float2* source = p.gates + (first + token) * p.value_heads + blockIdx.x;
    if (piece < 2)
      cp_async<4>(shared_address(gates + token) + 4 * piece, reinterpret_cast<const u8*>(source) + 4 * piece);
  }
};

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
    const Gates gates(p, value_head);
    const float* inputs = p.inputs + blockIdx.x * p.inputs_pitch;
    p.gates[blockIdx.x * p.value_heads + value_head] = gates.of(inputs[gates.b], inputs[gates.a]);
  }
}

// grid x: value heads     y: their columns
//
// A thread block keeps its columns of the state in registers, and takes each segment's tokens in turn. It does not
// overlap the launch before, whose stragglers would crowd its few thread blocks onto some of the SMs.
extern "C" __global__ __launch_bounds__(32 * SCAN_WARPS, 4) void delta_scan(const __grid_constant__ DeltaNetParams p) {
  extern __shared__ __align__(16) ScanTile tiles[];
  static_assert(2 * sizeof(ScanTile) == SCAN_SHARED_BYTES);
  const int own = threadIdx.x / 8 * 2, column = blockIdx.y * ScanTile::COLUMNS + own;
  int buffer = 0;
  griddepcontrol_wait();
#pragma unroll 1
  for (int segment = 0; segment < p.step->segment_count; segment++) {
    const auto [start, tokens] = p.step->segments[segment];
    const BatchToken token = p.step->tokens[start];
    const int end = start + tokens;
    tiles[buffer].fetch(p, start, end);
    float4* stored = StateColumns::place(state_of(p, token), blockIdx.x, column);
    StateColumns state(stored, token.position == 0, threadIdx.x);
#pragma unroll 1
    for (int first = start; first < end; first += ScanTile::TOKENS, buffer ^= 1) {
      cp_async_wait_all();
      __syncthreads();
      tiles[buffer ^ 1].fetch(p, first + ScanTile::TOKENS, end);
      const ScanTile& tile = tiles[buffer];
      float* out = mixed_at(p, first, 2 * p.key_heads + blockIdx.x) + column;
#pragma unroll 2
      for (int i = 0; i < min(ScanTile::TOKENS, end - first); i++, out += convolved_heads(p) * STATE_SIZE) {
        const auto& [query, key] = tile.queries_and_keys[i];
        const float2 value = reinterpret_cast<const float2&>(tile.values[i][own]), gates = tile.gates[i];
        state.update(key, state.deltas(key, 1, value, gates), gates.x);
        const float2 result = state.times(query);
        if (threadIdx.x % 8 == 0) *reinterpret_cast<float2*>(out) = result;
      }
    }
    state.store(stored);
  }
}

// Stores the convolution's latest inputs in the state, and applies the norm and the gate. The grid is delta_convolve's.
// That kernel could not store them, since its other thread blocks might still have been reading the old ones.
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
  const float* z = p.inputs + blockIdx.x * p.inputs_pitch + first_channel(p, head + p.value_heads);
  HeadVector gains;
#pragma unroll
  for (int n = 0; n < LANE_COLUMNS; n++) {
    const int column = min(lane_column(n), p.value_size - 1);
    gains[n] = p.norm[column] * silu(z[column]);
  }
  nv_bfloat16* out = p.out + blockIdx.x * p.out_pitch + (head - 2 * p.key_heads) * p.value_size;
  finish_head(p, mixed_at(p, blockIdx.x, head), gains, threadIdx.x, [&](int column, float y) {
    if (column < p.value_size) out[column] = y;
  });
}
