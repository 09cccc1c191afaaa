// Several residual streams, and the mixers that make a block's input from them. mixer_prefill.cu takes many tokens.
//
// A mixer has two dependent products, and is two launches. The first multiplies each stream by its own columns of
// `down`. It needs no launch for the norm before it, since it can scale its sums once it has seen the whole stream.
// The second adds those terms up, multiplies by `up`, and mixes the streams.
//
// Both also add the last block's result to the streams as they read them. Only the second writes that back.
//
// As in dense.cu, weights go straight into a tensor core's registers, and up to eight tokens are its columns.

#include "decoder/mixers.cuh"

extern __shared__ __align__(16) u8 shared[];

namespace {

constexpr int TOKENS = FEW_TOKENS, ROWS = DENSE_ROWS;
constexpr int AT_ONCE = 4;  // A thread has the loads for this many tokens, or streams, in flight together.

DEVICE int token_of(const MixerParams& p, int row) { return p.gathered ? max(p.gathered->outputs[row].token, 0) : row; }

// A lane's weights for RUNS runs of 32 columns, in two rows.
template <int RUNS>
struct Weights {
  u32 words[RUNS][2][4];

  // x is zero past the last of the `columns`, so any weights will do there.
  DEVICE Weights(const u8* upper, const u8* lower, int start, int columns) {
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      const int column = min(start + 32 * i + 8 * int(threadIdx.x % 4), columns - 8);
      ld_global_streaming(words[i][0], upper + 2 * column), ld_global_streaming(words[i][1], lower + 2 * column);
    }
  }

  // `x` is in shared memory, with a row of `pitch` values for each token.
  DEVICE void multiply(float (&sums)[4], const u16* x, int pitch, int tokens, int columns) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      if (32 * i >= columns) break;
      const uint4 own = *reinterpret_cast<const uint4*>(x + min(g, tokens - 1) * pitch + 32 * i + 8 * t);
      Values upper, lower;
      memcpy(&upper, words[i][0], sizeof upper), memcpy(&lower, words[i][1], sizeof lower);
      multiply_add(sums, upper, lower, bit_cast<Values>(own));
    }
  }
};

// Calls visit(token, row, sum) for each of a lane's sums.
template <class Visit>
DEVICE void for_each_sum(const float (&sums)[4], Visit visit) {
#pragma unroll
  for (int n = 0; n < 4; n++) visit(threadIdx.x % 4 * 2 + n % 2, threadIdx.x % 32 / 4 + n / 2 * 8, sums[n]);
}

// Makes the x of the product with `up`, for the rows of `out` from `first` on. One thread block also writes the shares.
DEVICE void add_terms(const MixerParams& p, u16* x, int pitch, int first, int tokens) {
  const int quads = (pitch - ROW_PADDING) / 4, count = p.sum.count;
#pragma unroll 2
  for (int i = threadIdx.x; i < tokens * quads; i += blockDim.x) {
    const int token = i / quads, row = i % quads * 4;
    *reinterpret_cast<uint2*>(x + token * pitch + row) = hidden_quad(p, first + token, row);
  }
  const int own = blockDim.x - 1 - threadIdx.x;
  if (p.new_shares && blockIdx.y == 0 && own < tokens * count) write_new_share(p, first + own / count, own % count);
}

// Mixes four columns of one row of `out`. The gates of one stream are `gates_pitch` values after those of the last.
DEVICE void mix_quad(const MixerParams& p, int row, int column, const half* gates, int gates_pitch) {
  const int token = token_of(p, row), count = p.sum.count, width = p.sum.width;
  const float4 result = quad_at(p.sum.result + token * width + column, p.sum.result);
  float mixed[4] = {};
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE) {
    float4 values[AT_ONCE], gains[AT_ONCE];
    float2 scale_and_share[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const int stream = min(first + i, count - 1);
      values[i] = quad_at(p.sum.streams + (token * count + stream) * width + column);
      gains[i] = quad_at(p.gains + stream * width + column);
      scale_and_share[i] = *reinterpret_cast<float2*>(p.terms + (row * count + stream + 1) * p.terms_pitch - 2);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      if (first + i >= count) break;
      const float4 x = plus_share(values[i], scale_and_share[i].y, result), gain = gains[i];
      if (p.sum.result) *reinterpret_cast<float4*>(p.sum.streams + (token * count + first + i) * width + column) = x;
      const float4 gate = load_floats(reinterpret_cast<const u8*>(gates + (first + i) * gates_pitch), Type::float16);
      const float scale = __fdividef(scale_and_share[i].x, count);
      mixed[0] += x.x * scale * gain.x * gate.x, mixed[1] += x.y * scale * gain.y * gate.y;
      mixed[2] += x.z * scale * gain.z * gate.z, mixed[3] += x.w * scale * gain.w * gate.w;
    }
  }
  *reinterpret_cast<uint2*>(p.out + 2 * (row * width + column)) = round_to_16_bits(mixed, p.out_type);
}

}  // namespace

// grid x: tokens     y: quads of columns, one for each thread
extern "C" __global__ void add_to_streams(const __grid_constant__ StreamsParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int token = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= p.count * p.width) return;
  float* own = p.streams + token * p.count * p.width + column;
  const float4 result = quad_at(p.result + token * p.width + column % p.width);
  *reinterpret_cast<float4*>(own) =
      p.shares ? plus_share(quad_at(own), p.shares[16 * token + column / p.width], result) : result;
}

// grid x: tokens     y: 16 rows of `down`     z: streams
//
// The warps stand side by side along the stream.
extern "C" __global__ __launch_bounds__(512) void mixer_down(const __grid_constant__ MixerParams p) {
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
  const int first = blockIdx.x * TOKENS, tokens = min(TOKENS, p.tokens - first), first_row = blockIdx.y * ROWS;
  const int stream = blockIdx.z, width = p.sum.width, pitch = warps * MIXER_COLUMNS + ROW_PADDING;
  // Shared memory has the sums of squares, and then x. The warps' sums later take x's place.
  const auto squares = reinterpret_cast<float (*)[TOKENS]>(shared);
  const auto of_warps = reinterpret_cast<float (*)[TOKENS][ROWS]>(squares + warps);
  u16* x = reinterpret_cast<u16*>(squares + warps) + warp * MIXER_COLUMNS;
  const auto weights_at = [&](int row) {
    return p.down + i64{min(first_row + row, p.down_rows - 1)} * p.down_row_bytes + 2 * stream * width;
  };

  float sums[4] = {};
#pragma unroll 1
  for (int step = 0; step < width; step += warps * MIXER_COLUMNS) {
    const int start = step + warp * MIXER_COLUMNS, column = start + 4 * lane;
    // A fresh read of the thread's number keeps the compiler from holding these addresses in registers.
    const int g = fresh_thread_x() % 32 / 4;
    const Weights<MIXER_COLUMNS / 32> w(weights_at(g), weights_at(g + 8), start, width);
    const float4 gain = quad_at(p.gains + stream * width + column, column < width);
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
#pragma unroll 1
    for (int own = 0; own < tokens; own += AT_ONCE) {
      float4 values[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int token = token_of(p, first + min(own + i, tokens - 1));
        values[i] = updated_quad(p.sum, token, stream, column, own + i < tokens && column < width);
      }
#pragma unroll
      for (int i = 0, token = own; i < AT_ONCE; i++, token++) {
        if (token >= tokens) break;
        const auto [a, b, c, d] = values[i];
        const float scaled[4] = {a * gain.x, b * gain.y, c * gain.z, d * gain.w};
        *reinterpret_cast<uint2*>(x + token * pitch + 4 * lane) = round_to_16_bits(scaled, Type::bfloat16);
        const float total = across_lanes(a * a + b * b + c * c + d * d, Sum{});
        if (lane == 0) squares[warp][token] = total + (step ? squares[warp][token] : 0);
      }
    }
    __syncwarp();  // A warp multiplies only the columns of x that it has made.
    w.multiply(sums, x, pitch, tokens, MIXER_COLUMNS);
    __syncthreads();
  }

  griddepcontrol_wait();
  for_each_sum(sums, [&](int token, int row, float sum) { of_warps[warp][token][row] = sum; });
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * ROWS; i += blockDim.x) {
    const int token = i / ROWS, row = first_row + i % ROWS;
    float sum = 0, total = 0;
    for (int k = 0; k < warps; k++) sum += of_warps[k][token][i % ROWS], total += squares[k][token];
    float* terms = p.terms + ((first + token) * p.sum.count + stream) * p.terms_pitch;
    const float scale = inverse_rms(total, width, p.epsilon);
    if (row < p.down_rows) terms[row] = sum * scale;
    if (row == 0) {
      terms[p.terms_pitch - 2] = scale;
      terms[p.terms_pitch - 1] = p.sum.result ? p.sum.shares[16 * (first + token) + stream] : 0;
    }
  }
}

// grid x: tokens     y: 16 columns of `out`
//
// Each stream has a warp.
extern "C" __global__ __launch_bounds__(256) void mixer_up(const __grid_constant__ MixerParams p) {
  constexpr int STEP = 2 * MIXER_COLUMNS;
  const int stream = threadIdx.x / 32, start = blockIdx.y * ROWS;
  const int first = blockIdx.x * TOKENS, tokens = min(TOKENS, p.tokens - first);
  const int columns = p.up_row_bytes / 2, pitch = columns + ROW_PADDING;
  const auto gates = reinterpret_cast<half(*)[TOKENS][ROWS]>(shared);
  u16* x = reinterpret_cast<u16*>(gates + p.sum.count);
  const u8* upper = p.up + i64{stream * p.sum.width + start + int(threadIdx.x % 32 / 4)} * p.up_row_bytes;

  float sums[4] = {};
#pragma unroll 1
  for (int step = 0; step < columns; step += STEP) {
    const Weights<STEP / 32> w(upper, upper + 8 * p.up_row_bytes, step, columns);
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if (step == 0) add_terms(p, x, pitch, first, tokens);
    __syncthreads();
    w.multiply(sums, x + step, pitch, tokens, columns - step);
  }
  griddepcontrol_wait();
  for_each_sum(sums, [&](int token, int column, float sum) { gates[stream][token][column] = sigmoid(sum); });
  __syncthreads();
  const int token = threadIdx.x / 4, column = threadIdx.x % 4 * 4;
  if (token < tokens) mix_quad(p, first + token, start + column, &gates[0][token][column], TOKENS * ROWS);
}
