// PTX wrappers for conversions and tensor cores.
#pragma once

#include "wrappers/types.cuh"

DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// Returns (ones & mask) | (zeros & ~mask), which the compiler would otherwise spend two instructions on.
DEVICE u32 lop3_select(u32 mask, u32 ones, u32 zeros) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(ones), "r"(zeros), "r"(mask));
  return bits;
}

// Returns `value`, in a way that the compiler cannot see through: threadIdx.z is always zero. That keeps the value in a
// register. Otherwise ptxas would rebuild a constant for every use, or replace a multiply-add by it with an instruction
// of the busier logic unit.
DEVICE u32 opaque(u32 value) { return value + threadIdx.z; }

// fresh_thread_x and fresh_thread_y return threadIdx.x and threadIdx.y, but the compiler may not assume that two calls
// agree. So it cannot hoist what is computed from them, and keep that in registers.
DEVICE u32 fresh_thread_x() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Returns the warp's index through a shuffle, so that the compiler knows it to be the same in all lanes.
DEVICE u32 warp_number() { return __shfl_sync(ALL_LANES, fresh_thread_x() / 32, 0); }

DEVICE u32 fresh_thread_y() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.y;" : "=r"(index));
  return index;
}

// SM ids may have gaps, and a thread block may be moved to another SM.
DEVICE u32 sm_id() {
  u32 id;
  asm("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

// Returns an id that differs between launches that run at the same time.
DEVICE u32 grid_id() {
  u64 id;
  asm("mov.u64 %0, %%gridid;" : "=l"(id));
  return id;
}

DEVICE u32 global_nanoseconds() {
  u32 time;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(time));
  return time;
}

DEVICE u32 mad_lo(u32 a, u32 b, u32 c) {
  u32 result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Returns 2^x in one instruction, with zero for a result that would be subnormal.
DEVICE float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// sums[16, 8] += a[16, 16] * b[16, 8]. Lane 4g+t holds:
//   a0, a2: row g     b0, b1: column g     sums[0], sums[1]: row g,     columns 2t and 2t+1
//   a1, a3: row g+8                        sums[2], sums[3]: row g+8,   columns 2t and 2t+1
// and a0 and a1 meet b0, a2 and a3 meet b1, of the lanes with the same t.
#define MMA_M16N8K16(Pair, type)                                                                                  \
  DEVICE void mma_m16n8k16(float (&sums)[4], const Pair(&a)[4], const Pair(&b)[2]) {                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                                    \
        ".f32"                                                                                                    \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                        \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                              \
        : "r"(bit_cast<u32>(a[0])), "r"(bit_cast<u32>(a[1])), "r"(bit_cast<u32>(a[2])), "r"(bit_cast<u32>(a[3])), \
          "r"(bit_cast<u32>(b[0])), "r"(bit_cast<u32>(b[1])));                                                    \
  }
MMA_M16N8K16(half2, "f16")
MMA_M16N8K16(nv_bfloat162, "bf16")

// sums[16, 8] += a[16, 8] * b[8, 8], laid out in the same way, with one value in place of each pair. It reads only 11
// significant bits of each factor.
DEVICE void mma_m16n8k8_tf32(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(bit_cast<u32>(a[0])), "r"(bit_cast<u32>(a[1])), "r"(bit_cast<u32>(a[2])), "r"(bit_cast<u32>(a[3])),
        "r"(bit_cast<u32>(b[0])), "r"(bit_cast<u32>(b[1])));
}

// Rounds to those 11 bits, where the tensor core would truncate.
DEVICE float cvt_tf32(float value) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bit_cast<float>(bits);
}

// No instruction multiplies bfloat16 by float16, but tf32 holds both exactly.
DEVICE void mma_m16n8k16(float (&sums)[4], const nv_bfloat162 (&a)[4], const half2 (&b)[2]) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const float2 upper = __bfloat1622float2(a[2 * i]), lower = __bfloat1622float2(a[2 * i + 1]);
    mma_m16n8k8_tf32(sums, {upper.x, lower.x, upper.y, lower.y}, {__low2float(b[i]), __high2float(b[i])});
  }
}

#if __CUDA_ARCH__ >= 890
DEVICE half2 cvt_f16x2_e4m3x2(u16 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return bit_cast<half2>(pair);
}
#endif

// Returns, in each half, whichever bfloat16 has the larger magnitude, with any sign. A NaN is ignored.
DEVICE u32 max_abs_bf16x2(u32 a, u32 b) {
  u32 larger;
#if __CUDA_ARCH__ >= 860
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
#else
  asm("max.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a & 0x7FFF7FFF), "r"(b & 0x7FFF7FFF));
#endif
  return larger;
}

#if __CUDA_ARCH__ >= 1000
// Byte i of `codes` becomes pairs[i], with its low nibble in the low half.
DEVICE void cvt_f16x2_e2m1x2(half2 (&pairs)[4], u32 codes) {
  uint4 bits;
  asm("{ .reg .b8 byte0, byte1, byte2, byte3;\n"
      "mov.b32 {byte0, byte1, byte2, byte3}, %4;\n"
      "cvt.rn.f16x2.e2m1x2 %0, byte0;\n"
      "cvt.rn.f16x2.e2m1x2 %1, byte1;\n"
      "cvt.rn.f16x2.e2m1x2 %2, byte2;\n"
      "cvt.rn.f16x2.e2m1x2 %3, byte3; }"
      : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
      : "r"(codes));
  memcpy(pairs, &bits, sizeof bits);
}

// The instruction's first source goes to the high nibble.
DEVICE u32 cvt_e2m1x2_f32(float low, float high) {
  u32 codes;
  asm("{ .reg .b8 byte;\n"
      "cvt.rn.satfinite.e2m1x2.f32 byte, %2, %1;\n"
      "cvt.u32.u8 %0, byte; }"
      : "=r"(codes)
      : "f"(low), "f"(high));
  return codes;
}
#endif
