// The small operations between products. Most have a thread block for each token.
//
// They let the next launch start at once, so that its weights arrive while the product before them is still running.

#include "core/decode.cuh"
#include "decoder/route.cuh"
#include "products/epilogue.cuh"

extern "C" __global__ void embed(const __grid_constant__ EmbedParams p) {
  griddepcontrol_launch_dependents();
  const u32 row = p.step->tokens[blockIdx.x].id;
  const u8* values = p.table.codes.at({}, row);
  float* out = p.out + blockIdx.x * p.pitch;
  griddepcontrol_wait();
  if (!p.table.scales.data) {
    for (int i = 4 * threadIdx.x; i < p.pitch; i += 4 * blockDim.x) {
      const auto [a, b, c, d] = load_floats(values + i * (p.type == Type::float32 ? 4 : 2), p.type);
      const float scale = p.global_scale;
      *reinterpret_cast<float4*>(out + i) = {a * scale, b * scale, c * scale, d * scale};
    }
    return;
  }
  const float unit = DECODED_UNIT * p.global_scale;
  for (int i = 8 * threadIdx.x; i < p.pitch; i += 8 * blockDim.x) {
    const half2 scale = Decoder<half2>::scales(p.table.scales.at({}, row)[i / 16]);
    const Octet<half2> octet = decode(load<u32>(values + i / 2), scale, 0);
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
      out[i + low_column(pair)] = unit * __low2float(octet.pairs[pair]);
      out[i + high_column(pair)] = unit * __high2float(octet.pairs[pair]);
    }
  }
}

// grid x: tokens     y: groups
//
// This applies up to NORMS norms in turn. A thread keeps HELD quads of each in registers, and reads any others twice.
// It has the same columns in every norm, so one may read what another has written.
//
// The next product is already fetching its weights, which makes every load slow. So all of a chain's are made at once,
// and a result goes to the later norms in registers.
template <int NORMS, int HELD>
DEVICE void normalize(const NormParams& p) {
  const int first = blockIdx.y * p.width, end = gridDim.y == 1 ? p.pitch : first + p.width;
  const auto column = [&](int pass) -> int { return first + 4 * (pass * blockDim.x + threadIdx.x); };
  const auto quad = [&](const float* row, int pass) {
    return row && column(pass) < end ? *reinterpret_cast<const float4*>(row + column(pass)) : float4{};
  };
  const auto squares = [](float4 x) { return x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w; };
  const int token = p.gathered ? max(p.gathered->outputs[blockIdx.x].token, 0) : blockIdx.x;
  const auto row_of = [&](const Norm& norm) { return norm.x ? norm.x + token * p.pitch : nullptr; };
  const auto out_of = [](const Norm& norm) { return reinterpret_cast<const float*>(norm.out); };
  const auto addend_of = [&](const Norm& norm) { return norm.adds ? out_of(norm) + blockIdx.x * p.pitch : nullptr; };

  griddepcontrol_launch_dependents();
  float4 gains[NORMS][HELD], held[NORMS][HELD], addends[NORMS][HELD];
  float factors[NORMS], sum;
#pragma unroll
  for (int i = 0; i < NORMS * HELD; i++) {
    const Norm& norm = p.norms[i / HELD];
    gains[i / HELD][i % HELD] = quad(norm.weight, i % HELD), factors[i / HELD] = norm.factor ? *norm.factor : 1;
  }
  griddepcontrol_wait();
#pragma unroll
  for (int i = 0; i < NORMS * HELD; i++) {
    held[i / HELD][i % HELD] = quad(row_of(p.norms[i / HELD]), i % HELD);
    addends[i / HELD][i % HELD] = quad(addend_of(p.norms[i / HELD]), i % HELD);
  }

#pragma unroll
  for (int n = 0; n < NORMS; n++) {
    const Norm &norm = p.norms[n], &last = p.norms[max(n - 1, 0)];
    if (n > 0 && !norm.x) break;
    if (n == 0 || norm.x != last.x || norm.x == out_of(last)) {
      sum = 0;
#pragma unroll
      for (const float4 x : held[n]) sum += squares(x);
#pragma unroll 1
      for (int pass = HELD; column(pass) < end; pass++) sum += squares(quad(row_of(norm), pass));
      sum = across_block(sum, Sum{});
    }
    const float scale = inverse_rms(sum, p.width, norm.epsilon);
    const auto write = [&](int pass, float4 x, float4 gain, float4 added) {
      const auto result = [&](float x, float gain, float added) { return fmaf(x * scale, gain, added) * factors[n]; };
      const float y[4] = {result(x.x, gain.x, added.x), result(x.y, gain.y, added.y), result(x.z, gain.z, added.z),
                          result(x.w, gain.w, added.w)};
      const int bytes = norm.out_type == Type::float32 ? 4 : 2;
      if (column(pass) >= end) return float4{};
      store_floats(norm.out + bytes * (blockIdx.x * p.pitch + column(pass)), norm.out_type, y);
      return float4{y[0], y[1], y[2], y[3]};
    };
#pragma unroll
    for (int pass = 0; pass < HELD; pass++) {
      const float4 y = write(pass, held[n][pass], gains[n][pass], addends[n][pass]);
#pragma unroll
      for (int later = n + 1; later < NORMS; later++) {
        if (p.norms[later].x == out_of(norm)) held[later][pass] = y;
        if (p.norms[later].adds && p.norms[later].out == norm.out) addends[later][pass] = y;
      }
    }
#pragma unroll 1
    for (int pass = HELD; column(pass) < end; pass++) {
      write(pass, quad(row_of(norm), pass), quad(norm.weight, pass), quad(addend_of(norm), pass));
    }
  }
}

// Each kernel is named by the most norms that it takes.
#define KERNEL(norms, held, threads)                                                                             \
  extern "C" __global__ __launch_bounds__(threads) void rms_norm_##norms(const __grid_constant__ NormParams p) { \
    normalize<norms, held>(p);                                                                                   \
  }
static_assert(MOST_NORMS == 4);
KERNEL(1, 2, 1024)
KERNEL(2, 2, 32 * CHAIN_WARPS)
KERNEL(4, 1, 32 * CHAIN_WARPS)

// This is for a gate and an up layer that gated_gemv cannot take together.
extern "C" __global__ void activate_and_mul(const __grid_constant__ ActivateAndMulParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p.count) p.out[i] = activated_gate(p.activation, p.gate[i]) * p.up[i];
}

// An infinity becomes NaN and not the cap, so that an overflow is still reported.
extern "C" __global__ void soft_cap(const __grid_constant__ SoftCapParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= p.count) return;
  const auto capped = [&](float x) { return isfinite(x) ? p.cap * tanhf(__fdividef(x, p.cap)) : not_a_number(); };
  const auto [a, b, c, d] = p.x[i];
  p.x[i] = {capped(a), capped(b), capped(c), capped(d)};
}

// grid x: tokens     y: pairs of values, one for each thread
extern "C" __global__ void sigmoid_gate(const __grid_constant__ SigmoidGateParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int i = 2 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (i >= p.width) return;
  const float* gates = p.gates + blockIdx.x * p.gates_pitch + (p.is_shared ? 0 : i);
  nv_bfloat162& x = p.x[(blockIdx.x * p.pitch + i) / 2];
  x = __floats2bfloat162_rn(__low2float(x) * sigmoid(gates[0]), __high2float(x) * sigmoid(gates[!p.is_shared]));
}

// A thread block is one warp.
extern "C" __global__ void route(const __grid_constant__ RouteParams own) {
  extern __shared__ __align__(16) u8 scratch[];
  griddepcontrol_launch_dependents();
  const RouterParams& p = own.router;
  float* scales = reinterpret_cast<float*>(scratch + ROUTE_BYTES * (p.experts + p.has_shared));
  float *biased = scales + p.experts, *sigmoids = biased + p.experts;
  const u32* logits = p.logits + blockIdx.x * p.logits_pitch;
  int* ids = p.ids + blockIdx.x * p.slots_pitch;
  float* weights = p.topk_weights + blockIdx.x * p.slots_pitch;
  const bool is_padding = p.step->tokens[blockIdx.x].position < 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.experts && (own.scales || own.choice_bias); i += 32) {
    scales[i] = own.scales ? own.scales[i] : 1, biased[i] = own.choice_bias ? own.choice_bias[i] : 0;
  }
  griddepcontrol_wait();
  if (is_padding) {  // A negative id means that no expert is read for it.
    for (int slot = threadIdx.x; slot < p.slots + p.has_shared; slot += 32) ids[slot] = -1;
    return;
  }
  if (!own.choice_bias) {
    Launches link;
    return choose_experts(p, link, logits, scratch, [&](int slot, int expert, float weight) {
      ids[slot] = expert, weights[slot] = own.scales ? weight * scales[expert] : weight;
    });
  }

#pragma unroll 4
  for (int i = threadIdx.x; i < p.experts; i += 32) biased[i] += sigmoids[i] = sigmoid(bit_cast<float>(logits[i]));
  __syncwarp();
  // Of the softmax's weights, it matters only that they are NaN if any logit is.
  SharedMemory link;
  float total = 0;
  choose_experts(p, link, reinterpret_cast<u32*>(biased), scratch, [&](int slot, int expert, float weight) {
    ids[slot] = expert, total += sigmoids[expert];
    biased[slot] = isnan(weight) ? weight : sigmoids[expert] * scales[expert];
  });
  total = p.normalize ? across_lanes(total, Sum{}) + 1e-20f : 1;
  for (int slot = threadIdx.x; slot < p.slots; slot += 32) weights[slot] = __fdividef(biased[slot], total);
}

// grid x: blocks of 16 columns, and one more     y: matrices
//
// A thread has one of the sums, and takes the vectors in order.
extern "C" __global__ void add_moments(const __grid_constant__ MomentsParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const bool counts = blockIdx.x == gridDim.x - 1;
  float sum = 0;
  for (int token = 0; token < p.tokens; token++) {
    for (int slot = 0; slot < p.slots && p.step->tokens[token].position >= 0; slot++) {
      if (p.ids && p.ids[token * p.slots_pitch + slot] != blockIdx.y) continue;
      const nv_bfloat16* x = p.x + (token * p.x_slots + slot % p.x_slots) * p.pitch + blockIdx.x * BLOCK_COLUMNS;
      sum += counts ? 1 : float(x[threadIdx.x / BLOCK_COLUMNS]) * float(x[threadIdx.x % BLOCK_COLUMNS]);
    }
  }
  if (sum != 0) p.sums[(i64{blockIdx.y} * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x] += sum;
}

// This writes before its wait, while the kernel before still runs. That kernel must let it start only once nothing else
// uses the target.
extern "C" __global__ void fill(const __grid_constant__ FillParams p) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < p.count; i += gridDim.x * blockDim.x) {
    p.target[i] = {p.word, p.word, p.word, p.word};
  }
  griddepcontrol_wait();
}
