// The GEMM multiplies many vectors, for which the tensor cores are the limit and not memory. This file has its layout.
//
// A tile is 128 rows of weights times the vectors of one pass, over all of K. Each SM has one thread block, which takes
// tiles in turn. K is never split, so a vector's bits do not depend on the other vectors, nor on the configuration.
//
//   gemm_inputs.cu   first copies x to scratch memory, as float16 and in the order that the tensor cores take it
//   warps 0 to 7     decode weights, multiply, and write the results                     gemm_consumer.cuh
//   warps 8 and 9    fetch half of the rows each, by TMA or else by cp.async             gemm_producers.cuh
//   warp 10          fetches x
//   warp 11          fills in a table of what the next tile's results need
//
// A tile's rows are in two halves of 64: gate's and up's, or else the even rows and the odd ones. A consumer lane has
// the same row of each half, so it can apply the gate, or store two adjacent results at once.
#pragma once

#include "core/decode.cuh"
#include "products/epilogue.cuh"
#include "wrappers/async_copy.cuh"

constexpr int HALF_ROWS = GEMM_ROWS / 2, CONSUMER_WARPS = 8, MOST_GROUPS = GEMM_MOST_VECTORS / 8;

// Each group of 8 seats has this block of x for each stage. Scratch memory has them as [stage][group], so one copy
// brings all of a pass's.
//
//   [64 columns, twice][seat][128 bytes], with each seat's 16-byte pieces XORed with its number
//
// Lane t of a consumer has columns 32t to 32t+31 of the stage, as four octets. Piece 2j+i of the 64 columns number h
// has pair j of octet 2h+i, for each of the four lanes. So one step of a tensor core takes pair j of two octets.
constexpr int X_GROUP_BYTES = 8 * 2 * GEMM_COLUMNS;

DEVICE u32 x_piece_offset(u32 seat, u32 half, u32 piece) {
  return half * X_GROUP_BYTES / 2 + seat % 8 * 128 + 16 * (piece ^ seat % 8);
}

// Stages come in pairs, which cover 256 columns. Each term of x has its own pair, so with two, the weights come twice.
DEVICE u32 stage_of(const Gemm& g, u32 k, u32 term) { return (k / 2 * g.terms + term) * 2 + k % 2; }
DEVICE u32 k_of(const Gemm& g, u32 stage) { return g.terms == 1 ? stage : stage / 4 * 2 + stage % 2; }

// Consumers take vectors sixteen at a time.
DEVICE u32 padded_groups(u32 vectors) { return (vectors + 15) / 16 * 2; }

// What the consumers need to know of a tile.
struct alignas(16) TileTable {
  u32 vectors;  // This is 0 once there are no more tiles.
  u32 k_stages, first_row;
  alignas(16) float4 row_terms[HALF_ROWS];  // A lane's two rows have these global scales, and then these biases.
  u8* out[GEMM_MOST_VECTORS];               // These point to each vector's first row in the tile. Padding has null.
  const u8* residual[GEMM_MOST_VECTORS];
  float units[GEMM_MOST_VECTORS];
};

struct Barriers {
  u64 full, empty;
};

struct Tables {
  Barriers of_stages[GEMM_MOST_STAGES], of_tiles[2];
  TileTable tiles[2];
};
static_assert(sizeof(Tables) == GEMM_TABLES_BYTES);

// A warp's position in a ring of `count` slots, which has these barriers.
struct Cursor {
  u32 barriers, count, slot = 0, lap = 0;

  DEVICE u32 full() const { return barriers + slot * sizeof(Barriers); }
  DEVICE u32 empty() const { return full() + sizeof(u64); }
  DEVICE void wait_until_full() const { mbarrier_wait(full(), lap); }
  DEVICE void wait_until_empty() const { mbarrier_wait(empty(), lap ^ 1); }
  DEVICE void advance() {
    if (++slot == count) slot = 0, lap ^= 1;
  }
};

// Arrives once for the whole warp.
DEVICE void arrive_as_a_warp(u32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) mbarrier_arrive(barrier);
}

// Shared memory has p.stages stages, and then the Tables. nvfp4/_plan/kernels/gemm.py adds up the same sizes.
//
//   codes   [half][row][64 bytes, or 128 of FP8], swizzled as TMA does at that width
//   scales  [half][row][16 bytes], if the format has any. An even stage has those of the next one too.
//   x       [group], as above
template <class Format>
struct Stages {
  static constexpr int ROW_BYTES = GEMM_COLUMNS / BLOCK_COLUMNS * Format::BLOCK_BYTES;
  static constexpr int ROW_SCALES = Format::HAS_SCALES ? 2 * GEMM_COLUMNS / BLOCK_COLUMNS : 0;
  static constexpr int SCALES = GEMM_ROWS * ROW_BYTES, X = SCALES + GEMM_ROWS * ROW_SCALES;

  u32 first, bytes;
  Tables& tables;

  DEVICE Stages(const Gemv& p, u8* memory)
      : first(shared_address(memory)),
        bytes(X + padded_groups(p.vectors) * X_GROUP_BYTES),
        tables(*reinterpret_cast<Tables*>(memory + p.stages * bytes)) {}

  DEVICE u32 at(const Cursor& cursor) const { return first + cursor.slot * bytes; }

  // Returns the offset in a stage of a row's 16-byte piece of codes. `row` counts those of both halves.
  DEVICE static u32 codes(u32 row, u32 piece) {
    return row * ROW_BYTES + 16 * (piece ^ (ROW_BYTES == 128 ? row % 8 : row / 2 % 4));
  }
};
