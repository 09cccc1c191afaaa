// Attention over the groups of positions that the index has chosen, and over the token's own unfinished group.
//
//   grid x: head tiles, and then splits     y: tokens, from p.first_token on
//
// Each token has its own keys, so no tile of queries can share them, even in prefill. A thread block is therefore one
// warp, which has the loads of a whole tile of keys and values in flight. flash_attention.cu fills the cache before
// this launch, and joins any splits after it.

#include "decoder/int8_cache.cuh"
#include "decoder/splits.cuh"

namespace {

// Numbers the positions that a token sees, from 0 to `count`.
struct SeenPositions {
  const Choice& choice;
  const int* chosen;
  int first, skipped, count;

  DEVICE SeenPositions(const Choice& choice, int token, int position)
      : choice(choice), chosen(choice.chosen + token * choice.pitch), first(min(choice.first_position, position)) {
    const int all = position + 1 - first;
    skipped = max(all / choice.group_positions - choice.budget, 0) * choice.group_positions, count = all - skipped;
  }

  // Any number past the last gives the last.
  DEVICE int at(int number) const {
    number = min(number, count - 1);
    const int group = number / choice.group_positions;
    const bool is_chosen = skipped && group < choice.budget;
    return first + number + (is_chosen ? (chosen[group] - group) * choice.group_positions : skipped);
  }
};

// Where one key or value is cached. Lanes 0 to 15 have a tile's keys, and the others its values.
struct Row {
  const u8* address;
  u32 scale;
};

template <int PIECES, int BITS, bool IS_VALUE>
DEVICE Octets<PIECES> read(const Tile& tile, Row own) {
  constexpr int ROWS = IS_VALUE ? 4 : 2;
  Octets<PIECES> octets;
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const int lane = (IS_VALUE ? TILE_KEYS : 0) + tile.key(IS_VALUE, row) - tile.first;
    const u8* address = bit_cast<const u8*>(__shfl_sync(ALL_LANES, bit_cast<u64>(own.address), lane));
    const u32 scale = BITS == 8 ? __shfl_sync(ALL_LANES, own.scale, lane) : 0;
#pragma unroll
    for (int i = row; i < 4 * PIECES; i += ROWS) {
      // Past the end of the head, any finite value will do.
      const int column = min(tile.column(IS_VALUE, i, 0), tile.p.head_size - 8);
      if constexpr (BITS == 8) {
        octets.words[i] = widen_codes<IS_VALUE>(load_global<uint2>(address + column), scale);
      } else {
        octets.words[i] = load_global<uint4>(address + 2 * column);
      }
    }
  }
  return octets;
}

template <int SIZE, int BITS>
DEVICE void sparse_attention(const AttentionParams& p, const Choice& choice) {
  constexpr int PIECES = SIZE / 64, PART_WORDS = Joined<SIZE>::PART_WORDS;
  __shared__ __align__(16) u16 queries[TILE_HEADS][SIZE + ROW_PADDING];
  griddepcontrol_launch_dependents();
  const int index = p.first_token + blockIdx.y, lane = threadIdx.x, g = lane / 4, t = lane % 4;
  const BatchToken token = p.step->tokens[index];
  const int group = p.heads / p.kv_heads, per_kv_head = Split::head_tiles_per_kv_head(p);
  const int head_tile = blockIdx.x % (p.kv_heads * per_kv_head), split = blockIdx.x / (p.kv_heads * per_kv_head);
  const int kv_head = head_tile / per_kv_head, in_group = head_tile % per_kv_head * TILE_HEADS + g;
  const int head = kv_head * group + min(in_group, group - 1);
  const SeenPositions seen(choice, index, max(token.position, 0));
  const int splits = min((seen.count + TILE_KEYS - 1) / TILE_KEYS, p.most_splits);
  const bool is_dense = p.dense_positions && is_dense_span(p, token.position - index % PAGE_TOKENS);
  griddepcontrol_wait();
  if (token.position < 0 || split >= splits || is_dense) return;
  if (blockIdx.x + lane == 0) p.counts[index] = splits;

  const Int8Cache cache = {p, p.page_table + token.first_page};
  const auto row_of = [&](int position) -> Row {
    const int own = kv_head + lane / TILE_KEYS * p.kv_heads;
    if (BITS == 8) return {cache.codes(own, position), load<u32>(cache.scale(own, position))};
    return {reinterpret_cast<const u8*>(cache.at(own, position))};
  };
  // A key's address takes two dependent loads, so those run one and two tiles ahead.
  const int step = splits * TILE_KEYS, own_key = lane % TILE_KEYS;
  Row row = row_of(seen.at(split * TILE_KEYS + own_key));
  int next_position = seen.at(split * TILE_KEYS + step + own_key);
  const u16* query = p.queries + (index * p.heads + head) * p.head_size;
#pragma unroll
  for (int column = 8 * t; column < SIZE; column += 32) {
    *reinterpret_cast<uint4*>(queries[g] + column) =
        *reinterpret_cast<const uint4*>(query + min(column, p.head_size - 8));
  }

  WarpAttention<SIZE, PIECES> attention;
#pragma unroll 1
  for (int first = split * TILE_KEYS; first < seen.count; first += step) {
    const Tile tile = {p, first, nullptr};
    const Octets<PIECES> keys = read<PIECES, BITS, false>(tile, row), values = read<PIECES, BITS, true>(tile, row);
    row = row_of(next_position), next_position = seen.at(first + 2 * step + own_key);
    __syncwarp();
    attention.template add<false>(queries[g], seen.count - 1, seen.count, tile,
                                  [&](bool is_value, int) { return is_value ? values : keys; });
  }

  const float total = across_lanes<4>(attention.total, Sum{}), scale = __fdividef(1, total);
  if (in_group >= group) return;
  u32* out = splits == 1 ? p.out + index * p.out_pitch + head * (p.head_size / 2)
                         : p.parts + ((blockIdx.y * p.heads + head) * p.most_splits + split) * PART_WORDS;
  if (splits > 1 && t == 0) out[SIZE / 2] = bit_cast<u32>(attention.largest + __log2f(total));
  attention.write(out, scale, p.head_size);
}

}  // namespace

// Each kernel is named by the cache's bits and by the head size.
#define KERNEL(bits, size)                                                           \
  extern "C" __global__ __launch_bounds__(32) void sparse_attention_##bits##_##size( \
      const __grid_constant__ SparseParams p) {                                      \
    sparse_attention<size, bits>(p.attention, p.choice);                             \
  }
#define KERNELS(size) \
  KERNEL(16, size)    \
  KERNEL(8, size)

KERNELS(64)
KERNELS(128)
KERNELS(256)
