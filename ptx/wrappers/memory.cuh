// PTX wrappers for global memory and for overlapping one launch with the next.
#pragma once

#include "wrappers/types.cuh"

// Lets the next kernel start early. It still waits for all of our writes in griddepcontrol_wait.
DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns the previous kernel may still run, so only weights may be touched.
// Returns at once in a launch that did not ask to overlap.
DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Weights are read once. Marking them to be evicted first keeps the rest of L2's contents, and saves writing those
// back.
DEVICE u64 createpolicy_evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE u64 createpolicy_evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// L1 does not merge prefetches, so thousands of them for one line queue up for microseconds.
DEVICE void prefetch_l2(const u8* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The streaming loads below keep weights out of L1, and leave that space to x.
// They are not .nc, because ptxas would move such loads below griddepcontrol_wait.
// `address` is aligned to the size of `words`.
DEVICE void ld_global_streaming(u32 (&words)[4], const u8* address) {
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address), "l"(createpolicy_evict_first()));
}

#if __CUDA_ARCH__ >= 1000
// This width takes the eviction priority as a qualifier, so it needs no policy.
DEVICE void ld_global_streaming(u32 (&words)[8], const u8* address) {
  asm volatile("ld.global.L1::no_allocate.L2::evict_first.v8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]), "=r"(words[4]), "=r"(words[5]),
                 "=r"(words[6]), "=r"(words[7])
               : "l"(address));
}
#else
// `address` need be aligned to only 16 bytes. Both loads touch every sector, which L1 keeps from one to the other.
DEVICE void ld_global_streaming(u32 (&words)[8], const u8* address) {
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    asm volatile("ld.global.L1::evict_first.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                 : "l"(address + 4 * i), "l"(createpolicy_evict_first()));
  }
}
#endif

// The benchmark's plain read uses this. Like an ordinary kernel, it gives L2 no hint.
DEVICE uint4 ld_global_no_allocate(const uint4* address) {
  uint4 words;
  asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address));
  return words;
}

// Scales do go through L1, since neighbouring warps share their sectors. A warp wants few of them, which DRAM serves
// poorly, so L2 is asked to bring their neighbours too.
DEVICE u32 ld_global_two_scales(const u8* address) {
  u32 value;
  asm volatile("ld.global.L2::cache_hint.L2::128B.u16 %0, [%1], %2;"
               : "=r"(value)
               : "l"(address), "l"(createpolicy_evict_first()));
  return value;
}

// A tile takes so few of a row's scales that their line must stay in L2 for later steps. So these are not marked for
// eviction.
DEVICE u32 ld_global_four_scales(const u8* address) {
  u32 value;
  asm volatile("ld.global.L2::128B.b32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

// This is for keys and values, which would otherwise push the activations out of L2.
DEVICE uint4 ld_global_evict_first(const uint4* address) { return __ldcs(address); }

// These two tell the compiler that an address is in global memory. It cannot tell for a pointer that was itself loaded,
// and would then keep the access in order with every access to shared memory.
template <class T>
DEVICE T load_global(const u8* address) {
  return __ldcg(reinterpret_cast<const T*>(address));
}

template <class T>
DEVICE void store_global(u8* address, T value) {
  __builtin_assume(__isGlobal(address));
  store(address, value);
}

DEVICE u32 ld_relaxed_gpu(const u32* address) {
  u32 word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

// The memory model treats these vector loads as a separate load of each word.
DEVICE uint2 ld_relaxed_gpu(const uint2* address) {
  uint2 words;
  asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "l"(address) : "memory");
  return words;
}

DEVICE uint4 ld_relaxed_gpu(const uint4* address) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address)
               : "memory");
  return words;
}

DEVICE void st_relaxed_gpu(u32* address, u32 word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

DEVICE void st_relaxed_sys(u32* address, u32 word) {
  asm volatile("st.relaxed.sys.global.b32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

// Fills `target`, whose size is a multiple of 16 bytes, from an address that is aligned to 16.
template <class T>
DEVICE void load_aligned(T& target, const u8* address) {
  uint4 pieces[sizeof(T) / 16];
#pragma unroll
  for (int i = 0; i < sizeof(T) / 16; i++) pieces[i] = load<uint4>(address + 16 * i);
  memcpy(&target, pieces, sizeof(T));
}

// Loads four or eight bytes from an address with any alignment.
template <class T>
DEVICE T load_unaligned(const u8* address) {
  if (reinterpret_cast<u64>(address) % sizeof(T) == 0) return load<T>(address);
  u64 bits = 0;
#pragma unroll 1
  for (int i = sizeof(T) - 1; i >= 0; i--) bits = bits << 8 | address[i];
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
