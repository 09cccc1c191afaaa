// What a mixer's kernels for few tokens and for many have in common. nvfp4/llm/_program.py defines a mixer.
#pragma once

#include "core/decode.cuh"
#include "decoder/params.cuh"
#include "decoder/reduce.cuh"
#include "products/epilogue.cuh"

using Values = Octet<nv_bfloat162>;

DEVICE float4 quad_at(const float* address, bool is_there = true) {
  return is_there ? *reinterpret_cast<const float4*>(address) : float4{};
}

DEVICE float4 plus_share(float4 x, float share, float4 y) {
  return {fmaf(share, y.x, x.x), fmaf(share, y.y, x.y), fmaf(share, y.z, x.z), fmaf(share, y.w, x.w)};
}

// Returns four columns of a token's stream, with its share of any result added, or zeros if they are not there.
DEVICE float4 updated_quad(const StreamsParams& p, int token, int stream, int column, bool is_there = true) {
  const bool adds = is_there && p.result;
  return plus_share(quad_at(p.streams + (token * p.count + stream) * p.width + column, is_there),
                    adds ? p.shares[16 * token + stream] : 0, quad_at(p.result + token * p.width + column, adds));
}

// Returns four values of the x of the product with `up`, from `row` on, as bfloat16. They are zeros past the rank.
DEVICE uint2 hidden_quad(const MixerParams& p, int token, int row) {
  constexpr int AT_ONCE = 4;  // The loads for this many streams are in flight together.
  const int count = p.sum.count;
  const float* terms = p.terms + token * count * p.terms_pitch + row;
  const float mean = __fdividef(1, count);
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
  return round_to_16_bits(values, Type::bfloat16);
}

// Writes a stream's share of the next result.
DEVICE void write_new_share(const MixerParams& p, int token, int stream) {
  const int count = p.sum.count;
  float sum = 0;
#pragma unroll 4
  for (int n = 0; n < count; n++) sum += p.terms[(token * count + n) * p.terms_pitch + p.rank + stream];
  p.new_shares[16 * token + stream] = 2 * sigmoid(__fdividef(sum, count));
}
