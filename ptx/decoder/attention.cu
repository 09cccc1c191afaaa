// Attention. A prompt takes two launches, since its tokens see each other's keys. One token takes one.

#include "decoder/attention.cuh"

namespace {

// nvfp4/llm/_launches.py and _memory.py have the same sizes.
constexpr int PROMPT_WARPS = 4, TOKEN_WARPS = 8;
constexpr int MOST_SPLITS = 32, FEWEST_SPLIT_KEYS = 384;  // joining splits takes about as long as that many

// grid x: tokens     y: heads of all three kinds, a warp for each
template <int SIZE>
DEVICE void cache_prompt(const Attend& p) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int token = blockIdx.x, position = p.state->position + token;
  const int head = blockIdx.y * PROMPT_WARPS + threadIdx.x / 32, kv_head = head - p.heads;
  if (head < p.heads) {
    rotate<SIZE>(p, head_of(p, token, head), p.query_gain, position,
                 p.queries + (token * p.heads + head) * p.head_size);
  } else if (kv_head < p.kv_heads) {
    cache_key<SIZE>(p, token, kv_head, position);
  } else if (kv_head < 2 * p.kv_heads) {
    cache_value(p, token, kv_head - p.kv_heads, position);
  }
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

  Attention<SIZE> attention{p, int(blockIdx.x), query(first + 15).position};
#pragma unroll 1
  for (int key = max(0, query(first).position - p.window + 1); key <= attention.last_key; key += TILE_KEYS) {
    attention.take(queries, key);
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
      store_floats(reinterpret_cast<u8*>(p.out + offset(own + 8 * n) + column), Type::bfloat16, y);
    }
  }
}

// One head's attention over some of the keys. A lane has two of each 64 columns.
template <int SIZE>
struct Part {
  float2 values[SIZE / 64] = {};
  float weight;  // the log2 of the sum of the odds

  // Up to 32 parts become one. Lane i has the weight of part i, and gets what to multiply that part by.
  DEVICE float share_of(float own_weight) {
    const float largest = across_lanes(own_weight, Largest{}), odds = exp2f(own_weight - largest);
    const float total = across_lanes(odds, Sum{});
    weight = largest + log2f(total);
    return odds / total;
  }

  DEVICE void add(int piece, float share, float2 more) {
    values[piece].x += share * more.x, values[piece].y += share * more.y;
  }

  template <class Visit>
  DEVICE void for_columns(const Attend& p, Visit visit) {
#pragma unroll
    for (int piece = 0; piece < SIZE / 64; piece++) {
      if (const int column = 64 * piece + 2 * (threadIdx.x % 32); column < p.head_size) visit(piece, column);
    }
  }
};

// Each warp comes with all the queries and some keys. Warp i leaves with query i and all the keys.
template <int SIZE>
DEVICE Part<SIZE> join_warps(const Attention<SIZE>& attention) {
  __shared__ float weights[8][TOKEN_WARPS];
  __shared__ __align__(16) float pieces[TOKEN_WARPS][8][64 + 4];  // the 4 keep queries in different banks
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const float total = across_lanes<4>(attention.total[0], Sum{}), scale = total == 0 ? 0 : 1 / total;
  if (t == 0) weights[g][warp] = attention.largest[0] + log2f(total);

  Part<SIZE> part;
  float share;
#pragma unroll
  for (int piece = 0; piece < SIZE / 64; piece++) {
    if (piece) __syncthreads();
#pragma unroll
    for (int i = 0; i < 16; i++) pieces[warp][g][16 * t + i] = attention.sum(0, piece, i) * scale;
    __syncthreads();
    if (!piece) share = part.share_of(lane < TOKEN_WARPS ? weights[warp][lane] : -INFINITY);
#pragma unroll
    for (int i = 0; i < TOKEN_WARPS; i++) {
      part.add(piece, __shfl_sync(ALL_LANES, share, i), *reinterpret_cast<float2*>(&pieces[i][warp][2 * lane]));
    }
  }
  return part;
}

// Whichever warp finishes a head last adds up its splits, always in the same order. Returns whether this one did.
template <int SIZE>
DEVICE bool join_splits(const Attend& p, Part<SIZE>& part, int head, int splits) {
  const int lane = threadIdx.x % 32;
  const auto stored = [&](int split) { return p.parts + (head * MOST_SPLITS + split) * (p.head_size + 2); };
  part.for_columns(
      p, [&](int piece, int column) { *reinterpret_cast<float2*>(stored(blockIdx.z) + column) = part.values[piece]; });
  if (lane == 0) stored(blockIdx.z)[p.head_size] = part.weight;
  __threadfence();
  __syncwarp();
  if (!__any_sync(ALL_LANES, lane == 0 && atomicInc(p.arrivals + head, splits - 1) == splits - 1)) return false;
  __syncwarp();
  __threadfence();

  part = {};
  const float share = part.share_of(lane < splits ? __ldcg(stored(lane) + p.head_size) : -INFINITY);
  for (int first = 0; first < splits; first += 8) {
#pragma unroll
    for (int split = first; split < first + 8; split++) {  // those past the last have no share
      const float factor = __shfl_sync(ALL_LANES, share, split), *values = stored(min(split, splits - 1));
      part.for_columns(p, [&](int piece, int column) {
        part.add(piece, factor, __ldcg(reinterpret_cast<const float2*>(values + column)));
      });
    }
  }
  return true;
}

// grid x: kv heads     y: their queries, 8 at a time     z: splits of the keys, of which a short context uses few
template <int SIZE>
DEVICE void attend_token(const Attend& p) {
  __shared__ __align__(16) half rotated[8][SIZE];
  griddepcontrol_launch_dependents();
  const int position = p.state->position, seen = min(position + 1, p.window), tiles = (seen - 1) / TILE_KEYS + 1;
  const int splits = seen <= FEWEST_SPLIT_KEYS ? 1 : min((tiles - 1) / TOKEN_WARPS + 1, gridDim.z);
  if (blockIdx.z >= splits) return;
  const auto first_key = [&](int split) { return position + 1 - seen + split * tiles / splits * TILE_KEYS; };
  const int warp = threadIdx.x / 32, start = first_key(blockIdx.z) + warp * TILE_KEYS;
  constexpr int STEP = TOKEN_WARPS * TILE_KEYS;
  Attention<SIZE> attention{p, int(blockIdx.x), min(first_key(blockIdx.z + 1) - 1, position)};
  attention.prefetch(start), attention.prefetch(start + STEP);
  griddepcontrol_wait();

  const int group = p.heads / p.kv_heads, count = min(8, group - 8 * blockIdx.y);
  const int head = blockIdx.x * group + 8 * blockIdx.y + warp;
  if (warp < count) rotate<SIZE>(p, head_of(p, 0, head), p.query_gain, position, rotated[warp]);
  if (attention.last_key == position) {  // with more than 8 queries, several thread blocks write the same bytes
    if (warp == TOKEN_WARPS - 1) cache_key<SIZE>(p, 0, blockIdx.x, position);
    if (warp == TOKEN_WARPS - 2) cache_value(p, 0, blockIdx.x, position);
  }
  __syncthreads();

  const Query query = {rotated[min(threadIdx.x % 32 / 4, count - 1)], position};
#pragma unroll 1
  for (int key = start; key <= attention.last_key; key += STEP) {
    attention.prefetch(key + 2 * STEP);
    attention.take({query, query}, key);
  }
  Part<SIZE> part = join_warps(attention);
  if (warp >= count || (splits > 1 && !join_splits(p, part, head, splits))) return;
  part.for_columns(p, [&](int piece, int column) {
    *reinterpret_cast<nv_bfloat162*>(p.out + head * p.head_size + column) = __float22bfloat162_rn(part.values[piece]);
  });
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
