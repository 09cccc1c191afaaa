// What one thread block does for one token's attention, in a launch of its own or in the resident kernel.
#pragma once

#include "decoder/splits.cuh"

// Earlier tokens' keys and values do not depend on this step, so they are loaded before its query is there. Those of
// the largest heads would not fit in registers.
template <int SIZE>
struct HeldTile {
  static constexpr int OCTETS = SIZE > 128 ? 0 : SIZE / 16;
  uint4 octets[2][OCTETS + !OCTETS];

  DEVICE HeldTile(const Tile& tile, int end) {
#pragma unroll
    for (int i = 0; i < OCTETS; i++) octets[0][i] = tile.read_before(end, false, i % 2, i / 2);
#pragma unroll
    for (int i = 0; i < OCTETS; i++) octets[1][i] = tile.read_before(end, true, i % 4, i / 4);
  }

  DEVICE uint4 read(const Tile& tile, bool is_value, int n, int run, int end) const {
    return OCTETS ? octets[is_value][n + run * (is_value ? 4 : 2)] : tile.read_before(end, is_value, n, run);
  }
};

template <int SIZE, int WARPS>
struct TokenAttention {
  static constexpr int THREADS = 32 * WARPS, STEP = WARPS * TILE_KEYS, PIECES = SIZE == 64 ? 1 : 2;
  static constexpr int PART_WORDS = Joined<SIZE>::PART_WORDS, PAIRS_EACH = (TEAM * SIZE / 2 + THREADS - 1) / THREADS;

  // In shared memory: the new key and value and the queries, and then for each query the parts of all warps.
  using Heads = u16[2 + TEAM][SIZE];

  const AttentionParams& p;
  const Split& split;

  // Sends the result if there is one split, and else this split's parts.
  template <class Link>
  DEVICE void run(Link& link, u8* scratch) const {
    Heads& heads = *reinterpret_cast<Heads*>(scratch);
    u32* parts = reinterpret_cast<u32*>(scratch + sizeof(Heads));
    const int start = split.first_key + fresh_thread_x() / 32 * TILE_KEYS;
    if (first_prepared() < 2 + split.queries) prefetch(start);  // other warps load it at once
    prepare_heads(link, heads);

    // Warps keep no sums from one round to the next, which leaves their registers to the loads.
    Joined<SIZE> joined[PAIRS_EACH];
#pragma unroll 1
    for (int round = split.first_key; round <= split.last_key; round += STEP) {
      prefetch(own_tile(round).first + STEP);
      const HeldTile<SIZE> held(own_tile(round), min(split.last_key + 1, split.position));
      bar_sync(0, THREADS);
      const Tile tile = own_tile(round);
#pragma unroll 1
      for (int run = 0; run < SIZE / 64 && tile.first <= split.last_key; run += PIECES) {
        const u16* query = heads[2 + min(tile.g, split.queries - 1)];
        const TileAttention<SIZE, PIECES> attention(
            query, split.position, tile, [&](bool is_value, int n, int own_run) {
              own_run += SIZE > 128 && is_value ? run : 0;
              if (tile.key(is_value, n) != split.position) return held.read(tile, is_value, n, own_run, split.position);
              return ld_shared<uint4>(shared_address(heads[is_value] + tile.column(is_value, own_run)));
            });
        write_part(attention, parts, run);
      }
      bar_sync(0, THREADS);
      SharedMemory shared;
      for_each_pair([&](int n, int query, int pair) {
        joined[n].template add<WARPS>(shared, parts + query * WARPS * PART_WORDS,
                                      (split.last_key - round) / TILE_KEYS + 1, pair);
      });
    }

    for_each_pair([&](int n, int query, int pair) {
      u32* out = split.count == 1 ? result(query) : parts_of(query) + split.number * PART_WORDS;
      link.send(out + pair, joined[n].word());
      if (split.count > 1 && pair == 0) link.send(out + SIZE / 2, joined[n].weight());
    });
  }

  template <class Link>
  DEVICE void join_splits(Link& link) const {
    for_each_pair([&](int, int query, int pair) {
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

  DEVICE Tile own_tile(int round) const {
    const int first = round + fresh_thread_x() / 32 * TILE_KEYS;
    return {p, first, cache().at(split.kv_head, min(first, split.last_key))};
  }

  DEVICE u32* result(int query) const { return p.out + (split.first_head + query) * (p.head_size / 2); }
  DEVICE u32* parts_of(int query) const { return p.parts + (split.first_head + query) * p.most_splits * PART_WORDS; }

  template <class Visit>
  DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int n = 0; n < PAIRS_EACH; n++) {
      const u32 i = n * THREADS + fresh_thread_x(), query = i / (SIZE / 2), pair = i % (SIZE / 2);
      if (query < split.queries && 2 * pair < p.head_size) visit(n, query, pair);
    }
  }

  // Only a hint, so it may come before the step's inputs are there.
  DEVICE void prefetch(int first) const {
    const int lane = fresh_thread_x() % 32, key = first + lane % TILE_KEYS;
    if (key > split.last_key) return;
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

  DEVICE void write_part(const TileAttention<SIZE, PIECES>& attention, u32* parts, int run) const {
    const int g = fresh_thread_x() % 32 / 4, t = fresh_thread_x() % 4;
    const float total = across_lanes<4>(attention.total, Sum{}), scale = __fdividef(1, total);
    if (g >= split.queries) return;
    u32* part = parts + (g * WARPS + fresh_thread_x() / 32) * PART_WORDS;
    if (t == 0) part[SIZE / 2] = bit_cast<u32>(attention.largest + __log2f(total));
#pragma unroll
    for (int n = 0; n < 2 * PIECES; n++) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const auto value = [&](int half) { return attention.sum(n / 2, n % 2 * 8 + 2 * i + half) * scale; };
        words[i] = bit_cast<u32>(__floats2bfloat162_rn(value(0), value(1)));
      }
      const int pair = (run + n / 2) * 32 + 8 * t + n % 2 * 4;
      *reinterpret_cast<uint4*>(part + pair) = {words[0], words[1], words[2], words[3]};
    }
  }
};
