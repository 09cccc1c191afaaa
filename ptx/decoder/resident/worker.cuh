// What each of the resident kernel's computing threads keeps from phase to phase.
//
// It must be little, to leave registers for attention. So phases take their thread's index from fresh_thread_x, or the
// compiler would work out all that follows from it once, and keep that too.
#pragma once

#include "decoder/links.cuh"
#include "decoder/resident/stream.cuh"

struct Worker {
  const ResidentParams& p;
  Handoff handoff;
  Cursor cursor;

  DEVICE u8* scratch() const { return dynamic_memory + GROUPS * p.slots * SLOT_BYTES; }

  DEVICE void mark(int phase, int moment) const {
    if (!p.clocks || fresh_thread_x()) return;
    volatile u32* time = p.clocks + (phase * gridDim.x + blockIdx.x) * 4 + moment;
    *time = 0;  // the clock could be read before a barrier has opened, but not this written
    *time = global_nanoseconds();
  }
};
