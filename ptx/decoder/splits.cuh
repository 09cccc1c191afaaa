// How one token's attention is divided, and put together again.
//
// A head tile is up to 8 query heads that share a KV head. For each head tile, a long context is split among several
// thread blocks, and each split among its warps. Each of those produces a "part" for each query: the attention over
// just its own keys, in bfloat16, followed by its weight, which is the log2 of its softmax's denominator. Parts are
// joined in a fixed order.
#pragma once

#include "decoder/attention.cuh"

// A token of a decode step.
struct DecodeToken {
  u16* const* pages;  // These are its sequence's pages.
  u32* parts;         // Its splits leave their parts here.
  int index, position;
  int earlier;  // This counts its sequence's earlier tokens in this step, whose keys are not yet cached.
  int most_splits;
};

// The query heads and the range of keys that one thread block handles.
struct Split : DecodeToken {
  int kv_head, first_head, queries, number, count, first_key, last_key, window;

  // In `block` the head tile varies fastest, and then the split.
  DEVICE static Split of(const AttentionParams& p, const DecodeToken& token, u32 block) {
    const u32 group = u32(p.heads) / p.kv_heads, per_kv_head = head_tiles_per_kv_head(p),
              head_tiles = p.kv_heads * per_kv_head;
    const u32 head_tile = block % head_tiles, in_group = head_tile % per_kv_head * TILE_HEADS;
    const u32 first_tile = u32(max(0, token.position + 1 - p.window)) / TILE_KEYS,
              tiles = u32(token.position) / TILE_KEYS + 1 - first_tile;
    Split split = {token, int(head_tile / per_kv_head)};
    split.first_head = split.kv_head * group + in_group, split.queries = min(TILE_HEADS, group - in_group);
    split.number = block / head_tiles, split.window = p.hides_first ? min(p.window, max(token.position, 1)) : p.window;
    split.count = tiles * TILE_KEYS <= p.unsplit_keys ? 1 : min((tiles - 1) / p.split_tiles + 1, token.most_splits);
    const auto start = [&](u32 number) { return int((first_tile + number * tiles / split.count) * TILE_KEYS); };
    split.first_key = start(split.number), split.last_key = min(start(split.number + 1) - 1, token.position);
    return split;
  }

  DEVICE static u32 head_tiles_per_kv_head(const AttentionParams& p) {
    return (u32(p.heads) / p.kv_heads - 1) / TILE_HEADS + 1;
  }
  DEVICE bool has_work() const { return number < count; }
};

// Joins parts by an online softmax, for one pair of columns.
template <int SIZE>
struct Joined {
  static constexpr int PART_WORDS = SIZE / 2 + 4;
  float largest = -1e30f, total = 0, low = 0, high = 0;

  // Adds the first `count` parts, but no more than MOST.
  template <int MOST, class Link>
  DEVICE void add(Link& link, const u32* parts, int count, int pair) {
    u32 words[MOST], weights[MOST];
    link.receive([&] {
#pragma unroll
      for (int i = 0; i < MOST; i++) {
        words[i] = link.read(parts + i * PART_WORDS + pair, i < count);
        weights[i] = link.read(parts + i * PART_WORDS + SIZE / 2, i < count);
      }
    });
    const auto weight = [&](int i) { return i < count ? bit_cast<float>(weights[i]) : -INFINITY; };
    const float before = largest;
#pragma unroll
    for (int i = 0; i < MOST; i++) largest = fmaxf(largest, weight(i));
    const float factor = ex2_approx(before - largest);
    total *= factor, low *= factor, high *= factor;
#pragma unroll
    for (int i = 0; i < MOST; i++) {
      const float ratio = ex2_approx(weight(i) - largest);
      const float2 values = __bfloat1622float2(bit_cast<nv_bfloat162>(words[i]));
      total += ratio, low += ratio * values.x, high += ratio * values.y;
    }
  }

  DEVICE u32 word(float2 gains) const {
    return bit_cast<u32>(__floats2bfloat162_rn(__fdividef(low, total) * gains.x, __fdividef(high, total) * gains.y));
  }
  DEVICE u32 weight() const { return bit_cast<u32>(largest + __log2f(total)); }
};
