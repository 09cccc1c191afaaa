// The parts of Gated DeltaNet, which `DeltaNet` in nvfp4/llm/_program.py defines. All of it is in float32.
#pragma once

#include "decoder/params.cuh"
#include "decoder/reduce.cuh"
#include "products/epilogue.cuh"

// A warp holds a head's vector, and lane l has columns l, l + 32, ... of it.
constexpr int LANE_COLUMNS = STATE_SIZE / 32;
using HeadVector = float[LANE_COLUMNS];

DEVICE int lane_column(int n) { return 32 * n + threadIdx.x % 32; }

DEVICE float sum_of_squares(const HeadVector& x) {
  return across_lanes(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3], Sum{});
}

DEVICE int convolved_heads(const DeltaNetParams& p) { return 2 * p.key_heads + p.value_heads; }
DEVICE int channels(const DeltaNetParams& p) { return 2 * p.key_heads * p.key_size + p.value_heads * p.value_size; }

DEVICE float* state_of(const DeltaNetParams& p, const BatchToken& token) {
  u8* page = reinterpret_cast<u8*>(p.page_table[token.first_page + p.state_page]);
  __builtin_assume(__isGlobal(page));
  return reinterpret_cast<float*>(page + p.state_offset);
}

// The decay, and beta.
DEVICE float2 gates_of(const DeltaNetParams& p, int token, int value_head) {
  const float* b = p.inputs + token * p.inputs_pitch + channels(p) + p.value_heads * p.value_size + value_head;
  const float a = b[p.value_heads] + p.dt_bias[value_head];
  return {expf(-p.rates[value_head] * (a > 20 ? a : log1pf(expf(a)))), sigmoid(*b)};
}

// One token's q, k or v in one head, on its way through the convolution.
struct Convolution {
  const DeltaNetParams& p;
  int index;  // of the token in the batch
  BatchToken token;
  int head;  // among those of q, then of k, and then of v
  HeadVector sums = {}, weights;

  DEVICE bool is_value() const { return head >= 2 * p.key_heads; }
  DEVICE bool has(int n) const { return lane_column(n) < (is_value() ? p.value_size : p.key_size); }
  DEVICE int channel(int n) const {
    return min(head, 2 * p.key_heads) * p.key_size + max(head - 2 * p.key_heads, 0) * p.value_size + lane_column(n);
  }
  DEVICE const float* in_batch(int age) const { return p.inputs + (index - age) * p.inputs_pitch; }

  // A step's own input has a place apart from those that it reads, so thread blocks that share a head do not race.
  DEVICE float* in_state(int age) const {
    return state_of(p, token) + p.value_heads * STATE_SIZE * STATE_SIZE + (token.position - age) % p.taps * channels(p);
  }

  // Of which the last `batched` are in this batch.
  DEVICE void add_earlier_inputs(int batched) {
#pragma unroll 1
    for (int age = min(p.taps - 1, token.position); age > 0; age--) {
      const float* inputs = age <= batched ? in_batch(age) : in_state(age);
      const float* taps = p.convolution + (p.taps - 1 - age) * p.convolution_pitch;
#pragma unroll
      for (int n = 0; n < LANE_COLUMNS; n++) sums[n] += has(n) ? taps[channel(n)] * inputs[channel(n)] : 0;
    }
    const float* taps = p.convolution + (p.taps - 1) * p.convolution_pitch;
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) weights[n] = has(n) ? taps[channel(n)] : 0;
  }

  DEVICE void read_input(HeadVector& x) const {
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) x[n] = has(n) ? in_batch(0)[channel(n)] : 0;
  }

  DEVICE void keep(const HeadVector& x) const {
    float* kept = in_state(0);
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) {
      if (has(n)) kept[channel(n)] = x[n];
    }
  }

  // `out` has STATE_SIZE values.
  DEVICE void finish(const HeadVector& x, float* out) {
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) sums[n] = silu(sums[n] + weights[n] * x[n]);
    const float unit = is_value() ? 1 : inverse_rms(sum_of_squares(sums), 1, 1e-6f);
    const float scale = head < p.key_heads ? unit * rsqrtf(p.key_size) : unit;
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) out[lane_column(n)] = sums[n] * scale;
  }
};

// Two columns of a head's S, of which each of 8 lanes has a quad of keys from every 32. Columns are independent.
struct StateColumns {
  static constexpr int QUADS = STATE_SIZE / 32, WARP_COLUMNS = 8;
  static_assert(STATE_WARPS * WARP_COLUMNS == STATE_SIZE);
  float4 quads[2][QUADS];

  DEVICE static int quad(int i) { return 8 * i + threadIdx.x % 8; }
  DEVICE static float4* place(float* state, int value_head, int column) {
    return reinterpret_cast<float4*>(state + (value_head * STATE_SIZE + column) * STATE_SIZE);
  }

  DEVICE StateColumns(const float4* stored, bool is_new) {
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) quads[i / QUADS][i % QUADS] = is_new ? float4{} : stored[quad(i)];
  }

  DEVICE void store(float4* stored) const {
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) stored[quad(i)] = quads[i / QUADS][i % QUADS];
  }

  // Takes in one token, and gives q S.
  DEVICE float2 advance(const float* query, const float* key, float2 value, float2 gates) {
    const auto [decay, beta] = gates;
    const float2 recalled = times(key);
    const float deltas[2] = {beta * (value.x - decay * recalled.x), beta * (value.y - decay * recalled.y)};
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) {
      const float4 k = reinterpret_cast<const float4*>(key)[quad(i / 2)];
      const float delta = deltas[i % 2];
      float4& s = quads[i % 2][i / 2];
      s = {decay * s.x + k.x * delta, decay * s.y + k.y * delta, decay * s.z + k.z * delta, decay * s.w + k.w * delta};
    }
    return times(query);
  }

 private:
  DEVICE float2 times(const float* vector) const {
    float sums[2][2] = {};  // in two chains for each column, since every token waits for them
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) {
      const float4 x = reinterpret_cast<const float4*>(vector)[quad(i / 2)], s = quads[i % 2][i / 2];
      float& sum = sums[i % 2][i / 2 % 2];
      sum = fmaf(x.w, s.w, fmaf(x.z, s.z, fmaf(x.y, s.y, fmaf(x.x, s.x, sum))));
    }
    return {across_lanes<8>(sums[0][0] + sums[0][1], Sum{}), across_lanes<8>(sums[1][0] + sums[1][1], Sum{})};
  }
};

// The norm and the gate of one head's result, by a warp.
struct OutputGate {
  const DeltaNetParams& p;
  int token, value_head;
  HeadVector gains;

  DEVICE void read() {
    const float* z = p.inputs + token * p.inputs_pitch + channels(p) + value_head * p.value_size;
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) {
      const int column = min(lane_column(n), p.value_size - 1);
      gains[n] = p.norm[column] * silu(z[column]);
    }
  }

  // `result` is zero past the head.
  DEVICE void write(const float* result) const {
    const HeadVector x = {result[lane_column(0)], result[lane_column(1)], result[lane_column(2)],
                          result[lane_column(3)]};
    const float scale = inverse_rms(sum_of_squares(x), p.value_size, p.epsilon);
    nv_bfloat16* out = p.out + token * p.out_pitch + value_head * p.value_size;
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) {
      if (lane_column(n) < p.value_size) out[lane_column(n)] = x[n] * scale * gains[n];
    }
  }
};
