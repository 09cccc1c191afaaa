// One vector a pass, with weights loaded straight into registers, on a flat grid of small blocks.
//
// A thread loads BLOCKS blocks from each of ROWS rows, and the same columns of x. With BLOCKS = 2:
//
//   threadIdx.x  |   0   |   1    |   2    | ...    then all of them step along K
//   columns      | 0..31 | 32..63 | 64..95 | ...
//
// blockDim.x is 8, 16 or a whole number of warps. Each threadIdx.y has its own rows; in a gated
// call, half of them are gate's and half are up's. At the end, warps add their sums through shared memory.
//
// BLOCKS = 1 takes any K and any alignment. Otherwise K is a multiple of 16 * BLOCKS, x is
// contiguous, everything is aligned to one thread's load, and row strides are in [0, 2^28).

#include "products/direct/direct_loads.cuh"
#include "products/task.cuh"

namespace {

constexpr int MAX_ROW_GROUPS = 32;  // counting each warp along K apart

// Leaves the total for row r in the lanes with lane % ROWS = r. Each of the first exchanges halves
// the rows that a lane keeps.
template <int ROWS>
DEVICE float total_within_warp(float (&sums)[ROWS], u32 lane) {
#pragma unroll
  for (int bit = 1; bit < ROWS; bit *= 2) {
#pragma unroll
    for (int row = 0; row < ROWS; row += 2 * bit) {
      const float low = sums[row], high = sums[row + bit];
      sums[row] = (lane & bit ? high : low) + __shfl_xor_sync(ALL_LANES, lane & bit ? low : high, bit);
    }
  }
#pragma unroll
  for (int bit = ROWS; bit < 32; bit *= 2) {
    const float other = __shfl_xor_sync(ALL_LANES, sums[0], bit);
    if (bit < 8 || bit < blockDim.x) sums[0] += other;
  }
  return sums[0];
}

// A thread does so little that every instruction around its loop counts. So the commonest calls
// have PLAIN kernels: row-major scales, and enough rows to fill a thread block.
template <bool GATED, bool PLAIN>
DEVICE Gemv specialize(Gemv p) {
  p.gated = GATED;
  if (PLAIN) p.w[0].tile_step = p.w[1].tile_step = p.x.tile_step = 0, p.x_row = {};
  return p;
}

template <int BLOCKS, int ROWS, class Element, bool GATED, bool PLAIN>
DEVICE void direct(const Gemv& p) {
  constexpr int EACH = GATED ? ROWS / 2 : ROWS;  // rows of each matrix
  using Vector = VectorCursor<BLOCKS, Element>;
  __shared__ float totals[MAX_ROW_GROUPS * ROWS];  // [warp along K][threadIdx.y][row]

  const Task task(p, 1);
  if (task.done) return;

  // A plain call's last thread block moves up to be full. It skips the results that it repeats.
  const u32 first_row = PLAIN ? min(task.first_row, p.rows - p.cta_rows) : task.first_row;
  const u32 row = PLAIN ? first_row + threadIdx.y * EACH : min(first_row + threadIdx.y * EACH, p.rows - 1);
  const u32 last = PLAIN ? EACH - 1 : p.rows - 1 - row;
  const u32 block = threadIdx.x * BLOCKS;
  int columns_left = p.columns - block * BLOCK_COLUMNS;
  RowsCursor<BLOCKS, EACH> rows(p.w[0], task.weights, row, last, block),
      up_rows(p.w[1], task.weights, row, last, block);
  Vector vector(p, task.vector, columns_left > 0 ? block : 0);
  task.prefetch_epilogue(p, thread_index());

  const u32 lane = thread_index() % 32;
  float sums[ROWS] = {};
#pragma unroll 1
  do {
    // Past K the scales are zero, so any codes will do, and so will any other part of x.
    Blocks<BLOCKS> w[ROWS];
#pragma unroll
    for (Blocks<BLOCKS>& blocks : w) blocks.scales = 0;
    if (columns_left > 0) {
      rows.read(w);
      if (GATED) up_rows.read(w + ROWS - EACH);
    }
    griddepcontrol_wait();
    // Any sooner, and several small launches would queue up, spread unevenly over the SMs.
    griddepcontrol_launch_dependents();
    typename Vector::Raw raw;
    vector.read(raw);
    typename Vector::Dot(raw).add(sums, w, lane);

    columns_left -= blockDim.x * BLOCKS * BLOCK_COLUMNS;
    rows.advance(), up_rows.advance();
    if (columns_left > 0) vector.advance();
  } while (__any_sync(ALL_LANES, columns_left > 0));

#pragma unroll
  for (float& sum : sums) sum = Vector::Dot::holds_sums(lane) ? sum : 0;
  const float total = total_within_warp(sums, lane);
  if (threadIdx.x % 32 < ROWS) totals[(threadIdx.x / 32 * blockDim.y + threadIdx.y) * ROWS + threadIdx.x % 32] = total;
  __syncthreads();

  const u32 index = thread_index();
  Result result = {first_row + index, 0, 0, 0, true};
  if (result.row - task.first_row >= task.rows) return;
  const float* parts = totals + index / EACH * ROWS + index % EACH;
#pragma unroll 1
  for (u32 first = 0; first < blockDim.x; first += 32, parts += blockDim.y * ROWS) {
    result.sum += parts[0];
    if (GATED) result.up_sum += parts[EACH];
  }
  task.finish(p, {result});
}

}  // namespace

// Named by the bits in one load of codes and the type of x. nvfp4/_plan/kernels/direct.py has the same table.
#define KERNEL(name, bits, Element, rows, registers, gated, plain)                         \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p) { \
    direct<bits / 64, rows, Element, gated, plain>(specialize<gated, plain>(p));           \
  }
#define GENERAL_KERNELS(bits, type, Element, rows, registers, gated_registers) \
  KERNEL(direct_##bits##_##type, bits, Element, rows, registers, false, false) \
  KERNEL(direct_##bits##_##type##_gated, bits, Element, rows, gated_registers, true, false)
#define PLAIN_KERNELS(bits, type, Element, rows, registers, gated_registers)          \
  KERNEL(direct_##bits##_##type##_plain, bits, Element, rows, registers, false, true) \
  KERNEL(direct_##bits##_##type##_gated_plain, bits, Element, rows, gated_registers, true, true)

GENERAL_KERNELS(64, nvfp4, Nvfp4, 4, 128, 128)
GENERAL_KERNELS(64, float16, half, 4, 128, 128)
GENERAL_KERNELS(64, bfloat16, nv_bfloat16, 4, 128, 128)
GENERAL_KERNELS(64, float32, float, 4, 128, 128)

GENERAL_KERNELS(128, nvfp4, Nvfp4, 4, 80, 80)
GENERAL_KERNELS(128, float16, half, 4, 80, 96)
GENERAL_KERNELS(128, bfloat16, nv_bfloat16, 4, 80, 80)
GENERAL_KERNELS(128, float32, float, 4, 128, 128)

#if __CUDA_ARCH__ >= 1000
GENERAL_KERNELS(256, nvfp4, Nvfp4, 4, 128, 128)
GENERAL_KERNELS(256, float16, half, 4, 128, 128)
GENERAL_KERNELS(256, bfloat16, nv_bfloat16, 8, 168, 200)  // more rows, to share the conversion of x
PLAIN_KERNELS(256, nvfp4, Nvfp4, 4, 128, 128)
PLAIN_KERNELS(256, float16, half, 4, 128, 128)
PLAIN_KERNELS(256, bfloat16, nv_bfloat16, 8, 168, 168)
#else
PLAIN_KERNELS(128, nvfp4, Nvfp4, 4, 64, 64)
PLAIN_KERNELS(128, float16, half, 4, 72, 80)
PLAIN_KERNELS(128, bfloat16, nv_bfloat16, 4, 72, 72)
#endif

// Variants that fall into waves differently: lean ones have fewer registers, and tall ones more rows.
#if __CUDA_ARCH__ < 1000
KERNEL(direct_128_bfloat16_plain_lean, 128, nv_bfloat16, 4, 64, false, true)
KERNEL(direct_128_bfloat16_plain_tall, 128, nv_bfloat16, 8, 96, false, true)
#elif __CUDA_ARCH__ < 1200
KERNEL(direct_256_nvfp4_plain_lean, 256, Nvfp4, 4, 96, false, true)
#endif
