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

// Returns the descriptor of a matrix whose rows have 128 bytes, with each row's 16-byte pieces XORed with row % 8. Its
// blocks of 8 rows are aligned to 1,024 bytes and lie `row_step` apart. Only a transposed operand can be wider than 128
// bytes, and `column_step` then leads to the next 128.
DEVICE u64 swizzled_descriptor(u32 address, u32 row_step, u32 column_step = 16) {
  return matrix_descriptor(address, column_step, row_step) | u64{1} << 62;
}

// Keeps the compiler from moving any use of these registers across this point.
template <class T>
DEVICE void pin_registers(T& values) {
  if constexpr (std::is_array_v<T>) {
#pragma unroll
    for (auto& each : values) pin_registers(each);
  } else if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(values));
  } else {
    asm volatile("" : "+r"(reinterpret_cast<u32&>(values)));
  }
}

// This must come between the writing of these registers and the wgmma that reads them.
template <class... Registers>
DEVICE void wgmma_fence(Registers&... registers) {
  (pin_registers(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Closes a group of wgmmas. Until it has been waited for, its sums may not be read, and no operand may be changed.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the latest PENDING groups, which then no longer use these registers.
template <int PENDING = 0, class... Registers>
DEVICE void wgmma_wait(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin_registers(registers), ...);
}

#define GROUP(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define GROUPS_1 GROUP(0)
#define GROUPS_2 GROUPS_1, GROUP(1)
#define GROUPS_4 GROUPS_2, GROUP(2), GROUP(3)
#define GROUPS_6 GROUPS_4, GROUP(4), GROUP(5)
#define GROUPS_8 GROUPS_6, GROUP(6), GROUP(7)
#define GROUPS_10 GROUPS_8, GROUP(8), GROUP(9)
#define GROUPS_12 GROUPS_10, GROUP(10), GROUP(11)
#define GROUPS_14 GROUPS_12, GROUP(12), GROUP(13)
#define GROUPS_16 GROUPS_14, GROUP(14), GROUP(15)
#define GROUPS_18 GROUPS_16, GROUP(16), GROUP(17)
#define GROUPS_20 GROUPS_18, GROUP(18), GROUP(19)
#define SUMS_1 "%0, %1, %2, %3"
#define SUMS_2 SUMS_1 ", %4, %5, %6, %7"
#define SUMS_4 SUMS_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_6 SUMS_4 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_8 SUMS_6 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_10 SUMS_8 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_12 SUMS_10 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_14 SUMS_12 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_16 SUMS_14 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_18 SUMS_16 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_20 SUMS_18 ", %72, %73, %74, %75, %76, %77, %78, %79"

// sums[64, 8 * GROUPS] = a[64, 16] * b, added to `sums` if `accumulate`. Each warp has 16 rows, and its lanes hold `a`
// and each group of `sums` as for mma_m16n8k16. `b` describes a matrix with a row for each column of `sums`, or with
// IS_TRANSPOSED, a row for each column of `a`. The macro's last arguments are the numbers of the asm's inputs.
#define WGMMA_OF(Pair, type, groups, width, a0, a1, a2, a3, descriptor, flag, transposed)                        \
  template <bool IS_TRANSPOSED = false>                                                                          \
  DEVICE void wgmma(float (&sums)[groups][4], const Pair(&a)[4], u64 b, bool accumulate) {                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #width        \
                 "k16.f32." type "." type " {" SUMS_##groups "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3           \
                                                             "}, %" #descriptor ", p, 1, 1, %" #transposed "; }" \
                 : GROUPS_##groups                                                                               \
                 : "r"(bit_cast<u32>(a[0])), "r"(bit_cast<u32>(a[1])), "r"(bit_cast<u32>(a[2])),                 \
                   "r"(bit_cast<u32>(a[3])), "l"(b), "r"(int(accumulate)), "n"(int(IS_TRANSPOSED)));             \
  }
#define WGMMA(...) WGMMA_OF(half2, "f16", __VA_ARGS__) WGMMA_OF(nv_bfloat162, "bf16", __VA_ARGS__)

WGMMA(1, 8, 4, 5, 6, 7, 8, 9, 10)
WGMMA(2, 16, 8, 9, 10, 11, 12, 13, 14)
WGMMA(4, 32, 16, 17, 18, 19, 20, 21, 22)
WGMMA(6, 48, 24, 25, 26, 27, 28, 29, 30)
WGMMA(8, 64, 32, 33, 34, 35, 36, 37, 38)
WGMMA(10, 80, 40, 41, 42, 43, 44, 45, 46)
WGMMA(12, 96, 48, 49, 50, 51, 52, 53, 54)
WGMMA(14, 112, 56, 57, 58, 59, 60, 61, 62)
WGMMA(16, 128, 64, 65, 66, 67, 68, 69, 70)
WGMMA(18, 144, 72, 73, 74, 75, 76, 77, 78)
WGMMA(20, 160, 80, 81, 82, 83, 84, 85, 86)

// Multiplies as above, for 64 columns of sums, but with a float16 `a` that is in shared memory too.
DEVICE void wgmma(float (&sums)[8][4], u64 a, u64 b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %34, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" SUMS_8 "}, %32, %33, p, 1, 1, 0, 0; }"
      : GROUPS_8
      : "l"(a), "l"(b), "r"(int(accumulate)));
}

// With setmaxnreg_dec a warpgroup gives back its registers above COUNT for each thread. With setmaxnreg_inc it waits
// until it can have COUNT. Before Hopper, every warp keeps what it started with.
template <int COUNT>
DEVICE void setmaxnreg_dec() {
#if __CUDA_ARCH__ >= 900
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

template <int COUNT>
DEVICE void setmaxnreg_inc() {
#if __CUDA_ARCH__ >= 900
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}
