// Kernel parameters. After a change, `make mirrors` writes Python's side of them.
#pragma once

#include "wrappers/types.cuh"

// A place on the two leading axes that every call is collapsed to.
struct BatchIndex {
  u32 outer, inner;

  DEVICE BatchIndex after(u32 places) const { return {outer, inner + places}; }
};

// Strides are in bytes, and zero along an axis that is broadcast.
struct Strided {
  u8* data;  // null for an operand that was not given
  i64 outer, inner, step;

  DEVICE u8* at(BatchIndex batch, u32 index = 0) const {
    return data + batch.outer * outer + batch.inner * inner + index * step;
  }
};

// Codes and scales; each `step` goes from a row to the next.
struct Matrix {
  Strided codes, scales;
  i64 tile_step;  // blocked scales: from one band of 128 rows to the next. Zero for row-major scales.

  DEVICE bool blocked() const { return tile_step != 0; }

  DEVICE i64 scale_row(u32 row) const {
    return blocked() ? (row >> 7) * tile_step + (row & 31) * 16 + (row >> 5 & 3) * 4 : row * scales.step;
  }
  DEVICE i64 scale_column(u32 block) const { return blocked() ? u64{block >> 2} * 512 + (block & 3) : block; }
};

// One number for every row, or an array with one for each.
struct GlobalScale {
  Strided rows;
  float number;

  DEVICE float at(BatchIndex batch, u32 row) const { return rows.data ? load<float>(rows.at(batch, row)) : number; }
};

// Fields are in the order that they are needed, to touch few lines of the constant cache at a time.
struct Gemv {
  int rows, columns;
  int cta_rows;             // rows for each thread block
  int gated;                // whether w[0] and w[1] are gate and up; otherwise w[1] is not used
  BatchIndex origin;        // of this launch: a grid's y and z sides are limited
  int expert_count;         // zero without ids
  int has_epilogue_arrays;  // a bias, or global scales that are not numbers

  int wide_codes;  // whether the kernel's widest loads suit the weights

  // Only for direct.
  int group_rows, group_rows_log2;  // for each threadIdx.y. If there are several of those, it is a power of two
  int wide_x;                       // whether a dense x is contiguous and aligned to 16 bytes
  int prefetch;                     // whether the second step's codes are asked into L2 at the start

  // Only for the ring, whose files explain them.
  int bands, teams, x_warps, stages, in_flight, x_lead, splits, written_at_once;
  int split_tiles, longer_splits;  // along K in each thread block of a cluster, and how many have one more
  int vectors;                     // the most that share a pass over the weights
  BatchIndex sizes;
  int window;                     // with ids: how many of them are grouped at a time
  int tables_offset;              // in shared memory
  int wide_scales, wide_results;  // whether 16 bytes, or four results, can be moved at a time

  // Only for persistent, which also has bands, teams, stages, in_flight and sizes.
  int team_warps, row_stages, parts;

  Matrix w[2];
  Matrix x;          // a dense x is in `codes`, whose `step` then goes from a column to the next
  BatchIndex x_row;  // blocked scales of x: how far each axis moves along their rows

  Type out_type, bias_type, experts_type, expert_weights_type, residual_type;
  Strided out, residual;
  GlobalScale w_scale[2], x_scale;
  Strided bias, experts, expert_weights;

  DEVICE const u8* x_scales(BatchIndex batch) const {
    return x.scales.at(batch) + x.scale_row(batch.outer * x_row.outer + batch.inner * x_row.inner);
  }
};

// quantize and dequantize
struct Convert {
  int rows, blocks;
  BatchIndex batches;
  Type dense_type;
  i64 dense_column_step;
  Strided dense;
  Matrix packed;
  GlobalScale scale;
  const float4* moments;  // [block][16][16], for a search by them
};

constexpr int COPY_AXES = 8;

struct Copy {
  u8* target;
  const u8* source;
  i64 count;  // of pieces
  int piece_bytes, axes;
  i64 shape[COPY_AXES], target_strides[COPY_AXES], source_strides[COPY_AXES];  // innermost first
};
