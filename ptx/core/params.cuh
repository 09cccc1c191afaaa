// Kernel parameters. After a change, `make mirrors` writes Python's side of them.
#pragma once

#include "wrappers/types.cuh"

// An index on the two leading axes that every call is collapsed to. Like dim3, it also serves for sizes.
struct BatchIndex {
  u32 outer, inner;

  DEVICE BatchIndex after(u32 places) const { return {outer, inner + places}; }
};

// Strides are in bytes, and zero along an axis that is broadcast.
struct Strided {
  u8* data;  // This is null for an operand that was not given.
  i64 outer, inner, step;

  DEVICE u8* at(BatchIndex batch, u32 index = 0) const {
    return data + batch.outer * outer + batch.inner * inner + index * step;
  }
};

// A packed matrix. In its codes and in its scales, `step` goes from one row to the next.
struct Matrix {
  Strided codes, scales;
  // With blocked scales this is the stride from one band of 128 rows to the next. It is zero for row-major scales.
  i64 tile_step;

  DEVICE bool blocked() const { return tile_step != 0; }

  DEVICE i64 scale_row(u32 row) const {
    return blocked() ? (row >> 7) * tile_step + (row & 31) * 16 + (row >> 5 & 3) * 4 : row * scales.step;
  }
  DEVICE i64 scale_column(u32 block) const { return blocked() ? u64{block >> 2} * 512 + (block & 3) : block; }
};

// A global scale is either one number for all rows, or an array with a number for each row.
struct GlobalScale {
  Strided rows;
  float number;

  DEVICE float at(BatchIndex batch, u32 row) const { return rows.data ? load<float>(rows.at(batch, row)) : number; }
};

// A gated product applies silu or gelu_tanh to its gate. Any other applies none or relu2 to its result.
enum class Activation : int { none, silu, gelu_tanh, relu2 };

// Fields are in the order that they are needed, to touch few lines of the constant cache at a time.
struct Gemv {
  int rows, columns;
  int cta_rows;  // Each thread block has this many rows.
  int gated;     // If this is set, w[0] and w[1] are gate and up. Otherwise w[1] is not used.
  // This launch starts here. A grid's y and z sizes are limited, so a call may need several launches.
  BatchIndex origin;
  int expert_count;         // This is zero if there are no expert ids.
  int has_epilogue_arrays;  // This is set if there is a bias, or if any global scale is an array.

  int wide_codes;  // This is set if the weights are aligned for the kernel's widest loads.

  // Only the direct kernel and its grouped design use these.
  // Each threadIdx.y has this many rows. It is a power of two if blockDim.y is more than 1.
  int group_rows, group_rows_log2;
  int wide_x;  // This is set if a dense x is contiguous and aligned to 16 bytes.
  // In direct.cu this is set to prefetch the second step's codes into L2 at the start. In grouped.cu it is set if the
  // ids were probably written long ago, so that weights may be loaded by them before the wait.
  int prefetch;

  // These are for the ring, whose files explain them.
  int bands, teams, x_warps, stages, in_flight, x_lead, splits, written_at_once;
  // Each thread block of a cluster has `split_tiles` tiles along K, and the first `longer_splits` have one more.
  int split_tiles, longer_splits;
  int vectors;  // At most this many vectors share a pass over the weights.
  BatchIndex sizes;
  int window;                     // With expert ids, this many of them are grouped at a time.
  int tables_offset;              // The Tables start at this offset in shared memory.
  int wide_scales, wide_results;  // These are set if 16 bytes, or four results, can be moved at a time.

  // These are for the persistent kernel, which also uses bands, teams, stages, in_flight and sizes.
  int team_warps, row_stages, parts;
  // grouped.cu uses teams, team_warps, sizes and prefetch.

  Matrix w[2];
  Matrix x;          // A dense x is in `codes`, whose `step` then goes from one column to the next.
  BatchIndex x_row;  // If x has blocked scales, a step along each axis moves this many of their rows.

  Activation activation;
  Type out_type, bias_type, experts_type, expert_weights_type, residual_type;
  Strided out, residual;
  GlobalScale w_scale[2], x_scale;
  Strided bias, experts, expert_weights;

  DEVICE const u8* x_scales(BatchIndex batch) const {
    return x.scales.at(batch) + x.scale_row(batch.outer * x_row.outer + batch.inner * x_row.inner);
  }
};

// A tile of the GEMM has this many rows of weights, and each of its stages has this many columns.
constexpr int GEMM_ROWS = 128, GEMM_COLUMNS = 128, GEMM_MOST_VECTORS = 160;
constexpr int GEMM_WARPS = 12, GEMM_MOST_STAGES = 8, GEMM_SORT_WARPS = 32;
// The GEMM's barriers and tables take this much shared memory, after its stages.
constexpr int GEMM_TABLES_BYTES = 16 * GEMM_MOST_STAGES + 32 + 2 * (16 + 8 * GEMM_ROWS + 20 * GEMM_MOST_VECTORS);

// The GEMM takes vectors from scratch memory, where those that share their weights lie in consecutive seats.
struct Seat {
  BatchIndex place;  // This is the vector's index in the call.
  float unit;        // A sum of its products with decoded weights, times this, is the true sum.
};

// Consecutive seats that share one pass over some weights. The first is a multiple of 8.
struct GemmPass {
  int matrix;  // This indexes the weights' outer axis. It is negative for an expert id that selects no weights.
  u32 first_seat, vectors;
};

// The second parameter of the GEMM, and of the kernels that prepare its inputs. All of the pointers are to scratch.
struct Gemm {
  u8* x;
  Seat* seats;
  // Sorting the expert ids writes these three. Without ids, each outer index has `outer_seats` seats, in order.
  u32* seat_of;
  GemmPass* passes;
  u32* pass_count;
  int outer_seats;
  int groups;     // There are this many groups of 8 seats.
  int k_stages;   // A tile has this many stages, with padding past K.
  int terms;      // Each 128 columns take this many of those, one for each 16-bit term of x.
  int has_maps;   // This is set if the weights come by TMA.
  int row_tiles;  // Each pass has this many tiles.
};

// The parameters of the kernels that quantize and dequantize.
struct Convert {
  int rows, blocks;
  BatchIndex batches;
  Type dense_type;
  i64 dense_column_step;
  Strided dense;
  Matrix packed;
  GlobalScale scale;
  const float4* moments;  // This is [block][16][16], for a search of scales that weights errors by x's moments.
};

constexpr int COPY_AXES = 8;

struct Copy {
  u8* target;
  const u8* source;
  i64 count;  // This counts pieces of `piece_bytes`.
  int piece_bytes, axes;
  i64 shape[COPY_AXES], target_strides[COPY_AXES], source_strides[COPY_AXES];  // The innermost axis is first.
};
