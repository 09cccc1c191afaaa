// PTX wrappers for what four neighbouring warps issue together, above all Hopper's tensor-core instructions.
#pragma once

#include <type_traits>

#include "wrappers/types.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WARPGROUP_MMA = true;
#else
constexpr bool HAS_WARPGROUP_MMA = false;
#endif

// Returns the descriptor of a matrix in shared memory that is made of blocks of 8 rows by 16 bytes, each of them 128
// adjacent bytes. The steps are the strides between blocks. Adding 1 to a descriptor advances it by 16 bytes.
DEVICE u64 matrix_descriptor(u32 address, u32 column_step, u32 row_step) {
  return (address & 0x3FFFF) / 16 | column_step / 16 << 16 | u64{row_step / 16} << 32;
}

// This must come between the writing of `a` and the wgmma that reads it.
template <class Pair, int COUNT>
DEVICE void wgmma_fence(Pair (&a)[COUNT][4]) {
#pragma unroll
  for (int i = 0; i < 4 * COUNT; i++) asm volatile("" : "+r"(reinterpret_cast<u32&>(a[i / 4][i % 4])));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Until this returns, `sums` may not be read, and neither operand may be changed.
template <int GROUPS>
DEVICE void wgmma_commit_and_wait(float (&sums)[GROUPS][4]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4 * GROUPS; i++) asm volatile("" : "+f"(sums[i / 4][i % 4]));
}

// sums[64, 8 * GROUPS] = a[64, 16] * b, added to `sums` if `accumulate`. Each warp has 16 rows, and its lanes hold `a`
// and each group of `sums` as for mma_m16n8k16. `b` describes a matrix with a row for each column of `sums`.
#define WGMMA_OF(Pair, type, groups, width, sum_list, input_list, flag, ...)                                        \
  DEVICE void wgmma(float (&sums)[groups][4], const Pair(&a)[4], u64 b, bool accumulate) {                          \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag                                                             \
                 ", 0;"                                                                                             \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" sum_list "}, " input_list \
                 ", p, 1, 1, 0; }"                                                                                  \
                 : __VA_ARGS__                                                                                      \
                 : "r"(bit_cast<u32>(a[0])), "r"(bit_cast<u32>(a[1])), "r"(bit_cast<u32>(a[2])),                    \
                   "r"(bit_cast<u32>(a[3])), "l"(b), "r"(int(accumulate)));                                         \
  }
#define WGMMA(...) WGMMA_OF(half2, "f16", __VA_ARGS__) WGMMA_OF(nv_bfloat162, "bf16", __VA_ARGS__)
#define GROUP(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"

WGMMA(1, 8, "%0, %1, %2, %3", "{%4, %5, %6, %7}, %8", "%9", GROUP(0))
WGMMA(2, 16, SUMS_16, "{%8, %9, %10, %11}, %12", "%13", GROUP(0), GROUP(1))
WGMMA(4, 32, SUMS_32, "{%16, %17, %18, %19}, %20", "%21", GROUP(0), GROUP(1), GROUP(2), GROUP(3))
WGMMA(6, 48, SUMS_48, "{%24, %25, %26, %27}, %28", "%29", GROUP(0), GROUP(1), GROUP(2), GROUP(3), GROUP(4), GROUP(5))
WGMMA(8, 64, SUMS_64, "{%32, %33, %34, %35}, %36", "%37", GROUP(0), GROUP(1), GROUP(2), GROUP(3), GROUP(4), GROUP(5),
      GROUP(6), GROUP(7))

#if __CUDA_ARCH__ >= 900
// With setmaxnreg_dec a warpgroup gives back its registers above COUNT for each thread. With setmaxnreg_inc it waits
// until it can have COUNT.
template <int COUNT>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
#endif
