// PTX wrappers for copies into shared memory, and the barriers that count them.
// Shared memory is named by its 32-bit address.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "wrappers/memory.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// This must come before a barrier is initialized again.
DEVICE void mbarrier_inval(u32 barrier) { asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(barrier) : "memory"); }

DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

// Returns whether the barrier's phase with this parity has completed. On a new barrier, parity 1 counts as completed.
DEVICE u32 mbarrier_test_wait(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done;
}

// Returns the same as mbarrier_test_wait, but may first suspend the thread for a while, until the phase completes.
DEVICE u32 mbarrier_try_wait(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  u32 done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done;
#else
  return mbarrier_test_wait(barrier, parity);
#endif
}

DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  u32 done;
  do {
    done = mbarrier_try_wait(barrier, parity);
  } while (!done);
}

// Synchronizes some of a thread block's warps, which need not be at the same instruction. __syncthreads uses barrier 0.
DEVICE void bar_sync(u32 barrier, u32 threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Copies `bytes`, and fills up to WIDTH with zeros. Both addresses are aligned to WIDTH.
template <int WIDTH>
DEVICE void cp_async(u32 target, const u8* source, u32 bytes = WIDTH) {
  static_assert(WIDTH == 4 || WIDTH == 16);
  if constexpr (WIDTH == 16) {  // Only this width can bypass L1.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
  }
}

// Copies weights, and marks them to be evicted from L2 first. Narrow copies get no such hint, since ptxas 13.0 can turn
// one into an illegal instruction.
template <int WIDTH>
DEVICE void cp_async_streaming(u32 target, const u8* source) {
  if constexpr (WIDTH == 16) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "l"(createpolicy_evict_first())
                 : "memory");
  } else {
    cp_async<WIDTH>(target, source);
  }
}

// Copies 16 bytes, and asks L2 to fetch the rest of their 256, which later copies will want.
DEVICE void cp_async_prefetching(u32 target, const u8* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Copies like cp_async<4>, but is safe where a buffer ends inside the word. cp_async<4> reads the whole word if it
// reads any of it.
DEVICE void copy_partial_word(u32 target, const u8* source, int bytes) {
  if (bytes % 4 == 0) return cp_async<4>(target, source, bytes);
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 3; i++) word |= i < bytes ? source[i] << 8 * i : 0;
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(target), "r"(word) : "memory");
}

// Arrives once this thread's earlier cp_async copies have landed.
DEVICE void cp_async_mbarrier_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of copies. cp_async_wait_group returns once no more than the latest PENDING groups are in flight.
DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads from a 32-bit shared address rather than a pointer, so that constant offsets become part of the instruction.
template <class T>
DEVICE T ld_shared(u32 address) {
  T value;
  if constexpr (std::is_same_v<T, u16>) {
    asm volatile("ld.shared.b16 %0, [%1];" : "=h"(value) : "r"(address) : "memory");
  } else if constexpr (std::is_same_v<T, u32>) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  } else if constexpr (std::is_same_v<T, uint2>) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "r"(address) : "memory");
  } else if constexpr (std::is_same_v<T, float2>) {
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(value.x), "=f"(value.y) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address)
                 : "memory");
  }
  return value;
}

DEVICE void st_shared(u32 address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

DEVICE void st_shared(u32 address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w)
               : "memory");
}

// Lanes 8i to 8i+7 each name a 16-byte row of matrix i. Lane 4r+t gets bytes 4t to 4t+3 of each row r.
DEVICE uint4 ldmatrix_x4(u32 row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}

// Loads like ldmatrix_x4, but transposed: lane 4r+t gets element r of rows 2t and 2t+1.
DEVICE uint4 ldmatrix_x4_trans(u32 row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}

// Makes new barriers visible to TMA.
DEVICE void fence_mbarrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// Orders earlier ordinary accesses to shared memory before the later ones of TMA and of wgmma. A barrier alone does not
// order the two.
DEVICE void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A kernel that uses TMA takes its tensor maps as its last parameter.
template <int COUNT>
struct TensorMaps {
  CUtensorMap of[COUNT];
};

#if __CUDA_ARCH__ >= 900
DEVICE void prefetch_tensormap(const CUtensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Returns true in one lane of the warp, in a way that lets the compiler keep a copy's operands in uniform registers.
DEVICE bool elect_one() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

DEVICE void mbarrier_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// With a .shared::cluster target in any of these copies, sm_120 would call into the driver.
DEVICE void cp_async_bulk(u32 target, const u8* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

DEVICE void cp_async_bulk_tensor_4d(u32 target, const CUtensorMap* map, int4 corner, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier), "l"(policy)
      : "memory");
}

DEVICE void cp_async_bulk_tensor_5d(u32 target, const CUtensorMap* map, int4 corner, int last, u32 barrier,
                                    u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(target),
      "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(last), "r"(barrier), "l"(policy)
      : "memory");
}
#endif
