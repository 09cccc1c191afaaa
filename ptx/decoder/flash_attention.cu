// Attention for any batch, in three launches. The first fills the cache, since the tokens see each other's keys. The
// second attends, and the third joins any splits of the keys.

#include "decoder/flash_attention.cuh"

namespace {

constexpr int SPLIT_KEYS = 256;  // Each further split needs this many cached keys to be worthwhile.

// grid x: tokens     y: heads of all three kinds, a warp for each
template <int SIZE>
DEVICE void rope_and_cache(const AttentionParams& p) {
  griddepcontrol_launch_dependents();
  const BatchToken token = p.step->tokens[blockIdx.x];
  const int head = blockIdx.y * ROPE_WARPS + threadIdx.x / 32;
  if (token.position < 0 || head >= p.heads + 2 * p.kv_heads) return griddepcontrol_wait();
  u16* out = head < p.heads ? p.queries + (blockIdx.x * p.heads + head) * p.head_size
                            : KvCache{p, p.page_table + token.first_page}.at(head - p.heads, token.position);
  Launches link;
  prepare_head<SIZE>(p, link, blockIdx.x, head, token.position, [&](int column, u16 bits) { out[column] = bits; });
}

// Assigns the query tiles of all segments to thread blocks. If there are too few tiles for the thread blocks, their
// keys are split.
template <int SIZE>
struct TileScheduler {
  static constexpr int ROWS = FlashAttention<SIZE>::ROWS, KEYS = FlashAttention<SIZE>::KEYS;
  const AttentionParams& p;

  DEVICE int tiles_of(int segment) const {
    return (p.step->segments[segment].tokens * (p.heads / p.kv_heads) - 1) / ROWS + 1;
  }

  // Fills in `tile` for one item of work, and returns whether there is such an item. A whole warp calls it.
  DEVICE bool assign(int item, QueryTile& tile) const {
    int tiles = 0;
    for (int segment = threadIdx.x; segment < p.step->segment_count; segment += 32) tiles += tiles_of(segment);
    const int unsplit = __reduce_add_sync(ALL_LANES, tiles) * p.kv_heads;
    const int most_splits = max(1, min(p.most_splits, int(gridDim.x) / unsplit));
    if (item >= unsplit * most_splits) return false;

    int segment = 0, number = item % unsplit / p.kv_heads;
    for (; number >= tiles_of(segment); segment++) number -= tiles_of(segment);
    const auto [first_token, tokens] = p.step->segments[segment];
    const BatchToken first = p.step->tokens[first_token];
    // The last rows see most keys, so they start first.
    const int group = p.heads / p.kv_heads, rows = tokens * group, first_row = (tiles_of(segment) - 1 - number) * ROWS;
    const int earliest = first.position + first_row / group,
              latest = first.position + (min(first_row + ROWS, rows) - 1) / group;
    const int first_block = max(0, earliest + 1 - p.window) / KEYS, blocks = latest / KEYS + 1 - first_block;
    const int split = item / unsplit, splits = min(most_splits, 1 + min(first.position, p.window) / SPLIT_KEYS);
    const auto start_of = [&](int split) { return (first_block + split * blocks / splits) * KEYS; };
    __syncwarp();
    if (threadIdx.x == 0) {
      tile = {p.page_table + first.first_page,
              first_token,
              first.position,
              rows,
              item % p.kv_heads,
              group,
              first_row,
              earliest,
              latest,
              split,
              splits,
              start_of(split),
              start_of(split + 1),
              item};
    }
    return true;
  }
};

// The grid may have any number of thread blocks, which take the items in turn.
template <int SIZE>
DEVICE void flash_attention(const AttentionParams& p) {
  extern __shared__ __align__(1024) u8 memory[];
  __shared__ QueryTile tile;
#pragma unroll 1
  for (int item = blockIdx.x;; item = tile.item + gridDim.x) {
    const bool has_tile = __syncthreads_or(threadIdx.x < 32 && TileScheduler<SIZE>{p}.assign(item, tile));
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if (!has_tile) return;
    if (tile.split < tile.splits) FlashAttention<SIZE>{p, tile, shared_address(memory)}.run();
    __syncthreads();
  }
}

// grid x: tokens     y: heads of queries, a warp for each
template <int SIZE>
DEVICE void join_splits(const AttentionParams& p) {
  constexpr int PART_WORDS = FlashAttention<SIZE>::PART_WORDS;
  griddepcontrol_launch_dependents();
  const int lane = threadIdx.x % 32, own = blockIdx.y * ROPE_WARPS + threadIdx.x / 32,
            head = blockIdx.x * p.heads + own;
  const bool is_wanted = own < p.heads && p.step->tokens[blockIdx.x].position >= 0;
  griddepcontrol_wait();
  const int splits = is_wanted ? p.counts[blockIdx.x] : 1;
  if (splits == 1) return;

  const float2* parts = reinterpret_cast<const float2*>(p.parts + head * p.most_splits * PART_WORDS);
  const auto [largest, denominator] = lane < splits ? parts[lane * PART_WORDS / 2 + SIZE / 2] : float2{-INFINITY, 0};
  float weight = ex2_approx(largest - across_lanes(largest, Largest{}));
  weight /= across_lanes(weight * denominator, Sum{});
  float2 sums[SIZE / 64] = {};
#pragma unroll 4
  for (int split = 0; split < splits; split++) {
    const float factor = __shfl_sync(ALL_LANES, weight, split);
#pragma unroll
    for (int n = 0; n < SIZE / 64; n++) {
      if (2 * (32 * n + lane) >= p.head_size) continue;
      const float2 part = parts[split * PART_WORDS / 2 + 32 * n + lane];
      sums[n].x += factor * part.x, sums[n].y += factor * part.y;
    }
  }
#pragma unroll
  for (int n = 0; n < SIZE / 64; n++) {
    const int pair = 32 * n + lane;
    if (2 * pair < p.head_size) p.out[head * (p.head_size / 2) + pair] = bit_cast<u32>(__float22bfloat162_rn(sums[n]));
  }
}

}  // namespace

#define KERNEL(name, size, warps)                                                                                     \
  extern "C" __global__ __launch_bounds__(32 * warps) void name##_##size(const __grid_constant__ AttentionParams p) { \
    name<size>(p);                                                                                                    \
  }
#define KERNELS(size)                            \
  KERNEL(rope_and_cache, size, ROPE_WARPS)       \
  KERNEL(flash_attention, size, FLASH_WARPS) \
  KERNEL(join_splits, size, ROPE_WARPS)

KERNELS(64)
KERNELS(128)
KERNELS(256)
