// Up to 16 vectors a pass, with weights arriving through a ring of stages in shared memory.
// This file has the ring's layout. ring_producer.cuh fills it, ring_consumer.cuh empties it, and ring_kernel.cuh
// joins them. tma.cu and cp_async.cu differ only in how the codes are fetched.
//
// A stage has one tile of 16 rows by 256 columns for each consumer warp:
//
//                  k_warps tiles: a slab of K
//                 +--------+--------+--------+--------+
//      m_warps    | warp 0 | warp 1 | warp 2 | warp 3 |   a band of rows
//      tiles      | warp 4 | warp 5 | warp 6 | warp 7 |
//                 +--------+--------+--------+--------+
//
// Stages go down all of the thread block's bands (gate's, then up's) before the next slab. So a
// warp converts its 256 columns of x once, into registers, and K can be any length. Each tile's
// sums are added to a partial sum in shared memory that only that warp touches.
#pragma once

#include "products/task.cuh"
#include "wrappers/async_copy.cuh"

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 256;
constexpr int TILE_ROW_BYTES = TILE_COLUMNS / 2, TILE_ROW_SCALES = TILE_COLUMNS / BLOCK_COLUMNS;
constexpr int TILE_BYTES = TILE_ROWS * TILE_ROW_BYTES;
constexpr int PRODUCER_WARPS = 2, MAX_K_WARPS = 8;

// Shared memory, in order; nvfp4/_plan/kernels/ring.py adds up the same sizes.
//   codes     [stage][warp][row][128 bytes], each row's 16-byte pieces XORed with row % 8
//   scales    [stage][row][k_warp][16 bytes], rows padded to an odd number of pieces
//   barriers  [stage][full, empty]
//   next x    [warp][vector][x_pitch bytes]
//   partial   [side][band][warp][the lanes that hold wanted vectors] float4
// The XOR and the padding keep different rows in different banks.
struct Ring {
  u32 k_warps, warps, band_rows, bands, stages;
  u32 code_bytes, scale_pitch, scale_bytes, x_bytes;
  u8* memory;

  DEVICE Ring(const Gemv& p, const Task& task, u8* memory) : memory(memory) {
    k_warps = 1 << p.k_warps_log2;
    warps = k_warps << p.m_warps_log2;
    band_rows = TILE_ROWS << p.m_warps_log2;
    bands = (task.rows + band_rows - 1) / TILE_ROWS >> p.m_warps_log2;
    stages = p.stages;
    code_bytes = warps * TILE_BYTES;
    scale_pitch = (k_warps | 1) * TILE_ROW_SCALES;
    scale_bytes = band_rows * scale_pitch;
    x_bytes = p.vectors * p.x_pitch;
  }

  DEVICE u32 codes(u32 stage) const { return shared_address(memory) + stage * code_bytes; }
  DEVICE u8* scales(u32 stage) const { return memory + stages * code_bytes + stage * scale_bytes; }
  DEVICE u32 full(u32 stage) const { return shared_address(scales(stages)) + 16 * stage; }
  DEVICE u32 empty(u32 stage) const { return full(stage) + 8; }
  DEVICE u8* next_x(u32 warp) const { return scales(stages) + 16 * stages + warp * x_bytes; }
  DEVICE float4* partial() const { return reinterpret_cast<float4*>(next_x(warps)); }
};

struct RingPosition {
  u32 stage = 0;
  u32 lap = 0;  // its parity

  DEVICE void advance(const Ring& ring) {
    if (++stage == ring.stages) stage = 0, lap ^= 1;
  }
};
