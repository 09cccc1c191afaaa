// Attention for any batch, in three launches. The first fills the cache, since the tokens see each other's keys. The
// second attends, and the third joins any splits of the keys.
//
// Prefill always runs this way. Decode does if the cache has 8 bits, or if it has drafts after a long context, since a
// sequence's tokens then share one read of its cache.

#include "decoder/flash_attention.cuh"

namespace {

// grid x: tokens     y: heads of all three kinds, a warp for each
template <int SIZE, int BITS>
DEVICE void rope_and_cache(const AttentionParams& p) {
  griddepcontrol_launch_dependents();
  const BatchToken token = p.step->tokens[blockIdx.x];
  const int head = blockIdx.y * ROPE_WARPS + threadIdx.x / 32;
  if (token.position < 0 || head >= p.heads + 2 * p.kv_heads) return griddepcontrol_wait();
  const Int8Cache cache = {p, p.page_table + token.first_page};
  const bool is_query = head < p.heads, is_value = head >= p.heads + p.kv_heads;
  u16* query = p.queries + (blockIdx.x * p.heads + head) * p.head_size;
  const auto prepare = [&](u16* out) {
    Launches link;
    prepare_head<SIZE>(p, link, blockIdx.x, head, token.position, [&](int column, u16 bits) { out[column] = bits; });
  };
  if constexpr (BITS == 16) {
    prepare(is_query ? query : cache.at(head - p.heads, token.position));
  } else {
    __shared__ u16 rows[ROPE_WARPS][SIZE];
    prepare(rows[threadIdx.x / 32]);
    __syncwarp();
    HeadInLanes<SIZE> row(rows[threadIdx.x / 32], p.head_size, is_value ? Type::bfloat16 : Type::float16);
    if (!is_value) row.rotate(p.head_size);
    if (!is_query) return cache.write(head - p.heads, token.position, row);
#pragma unroll
    for (int n = 0, column = threadIdx.x % 32; n < SIZE / 32; n++, column += 32) {
      if (column < p.head_size) query[column] = round_to_16_bits(row.values[n], Type::float16);
    }
  }
}

// Numbers the items of work, segment by segment. An item is one split of the keys, for one tile of queries.
//
// If there are fewer tiles than thread blocks, the segments share the rest in proportion to their cached keys. So one
// long context among short ones still gets most of the GPU.
template <int ROWS, int KEYS>
struct TileScheduler {
  const AttentionParams& p;
  // threadIdx.y is 0. It keeps the compiler from holding these divisors' reciprocals in registers that attention needs.
  const int kv_heads = p.kv_heads + fresh_thread_y(), split_keys = 16 * p.split_tiles + fresh_thread_y();

  struct Work {
    int first_token, tokens, tiles;
    int useful_splits;  // More splits than this would be too short to be worthwhile.
  };

  DEVICE Work work_of(int segment) const {
    if (segment >= p.step->segment_count) return {};
    auto [first_token, tokens] = p.step->segments[segment];
    // In decode, a sequence may have stopped, or its last drafts may lie past its end.
    while (tokens > 0 && p.step->tokens[first_token + tokens - 1].position < 0) tokens--;
    const int cached = min(max(p.step->tokens[first_token].position, 0), p.window);
    return {first_token, tokens, (tokens * (p.heads / kv_heads) + ROWS - 1) / ROWS, 1 + cached / split_keys};
  }

  // Fills in `tile` for an item. A whole warp calls it, and it returns true in one lane if there is such an item.
  DEVICE bool assign(int item, QueryTile& tile) const {
    static_assert(MAX_SEQUENCES == 2 * 32);
    const int lane = fresh_thread_x();
    const Work first = work_of(2 * lane), second = work_of(2 * lane + 1);
    const u32 total =
        __reduce_add_sync(ALL_LANES, first.tiles * first.useful_splits + second.tiles * second.useful_splits);
    const auto splits_of = [&](const Work& work) {
      const int share = work.useful_splits * (gridDim.x / kv_heads) / max(total, 1u);
      return max(1, min(share, min(work.useful_splits, p.most_splits)));
    };
    const int first_splits = splits_of(first), first_items = first.tiles * first_splits * kv_heads;
    const int second_splits = splits_of(second), own_items = first_items + second.tiles * second_splits * kv_heads;
    int end = own_items;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, end, distance);
      if (lane >= distance) end += before;
    }
    __syncwarp();  // Every lane has read the last item's number from `tile`.
    const int number = item - (end - own_items);
    if (number < 0 || number >= own_items) return false;
    const bool is_first = number < first_items;
    tile = tile_of(is_first ? first : second, is_first ? first_splits : second_splits,
                   is_first ? number : number - first_items, item);
    return true;
  }

  // In a segment's `number`s the KV head varies fastest, then the tile, and then the split.
  DEVICE QueryTile tile_of(Work work, int splits, int number, int item) const {
    const BatchToken first = p.step->tokens[work.first_token];
    const int group = p.heads / kv_heads, rows = work.tokens * group, split = number / kv_heads / work.tiles;
    // The last rows see most keys, so they start first.
    const int first_row = (work.tiles - 1 - number / kv_heads % work.tiles) * ROWS;
    const int earliest = first.position + first_row / group;
    const int latest = first.position + (min(first_row + ROWS, rows) - 1) / group;
    const int first_block = max(0, earliest + 1 - p.window) / KEYS, blocks = latest / KEYS + 1 - first_block;
    // Only an MTP head's drafting hides position 0. Its segments have one token each, so a shorter window does that.
    const int window = p.hides_first ? min(p.window, max(first.position, 1)) : p.window;
    const auto start_of = [&](int split) { return (first_block + split * blocks / splits) * KEYS; };
    return {p.page_table + first.first_page,
            work.first_token,
            first.position,
            rows,
            number % kv_heads,
            group,
            first_row,
            earliest,
            latest,
            window,
            split,
            splits,
            start_of(split),
            start_of(split + 1),
            item};
  }
};

// The grid may have any number of thread blocks, which take the items in turn.
template <int SIZE, int BITS>
DEVICE void flash_attention(const AttentionParams& p) {
  using Attention = FlashAttention<SIZE, BITS>;
  extern __shared__ __align__(1024) u8 memory[];
  __shared__ QueryTile tile;
#pragma unroll 1
  for (int item = blockIdx.x;; item = tile.item + gridDim.x) {
    const TileScheduler<Attention::ROWS, Attention::KEYS> scheduler = {p};
    const bool has_tile = __syncthreads_or(threadIdx.x < 32 && scheduler.assign(item, tile));
    griddepcontrol_wait();
    griddepcontrol_launch_dependents();
    if (!has_tile) return;
    Attention{p, tile, shared_address(memory)}.run();
    __syncthreads();
  }
}

// grid x: tokens     y: heads of queries, with a thread for each pair of columns
template <int SIZE>
DEVICE void join_splits(const AttentionParams& p) {
  constexpr int PART_PAIRS = FlashAttention<SIZE, 16>::PART_WORDS / 2, AT_ONCE = 16;
  griddepcontrol_launch_dependents();
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, own = thread / (SIZE / 2), pair = thread % (SIZE / 2);
  const bool is_wanted = own < p.heads && 2 * pair < p.head_size && p.step->tokens[blockIdx.x].position >= 0;
  griddepcontrol_wait();
  const int splits = is_wanted ? p.counts[blockIdx.x] : 1, head = blockIdx.x * p.heads + own;
  if (splits == 1) return;

  const float2* parts = reinterpret_cast<const float2*>(p.parts) + head * p.most_splits * PART_PAIRS;
  float largest = -1e30f, total = 0, low = 0, high = 0;
#pragma unroll 1
  for (int left = splits; left > 0; left -= AT_ONCE, parts += AT_ONCE * PART_PAIRS) {
    float2 sums[AT_ONCE], softmaxes[AT_ONCE];  // A softmax is the split's largest score, and its denominator.
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      sums[i] = i < left ? parts[i * PART_PAIRS + pair] : float2{};
      softmaxes[i] = i < left ? parts[i * PART_PAIRS + SIZE / 2] : float2{-INFINITY, 0};
    }
    const float before = largest;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) largest = fmaxf(largest, softmaxes[i].x);
    const float factor = ex2_approx(before - largest);
    total *= factor, low *= factor, high *= factor;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const float ratio = ex2_approx(softmaxes[i].x - largest);
      total += ratio * softmaxes[i].y, low += ratio * sums[i].x, high += ratio * sums[i].y;
    }
  }
  const nv_bfloat162 result = __floats2bfloat162_rn(__fdividef(low, total), __fdividef(high, total));
  p.out[head * (p.head_size / 2) + pair] = bit_cast<u32>(result);
}

}  // namespace

#define KERNEL(symbol, warps, ...)                                                                             \
  extern "C" __global__ __launch_bounds__(32 * warps) void symbol(const __grid_constant__ AttentionParams p) { \
    __VA_ARGS__(p);                                                                                            \
  }
// The first two kernels are named by the cache's bits, and all three by the head size.
#define KERNELS(size)                                                       \
  KERNEL(rope_and_cache_16_##size, ROPE_WARPS, rope_and_cache<size, 16>)    \
  KERNEL(rope_and_cache_8_##size, ROPE_WARPS, rope_and_cache<size, 8>)      \
  KERNEL(flash_attention_16_##size, FLASH_WARPS, flash_attention<size, 16>) \
  KERNEL(flash_attention_8_##size, FLASH_WARPS, flash_attention<size, 8>)   \
  KERNEL(join_splits_##size, ROPE_WARPS, join_splits<size>)

KERNELS(64)
KERNELS(128)
KERNELS(256)
