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
      *reinterpret_cast<float4*>(out + i) = load_floats(values + i * (p.type == Type::float32 ? 4 : 2), p.type);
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

extern "C" __global__ __launch_bounds__(1024) void rms_norm(const __grid_constant__ NormParams p) {
  constexpr int HELD = 2;  // A thread keeps this many quads in registers, and reads any others twice.
  const auto quad = [&](const float* values, int pass) {
    const int i = 4 * (pass * blockDim.x + threadIdx.x);
    return i < p.pitch ? *reinterpret_cast<const float4*>(values + i) : float4{};
  };
  const auto squares = [](float4 x) { return x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w; };
  const float* row = p.x + (p.gathered ? max(p.gathered->outputs[blockIdx.x].token, 0) : blockIdx.x) * p.pitch;
  const int passes = (p.pitch / 4 + blockDim.x - 1) / blockDim.x;

  griddepcontrol_launch_dependents();
  const float4 gains[HELD] = {quad(p.weight, 0), quad(p.weight, 1)};
  griddepcontrol_wait();
  const float4 held[HELD] = {quad(row, 0), quad(row, 1)};
  float sum = squares(held[0]) + squares(held[1]);
#pragma unroll 1
  for (int pass = HELD; pass < passes; pass++) sum += squares(quad(row, pass));
  const float scale = inverse_rms(across_block(sum, Sum{}), p.width, p.epsilon);

  const auto write = [&](int pass, float4 x, float4 gain) {
    const int i = 4 * (pass * blockDim.x + threadIdx.x);
    const float y[4] = {x.x * scale * gain.x, x.y * scale * gain.y, x.z * scale * gain.z, x.w * scale * gain.w};
    if (i < p.pitch)
      store_floats(p.out + (p.out_type == Type::float32 ? 4 : 2) * (blockIdx.x * p.pitch + i), p.out_type, y);
  };
  write(0, held[0], gains[0]), write(1, held[1], gains[1]);
#pragma unroll 1
  for (int pass = HELD; pass < passes; pass++) write(pass, quad(row, pass), quad(p.weight, pass));
}

// This is for a gate and an up layer that gated_gemv cannot take together.
extern "C" __global__ void silu_and_mul(const __grid_constant__ SiluAndMulParams p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p.count) p.out[i] = silu(p.gate[i]) * p.up[i];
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
extern "C" __global__ void route(const __grid_constant__ RouterParams p) {
  extern __shared__ __align__(16) u8 scratch[];
  griddepcontrol_launch_dependents();
  Launches link;
  const u32 first = blockIdx.x * p.slots_pitch;
  const bool is_padding = p.step->tokens[blockIdx.x].position < 0;
  griddepcontrol_wait();
  if (is_padding) {  // A negative id means that no expert is read for it.
    for (int slot = threadIdx.x; slot < p.slots + p.has_shared; slot += 32) p.ids[first + slot] = -1;
    return;
  }
  choose_experts(p, link, p.logits + blockIdx.x * p.logits_pitch, scratch, [&](int slot, int expert, float weight) {
    p.ids[first + slot] = expert, p.topk_weights[first + slot] = weight;
  });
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
