// What each of the resident kernel's computing threads keeps from phase to phase.
//
// It must be little, to leave registers for attention. So phases take their thread's index from fresh_thread_x, or the
// compiler would work out all that follows from it once, and keep that too.
#pragma once

#include "decoder/links.cuh"
#include "decoder/resident/stream.cuh"

__shared__ __align__(16) float squares_of_warps[FEW_TOKENS][WARPS];  // of a layer's x

DEVICE float squares_of(u32 token) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < WARPS; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(squares_of_warps[token] + i);
    squares += (four.x + four.y) + (four.z + four.w);
  }
  return squares;
}

__shared__ u32 places_of_warps[WARPS];  // in the ring, as Cursors' words

struct Worker {
  const ResidentParams& p;
  Handoff handoff;

  DEVICE u8* scratch() const { return dynamic_memory + p.slots * SLOT_BYTES; }

  DEVICE void start_multiplying(int phase) const {
    mark(phase, 1);
    if (fresh_thread_x() == 0) atomicExch(&multiplied_phase, phase);
  }

  // Neighbouring lanes' values in 16 bits, for a column of `out`.
  template <Type TYPE = Type::bfloat16>
  DEVICE void send_pair(u32* out, u32 column, float value, bool is_wanted) const {
    const float next = __shfl_xor_sync(ALL_LANES, value, 1);
    const u32 word = TYPE == Type::float16 ? bit_cast<u32>(__floats2half2_rn(value, next))
                                           : bit_cast<u32>(__floats2bfloat162_rn(value, next));
    if (is_wanted && column % 2 == 0) handoff.send(out + column / 2, word);
  }

  DEVICE float receive(const u32* address, bool is_wanted) {
    u32 word;
    handoff.receive([&] { word = handoff.read(address, is_wanted); });
    return bit_cast<float>(word);
  }

  DEVICE void mark(int phase, int moment) const {
    if (!p.clocks || fresh_thread_x()) return;
    volatile u32* time = p.clocks + (phase * gridDim.x + blockIdx.x) * 4 + moment;
    *time = 0;  // the clock could be read before a barrier has opened, but not this written
    *time = global_nanoseconds();
  }
};

// FP8 experts may have a scale for each row, which cannot wait until they have been summed. So those are copied to
// shared memory, as [band][box][row]. The layer has them as its second side's.
struct RowScales {
  float* values;  // null if the layer needs none

  DEVICE RowScales(const ProductParams& layer, void* place)
      : values(layer.has_row_scales ? static_cast<float*>(place) : nullptr) {}

  DEVICE void load(const ProductParams& layer, const AssignedBands& assigned) const {
    if (!values) return;
#pragma unroll 1
    for (u32 i = fresh_thread_x(); i < assigned.bands * assigned.length * BOX_ROWS; i += THREADS) {
      const u32 band = i / BOX_ROWS / assigned.length, box = i / BOX_ROWS - band * assigned.length;
      values[i] = layer.scales[1].at(routing.experts[layer.by_boxes.of(box)],
                                     (assigned.first + band) * BOX_ROWS + i % BOX_ROWS);
    }
    bar_sync(0, THREADS);
  }

  // Of rows g and g + 8.
  DEVICE float2 at(int band_and_box, u32 g) const {
    if (!values) return {1, 1};
    return {values[band_and_box * BOX_ROWS + g], values[band_and_box * BOX_ROWS + g + 8]};
  }
};
