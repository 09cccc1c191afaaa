// Several residual streams, and the mixers that make a block's input from them.
//
// A mixer has two dependent products, and is two launches. The first multiplies each stream by its own columns of
// `down`. It needs no launch for the norm before it, since it can scale its sums once it has seen the whole stream.
// The second adds those terms up, multiplies by `up`, and mixes the streams.
//
// Both also add the last block's result to the streams as they read them. Only the second writes that back.
//
// As in dense.cu, weights go straight into a tensor core's registers, and up to 8 * GROUPS tokens are its columns.

#include "core/decode.cuh"
#include "decoder/params.cuh"
#include "decoder/reduce.cuh"
#include "products/epilogue.cuh"

extern __shared__ __align__(16) u8 shared[];

namespace {

constexpr int TILE = 16;    // A warp has this many rows of weights.
constexpr int AT_ONCE = 4;  // A thread has the loads for this many streams in flight together.
using Values = Octet<nv_bfloat162>;

DEVICE float4 quad_at(const float* address, bool is_there = true) {
  return is_there ? *reinterpret_cast<const float4*>(address) : float4{};
}

DEVICE void prefetch(const float* address) { prefetch_l2(reinterpret_cast<const u8*>(address)); }

DEVICE float4 plus_share(float4 x, float share, float4 y) {
  return {fmaf(share, y.x, x.x), fmaf(share, y.y, x.y), fmaf(share, y.z, x.z), fmaf(share, y.w, x.w)};
}

DEVICE int token_of(const MixerParams& p, int row) { return p.gathered ? max(p.gathered->outputs[row].token, 0) : row; }

// A lane's weights for RUNS runs of 32 columns, in two rows.
template <int RUNS, int GROUPS>
struct Weights {
  u32 words[RUNS][2][4];

  // x is zero past the last of the `columns`, so any weights will do there.
  DEVICE void read(const u8* upper, const u8* lower, int start, int columns) {
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      const int column = min(start + 32 * i + 8 * int(threadIdx.x % 4), columns - 8);
      read_octet(words[i][0], upper + 2 * column), read_octet(words[i][1], lower + 2 * column);
    }
  }

  // With many tokens, other thread blocks read the same weights, which should therefore stay in L2.
  DEVICE static void read_octet(u32 (&octet)[4], const u8* address) {
    if (GROUPS == 1) return ld_global_streaming(octet, address);
    const uint4 own = load_global<uint4>(address);
    memcpy(octet, &own, sizeof own);
  }

  // `x` is in shared memory, with a row of `pitch` values for each token.
  DEVICE void multiply(float (&sums)[GROUPS][4], const u16* x, int pitch, int tokens, int columns) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < RUNS * GROUPS; n++) {
      const int i = n / GROUPS, group = n % GROUPS;
      if (32 * i >= columns) break;
      const uint4 own = *reinterpret_cast<const uint4*>(x + min(8 * group + g, tokens - 1) * pitch + 32 * i + 8 * t);
      Values upper, lower;
      memcpy(&upper, words[i][0], sizeof upper), memcpy(&lower, words[i][1], sizeof lower);
      multiply_add(sums[group], upper, lower, bit_cast<Values>(own));
    }
  }
};

// Calls visit(token, row, sum) for each of a lane's sums.
template <int GROUPS, class Visit>
DEVICE void for_each_sum(const float (&sums)[GROUPS][4], Visit visit) {
#pragma unroll
  for (int n = 0; n < 4 * GROUPS; n++) {
    visit(n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2, threadIdx.x % 32 / 4 + n % 4 / 2 * 8, sums[n / 4][n % 4]);
  }
}

// grid x: tokens     y: rows of `down`     z: streams
template <int GROUPS>
DEVICE void mixer_down(const MixerParams& p) {
  constexpr int TOKENS = 8 * GROUPS, IN_FLIGHT = GROUPS == 1 ? 4 : 2;  // A thread loads this many tokens at once.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, stream = blockIdx.z, width = p.sum.width;
  const int k_warps = GROUPS == 1 ? p.k_warps : 1;
  const int k_warp = warp % k_warps, row_warp = warp / k_warps, row_warps = blockDim.x / 32 / k_warps;
  const int first = blockIdx.x * TOKENS, tokens = min(TOKENS, p.tokens - first);
  const int first_row = blockIdx.y * row_warps * TILE, pitch = k_warps * MIXER_COLUMNS + ROW_PADDING;
  // Shared memory has the sums of squares, and then x. The warps' sums later take x's place.
  const auto squares = reinterpret_cast<float (*)[TOKENS]>(shared);
  const auto of_warps = reinterpret_cast<float (*)[TOKENS][TILE]>(squares + k_warps);
  u16* x = reinterpret_cast<u16*>(squares + k_warps) + k_warp * MIXER_COLUMNS;
  const auto read_weights = [&](auto& w, int start) {
    // A fresh read of the thread's number keeps the compiler from holding these addresses in registers.
    const int row = first_row + row_warp * TILE + fresh_thread_x() % 32 / 4;
    const auto at = [&](int row) {
      return p.down + i64{min(row, p.down_rows - 1)} * p.down_row_bytes + 2 * stream * width;
    };
    w.read(at(row), at(row + 8), start, width);
  };

  float sums[GROUPS][4] = {};
#pragma unroll 1
  for (int step = 0; step < width; step += k_warps * MIXER_COLUMNS) {
    const int start = step + k_warp * MIXER_COLUMNS, column = start + 4 * lane;
    // With many tokens, the registers could not hold the weights beside the streams' values.
    Weights<MIXER_COLUMNS / 32, GROUPS> w;
    if (GROUPS == 1) read_weights(w, start);
    const float4 gain = quad_at(p.gains + stream * width + column, column < width);
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
#pragma unroll 1
    for (int own = row_warp; own < tokens; own += IN_FLIGHT * row_warps) {
      float4 values[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        const bool is_there = own + i * row_warps < tokens && column < width, adds = is_there && p.sum.result;
        const int row = first + min(own + i * row_warps, tokens - 1), token = GROUPS == 1 ? token_of(p, row) : row;
        const float* own_stream = p.sum.streams + (token * p.sum.count + stream) * width + column;
        if (GROUPS > 1 && column + 2 * MIXER_COLUMNS < width) prefetch(own_stream + 2 * MIXER_COLUMNS);
        values[i] = plus_share(quad_at(own_stream, is_there), adds ? p.sum.shares[16 * token + stream] : 0,
                               quad_at(p.sum.result + token * width + column, adds));
      }
#pragma unroll
      for (int i = 0, token = own; i < IN_FLIGHT; i++, token += row_warps) {
        if (token >= tokens) break;
        const auto [a, b, c, d] = values[i];
        const float scaled[4] = {a * gain.x, b * gain.y, c * gain.z, d * gain.w};
        *reinterpret_cast<uint2*>(x + token * pitch + 4 * lane) = round_to_16_bits(scaled, Type::bfloat16);
        const float total = across_lanes(a * a + b * b + c * c + d * d, Sum{});
        if (lane == 0) squares[k_warp][token] = total + (step ? squares[k_warp][token] : 0);
      }
    }
    if (GROUPS > 1) read_weights(w, start);
    __syncthreads();
    w.multiply(sums, x, pitch, tokens, MIXER_COLUMNS);
    __syncthreads();
  }

  griddepcontrol_wait();
  for_each_sum(sums, [&](int token, int row, float sum) { of_warps[warp][token][row] = sum; });
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < row_warps * tokens * TILE; i += blockDim.x) {
    const int token = i / TILE % tokens, tile = i / TILE / tokens, row = first_row + tile * TILE + i % TILE;
    float sum = 0, total = 0;
    for (int k = 0; k < k_warps; k++) sum += of_warps[tile * k_warps + k][token][i % TILE], total += squares[k][token];
    float* terms = p.terms + ((first + token) * p.sum.count + stream) * p.terms_pitch;
    const float scale = inverse_rms(total, width, p.epsilon);
    if (row < p.down_rows) terms[row] = sum * scale;
    if (row == 0) {
      terms[p.terms_pitch - 2] = scale;
      terms[p.terms_pitch - 1] = p.sum.result ? p.sum.shares[16 * (first + token) + stream] : 0;
    }
  }
}

// Makes the x of the product with `up`, for the rows of `out` from `first` on. One thread block also writes the shares.
DEVICE void add_terms(const MixerParams& p, u16* x, int pitch, int first, int tokens) {
  const int quads = (pitch - ROW_PADDING) / 4, count = p.sum.count;
  const float mean = __fdividef(1, count);
#pragma unroll 2
  for (int i = threadIdx.x; i < tokens * quads; i += blockDim.x) {
    const int token = i / quads, row = i % quads * 4;
    const float* terms = p.terms + (first + token) * count * p.terms_pitch + row;
    float4 sum = {};
#pragma unroll 1
    for (int stream = 0; stream < count; stream += AT_ONCE) {
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++) {
        sum = plus_share(sum, mean, quad_at(terms + (stream + n) * p.terms_pitch, stream + n < count && row < p.rank));
      }
    }
    const auto activated = [&](float sum, int n) { return row + n < p.rank ? silu(sum) : 0; };
    const float values[4] = {activated(sum.x, 0), activated(sum.y, 1), activated(sum.z, 2), activated(sum.w, 3)};
    *reinterpret_cast<uint2*>(x + token * pitch + row) = round_to_16_bits(values, Type::bfloat16);
  }
  if (!p.new_shares || blockIdx.y) return;
#pragma unroll 1
  for (int i = blockDim.x - 1 - threadIdx.x; i < tokens * count; i += blockDim.x) {
    const int token = first + i / count;
    float sum = 0;
#pragma unroll 4
    for (int n = 0; n < count; n++) sum += p.terms[(token * count + n) * p.terms_pitch + p.rank + i % count];
    p.new_shares[16 * token + i % count] = 2 * sigmoid(sum * mean);
  }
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

// grid x: tokens     y: columns of `out`
//
// Each tile of 16 columns has a warp for each stream.
template <int GROUPS>
DEVICE void mixer_up(const MixerParams& p) {
  constexpr int TOKENS = 8 * GROUPS, STEP = 2 * MIXER_COLUMNS;
  const int warp = threadIdx.x / 32, count = p.sum.count, tiles = blockDim.x / 32 / count, width = p.sum.width;
  const int first = blockIdx.x * TOKENS, tokens = min(TOKENS, p.tokens - first);
  const int columns = p.up_row_bytes / 2, pitch = columns + ROW_PADDING;
  const auto gates = reinterpret_cast<half(*)[TOKENS][TILE]>(shared);
  u16* x = reinterpret_cast<u16*>(gates + blockDim.x / 32);

#pragma unroll 1
  for (int round = 0; round < p.rounds; round++) {
    const int start = (blockIdx.y * p.rounds + round) * tiles * TILE;
    const int row = warp % count * width + min(start + warp / count * TILE, width - TILE) + threadIdx.x % 32 / 4;
    const u8* upper = p.up + i64{row} * p.up_row_bytes;
    float sums[GROUPS][4] = {};
#pragma unroll 1
    for (int step = 0; step < columns; step += STEP) {
      Weights<STEP / 32, GROUPS> w;
      w.read(upper, upper + 8 * p.up_row_bytes, step, columns);
      griddepcontrol_wait();
      griddepcontrol_launch_dependents();
      if (round + step == 0) add_terms(p, x, pitch, first, tokens);
      __syncthreads();  // This also keeps the last round's gates until they have been read.
      w.multiply(sums, x + step, pitch, tokens, columns - step);
    }
    griddepcontrol_wait();
    for_each_sum(sums, [&](int token, int column, float sum) { gates[warp][token][column] = sigmoid(sum); });
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < tokens * tiles * 4; i += blockDim.x) {
      const int token = i / 4 / tiles, tile = i / 4 % tiles, column = start + tile * TILE + i % 4 * 4;
      if (column < width) mix_quad(p, first + token, column, &gates[tile * count][token][i % 4 * 4], TOKENS * TILE);
    }
  }
  griddepcontrol_wait();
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

// Each kernel is named by the most tokens of a thread block.
#define KERNEL(name, tokens, threads)                                                                            \
  extern "C" __global__ __launch_bounds__(threads) void name##_##tokens(const __grid_constant__ MixerParams p) { \
    name<tokens / 8>(p);                                                                                         \
  }
static_assert(FEW_MIXED_TOKENS == 8 && MANY_MIXED_TOKENS == 64);
KERNEL(mixer_down, 8, 512)
KERNEL(mixer_down, 64, 640)
KERNEL(mixer_up, 8, 256)
KERNEL(mixer_up, 64, 256)
