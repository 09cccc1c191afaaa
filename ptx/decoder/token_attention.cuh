// What one thread block does for one token's attention, in a launch of its own or in the resident kernel.
#pragma once

#include "decoder/splits.cuh"

template <int SIZE, int WARPS>
struct TokenAttention {
  static constexpr int THREADS = 32 * WARPS, PIECES = SIZE == 64 ? 1 : 2;
  // For the largest heads, two warps take the same tiles, and each sums half of the values' columns.
  static constexpr int HALVES = SIZE / 64 / PIECES, PARTS = WARPS / HALVES, STEP = PARTS * TILE_KEYS;
  static constexpr int PART_WORDS = Joined<SIZE>::PART_WORDS, PAIRS_EACH = (TEAM * SIZE / 2 + THREADS - 1) / THREADS;

  // In shared memory: the new key and value and the queries, and then for each query its PARTS parts.
  using Heads = u16[2 + TEAM][SIZE];

  const AttentionParams& p;
  const Split& split;

  // Sends the result if there is one split, and else this split's parts.
  template <class Link>
  DEVICE void run(Link& link, u8* scratch) const {
    Heads& heads = *reinterpret_cast<Heads*>(scratch);
    u32* parts = reinterpret_cast<u32*>(scratch + sizeof(Heads));
    if (HALVES > 1 || first_prepared() < 2 + split.queries) prefetch(own_start());  // other warps load it at once
    prepare_heads(link, heads);
    // Earlier keys and values do not depend on this step, so a warp's first are loaded before the query is there. Those
    // of the largest heads would not fit in registers.
    const Tile latest = tile_at(own_start());
    Octets<PIECES> held[2];
    if constexpr (HALVES == 1) held[0] = read_latest(latest, false, 0), held[1] = read_latest(latest, true, 0);
    bar_sync(0, THREADS);

    if (own_start() >= split.first_key) {
      WarpAttention<SIZE, PIECES> attention;
      add_latest(attention, heads, held);
      // With no barrier in this loop, some warps' loads are always on their way while others multiply.
#pragma unroll 1
      for (int first = own_start() - STEP; first >= split.first_key; first -= STEP) {
        __syncwarp();  // or the compiler would keep all that it reads of `p` and `split` in registers
        const Tile tile = tile_at(first);
        attention.template add<false>(query(heads, tile), split.position, tile, [&](bool is_value, int start) {
          return tile.read<PIECES>(is_value, is_value ? own_column() : start, [](int) { return true; });
        });
      }
      write_part(attention, parts);
    }
    bar_sync(0, THREADS);

    for_each_pair([&](int query, int pair) {
      SharedMemory shared;
      Joined<SIZE> joined;
      const int tiles = (split.last_key - split.first_key) / TILE_KEYS + 1;
      joined.template add<PARTS>(shared, parts + query * PARTS * PART_WORDS, tiles, pair);
      u32* out = split.count == 1 ? result(query) : parts_of(query) + split.number * PART_WORDS;
      link.send(out + pair, joined.word());
      if (split.count > 1 && pair == 0) link.send(out + SIZE / 2, joined.weight());
    });
  }

  template <class Link>
  DEVICE void join_splits(Link& link) const {
    for_each_pair([&](int query, int pair) {
      Joined<SIZE> joined;
#pragma unroll 1
      for (int first = 0; first < split.count; first += 16) {
        joined.template add<16>(link, parts_of(query) + first * PART_WORDS, split.count - first, pair);
      }
      link.send(result(query) + pair, joined.word());
    });
  }

 private:
  DEVICE KvCache cache() const { return {p, split.pages}; }

  DEVICE static int own_part() { return fresh_thread_x() / 32 / HALVES; }
  DEVICE static int own_column() { return fresh_thread_x() / 32 % HALVES * 64 * PIECES; }  // of values

  // Warps take tiles from the last back, so only a warp's first can have the new key, or end early.
  DEVICE int own_start() const { return (split.last_key / TILE_KEYS - own_part()) * TILE_KEYS; }
  DEVICE Tile tile_at(int first) const { return {p, first, cache().at(split.kv_head, max(first, split.first_key))}; }
  DEVICE const u16* query(const Heads& heads, const Tile& tile) const {
    return heads[2 + min(tile.g, split.queries - 1)];
  }

  DEVICE Octets<PIECES> read_latest(const Tile& tile, bool is_value, int start) const {
    const int end = tile.first < split.first_key ? tile.first : split.position;
    return tile.read<PIECES>(is_value, start, [&](int key) { return key < end; });
  }

  // The new key and value come from shared memory, since another thread block may be the one to cache them.
  DEVICE void add_latest(WarpAttention<SIZE, PIECES>& attention, const Heads& heads,
                         const Octets<PIECES> (&held)[2]) const {
    const Tile tile = tile_at(own_start());
    attention.template add<true>(query(heads, tile), split.position, tile, [&](bool is_value, int start) {
      start = is_value ? own_column() : start;
      Octets<PIECES> octets = HALVES == 1 ? held[is_value] : read_latest(tile, is_value, start);
#pragma unroll
      for (int i = 0; i < 4 * PIECES; i++) {
        const int column = tile.column(is_value, i, start);
        const u32 own = shared_address(heads[is_value] + (column < p.head_size ? column : 0));  // or any that is finite
        if (tile.key(is_value, i) == split.position) octets.words[i] = ld_shared<uint4>(own);
      }
      return octets;
    });
  }

  DEVICE u32* result(int query) const { return p.out + (split.first_head + query) * (p.head_size / 2); }
  DEVICE u32* parts_of(int query) const { return p.parts + (split.first_head + query) * p.most_splits * PART_WORDS; }

  template <class Visit>
  DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int n = 0; n < PAIRS_EACH; n++) {
      const u32 i = n * THREADS + fresh_thread_x(), query = i / (SIZE / 2), pair = i % (SIZE / 2);
      if (query < split.queries && 2 * pair < p.head_size) visit(query, pair);
    }
  }

  // Only a hint, so it may come before the step's inputs are there.
  DEVICE void prefetch(int first) const {
    const int lane = fresh_thread_x() % 32, key = first + lane % TILE_KEYS;
    if (first < split.first_key || key > split.last_key) return;
    const u16* row = cache().at(split.kv_head + (lane < TILE_KEYS ? 0 : p.kv_heads), key);
#pragma unroll
    for (int column = 0; column < SIZE; column += 64) {
      if (column < p.head_size) prefetch_l2(reinterpret_cast<const u8*>(row + column));
    }
  }

  // Heads are work for the last warps, since in a short context the first ones have keys to load. Only the last split
  // needs the new key and value.
  DEVICE int first_prepared() const {
    return WARPS - 1 - fresh_thread_x() / 32 + (split.last_key == split.position ? 0 : 2);
  }

  // Of the teams that share a new key and value, the first puts them in the cache.
  template <class Link>
  DEVICE void prepare_heads(Link& link, Heads& heads) const {
#pragma unroll 1
    for (int i = first_prepared(); i < 2 + split.queries; i += WARPS) {
      const int head = i < 2 ? p.heads + i * p.kv_heads + split.kv_head : split.first_head + i - 2;
      const bool is_cached = i < 2 && split.first_head * p.kv_heads == split.kv_head * p.heads;
      u16* cached = is_cached ? cache().at(head - p.heads, split.position) : nullptr;
      prepare_head<SIZE>(p, link, 0, head, split.position, [&](int column, u16 bits) {
        heads[i][column] = bits;
        if (is_cached) cached[column] = bits;
      });
    }
  }

  DEVICE void write_part(const WarpAttention<SIZE, PIECES>& attention, u32* parts) const {
    const int g = fresh_thread_x() % 32 / 4, t = fresh_thread_x() % 4;
    const float total = across_lanes<4>(attention.total, Sum{}), scale = __fdividef(1, total);
    if (g >= split.queries) return;
    u32* part = parts + (g * PARTS + own_part()) * PART_WORDS;
    if (t + own_column() == 0) part[SIZE / 2] = bit_cast<u32>(attention.largest + __log2f(total));
#pragma unroll
    for (int n = 0; n < 2 * PIECES; n++) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const auto value = [&](int half) { return attention.sum(n / 2, n % 2 * 8 + 2 * i + half) * scale; };
        words[i] = bit_cast<u32>(__floats2bfloat162_rn(value(0), value(1)));
      }
      const int pair = own_column() / 2 + n / 2 * 32 + 8 * t + n % 2 * 4;
      *reinterpret_cast<uint4*>(part + pair) = {words[0], words[1], words[2], words[3]};
    }
  }
};
