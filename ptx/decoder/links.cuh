// How a step gets values from the step before, and gives them to the next. Code that both the separate launches and the
// resident kernel run takes one of these.
//
//   link.receive([&] { word = link.read(address); ... });   by a whole warp. It may run the reads several times
//   link.send(address, word);
#pragma once

#include "wrappers/memory.cuh"

// Between launches.
struct Launches {
  template <class Reads>
  DEVICE void receive(Reads reads) const {
    griddepcontrol_wait();
    reads();
  }
  DEVICE u32 read(const u32* address, bool is_wanted = true) const { return is_wanted ? __ldcg(address) : 0; }
  DEVICE void send(u32* address, u32 word) const { *address = word; }
};

// Within a thread block, after a barrier.
struct SharedMemory {
  template <class Reads>
  DEVICE void receive(Reads reads) const {
    reads();
  }
  DEVICE u32 read(const u32* address, bool is_wanted = true) const { return is_wanted ? *address : 0; }
};

// Between the thread blocks of a cooperative launch.
//
// Each word is MISSING when the launch starts, and is sent at most once. Both sides use relaxed accesses of 32 bits at
// the GPU's scope, so a word that is not MISSING is the one that was sent. Nothing else is concluded from its arrival,
// so no fence is needed.
struct Handoff {
  static constexpr u32 MISSING = 0xFFFFFFFF;

  u32* failure;                // in the host's memory
  const u32& patience;         // the most rounds of reads in one wait. Unlike a time, it ignores other processes
  volatile u32& has_given_up;  // in shared memory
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

  // The word below MISSING is NaN too, as a float32 and as two bfloat16.
  DEVICE void send(u32* address, u32 word) const { st_relaxed_gpu(address, min(word, MISSING - 1)); }
};
