// The state that each of the resident kernel's computing threads keeps from phase to phase.
//
// It must be small, to leave registers for attention. So phases take their thread's index from fresh_thread_x.
// Otherwise the compiler would compute everything that depends on the index once, and keep that in registers too.
#pragma once

#include "decoder/links.cuh"
#include "decoder/resident/stream.cuh"

// This has each warp's share of the sum of squares for the norm of a layer's x.
__shared__ __align__(16) float squares_of_warps[FEW_TOKENS][WARPS];

DEVICE float squares_of(u32 token) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < WARPS; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(squares_of_warps[token] + i);
    squares += (four.x + four.y) + (four.z + four.w);
  }
  return squares;
}

// This has each warp's position in the ring between products, as a Cursor's word.
__shared__ u32 cursors_of_warps[WARPS];

struct Worker {
  const ResidentParams& p;
  Handoff handoff;

  DEVICE u8* scratch() const { return dynamic_memory + p.slots * SLOT_BYTES; }

  DEVICE void start_multiplying(int phase) const {
    record_time(phase, 1);
    if (fresh_thread_x() == 0) atomicExch(&multiplied_phase, phase);
  }

  // Sends this lane's value as a 16-bit column of `out`. Each even column's lane sends its neighbour's value too, in
  // one word, so the whole warp must call this.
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

  // Records the time of one moment of a phase, if the launch is being profiled.
  DEVICE void record_time(int phase, int moment) const {
    if (!p.clocks || fresh_thread_x()) return;
    volatile u32* time = p.clocks + (phase * gridDim.x + blockIdx.x) * 4 + moment;
    // This store cannot move above the preceding barrier, as a read of the clock alone could.
    *time = 0;
    *time = global_nanoseconds();
  }
};

// FP8 experts may have a scale for each row, which must be applied before the experts are summed. So a sum over such
// experts copies their scales to shared memory, as [band][box][row]. It finds them in layer.scales[1].
struct RowScales {
  float* values;  // This is null if the layer has no such scales.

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

  // Returns the scales of rows g and g + 8 of a box.
  DEVICE float2 at(int band_and_box, u32 g) const {
    if (!values) return {1, 1};
    return {values[band_and_box * BOX_ROWS + g], values[band_and_box * BOX_ROWS + g + 8]};
  }
};
