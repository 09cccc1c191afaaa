// A warp that empties the ring. Lane 4g+t holds vector g of each group of eight, and ends with
// rows g and g+8 of vectors 2t and 2t+1.
//
// ldmatrix gives lane t the columns 32i + 8t to 32i + 8t + 7 of a tile, for i from 0 to 7. Those
// are its octets, and octet i is in block 2i + t/2.
#pragma once

#include "products/ring/ring.cuh"
#include "products/vector.cuh"

template <int GROUPS, class Element>
struct Consumer {
  static constexpr int OCTETS = TILE_COLUMNS / 32;
  using Piece = VectorPiece<Element, OCTETS>;
  using Pair = Piece::Pair;
  static constexpr int TERMS = Piece::TERMS;
  static constexpr bool PACKED_X = std::is_same_v<Element, Nvfp4>;
  static constexpr int X_BYTES = PACKED_X ? TILE_ROW_BYTES + TILE_ROW_SCALES : TILE_COLUMNS * sizeof(Element);

  const Gemv& p;
  const Task& task;
  const Ring& ring;
  u32 warp, k_warp, lane, g, t, vectors;
  u32 tile_slots, slot;           // in `partial`
  u32 code_offset, scale_offset;  // of this lane's reads, in any stage
  u32 every_second;               // picks this lane's scales from eight

  DEVICE Consumer(const Gemv& p, const Task& task, const Ring& ring, u32 warp)
      : p(p), task(task), ring(ring), warp(warp) {
    k_warp = warp & (ring.k_warps - 1);
    lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    vectors = min(p.vectors, p.inner_size - int(task.vector.inner));
    const u32 lanes_per_row = GROUPS == 1 ? (p.vectors + 1) >> 1 : 4;
    tile_slots = GROUPS * 8 * lanes_per_row;
    slot = g * lanes_per_row + t;

    // ptxas would work these out again for every tile, unless they come from a shuffle.
    const auto once = [&](u32 value) { return __shfl_sync(ALL_LANES, value, lane); };
    code_offset = once(warp * TILE_BYTES + lane % 16 * TILE_ROW_BYTES + (lane / 16 ^ lane % 8) * 16);
    scale_offset = once(((warp >> p.k_warps_log2) * TILE_ROWS + g) * ring.scale_pitch + k_warp * TILE_ROW_SCALES);
    every_second = once(t < 2 ? 0x6420 : 0x7531);
  }

  DEVICE u32 partial_tiles() const { return (ring.bands << p.gated) * ring.warps; }
  DEVICE bool holds_results(int group) const { return 8 * group + 2 * t < vectors; }

  // Starts copying this warp's columns of x as they are, X_BYTES of each vector, with zeros past K.
  // NVFP4 has its scales after its codes.
  DEVICE void request_x(u32 slab) const {
    const u32 first_column = slab + k_warp * TILE_COLUMNS;
    const int columns = p.columns - first_column;
    u32 target = shared_address(ring.next_x(warp));
    const u8* source = p.x.codes.at(task.vector);
    const bool wanted = int(8 * lane) < columns;
    if constexpr (PACKED_X) {
      const int scale_bytes = max(0, min(4, (columns >> 4) - int(4 * lane)));
      const i64 scale_column = scale_bytes ? p.x.scale_column(first_column / BLOCK_COLUMNS + 4 * lane) : 0;
      source += wanted ? first_column / 2 + 4 * lane : 0;
      target += 4 * lane;
#pragma unroll 1
      for (u32 i = 0; i < vectors; i++, target += p.x_pitch, source += p.x.codes.inner) {
        cp_async<4>(target, source, wanted);
        if (lane >= TILE_ROW_SCALES / 4) continue;
        copy_partial_word(target + TILE_ROW_BYTES, p.x_scales(task.vector.after(i)) + scale_column, scale_bytes);
      }
    } else {
      source += wanted ? u64{first_column + 8 * lane} * sizeof(Element) : 0;
      target += 8 * sizeof(Element) * lane;
#pragma unroll 4
      for (u32 i = 0; i < vectors; i++, target += p.x_pitch, source += p.x.codes.inner) {
#pragma unroll
        for (int piece = 0; piece < 8 * sizeof(Element); piece += 16) {
          cp_async<16>(target + piece, source + piece, wanted);
        }
      }
    }
  }

  // The scales of this lane's octets, two at a time.
  DEVICE void own_scales(Pair (&pairs)[OCTETS / 2], const u8* tile_row) const {
    const uint4 bytes = load<uint4>(tile_row);
    const u32 own[] = {prmt(bytes.x, bytes.y, every_second), prmt(bytes.z, bytes.w, every_second)};
#pragma unroll
    for (int i = 0; i < OCTETS / 2; i++) pairs[i] = Decoder<Pair>::scales(own[i / 2] >> i % 2 * 16);
  }

  // A lane with no vector of its own repeats the last. Its sums are not kept.
  DEVICE Piece convert_x(int group) const {
    const u8* vector = ring.next_x(warp) + min(8 * group + g, vectors - 1) * p.x_pitch;
    if constexpr (PACKED_X) {
      Piece x;
      Pair scales[OCTETS / 2];
      own_scales(scales, vector + TILE_ROW_BYTES);
#pragma unroll
      for (int i = 0; i < OCTETS; i++) x.terms[0][i] = decode(load<u32>(vector + 16 * i + 4 * t), scales[i / 2], i % 2);
      return x;
    } else {
      DenseOctet<Element> raw[OCTETS];
#pragma unroll
      for (int i = 0; i < OCTETS; i++) load_aligned(raw[i], vector + (4 * i + t) * sizeof raw[i]);
      return convert(raw);
    }
  }

  DEVICE void multiply_tile(float (&sums)[GROUPS][TERMS][4], const Piece (&x)[GROUPS], u32 stage) const {
    const u8* scales = ring.scales(stage) + scale_offset;
    const u32 codes = ring.codes(stage) + code_offset;
    Pair upper_scales[OCTETS / 2], lower_scales[OCTETS / 2];
    own_scales(upper_scales, scales);
    own_scales(lower_scales, scales + 8 * ring.scale_pitch);
    static_assert(TILE_COLUMNS <= 2 * RUN_COLUMNS);
    float runs[TILE_COLUMNS / RUN_COLUMNS][GROUPS][TERMS][4] = {};
#pragma unroll
    for (int i = 0; i < OCTETS; i += 2) {
      const uint4 words = ldmatrix_x4(codes ^ i * 16);
      auto& run = runs[32 * i / RUN_COLUMNS];
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const Octet<Pair> upper = decode(j ? words.z : words.x, upper_scales[i / 2], j);
        const Octet<Pair> lower = decode(j ? words.w : words.y, lower_scales[i / 2], j);
#pragma unroll
        for (int n = 0; n < GROUPS * TERMS; n++) {
          multiply_add(run[n / TERMS][n % TERMS], upper, lower, x[n / TERMS].terms[n % TERMS][i + j]);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < GROUPS * TERMS * 4; n++) {
      const int group = n / 4 / TERMS, term = n / 4 % TERMS;
      sums[group][term][n % 4] = runs[0][group][term][n % 4];
      if constexpr (RUN_COLUMNS < TILE_COLUMNS) sums[group][term][n % 4] += runs[1][group][term][n % 4];
    }
  }

  DEVICE void clear_partial_sums() const {
#pragma unroll 1
    for (u32 tile = warp; tile < partial_tiles(); tile += ring.warps) {
#pragma unroll
      for (int n = 0; n < GROUPS; n++) {
        if (holds_results(n)) ring.partial()[tile * tile_slots + 32 * n + slot] = {};
      }
    }
  }

  DEVICE void accumulate() const {
    const u32 slab_columns = ring.k_warps * TILE_COLUMNS;
    RingPosition at;
    request_x(0);
    clear_partial_sums();
    for (u32 slab = 0; slab < p.columns; slab += slab_columns) {
      Piece x[GROUPS];
      float2 units[GROUPS];
      cp_async_wait_all();
      __syncwarp();
#pragma unroll
      for (int n = 0; n < GROUPS; n++) {
        x[n] = convert_x(n);
        const auto unit_of = [&](u32 quad) {
          return Piece::NORMALIZED ? __shfl_sync(ALL_LANES, x[n].unit, 4 * quad) : x[n].unit;
        };
        units[n] = {unit_of(2 * t), unit_of(2 * t + 1)};
      }
      __syncwarp();
      if (slab + slab_columns < p.columns) request_x(slab + slab_columns);

      float4* partial = ring.partial() + warp * tile_slots + slot;
#pragma unroll 1
      for (u32 left = ring.bands << p.gated; left; left--, at.advance(ring), partial += ring.warps * tile_slots) {
        float sums[GROUPS][TERMS][4];
        float4 before[GROUPS];
#pragma unroll
        for (int n = 0; n < GROUPS; n++) {
          if (holds_results(n)) before[n] = partial[32 * n];
        }
        mbarrier_wait(ring.full(at.stage), at.lap);
        multiply_tile(sums, x, at.stage);
#pragma unroll
        for (int n = 0; n < GROUPS; n++) {
          const auto sum = [&](int i) { return TERMS == 1 ? sums[n][0][i] : sums[n][0][i] + sums[n][TERMS - 1][i]; };
          const float4 after = {fmaf(sum(0), units[n].x, before[n].x), fmaf(sum(1), units[n].y, before[n].y),
                                fmaf(sum(2), units[n].x, before[n].z), fmaf(sum(3), units[n].y, before[n].w)};
          if (holds_results(n)) partial[32 * n] = after;
        }
        // Keep this after the store of the sums, which waits for the whole tile to have been read: an arrival
        // alone has been seen to overtake an ldmatrix. The fence in tma.cu then orders the copy engine.
        __syncwarp();
        mbarrier_arrive(ring.empty(at.stage));
      }
    }
  }

  // Tiles are numbered down the rows.
  DEVICE float4 total(u32 tile, u32 group) const {
    const float4* partial = ring.partial() + tile * ring.k_warps * tile_slots + 32 * group + slot;
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < MAX_K_WARPS; i++) {
      const float4 part = i < ring.k_warps ? partial[i * tile_slots] : float4{};
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }

  DEVICE void finish() const {
    const u32 tiles = ring.bands << p.m_warps_log2, end_row = task.first_row + task.rows;
#pragma unroll 1
    for (u32 job = warp; job < tiles * GROUPS; job += ring.warps) {
      const u32 tile = job / GROUPS, group = job % GROUPS;
      if (!holds_results(group)) continue;
      const float4 sum = total(tile, group), up = p.gated ? total(tiles + tile, group) : float4{};
      const auto result = [&](u32 down, u32 across, float sum, float up_sum) {
        const u32 row = task.first_row + tile * TILE_ROWS + g + down, vector = 8 * group + 2 * t + across;
        return Result{row, vector, sum, up_sum, row < end_row && vector < vectors};
      };
      task.finish(p, {result(0, 0, sum.x, up.x), result(0, 1, sum.y, up.y), result(8, 0, sum.z, up.z),
                      result(8, 1, sum.w, up.w)});
    }
  }
};
