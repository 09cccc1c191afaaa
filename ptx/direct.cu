// One vector a pass, with weights loaded straight into registers.
//
// A thread keeps BLOCKS blocks of x in registers, and rows stream past it two at a time: rows 2i
// and 2i+1, or row i of gate and of up. With BLOCKS = 2:
//
//   threadIdx.x  |   0   |   1    |   2    |    3    |    4     | ...     a slab of K
//   columns      | 0..31 | 32..63 | 64..95 | 96..127 | 128..159 | ...
//                |<------------ quad 0 ------------->|<--- quad 1 ...
//   threadIdx.y takes every blockDim.y-th pair of rows
//
// A tensor core multiplies the weights of all eight quads in a warp by the x of all eight. Only
// the diagonal is wanted, where a quad meets its own x, and the lane that holds it adds it to a
// partial sum in shared memory. So the loop has no shuffles, and a quad may stand anywhere.
//
// BLOCKS = 1 takes any K and any alignment. Otherwise K is a multiple of 16 * BLOCKS, and rows are
// aligned to one thread's load, gate and up have the same row strides and layout, and a thread
// block's rows run forwards over less than 2^32 bytes. With blocked scales, a thread block stays
// within 32 aligned rows.

#include <type_traits>

#include "task.cuh"
#include "vector.cuh"

namespace {

#ifndef XDEPTH
#define XDEPTH 2
#endif
constexpr int PAIRS_IN_FLIGHT = XDEPTH;
constexpr int REDUCING_LANES = 8;

template <int BLOCKS>
struct RowPair {
  u32 codes[2][2 * BLOCKS];
  u32 scales[2];
};

DEVICE int rows_per_pair(const Gemv& p) { return p.gated ? 1 : 2; }

// Where a thread block's first pair of rows starts.
struct FirstRows {
  const u8 *codes[2], *scales[2];

  DEVICE FirstRows(const Gemv& p, const Task& task) {
    codes[0] = p.w[0].codes.at(task.weights, task.first_row);
    scales[0] = p.w[0].scales.at(task.weights) + p.w[0].scale_row(task.first_row);
    if (p.gated) {
      codes[1] = p.w[1].codes.at(task.weights, task.first_row);
      scales[1] = p.w[1].scales.at(task.weights) + p.w[1].scale_row(task.first_row);
    } else {
      codes[1] = codes[0] + p.w[0].codes.step;
      scales[1] = scales[0] + p.w[0].scales.step;
    }
  }

  // Registers hold only a few rows. L2 can take more, and is asked sooner. Rows must be adjacent.
  DEVICE void prefetch(const Gemv& p, const Task& task) const {
    const u32 blocks = min(p.prefetch_rows, task.rows) * (p.columns >> 4);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      if (side > p.gated) break;
      cp_async_bulk_prefetch_l2(codes[side], blocks * BLOCK_BYTES);
      const u32 unaligned = -reinterpret_cast<u64>(scales[side]) % 16;
      if (blocks >= 32) cp_async_bulk_prefetch_l2(scales[side] + unaligned, (blocks - unaligned) / 16 * 16);
    }
  }
};

// Walks down one thread's columns.
template <int BLOCKS>
struct RowCursor {
  // Registers are scarce, so the wide kernels make one pair of 32-bit offsets serve both rows.
  using Offset = std::conditional_t<BLOCKS == 1, i64, u32>;
  static constexpr int OFFSETS = BLOCKS == 1 ? 2 : 1;

  const Gemv& p;
  const FirstRows& first;
  Offset codes[OFFSETS], scales[OFFSETS];
  int rows_left;

  DEVICE RowCursor(const Gemv& p, const Task& task, const FirstRows& first, u32 block) : p(p), first(first) {
    const u32 row = threadIdx.y * rows_per_pair(p);
#pragma unroll
    for (int i = 0; i < OFFSETS; i++) {
      codes[i] = row * Offset(p.w[i].codes.step) + block * BLOCK_BYTES;
      scales[i] = row * Offset(p.w[i].scales.step) + Offset(p.w[i].scale_column(block));
    }
    rows_left = block * BLOCK_COLUMNS < p.columns ? task.rows - row : 0;
  }

  // Past the last row or column, `pair` keeps what it held.
  DEVICE void load_next(RowPair<BLOCKS>& pair) {
    const u64 policy = createpolicy_evict_first();
#pragma unroll
    for (int side = 0; side < 2; side++) {
      if (rows_left <= (p.gated ? 0 : side)) continue;
      const u8* source = first.codes[side] + codes[side % OFFSETS];
      if constexpr (BLOCKS == 1) {
        const uint2 block = load_unaligned_block(source);
        pair.codes[side][0] = block.x, pair.codes[side][1] = block.y;
      } else {
        ld_global_streaming(pair.codes[side], source, policy);
      }
      pair.scales[side] = ld_global<BLOCKS>(first.scales[side] + scales[side % OFFSETS], policy);
    }
    const u32 step = blockDim.y * rows_per_pair(p);
#pragma unroll
    for (int i = 0; i < OFFSETS; i++) {
      codes[i] += step * Offset(p.w[i].codes.step);
      scales[i] += step * Offset(p.w[i].scales.step);
    }
    rows_left -= step;
  }
};

// The two rows' sums over this quad's columns, in the lane that is on the diagonal.
template <int BLOCKS, int TERMS>
DEVICE float2 dot(const RowPair<BLOCKS>& pair, const VectorPiece<2 * BLOCKS, TERMS>& x, bool odd_quad) {
  float sums[TERMS][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * BLOCKS; i++) {
    const Octet upper = decode_nth(i, pair.codes[0][i], pair.scales[0]);
    const Octet lower = decode_nth(i, pair.codes[1][i], pair.scales[1]);
#pragma unroll
    for (int term = 0; term < TERMS; term++) multiply_add(sums[term], upper, lower, x.terms[term][i]);
  }
  if constexpr (TERMS == 2) {
#pragma unroll
    for (int i = 0; i < 4; i++) sums[0][i] += sums[1][i];
  }
  return odd_quad ? float2{sums[0][1], sums[0][3]} : float2{sums[0][0], sums[0][2]};
}

DEVICE void reduce_and_finish(const Gemv& p, const Task& task, const float2* partial, int pairs) {
  const int quads = blockDim.x / 4, lane = thread_index() % REDUCING_LANES;
  const Epilogue epilogue(p, task, 0);
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < pairs; first += thread_count() / REDUCING_LANES) {
    const int pair = first + thread_index() / REDUCING_LANES;
    float2 sum = {};
#pragma unroll 4
    for (int quad = pair < pairs ? lane : quads; quad < quads; quad += REDUCING_LANES) {
      const float2 part = partial[pair * quads + quad];
      sum.x += part.x, sum.y += part.y;
    }
#pragma unroll
    for (int distance = REDUCING_LANES / 2; distance; distance /= 2) {
      sum.x += __shfl_xor_sync(ALL_LANES, sum.x, distance);
      sum.y += __shfl_xor_sync(ALL_LANES, sum.y, distance);
    }
    const int row = pair * rows_per_pair(p) + lane;
    if (lane < rows_per_pair(p) && row < task.rows) epilogue.finish(task.first_row + row, lane ? sum.y : sum.x, sum.y);
  }
}

template <int BLOCKS, int TERMS>
DEVICE void direct(const Gemv& p) {
  extern __shared__ float2 partial[];  // [pair of rows][quad]
  griddepcontrol_launch_dependents();
  const Task task(p, 1);
  if (task.done) return;

  const FirstRows first(p, task);
  if (p.prefetch_rows && thread_index() == 0) first.prefetch(p, task);
  task.prefetch_epilogue(p);

  const int pairs = p.gated ? task.rows : (task.rows + 1) >> 1;
  const u32 lane = thread_index() % 32;
  const bool on_diagonal = lane % 4 == lane / 8, odd_quad = lane & 4;

  for (int slab = 0; slab * BLOCK_COLUMNS < p.columns; slab += blockDim.x * BLOCKS) {
    const int block = slab + threadIdx.x * BLOCKS;
    RowCursor<BLOCKS> cursor(p, task, first, block);
    RowPair<BLOCKS> in_flight[PAIRS_IN_FLIGHT] = {};  // zeros stay, past the end of K
#pragma unroll
    for (RowPair<BLOCKS>& pair : in_flight) cursor.load_next(pair);
    griddepcontrol_wait();

    VectorPiece<2 * BLOCKS, TERMS> x[1];
    const VectorReader<2 * BLOCKS, 8, (BLOCKS > 1)> reader[] = {{p, task.vector, block * BLOCK_COLUMNS, p.columns}};
    read_vectors(x, reader, p.x_type);

    float2* slot = partial + thread_index() / 4;
#pragma unroll 1
    for (int pairs_left = pairs; pairs_left > 0;) {
#pragma unroll
      for (RowPair<BLOCKS>& pair : in_flight) {
        if (pairs_left <= 0) break;
        const float2 sum = dot(pair, x[0], odd_quad);
        cursor.load_next(pair);
        if (on_diagonal) {
          const float2 before = slab ? *slot : float2{};
          *slot = {fmaf(sum.x, x[0].unit, before.x), fmaf(sum.y, x[0].unit, before.y)};
        }
        slot += thread_count() / 4;
        pairs_left -= blockDim.y;
      }
    }
  }
  reduce_and_finish(p, task, partial, pairs);
}

}  // namespace

// Named by the bits in one load of codes, then by whether x is float32.
#define DIRECT_KERNEL(name, blocks, terms, registers) \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p) { direct<blocks, terms>(p); }

#ifndef XREGS
#define XREGS 64
#endif
DIRECT_KERNEL(direct_64, 1, 1, 80)
DIRECT_KERNEL(direct_64_f32, 1, 2, 128)
DIRECT_KERNEL(direct_128, 2, 1, XREGS)
DIRECT_KERNEL(direct_128_f32, 2, 2, 128)
#if __CUDA_ARCH__ >= 1000
DIRECT_KERNEL(direct_256, 4, 1, 128)
#endif
