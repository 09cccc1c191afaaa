// The warps that fill stages with x, in the form that a tensor core takes. They copy x as it is, and then convert it
// where it lies. So no register waits for memory, and x is converted once for all rows.
//
// A tensor core needs the corresponding pairs of four consumer lanes' octets side by side, so one lane here converts
// all four octets.
#pragma once

#include "products/ring/ring.cuh"
#include "wrappers/warpgroup.cuh"

template <class Format, class Element>
struct VectorProducer {
  using Piece = typename VectorForm<Format, Element>::Piece;
  static constexpr bool PACKED = std::is_same_v<Element, Nvfp4>;
  static constexpr int TERMS = Piece::TERMS, X_GROUP_BYTES = TERMS * RUNS * X_RUN_BYTES;

  const Gemv& p;
  const Pass& pass;
  const Ring& ring;

  // Returns the offset at which a 16-byte piece of a vector waits to be converted. Each 128 bytes stay together, or the
  // copy would be several times slower, and the XOR puts vectors in different banks. float32 is converted a run at a
  // time, so each run is kept apart.
  DEVICE static u32 raw_offset(u32 vector, u32 piece) {
    constexpr bool INTERLEAVED = BOXES<Format> == 1;  // If so, the chunks of the two runs alternate.
    const u32 line = piece / 8, run = INTERLEAVED ? line % TERMS : line / 4,
              place = INTERLEAVED ? line / TERMS : line % 4;
    return run * TERMS * X_RUN_BYTES + (place * 8 + vector) * 128 + (piece % 8 ^ vector) * 16;
  }
  static constexpr int SCALES_PIECE = 8;  // The scales of an NVFP4 x are in this piece, after its codes.

  // Starts to copy one tile of the group of eight vectors that begins with `first`. Zeros fill in past K.
  DEVICE void request(u32 tile, u32 group, u32 first) const {
    const u32 lane = ring.lane(), first_column = tile * TILE_COLUMNS;
    const int columns = p.columns - first_column;
    if constexpr (PACKED) {
      const bool wanted = int(8 * lane) < columns;
      const int scale_bytes = max(0, min(4, (columns >> 4) - int(4 * lane)));
      const i64 scale_column = scale_bytes ? p.x.scale_column(first_column / BLOCK_COLUMNS + 4 * lane) : 0;
      const u32 word = group + lane % 4 * 4;
#pragma unroll 1
      for (u32 vector = first; vector < min(first + 8, pass.vectors); vector++) {
        const u8* source = ring.tables.x[vector] + (wanted ? first_column / 2 + 4 * lane : 0);
        cp_async<4>(word + raw_offset(vector % 8, lane / 4), source, wanted ? 4 : 0);
        if (lane >= 4) continue;
        source = p.x_scales(ring.tables.places[vector]) + scale_column;
        copy_partial_word(word + raw_offset(vector % 8, SCALES_PIECE), source, scale_bytes);
      }
    } else {
      const u8* sources[8];
      load_aligned(sources, reinterpret_cast<const u8*>(ring.tables.x + first));
#pragma unroll
      for (int n = 0; n < 8 * TERMS; n++) {
        const u32 vector = n % 8, piece = n / 8 * 32 + lane, column = piece * 16 / sizeof(Element);
        const bool wanted = int(column) < columns;
        const u64 offset = wanted ? u64{first_column + column} * sizeof(Element) : 0;
        cp_async<16>(group + raw_offset(vector, piece), sources[vector] + offset, wanted ? 16 : 0);
      }
    }
  }

  // Reads and converts octet `index` of each consumer lane's chunk in a run.
  DEVICE Piece read(const u8* group, u32 vector, u32 run, u32 index) const {
    if constexpr (PACKED) {
      Piece x;
#pragma unroll
      for (int t = 0; t < 4; t++) {
        const u32 codes = load<u32>(group + raw_offset(vector, Format::chunk(t, run)) + 4 * index);
        const u8 scale = group[raw_offset(vector, SCALES_PIECE) + 2 * Format::chunk(t, run) + index / 2];
        x.terms[0][t] = decode(codes, Decoder<half2>::scales(scale), 0);
      }
      return x;
    } else {
      uint4 pieces[4 * TERMS];
#pragma unroll
      for (int n = 0; n < 4 * TERMS; n++) {
        const u32 octet = 4 * Format::chunk(n / TERMS, run) + index;
        pieces[n] = load<uint4>(group + raw_offset(vector, octet * TERMS + n % TERMS));
      }
      RawOctet<Element> raw[4];
      memcpy(raw, pieces, sizeof raw);
      if constexpr (VectorForm<Format, Element>::HAS_UNIT_FOR_EACH_RUN) {
        return normalize<EVERY_EIGHTH>(raw);
      } else {
        return reorder(raw);
      }
    }
  }

  // Converts one group of a stage. Lanes 8 apart share a run of a vector. The places past the last vector may hold
  // anything, since they reach only sums that are dropped.
  DEVICE void convert_in_place(u8* group, float* units) const {
    constexpr int TOGETHER = RUNS / TERMS;  // This many runs are converted together, to hide each other's latency.
    const u32 vector = ring.lane() % 8, octet = ring.lane() / 8;
#pragma unroll 1
    for (u32 run = 0; run < RUNS; run += TOGETHER) {
      Piece x[TOGETHER];
#pragma unroll
      for (int n = 0; n < TOGETHER; n++) x[n] = read(group, vector, run + n, octet);
      if constexpr (std::is_same_v<Element, half>) lift_subnormals<EVERY_EIGHTH>(x);
      __syncwarp();
#pragma unroll
      for (int n = 0; n < TOGETHER; n++) {
#pragma unroll
        for (int i = 0; i < 4 * TERMS; i++) {
          const auto pair = [&](int t) { return bit_cast<u32>(x[n].terms[i / 4][t].pairs[i % 4]); };
          store(group + ((run + n) * TERMS + i / 4) * X_RUN_BYTES + octet * X_OCTET_BYTES + i % 4 * 128 + 16 * vector,
                uint4{pair(0), pair(1), pair(2), pair(3)});
        }
        if (VectorForm<Format, Element>::HAS_UNITS && octet == 0) units[(run + n) * ring.x_rows + vector] = x[n].unit;
      }
    }
  }

  // A warp's position in the stages. The groups of all stages go to the warps round-robin, so that every warp scheduler
  // has about as much to do: the consumers are only as fast as the busiest one.
  struct Cursor {
    u32 group, stage = 0, lap = 0;

    template <class Visit>
    DEVICE void for_own_groups(const VectorProducer& producer, Visit visit) {
      const u32 groups = (producer.pass.vectors + 7) / 8;
#pragma unroll 1
      for (; group < groups; group += producer.p.x_warps) {
        visit(producer.ring.x(stage) + group * X_GROUP_BYTES, 8 * group);
      }
      group -= groups;
    }

    DEVICE void advance(const Ring& ring) {
      if (++stage == ring.stages) stage = 0, lap ^= 1;
    }
  };

  // Requests are p.x_lead stages ahead of conversions.
  DEVICE void produce(u32 x_warp) const {
    Cursor ahead = {x_warp}, behind = {x_warp};
#pragma unroll 1
    for (u32 step = 0; step < pass.tiles + p.x_lead; step++) {
      if (step < pass.tiles) {
        mbarrier_wait(ring.empty(ahead.stage), ahead.lap ^ 1);
        ahead.for_own_groups(
            *this, [&](u8* group, u32 first) { request(pass.first_tile + step, shared_address(group), first); });
        cp_async_mbarrier_arrive(ring.has_raw_x(ahead.stage));
        ahead.advance(ring);
      }
      if (step < p.x_lead) continue;
      mbarrier_wait(ring.has_raw_x(behind.stage), behind.lap);
      __syncwarp();
      const bool has_groups = 8 * behind.group < pass.vectors;
      behind.for_own_groups(*this,
                            [&](u8* group, u32 first) { convert_in_place(group, ring.units(behind.stage) + first); });
      if (HAS_WARPGROUP_MMA && has_groups) fence_proxy_async();
      mbarrier_arrive(ring.has_x(behind.stage));
      behind.advance(ring);
    }
  }
};
