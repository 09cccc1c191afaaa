// Attention. A prompt takes two launches, since its tokens see each other's keys. One token takes one.

#include "decoder/token_attention.cuh"

namespace {

constexpr int PROMPT_WARPS = 4, TOKEN_WARPS = 8;  // as in nvfp4/llm/_launches.py

// grid x: tokens     y: heads of all three kinds, a warp for each
template <int SIZE>
DEVICE void cache_prompt(const Attend& p) {
  griddepcontrol_launch_dependents();
  const int token = blockIdx.x, position = p.state->position + token;
  const int head = blockIdx.y * PROMPT_WARPS + threadIdx.x / 32;
  if (head >= p.heads + 2 * p.kv_heads) return;
  u16* out = head < p.heads ? p.queries + (token * p.heads + head) * p.head_size : cached_head(p, head, position);
  Launches link;
  prepare_head<SIZE>(p, link, token, head, position, [&](int column, u16 bits) { out[column] = bits; });
}

// grid x: kv heads     y: their queries, token by token, 16 for each warp. The last, which see most, start first
template <int SIZE>
DEVICE void attend_prompt(const Attend& p) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int group = p.heads / p.kv_heads, count = p.tokens * group, start = p.state->position;
  const int first = 16 * ((gridDim.y - 1 - blockIdx.y) * PROMPT_WARPS + threadIdx.x / 32);
  if (first >= count) return;
  const auto offset = [&](int n) { return (n / group * p.heads + blockIdx.x * group + n % group) * p.head_size; };
  const auto query = [&](int n) {
    return Query{p.queries + offset(min(n, count - 1)), start + min(n, count - 1) / group};
  };
  const int own = first + threadIdx.x % 32 / 4;
  const Query queries[2] = {query(own), query(own + 8)};

  Attention<SIZE, 2, SIZE / 64> attention;
  const int end = query(first + 15).position + 1;
#pragma unroll 1
  for (Tile tile{p, int(blockIdx.x), max(0, query(first).position - p.window + 1)}; tile.first < end;
       tile.first += TILE_KEYS) {
    attention.take(queries, tile, [&](bool is_value, int n, int run) {
      return tile.read(is_value, min(tile.key(is_value, n), end - 1), run);
    });
  }
#pragma unroll
  for (int n = 0; n < 2; n++) {
    const float scale = 1 / across_lanes<4>(attention.total[n], Sum{});
#pragma unroll
    for (int quad = 0; quad < SIZE / 16; quad++) {
      const int column = quad / 4 * 64 + threadIdx.x % 4 * 16 + quad % 4 * 4;
      if (own + 8 * n >= count || column >= p.head_size) continue;
      float y[4];
#pragma unroll
      for (int i = 0; i < 4; i++) y[i] = attention.sum(n, quad / 4, quad % 4 * 4 + i) * scale;
      store_floats(reinterpret_cast<u8*>(p.out) + 2 * (offset(own + 8 * n) + column), Type::bfloat16, y);
    }
  }
}

// Of the splits of a team, whichever finishes last joins them.
template <int SIZE>
DEVICE void attend_token(const Attend& p) {
  extern __shared__ __align__(16) u8 scratch[];
  griddepcontrol_launch_dependents();
  const Split split = Split::of(p, p.state->position, blockIdx.x);
  if (!split.has_work()) return;
  const TokenAttention<SIZE, TOKEN_WARPS> attention = {p, split};
  Launches link;
  attention.run(link, scratch);
  if (split.count == 1) return;

  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(p.arrivals + split.first_head, split.count - 1) == split.count - 1;
    __threadfence();
  }
  if (__syncthreads_or(is_last)) attention.join_splits(link);
}

}  // namespace

#define KERNEL(name, size, warps)                                                                            \
  extern "C" __global__ __launch_bounds__(32 * warps) void name##_##size(const __grid_constant__ Attend p) { \
    name<size>(p);                                                                                           \
  }
#define KERNELS(size)                       \
  KERNEL(cache_prompt, size, PROMPT_WARPS)  \
  KERNEL(attend_prompt, size, PROMPT_WARPS) \
  KERNEL(attend_token, size, TOKEN_WARPS)

KERNELS(64)
KERNELS(128)
KERNELS(256)
