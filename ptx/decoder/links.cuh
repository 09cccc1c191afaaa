// A link is how an operation receives values from the operation before it, and sends values to the next. Code that runs
// both in separate launches and in the resident kernel takes the link as a parameter.
//
//   link.receive([&] { word = link.read(address); ... });   A whole warp calls this. The reads may be repeated.
//   link.send(address, word);
#pragma once

#include "wrappers/memory.cuh"

// Links separate launches, through ordinary global memory.
struct Launches {
  template <class Reads>
  DEVICE void receive(Reads reads) const {
    griddepcontrol_wait();
    reads();
  }
  DEVICE u32 read(const u32* address, bool is_wanted = true) const { return is_wanted ? __ldcg(address) : 0; }
  DEVICE void send(u32* address, u32 word) const { *address = word; }
};

// Links the warps of one thread block, which have already met at a barrier.
struct SharedMemory {
  template <class Reads>
  DEVICE void receive(Reads reads) const {
    reads();
  }
  DEVICE u32 read(const u32* address, bool is_wanted = true) const { return is_wanted ? *address : 0; }
};

// Links the thread blocks of a cooperative launch, by polling global memory.
//
// Each word is MISSING when the launch starts, and is sent at most once. Both sides use relaxed accesses of 32 bits at
// the GPU's scope, so a word that is not MISSING is the one that was sent. Nothing else is concluded from its arrival,
// so no fence is needed.
struct Handoff {
  static constexpr u32 MISSING = 0xFFFFFFFF;

  u32* failure;  // This flag is in the host's memory.
  // A wait gives up after this many rounds of reads. Unlike a timeout, other processes on the GPU cannot use that up.
  const u32& patience;
  volatile u32& has_given_up;  // This flag is in shared memory.
  bool is_missing = false;

  // A warp polls as one, so that no lane runs ahead to a barrier. If it gives up, its thread block carries on with NaN,
  // and waits no more.
  template <class Reads>
  DEVICE void receive(Reads reads) {
    u32 rounds = 0;
    do {
      is_missing = false;
      reads();
    } while (__any_sync(ALL_LANES, is_missing) && __all_sync(ALL_LANES, ++rounds < patience && !has_given_up));
    if (is_missing) has_given_up = true, st_relaxed_sys(failure, 1);
  }

  DEVICE u32 read(const u32* address, bool is_wanted = true) {
    const u32 word = is_wanted ? ld_relaxed_gpu(address) : 0;
    is_missing |= word == MISSING;
    return word;
  }

  DEVICE uint2 read(const uint2* address, bool is_wanted = true) {
    const uint2 words = is_wanted ? ld_relaxed_gpu(address) : uint2{};
    is_missing |= max(words.x, words.y) == MISSING;
    return words;
  }

  DEVICE uint4 read(const uint4* address, bool is_wanted = true) {
    const uint4 words = is_wanted ? ld_relaxed_gpu(address) : uint4{};
    is_missing |= max(max(words.x, words.y), max(words.z, words.w)) == MISSING;
    return words;
  }

  // A value with MISSING's bits is a NaN. It is sent as the word below, which is NaN too, both as a float32 and as two
  // bfloat16.
  DEVICE void send(u32* address, u32 word) const { st_relaxed_gpu(address, min(word, MISSING - 1)); }
};
