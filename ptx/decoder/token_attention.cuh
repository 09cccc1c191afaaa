// One thread block's share of one token's attention, in a launch of its own or in the resident kernel.
#pragma once

#include "decoder/splits.cuh"

// FRESH is the most tokens of one sequence in a step. Their keys and values are new, and not yet in the cache.
template <int SIZE, int WARPS, int FRESH>
struct TokenAttention {
  static constexpr int THREADS = 32 * WARPS, PIECES = SIZE == 64 ? 1 : 2;
  // With heads of more than 128, two warps take the same tiles, and each sums half of the values' columns.
  static constexpr int SLICES = SIZE / 64 / PIECES, PARTS = WARPS / SLICES, STEP = PARTS * TILE_KEYS;
  static constexpr int PART_WORDS = Joined<SIZE>::PART_WORDS;
  static constexpr int EARLY_TILES = 4;
  static constexpr int PAIRS_EACH = (TILE_HEADS * SIZE / 2 + THREADS - 1) / THREADS;

  // Shared memory has each new key and value, ending with the token's own, and then the queries. After those come PARTS
  // parts for each query.
  static constexpr int FIRST_QUERY = 2 * FRESH;
  using Heads = u16[FIRST_QUERY + TILE_HEADS][SIZE];

  const AttentionParams& p;
  const Split& split;

  // Sends the result if there is only one split, and otherwise this split's parts.
  template <class Link>
  DEVICE void run(Link& link, u8* scratch) const {
    Heads& heads = *reinterpret_cast<Heads*>(scratch);
    u32* parts = reinterpret_cast<u32*>(scratch + sizeof(Heads));
    // With smaller heads, a warp with no head to prepare loads its tile at once, and so needs no prefetch. With larger
    // ones a tile takes several rounds of loads, so the warps that share tiles fetch their first few.
    if (SLICES > 1) {
#pragma unroll 1
      for (int n = fresh_thread_x() / 32 % SLICES; n < EARLY_TILES; n += SLICES) prefetch(own_start() - n * STEP);
    } else if (first_prepared() < FIRST_QUERY + split.queries) {
      prefetch(own_start());
    }
    prepare_heads(link, heads);
    // Cached keys and values do not depend on this step, so a warp loads its first tile of them before the query has
    // arrived. With larger heads that tile would not fit in registers.
    const Tile latest = tile_at(own_start());
    Octets<PIECES> held[2];
    if constexpr (SLICES == 1) held[0] = read_latest(latest, false, 0), held[1] = read_latest(latest, true, 0);
    bar_sync(0, THREADS);

    if (own_start() >= split.first_key) {
      WarpAttention<SIZE, PIECES> attention;
      add_latest(attention, heads, held);
      // With no barrier in the loop, some warps' loads are always on their way while others multiply.
      // This __syncwarp and the next stop the compiler from keeping all that it reads of `p` and `split` in registers.
      __syncwarp();
#pragma unroll 1
      for (int first = own_start() - STEP; first >= split.first_key; first -= STEP) {
        __syncwarp();
        const Tile tile = tile_at(first);
        attention.template add<false>(
            query(heads, tile), split.position, split.window, tile, [&](bool is_value, int start) {
              return tile.read<PIECES>(is_value, is_value ? own_column() : start, [](int) { return true; });
            });
      }
      write_part(attention, parts);
    }
    bar_sync(0, THREADS);

    for_each_pair([&](int query, int pair, bool is_own) {
      SharedMemory shared;
      Joined<SIZE> joined;
      const int tiles = (split.last_key - split.first_key) / TILE_KEYS + 1;
      joined.template add<PARTS>(shared, parts + query * PARTS * PART_WORDS, tiles, pair);
      const u32 word = joined.word(split.count == 1 ? gains(link, query, pair) : float2{1, 1});
      u32* out = split.count == 1 ? result(query) : parts_of(query) + split.number * PART_WORDS;
      if (is_own) link.send(out + pair, word);
      if (is_own && split.count > 1 && pair == 0) link.send(out + SIZE / 2, joined.weight());
    });
  }

  template <class Link>
  DEVICE void join_splits(Link& link) const {
    for_each_pair([&](int query, int pair, bool is_own) {
      const float2 own_gains = gains(link, query, pair);
      Joined<SIZE> joined;
#pragma unroll 1
      for (int first = 0; first < split.count; first += 16) {
        joined.template add<16>(link, parts_of(query) + first * PART_WORDS, split.count - first, pair);
      }
      if (is_own) link.send(result(query) + pair, joined.word(own_gains));
    });
  }

 private:
  DEVICE KvCache cache() const { return {p, split.pages}; }

  DEVICE int earlier() const { return FRESH == 1 ? 0 : split.earlier; }
  DEVICE static int own_part() { return fresh_thread_x() / 32 / SLICES; }
  // Returns the first of the values' columns that this warp sums.
  DEVICE static int own_column() { return fresh_thread_x() / 32 % SLICES * 64 * PIECES; }

  // Returns the first key of this warp's first tile. Warps take tiles from the last one backwards, so only a warp's
  // first tile can have a new key, or be incomplete.
  DEVICE int own_start() const { return (split.last_key / TILE_KEYS - own_part()) * TILE_KEYS; }
  DEVICE Tile tile_at(int first) const { return {p, first, cache().at(split.kv_head, max(first, split.first_key))}; }
  DEVICE const u16* query(const Heads& heads, const Tile& tile) const {
    return heads[FIRST_QUERY + min(tile.g, split.queries - 1)];
  }

  DEVICE Octets<PIECES> read_latest(const Tile& tile, bool is_value, int start) const {
    const int end = tile.first < split.first_key ? tile.first : split.position - earlier();
    return tile.read<PIECES>(is_value, start, [&](int key) { return key < end; });
  }

  // Adds this warp's first tile. New keys and values come from shared memory, since another thread block may be the one
  // that writes them to the cache.
  DEVICE void add_latest(WarpAttention<SIZE, PIECES>& attention, const Heads& heads,
                         const Octets<PIECES> (&held)[2]) const {
    const Tile tile = tile_at(own_start());
    attention.template add<true>(query(heads, tile), split.position, split.window, tile, [&](bool is_value, int start) {
      start = is_value ? own_column() : start;
      Octets<PIECES> octets = SLICES == 1 ? held[is_value] : read_latest(tile, is_value, start);
#pragma unroll
      for (int i = 0; i < 4 * PIECES; i++) {
        const int column = tile.column(is_value, i, start), age = split.position - tile.key(is_value, i);
        // threadIdx.y is 0, and keeps the compiler from holding each key's address in a register.
        const u16* head = heads[FIRST_QUERY - 2 + is_value - (FRESH == 1 ? 0 : 2 * (age + fresh_thread_y()))];
        // Past the end of the head, any finite value will do, so this reads column 0.
        const u32 own = shared_address(head + (column < p.head_size ? column : 0));
        if (u32(age) <= earlier()) octets.words[i] = ld_shared<uint4>(own);
      }
      return octets;
    });
  }

  DEVICE u32* result(int query) const {
    return p.out + (split.index * p.out_pitch + (split.first_head + query) * (p.head_size / 2));
  }
  DEVICE u32* parts_of(int query) const { return split.parts + (split.first_head + query) * split.count * PART_WORDS; }

  template <class Link>
  DEVICE float2 gains(Link& link, int query, int pair) const {
    if (!p.gates) return {1, 1};
    const u32* own = p.gates + (split.index * p.qkv_pitch + (split.first_head + query) * p.head_size + 2 * pair);
    u32 low, high;
    link.receive([&] { low = link.read(own), high = link.read(own + 1); });
    return {sigmoid(bit_cast<float>(low)), sigmoid(bit_cast<float>(high))};
  }

  // Calls visit(query, pair, is_own) for each pair of columns of the result. All lanes of a warp have the same query.
  // Those past the end of the head repeat its last pair, with `is_own` false, and must send nothing.
  template <class Visit>
  DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int n = 0; n < PAIRS_EACH; n++) {
      const u32 i = n * THREADS + fresh_thread_x(), query = i / (SIZE / 2), pair = i % (SIZE / 2);
      if (query < split.queries) visit(query, min(pair, p.head_size / 2 - 1), 2 * pair < p.head_size);
    }
  }

  // Prefetches a tile's keys and values into L2. That is only a hint, so it may come before the step's inputs are
  // ready.
  DEVICE void prefetch(int first) const {
    const int lane = fresh_thread_x() % 32, key = first + lane % TILE_KEYS;
    if (first < split.first_key || key > split.last_key) return;
    const u16* row = cache().at(split.kv_head + (lane < TILE_KEYS ? 0 : p.kv_heads), key);
#pragma unroll
    for (int column = 0; column < SIZE; column += 64) {
      if (column < p.head_size) prefetch_l2(reinterpret_cast<const u8*>(row + column));
    }
  }

  // Returns the first row of Heads that this warp prepares. The last warps take the first rows, since in a short
  // context the first warps have keys to load. Only the last splits need the new keys and values.
  DEVICE int first_prepared() const {
    const int fresh = split.last_key >= split.position - earlier() ? earlier() + 1 : 0;
    return WARPS - 1 - fresh_thread_x() / 32 + FIRST_QUERY - 2 * fresh;
  }

  // Several head tiles may share a token's key and value. Only the first writes them to the cache.
  template <class Link>
  DEVICE void prepare_heads(Link& link, Heads& heads) const {
#pragma unroll 1
    for (int i = first_prepared(); i < FIRST_QUERY + split.queries; i += WARPS) {
      const bool is_query = i >= FIRST_QUERY;
      const int age = FRESH == 1 || is_query ? 0 : FRESH - 1 - i / 2;
      const int head = is_query ? split.first_head + i - FIRST_QUERY : p.heads + i % 2 * p.kv_heads + split.kv_head;
      const bool is_own = !is_query && age == 0 && (FRESH == 1 || split.last_key == split.position);
      const bool is_cached = is_own && split.first_head * p.kv_heads == split.kv_head * p.heads;
      u16* cached = is_cached ? cache().at(head - p.heads, split.position) : nullptr;
      prepare_head<SIZE>(p, link, split.index - age, head, split.position - age, [&](int column, u16 bits) {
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
    attention.write(part + own_column() / 2, scale, SIZE);
  }
};

// Calls KERNEL(FRESH, SIZE) for each variant of TokenAttention.
#define ATTENTION_VARIANTS(KERNEL) \
  KERNEL(1, 64)                    \
  KERNEL(8, 64)                    \
  KERNEL(1, 128)                   \
  KERNEL(8, 128)                   \
  KERNEL(1, 256)                   \
  KERNEL(8, 256)
