// Kernel parameters. nvfp4/_gpu/params.py mirrors these structs, field for field.
#pragma once

#include "types.cuh"

// A place on the two leading axes that every call is collapsed to.
struct Batch {
  u32 outer, inner;
};

// Strides are in bytes, and zero along an axis that is broadcast.
struct Strided {
  u8* data;  // null for an operand that was not given
  i64 outer, inner, step;

  DEVICE u8* at(Batch batch, u32 index = 0) const {
    return data + batch.outer * outer + batch.inner * inner + index * step;
  }
};

// Codes and scales; each `step` goes from a row to the next.
struct Matrix {
  Strided codes, scales;
  i64 tile_step;  // blocked scales: from one band of 128 rows to the next. Zero for row-major scales.

  DEVICE bool blocked() const { return tile_step != 0; }

  // In either layout, `scales.step` holds within an aligned group of 32 rows.
  DEVICE i64 scale_row(u32 row) const {
    return blocked() ? (row >> 7) * tile_step + (row & 31) * 16 + (row >> 5 & 3) * 4 : row * scales.step;
  }
  DEVICE i64 scale_column(u32 block) const { return blocked() ? u64{block >> 2} * 512 + (block & 3) : block; }
};

// One number for every row, or an array with one for each.
struct GlobalScale {
  Strided rows;
  float number;

  DEVICE float at(Batch batch, u32 row) const { return rows.data ? load<float>(rows.at(batch, row)) : number; }
};

// What a thread needs for its first loads comes first, to touch few lines of the constant cache.
struct Gemv {
  int rows, columns;
  int cta_rows;       // rows for each thread block
  int gated;          // whether w[0] and w[1] are gate and up; otherwise they are the same
  Batch origin;       // of this launch: a grid's y and z sides are limited
  int prefetch_rows;  // direct: how many of a thread block's rows to ask L2 for at the start
  int k_warps_log2;   // ring: consumer warps side by side along K
  int m_warps;        // ring: consumer warps above each other
  int stages;         // ring
  int vectors;        // ring: places on the inner axis that share a pass over the weights
  int inner_size;
  int expert_count;
  int has_row_operands;  // a bias, or global scales in an array
  Type ids_type, x_type, bias_type, out_type;
  Strided ids;
  Matrix w[2];
  Matrix x;     // a dense x is in `codes`, whose `step` then goes from a column to the next
  Batch x_row;  // blocked scales of x: how far each axis moves along their rows
  Strided out, bias;
  GlobalScale w_scale[2], x_scale;
};

// quantize and dequantize
struct Convert {
  int rows, blocks;
  Batch batches;
  Type dense_type;
  i64 dense_column_step;
  Strided dense;
  Matrix packed;
  GlobalScale scale;
};

constexpr int COPY_AXES = 8;

struct Copy {
  u8* target;
  const u8* source;
  i64 count;  // of pieces
  int piece_bytes, axes;
  i64 shape[COPY_AXES], target_strides[COPY_AXES], source_strides[COPY_AXES];  // innermost first
};
