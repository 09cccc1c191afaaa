// Attention for any batch, in three launches. The first fills the cache, since the tokens see each other's keys. The
// second attends, and the third joins any splits of the keys. A step with both whole spans and other segments has the
// second and the third once for each.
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
//
// A whole span's splits depend only on its position, so that it has the same bits in any step.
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
    if (first_token < p.first_token) return {};
    // In decode, a sequence may have stopped, or its last drafts may lie past its end.
    while (tokens > 0 && p.step->tokens[first_token + tokens - 1].position < 0) tokens--;
    return work_of(first_token, tokens, p.step->tokens[first_token].position);
  }

  DEVICE Work work_of(int first_token, int tokens, int position) const {
    const int cached = min(max(position, 0), p.window);
    return {first_token, tokens, (tokens * (p.heads / kv_heads) + ROWS - 1) / ROWS, 1 + cached / split_keys};
  }

  // Every tile has p.most_splits items, of which those past its own splits are empty.
  DEVICE bool assign_in_spans(int item, QueryTile& tile) const {
    const int tiles = work_of(0, p.span_tokens, 0).tiles, spans = p.span_tokens / PAGE_TOKENS;
    const int span = (tiles - 1 - item / kv_heads % tiles) / (tiles / spans);
    const int position = p.step->tokens[span * PAGE_TOKENS].position;
    const Work work = work_of(0, p.span_tokens, position);
    const bool is_sparse = p.dense_positions && !is_dense_span(p, position);
    const int splits = is_sparse ? 0 : min(work.useful_splits, p.most_splits);
    __syncwarp();  // Every lane has read the last item's number from `tile`.
    if (fresh_thread_x() > 0 || item / kv_heads / tiles >= splits) return false;
    tile = tile_of(work, splits, item, item);
    return true;
  }

  // Fills in `tile` for an item. A whole warp calls it, and it returns true in one lane if there is such an item.
  DEVICE bool assign(int item, QueryTile& tile) const {
    static_assert(MAX_SEQUENCES == 2 * 32);
    if (p.span_tokens) return assign_in_spans(item, tile);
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

// Whole spans have a thread block for each item. Otherwise any number of them take the items in turn.
template <int SIZE, int BITS, int WARPS>
DEVICE void flash_attention(const AttentionParams& p) {
  using Attention = FlashAttention<SIZE, BITS, WARPS>;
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
    if (p.span_tokens) return;
    __syncthreads();
  }
}

// grid x: tokens, from p.first_token on     y: any number, which share the pairs of columns of all heads
template <int SIZE>
DEVICE void join_splits(const AttentionParams& p) {
  constexpr int PART_WORDS = Joined<SIZE>::PART_WORDS, FEW = 4, MANY = 16;
  griddepcontrol_launch_dependents();
  const int token = p.first_token + blockIdx.x;
  const bool is_padding = p.step->tokens[token].position < 0;
  griddepcontrol_wait();
  const int splits = is_padding ? 1 : p.counts[token];
  if (splits == 1) return;
  // Joins one pair of columns, with MOST of its parts in flight at once.
  const auto join = [&]<int MOST>(int index) {
    const int head = index / (SIZE / 2), pair = index % (SIZE / 2);
    if (2 * pair >= p.head_size) return;
    const u32* parts = p.parts + (blockIdx.x * p.heads + head) * p.most_splits * PART_WORDS;
    Joined<SIZE> joined;
    Launches link;
    for (int done = 0; done == 0 || (MOST == MANY && done < splits); done += MOST) {
      joined.template add<MOST>(link, parts + done * PART_WORDS, splits - done, pair);
    }
    p.out[(token * p.heads + head) * (p.head_size / 2) + pair] = joined.word({1, 1});
  };
#pragma unroll 1
  for (int index = blockIdx.y * blockDim.x + threadIdx.x; index < p.heads * SIZE / 2; index += gridDim.y * blockDim.x) {
    splits <= FEW ? join.template operator()<FEW>(index) : join.template operator()<MANY>(index);
  }
}

}  // namespace

#define KERNEL(symbol, warps, ...)                                                                             \
  extern "C" __global__ __launch_bounds__(32 * warps) void symbol(const __grid_constant__ AttentionParams p) { \
    __VA_ARGS__(p);                                                                                            \
  }
// The first two kernels are named by the cache's bits, and all three by the head size.
#define KERNELS(size)                                                                    \
  KERNEL(rope_and_cache_16_##size, ROPE_WARPS, rope_and_cache<size, 16>)                 \
  KERNEL(rope_and_cache_8_##size, ROPE_WARPS, rope_and_cache<size, 8>)                   \
  KERNEL(flash_attention_16_##size, FLASH_WARPS, flash_attention<size, 16, FLASH_WARPS>) \
  KERNEL(flash_attention_8_##size, FLASH_WARPS, flash_attention<size, 8, FLASH_WARPS>)   \
  KERNEL(join_splits_##size, ROPE_WARPS, join_splits<size>)

KERNELS(64)
KERNELS(128)
KERNELS(256)
KERNELS(512)

// With larger heads, four warps have at most 64 rows, which is too few for each read of the cache in prefill.
#define TALL_KERNELS(size)                                                                                \
  KERNEL(flash_attention_16_##size##_tall, TALL_FLASH_WARPS, flash_attention<size, 16, TALL_FLASH_WARPS>) \
  KERNEL(flash_attention_8_##size##_tall, TALL_FLASH_WARPS, flash_attention<size, 8, TALL_FLASH_WARPS>)

TALL_KERNELS(256)
TALL_KERNELS(512)
