// The ring kernels multiply up to 64 vectors in each pass over the weights. Weights and x arrive through a ring of
// stages in shared memory. This file has the layout, and ring_kernel.cuh joins the parts. tma.cu and cp_async.cu differ
// only in how the codes are fetched.
//
// A stage has 256 columns of all of a thread block's rows, and of all its vectors:
//
//                stage 0   stage 1   stage 2   stage 3
//              +---------+---------+---------+---------+
//    `bands`   | team 0  | team 1  | team 0  | team 1  |   `teams` of consumer warps take turns
//    of 32     |         |         |         |         |
//              +---------+---------+---------+---------+
//              |    x    |    x    |    x    |    x    |
//              +---------+---------+---------+---------+
//
// A stage's rows are in two halves: gate's and up's, or else one above the other. A consumer has one tile of 16 rows,
// or one in each half, and keeps their sums for every vector in registers.
//
// Every thread block reads all of x for its columns, so blocks with many rows read the least x in total. To give all
// SMs such blocks, `splits` of them may form a cluster that divides K.
#pragma once

#include "products/chunk.cuh"
#include "products/epilogue.cuh"
#include "wrappers/async_copy.cuh"

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 256;
constexpr int BOX_ROW_BYTES = 128, TILE_ROW_SCALES = TILE_COLUMNS / BLOCK_COLUMNS;
// A stage has a run for each of a lane's two chunks. Each run's sums leave the tensor core separately.
constexpr int RUNS = 2;
// These are the sizes for one term of a group of eight vectors.
constexpr int X_OCTET_BYTES = 512, X_RUN_BYTES = 4 * X_OCTET_BYTES;
constexpr int MAX_VECTORS = 64, MAX_STAGES = 16, MAX_CLUSTER = 8;

// A stage is this many boxes wide.
template <class Format>
constexpr int BOXES = TILE_ROW_SCALES * Format::BLOCK_BYTES / BOX_ROW_BYTES;

// Consumers take vectors eight at a time, and beyond eight, sixteen at a time.
DEVICE u32 padded_vectors(u32 vectors) { return vectors <= 8 ? 8 : (vectors + 15) & ~15; }

// One pass of a thread block over some weights.
struct alignas(16) Pass {
  BatchIndex weights;  // This indexes the weights, their global scales and the bias.
  u32 first_row, vectors;
  u32 first_tile, tiles;  // These are its tiles along K.
  int expert;             // If this is negative, there are no weights and no tiles.
};

// The barriers and the description of the pass. They lie at p.tables_offset in shared memory, after the stages.
struct Tables {
  u64 barriers[MAX_STAGES][4], all_consumed;
  Pass pass;                       // This is kept for the epilogue, since consumers have no registers for it.
  BatchIndex places[MAX_VECTORS];  // The pass's vectors come first. The rest are valid but unused.
  u8 *x[MAX_VECTORS], *out[MAX_VECTORS];

  DEVICE void enter(const Gemv& p, u32 vector, BatchIndex place) {
    places[vector] = place, x[vector] = p.x.codes.at(place), out[vector] = p.out.at(place);
  }
};

// Shared memory, in order; nvfp4/_plan/kernels/ring.py adds up the same sizes.
//   codes   [stage][box][half][row][128 bytes], each row's 16-byte pieces XORed with row % 8
//   x       [stage][group][run][term][octet][pair][vector of the group][t] Pair
//   scales  [stage][half][row][16 bytes], if the format has any
//   units   [stage][run][vector] float
// At the end of a pass, all of that is overwritten with
//   sums    [team][vector][half][row] float, with four more after each vector
// The XORs and the padding keep lanes in different banks.
struct Ring {
  u32 half_rows, stages, x_rows, x_bytes, boxes, row_scales;
  u8* memory;
  Tables& tables;
  u32 thread;

  // A Ring is constructed anew for each pass, and again for its results. If the compiler knew `thread` to be constant,
  // it would compute every warp's addresses at the start, and keep them all in registers.
  template <class Format>
  DEVICE Ring(const Gemv& p, Format, int terms, u8* memory)
      : half_rows(p.bands * TILE_ROWS),
        stages(p.stages),
        x_rows(padded_vectors(p.vectors)),
        x_bytes(terms * x_rows / 8 * RUNS * X_RUN_BYTES),
        boxes(BOXES<Format>),
        row_scales(Format::HAS_SCALES ? TILE_ROW_SCALES : 0),
        memory(memory),
        tables(*reinterpret_cast<Tables*>(memory + p.tables_offset)),
        thread(fresh_thread_x()) {}

  DEVICE u32 lane() const { return thread % 32; }

  DEVICE u8* codes(u32 stage, u32 box = 0) const {
    return memory + (stage * boxes + box) * 2 * half_rows * BOX_ROW_BYTES;
  }
  DEVICE u8* x(u32 stage) const { return codes(stages) + stage * x_bytes; }
  DEVICE u8* scales(u32 stage) const { return x(stages) + stage * 2 * half_rows * row_scales; }
  DEVICE float* units(u32 stage) const { return reinterpret_cast<float*>(scales(stages)) + stage * RUNS * x_rows; }

  DEVICE u32 sum_pitch() const { return 2 * half_rows + 4; }
  DEVICE float* sums(u32 team, u32 vector) const {
    return reinterpret_cast<float*>(memory) + (team * x_rows + vector) * sum_pitch();
  }

  DEVICE u32 has_weights(u32 stage) const { return shared_address(&tables.barriers[stage][0]); }
  DEVICE u32 has_raw_x(u32 stage) const { return shared_address(&tables.barriers[stage][1]); }
  DEVICE u32 has_x(u32 stage) const { return shared_address(&tables.barriers[stage][2]); }
  DEVICE u32 empty(u32 stage) const { return shared_address(&tables.barriers[stage][3]); }
  DEVICE u32 all_consumed() const { return shared_address(&tables.all_consumed); }

  // Calls visit(tile, stage, lap) for one of `teams` that take turns.
  // A barrier tells only the parity of its lap, so a team has the same stages in every lap.
  template <class Visit>
  DEVICE void for_each_turn(const Pass& pass, u32 team, u32 teams, Visit visit) const {
    if (team >= stages) return;
#pragma unroll 1
    for (u32 stage = team, lap = 0, lap_start = 0; lap_start + stage < pass.tiles;) {
      visit(pass.first_tile + lap_start + stage, stage, lap);
      if ((stage += teams) >= stages) stage = team, lap ^= 1, lap_start += stages;
    }
  }
};
