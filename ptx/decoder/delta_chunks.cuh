// DeltaNet's scan in prefill, which takes a chunk of 16 tokens at a time through the tensor cores.
//
// Within a chunk, let S be the state before it, and D[i][j] the product of the decays after token j, up to token i.
// Token i would add e[i] = v[i] - decay[i] k[i] S if it came alone, where decay[i] is the product of all decays up to
// it. The tokens' real updates and results are sums of those, by two triangular matrices:
//
//   result[i] = decay[i] q[i] S + Σ_j to_result[i][j] e[j]
//   next S    = decay[15] S + Σ_i k[i] ⊗ Σ_j to_update[i][j] e[j]
//
// The matrices do not depend on S, so one launch finds them for all chunks at once, and only the rest is sequential.
// For Mamba-2, e[i] is just v[i], so to_update is diagonal, and the multiple of v[i] in its result is in to_result.
//
// The factors of each product are rounded to tf32, which has 11 significant bits. The state is summed and kept in
// float32, so those errors do not build up. A segment's chunks start at its first token, and whole spans therefore have
// the same chunks in any step.
#pragma once

#include "decoder/delta_net.cuh"
#include "wrappers/arithmetic.cuh"

DEVICE float* mixed_at(const DeltaNetParams& p, int token, int head) {
  return p.mixed + (token * convolved_heads(p) + head) * STATE_SIZE;
}

// Segments' chunks are numbered in order. This leaves some numbers unused, but needs no sum over the earlier segments.
DEVICE int first_chunk(const DeltaNetParams& p, int segment) {
  return p.step->segments[segment].first_token / CHUNK_TOKENS + segment;
}

DEVICE float component(const float4& values, int i) {
  return i == 0 ? values.x : i == 1 ? values.y : i == 2 ? values.z : values.w;
}

// A warp finds the terms of one chunk, for all the value heads that share a key head.
struct ChunkSolver {
  struct Products {
    float4 of[2][CHUNK_TOKENS][CHUNK_TOKENS / 4];  // These are q[i] · k[j], and then k[i] · k[j].
  };

  const DeltaNetParams& p;
  Products& products;
  int chunk, first, count, key_head;  // The chunk has `count` tokens, from index `first` in the batch.
  const int lane = threadIdx.x % 32;

  DEVICE void multiply_keys() const {
    const int g = lane / 4, t = lane % 4;
    float sums[2][2][4] = {};
#pragma unroll 4
    for (int column = 4 * t; column < STATE_SIZE; column += 16) {
      float4 rows[2][2];  // These are the queries and the keys of tokens g and g+8.
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const int token = g + n % 2 * 8;
        const float* row = mixed_at(p, first + token, n / 2 * p.key_heads + key_head);
        rows[n / 2][n % 2] = token < count ? *reinterpret_cast<const float4*>(row + column) : float4{};
      }
#pragma unroll
      for (int n = 0; n < 8; n++) {
        const int i = n / 4 * 2, which = n / 2 % 2, half = n % 2;
        const auto& [upper, lower] = rows[which];
        mma_m16n8k8_tf32(sums[which][half],
                         {component(upper, i), component(lower, i), component(upper, i + 1), component(lower, i + 1)},
                         {component(rows[1][half], i), component(rows[1][half], i + 1)});
      }
    }
#pragma unroll
    for (int n = 0; n < 8; n++) {
      const int which = n / 4, half = n / 2 % 2, down = n % 2;
      const float (&own)[4] = sums[which][half];
      reinterpret_cast<float2*>(products.of[which][g + 8 * down])[4 * half + t] = {own[2 * down], own[2 * down + 1]};
    }
  }

  // Each half of the warp takes a value head, and its lane j finds column j of both matrices by forward substitution.
  // The decays are a factor D[i][j] of each entry, so they can be left out of that.
  DEVICE void solve(int value_head, bool is_wanted) const {
    const int j = lane % CHUNK_TOKENS, place = j % 8 / 2 * 4 + j / 8 * 2 + j % 2;
    // Padding neither decays the state nor adds to it.
    const float2 gates = is_wanted && j < count ? p.gates[(first + j) * p.value_heads + value_head] : float2{1, 0};
    ChunkTerms& terms = p.chunks[chunk * p.value_heads + value_head];
    const float skip = is_mamba(p) && is_wanted ? p.skips[value_head] : 0;
    float column[CHUNK_TOKENS], up_to_j = 1, after_j = 1;
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS; i++) {
      const float decay = __shfl_sync(ALL_LANES, gates.x, i, CHUNK_TOKENS);
      (i <= j ? up_to_j : after_j) *= decay;
      const auto row_times_column = [&](int which, int length) {
        float sum = 0;
#pragma unroll
        for (int m = 0; m < length; m++) sum = fmaf(component(products.of[which][i][m / 4], m % 4), column[m], sum);
        return sum;
      };
      const float recalled = is_mamba(p) ? 0 : row_times_column(1, i);
      column[i] = __shfl_sync(ALL_LANES, gates.y, i, CHUNK_TOKENS) * ((i == j) - recalled);
      const float to_result = after_j * row_times_column(0, i + 1) + (i == j ? skip : 0);
      if (is_wanted) terms.to_result[i * CHUNK_TOKENS + place] = cvt_tf32(to_result);
    }
    if (!is_wanted) return;
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS; i++) terms.to_update[i * CHUNK_TOKENS + place] = cvt_tf32(after_j * column[i]);
    terms.decays[j] = up_to_j;
  }

  DEVICE void run() const {
    multiply_keys();
    __syncwarp();
    const int group = p.value_heads / p.key_heads;
#pragma unroll 1
    for (int own = lane / CHUNK_TOKENS; own - lane / CHUNK_TOKENS < group; own += 2) {
      solve(key_head * group + own, own < group);
    }
  }
};

// A row of floats for each of a chunk's tokens. Each row's quads are XORed with token % 8, which keeps lanes in
// different banks. Padding would too, but copies are several times slower unless each 128 bytes stay together.
template <int COLUMNS>
struct TokenRows {
  static constexpr int QUADS = COLUMNS / 4;
  float4 quads[CHUNK_TOKENS][QUADS];

  DEVICE const float4& at(u32 token, u32 quad) const { return quads[token][quad / 8 * 8 + (quad % 8 ^ token % 8)]; }
};

// What one thread block of the scan needs of a chunk, in shared memory.
struct alignas(128) ScanStage {
  static constexpr int THREADS = 32 * SCAN_WARPS, COLUMNS = 16 * SCAN_WARPS;
  TokenRows<STATE_SIZE> queries_and_keys[2];
  TokenRows<COLUMNS> values;
  ChunkTerms terms;

  // Fetches `count` tokens from index `first` on, and zeros after them.
  DEVICE void fetch(const DeltaNetParams& p, int chunk, int first, int count) {
    const auto copy_rows = [&](auto& rows, const float* source) {
      constexpr int PIECES = std::decay_t<decltype(rows)>::QUADS;
      const int piece = threadIdx.x % PIECES, pitch = convolved_heads(p) * STATE_SIZE;
#pragma unroll
      for (int step = 0; step < CHUNK_TOKENS; step += THREADS / PIECES) {
        const int token = step + threadIdx.x / PIECES;
        const u8* own = reinterpret_cast<const u8*>(source + (min(token, count - 1) * pitch + 4 * piece));
        cp_async<16>(shared_address(&rows.at(token, piece)), own, token < count ? 16 : 0);
      }
    };
    const int key_head = blockIdx.x / (p.value_heads / p.key_heads);
    copy_rows(queries_and_keys[0], mixed_at(p, first, key_head));
    copy_rows(queries_and_keys[1], mixed_at(p, first, p.key_heads + key_head));
    copy_rows(values, mixed_at(p, first, 2 * p.key_heads + blockIdx.x) + blockIdx.y * COLUMNS);
    const u8* source = reinterpret_cast<const u8*>(p.chunks + chunk * p.value_heads + blockIdx.x);
#pragma unroll
    for (int step = 0; step < sizeof terms; step += 16 * THREADS) {
      const int at = step + 16 * threadIdx.x;
      if (at < sizeof terms) cp_async<16>(shared_address(&terms) + at, source + at);
    }
  }
};

// A warp holds 16 columns of a head's state as the rows of a tensor core's sums. Every product then has the result of
// the one before as its first operand, in the same lanes, so the warps never exchange anything.
//
// Lane 4g+t has columns 2g and 2g+1, and of those, rows 32i+8t to 32i+8t+7. Of a chunk it has tokens 2t and 2t+1 of
// each eight.
struct ScannedColumns {
  static constexpr int RUNS = STATE_SIZE / 32, QUADS = STATE_SIZE / 4;
  using Tokens = float[2][4];

  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  // state[i][h][2c + e] is row 32i+8t+4e+h of column 2g+c.
  float state[RUNS][4][4] = {};

  // Calls visit(the stored value, this lane's) for four rows at a time. `stored` is the lane's first column.
  template <class Visit>
  DEVICE void for_own_quads(float* stored, Visit visit) {
#pragma unroll
    for (int n = 0; n < 4 * RUNS; n++) {
      auto& [a, b, c, d] = state[n / 4];
      float* quad = stored + n / 2 % 2 * STATE_SIZE + n / 4 * 32 + 8 * t + n % 2 * 4;
      visit(*reinterpret_cast<float4*>(quad), a[n % 4], b[n % 4], c[n % 4], d[n % 4]);
    }
  }

  DEVICE void load(float* stored) {
    for_own_quads(stored, [](float4 quad, float& a, float& b, float& c, float& d) {
      a = quad.x, b = quad.y, c = quad.z, d = quad.w;
    });
  }

  DEVICE void store(float* stored) {
    for_own_quads(stored, [](float4& quad, float a, float b, float c, float d) { quad = {a, b, c, d}; });
  }

  // Applies the updates that decode steps have left. `column` is the lane's first.
  DEVICE void catch_up(const PendingUpdates& pending, int count, int column) {
#pragma unroll 1
    for (int i = 0; i < count; i++) {
      const auto& [key, deltas] = pending.updates[i];
#pragma unroll
      for (int n = 0; n < 16 * RUNS; n++) {
        const int run = n / 16, h = n % 4, c = n / 8 % 2, e = n / 4 % 2;
        float& s = state[run][h][2 * c + e];
        s = fmaf(key[32 * run + 8 * t + 4 * e + h], deltas[column + c], pending.decays[i] * s);
      }
    }
  }

  // Finds q S and k S for all of the chunk's tokens.
  DEVICE void recall(Tokens (&recalled)[2], const ScanStage& stage) const {
#pragma unroll
    for (int n = 0; n < 2 * RUNS; n++) {
      const int i = n / 2, e = n % 2;
      float4 vectors[4];
#pragma unroll
      for (int m = 0; m < 4; m++) {
        vectors[m] = (&stage.queries_and_keys[m / 2].at(g, 2 * t + e))[m % 2 * 8 * QUADS + 8 * i];
      }
#pragma unroll
      for (int h = 0; h < 4; h += 2) {
        const float a[4] = {cvt_tf32(state[i][h][e]), cvt_tf32(state[i][h][2 + e]), cvt_tf32(state[i][h + 1][e]),
                            cvt_tf32(state[i][h + 1][2 + e])};
#pragma unroll
        for (int m = 0; m < 4; m++) {
          mma_m16n8k8_tf32(recalled[m / 2][m % 2], a, {component(vectors[m], h), component(vectors[m], h + 1)});
        }
      }
    }
  }

  // Rounds eight tokens' values, and puts them in the order of a first operand.
  DEVICE static void as_operand(float (&a)[4], const float (&values)[4]) {
    a[0] = cvt_tf32(values[0]), a[1] = cvt_tf32(values[2]), a[2] = cvt_tf32(values[1]), a[3] = cvt_tf32(values[3]);
  }

  // Adds a triangular matrix of ChunkTerms times `errors`.
  DEVICE void mix(Tokens& sums, const Tokens& errors, const float* matrix) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float4 row = *reinterpret_cast<const float4*>(matrix + (8 * half + g) * CHUNK_TOKENS + 4 * t);
      mma_m16n8k8_tf32(sums[half], errors[0], {row.x, row.y});
      if (half) mma_m16n8k8_tf32(sums[half], errors[1], {row.z, row.w});
    }
  }

  DEVICE void update(const Tokens& updates, const ScanStage& stage) {
    Tokens a;
    as_operand(a[0], updates[0]), as_operand(a[1], updates[1]);
    const float decay = stage.terms.decays[CHUNK_TOKENS - 1];
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      // A tensor core truncates its sums, which would slowly shrink a state that was summed there.
      float added[4][4] = {};
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const auto key = [&](int token) { return (&stage.queries_and_keys[1].at(token, g))[8 * half * QUADS + 8 * i]; };
        const float4 even = key(2 * t), odd = key(2 * t + 1);
#pragma unroll
        for (int h = 0; h < 4; h++) mma_m16n8k8_tf32(added[h], a[half], {component(even, h), component(odd, h)});
      }
#pragma unroll
      for (int n = 0; n < 16; n++) state[i][n / 4][n % 4] = fmaf(state[i][n / 4][n % 4], decay, added[n / 4][n % 4]);
    }
  }

  // Takes the state through a chunk, and calls write(token, results) with both of the lane's columns.
  template <class Write>
  DEVICE void advance(const ScanStage& stage, bool is_mamba, Write write) {
    Tokens recalled[2] = {}, errors, updates = {};
    recall(recalled, stage);
    Tokens& results = recalled[0];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float own[4];
#pragma unroll
      for (int e = 0; e < 2; e++) {
        const int token = 8 * half + 2 * t + e;
        const float decay = stage.terms.decays[token], taken_off = is_mamba ? 0 : decay;
        const float2 value = reinterpret_cast<const float2*>(&stage.values.at(token, threadIdx.x / 8))[g % 2];
        own[e] = fmaf(-taken_off, recalled[1][half][e], value.x),
        own[2 + e] = fmaf(-taken_off, recalled[1][half][2 + e], value.y);
        results[half][e] *= decay, results[half][2 + e] *= decay;
      }
      as_operand(errors[half], own);
    }
    mix(updates, errors, stage.terms.to_update), mix(results, errors, stage.terms.to_result);
    update(updates, stage);
#pragma unroll
    for (int n = 0; n < 4; n++)
      write(n / 2 * 8 + 2 * t + n % 2, float2{results[n / 2][n % 2], results[n / 2][2 + n % 2]});
  }
};
