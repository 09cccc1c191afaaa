// The parts of Gated DeltaNet and of Mamba-2, which nvfp4/llm/_program.py defines.
//
// Mamba-2 adds each value to the state as it is, where DeltaNet first takes off what the state recalls for that key. It
// also leaves queries and keys unscaled, and adds a multiple of the value to the result.
#pragma once

#include "decoder/params.cuh"
#include "decoder/reduce.cuh"
#include "products/epilogue.cuh"
#include "wrappers/arithmetic.cuh"

// A warp holds a head's vector, and lane l has columns l, l + 32, ... of it.
constexpr int LANE_COLUMNS = STATE_SIZE / 32;
using HeadVector = float[LANE_COLUMNS];

DEVICE int lane_column(int n, u32 thread = threadIdx.x) { return 32 * n + thread % 32; }

DEVICE float sum_of_squares(const HeadVector& x) {
  return across_lanes(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3], Sum{});
}

DEVICE bool is_mamba(const DeltaNetParams& p) { return p.skips; }
DEVICE int convolved_heads(const DeltaNetParams& p) { return 2 * p.key_heads + p.value_heads; }
DEVICE int channels(const DeltaNetParams& p) { return 2 * p.key_heads * p.key_size + p.value_heads * p.value_size; }

DEVICE float* state_in(const DeltaNetParams& p, u16* page) {
  __builtin_assume(__isGlobal(page));
  return reinterpret_cast<float*>(reinterpret_cast<u8*>(page) + p.state_offset);
}

DEVICE float* state_of(const DeltaNetParams& p, const BatchToken& token) {
  return state_in(p, p.page_table[token.first_page + p.state_page]);
}

DEVICE float* column_of(const DeltaNetParams& p, float* state, int value_head, int column) {
  return state + (value_head * p.state_columns + column) * STATE_SIZE;
}

DEVICE PendingUpdates& pending_of(const DeltaNetParams& p, float* state, int value_head) {
  return reinterpret_cast<PendingUpdates*>(column_of(p, state, p.value_heads, 0))[value_head];
}

// Returns how many of the updates come before a position. Any others are those of wrong drafts.
DEVICE int count_before(const PendingUpdates& pending, int position) {
  return position ? min(u32(position - pending.position), FEW_TOKENS) : 0;
}

// The ring of the convolution's latest inputs in a sequence's state, addressed relative to one position.
struct KeptInputs {
  float* first;
  int places, place, pitch;

  DEVICE KeptInputs(const DeltaNetParams& p, float* state, u32 position)
      : first(reinterpret_cast<float*>(&pending_of(p, state, p.value_heads))),
        places(p.taps - 1 + FEW_TOKENS),
        place(position % places),
        pitch(channels(p)) {}

  DEVICE float* before(int age) const { return first + (place - age + (place < age ? places : 0)) * pitch; }
  DEVICE float* after(int count) const {
    return first + (place + count - (place + count < places ? 0 : places)) * pitch;
  }
};

// Returns where a head starts in a token's inputs. `head` counts those of q, then of k, of v and of z.
DEVICE int first_channel(const DeltaNetParams& p, int head) {
  return min(head, 2 * p.key_heads) * p.key_size + max(head - 2 * p.key_heads, 0) * p.value_size;
}

// Turns a value head's inputs b and a into its decay and beta.
struct Gates {
  bool is_mamba;
  int b, a;  // These are their indices in a token's inputs.
  float rate, dt_bias;

  DEVICE Gates(const DeltaNetParams& p, int head, bool is_mamba)
      : is_mamba(is_mamba),
        b(channels(p) + p.value_heads * p.value_size + head),
        a(is_mamba ? b : b + p.value_heads),
        rate(p.rates[head]),
        dt_bias(p.dt_bias[head]) {}

  DEVICE float2 of(float b, float a) const {
    const float biased = a + dt_bias, step = biased > 20 ? biased : log1pf(expf(biased));
    return {expf(-rate * step), is_mamba ? step : sigmoid(b)};
  }
};

// Returns the factor that scales a query or a key to length 1, given the sum of its squares.
DEVICE float inverse_length(float squares) { return inverse_rms(squares, 1, 1e-6f); }

// Convolves one head of one token's q, k or v in prefill.
struct Convolution {
  const DeltaNetParams& p;
  int index;  // This is the token's index in the batch.
  BatchToken token;
  int head;  // This counts the heads of q, then of k, and then of v.
  HeadVector sums = {}, weights;

  DEVICE bool is_value() const { return head >= 2 * p.key_heads; }
  DEVICE bool has(int n) const { return lane_column(n) < (is_value() ? p.value_size : p.key_size); }
  DEVICE int channel(int n) const { return first_channel(p, head) + lane_column(n); }
  DEVICE const float* in_batch(int age) const { return p.inputs + (index - age) * p.inputs_pitch; }
  DEVICE float* in_state(int age) const { return KeptInputs(p, state_of(p, token), token.position).before(age); }

  // Adds the taps for the earlier tokens. The last `batched` of those are in this batch, and the rest in the state.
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
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) sums[n] += p.convolution_bias && has(n) ? p.convolution_bias[channel(n)] : 0;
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

  // Adds the token's own input and applies SiLU. A query or a key is then scaled, and rounded for the scan's tensor
  // cores. It writes STATE_SIZE values to `out`.
  DEVICE void finish(const HeadVector& x, float* out) {
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) sums[n] = silu(sums[n] + weights[n] * x[n]);
    const float unit = is_value() || is_mamba(p) ? 1 : inverse_length(sum_of_squares(sums));
    const float scale = head < p.key_heads && !is_mamba(p) ? unit * rsqrtf(p.key_size) : unit;
#pragma unroll
    for (int n = 0; n < LANE_COLUMNS; n++) out[lane_column(n)] = is_value() ? sums[n] : cvt_tf32(sums[n] * scale);
  }
};

// Two columns of a head's state S, held by 8 lanes. Each lane has four of every 32 rows, which are a key's columns. The
// columns of S are independent of each other.
struct StateColumns {
  static constexpr int QUADS = STATE_SIZE / 32;
  static_assert(STATE_WARPS * 8 == STATE_SIZE);
  const u32 thread;
  float4 quads[2][QUADS];

  DEVICE int quad(int i) const { return 8 * i + thread % 8; }

  DEVICE StateColumns(const float* stored, bool is_zero, u32 thread) : thread(thread) {
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) {
      quads[i / QUADS][i % QUADS] = is_zero ? float4{} : reinterpret_cast<const float4*>(stored)[quad(i)];
    }
  }

  DEVICE void store(float* stored) const {
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) reinterpret_cast<float4*>(stored)[quad(i)] = quads[i / QUADS][i % QUADS];
  }

  // Returns the multiple of `key` that a token adds to each column. The key times `unit` has length 1.
  DEVICE float2 deltas(const float* key, float unit, float2 value, float2 gates) const {
    const float2 recalled = times(key);
    const float decay = gates.x * unit, beta = gates.y * unit;
    return {beta * (value.x - decay * recalled.x), beta * (value.y - decay * recalled.y)};
  }

  DEVICE void decay(float factor) {
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) {
      float4& s = quads[i % 2][i / 2];
      s = {factor * s.x, factor * s.y, factor * s.z, factor * s.w};
    }
  }

  DEVICE void add(const float* key, float2 deltas) {
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) {
      const float4 k = reinterpret_cast<const float4*>(key)[quad(i / 2)];
      const float delta = i % 2 ? deltas.y : deltas.x;
      float4& s = quads[i % 2][i / 2];
      s = {fmaf(k.x, delta, s.x), fmaf(k.y, delta, s.y), fmaf(k.z, delta, s.z), fmaf(k.w, delta, s.w)};
    }
  }

  // Applies the first `count` updates. S decays only once, and each update by the decays that came after it.
  DEVICE void catch_up(const PendingUpdates& pending, int count, int column) {
    if (count == 0) return;
    float factor = 1;
#pragma unroll
    for (int i = 0; i < FEW_TOKENS; i++) factor *= i < count ? pending.decays[i] : 1;
    decay(factor);
    factor = 1;
#pragma unroll 1
    for (int i = count - 1; i >= 0; i--) {
      const float2 deltas = reinterpret_cast<const float2&>(pending.updates[i].deltas[column]);
      add(pending.updates[i].key, {factor * deltas.x, factor * deltas.y});
      factor *= pending.decays[i];
    }
  }

  DEVICE float2 times(const float* vector) const {
    float sums[2][2] = {};  // Each column has two independent chains, since every token waits for this latency.
#pragma unroll
    for (int i = 0; i < 2 * QUADS; i++) {
      const float4 x = reinterpret_cast<const float4*>(vector)[quad(i / 2)], s = quads[i % 2][i / 2];
      float& sum = sums[i % 2][i / 2 % 2];
      sum = fmaf(x.w, s.w, fmaf(x.z, s.z, fmaf(x.y, s.y, fmaf(x.x, s.x, sum))));
    }
    return {across_lanes<8>(sums[0][0] + sums[0][1], Sum{}), across_lanes<8>(sums[1][0] + sums[1][1], Sum{})};
  }
};

// A warp applies DeltaNet's RMS norm and `gains` to one head's result, and calls write(column, value). `result` must be
// zero past the end of the head.
template <class Write>
DEVICE void finish_head(const DeltaNetParams& p, bool is_mamba, const float* result, const HeadVector& gains,
                        u32 thread, Write write) {
  HeadVector x;
#pragma unroll
  for (int n = 0; n < LANE_COLUMNS; n++) x[n] = result[lane_column(n, thread)];
  const float scale = is_mamba ? 1 : inverse_rms(sum_of_squares(x), p.value_size, p.epsilon);
#pragma unroll
  for (int n = 0; n < LANE_COLUMNS; n++) write(lane_column(n, thread), x[n] * scale * gains[n]);
}

DEVICE void write_result(const DeltaNetParams& p, bool is_mamba, int token, int value_head, int column, float y) {
  const int at = token * p.out_pitch + value_head * p.value_size + column;
  if (column >= p.value_size) return;
  is_mamba ? store(p.out + 4 * at, y) : store(p.out + 2 * at, nv_bfloat16(y));
}
