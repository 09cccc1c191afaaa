// The table that drives the resident kernel. After a change, `make mirrors` writes Python's side of it.
//
// The table has an entry for each phase. nvfp4/llm/_gpu/resident_plan.py explains phases, and the hand-offs through
// which they pass results to each other. The kernel reads and writes those with Handoff, in decoder/links.cuh.
#pragma once

#include "decoder/params.cuh"
#include "wrappers/arithmetic.cuh"
#include "wrappers/async_copy.cuh"

// These are the warps and threads that compute. The kernel has GROUPS more warps, which fetch the weights.
constexpr int WARPS = 16, THREADS = 32 * WARPS;
// A box is what one TMA copy fetches: BOX_TILES tiles, side by side. With one token, a group of BOX_TILES warps
// multiplies a box, a tile each. A band is the BOX_ROWS rows of a matrix that one line of boxes covers.
constexpr int BOX_TILES = 4, GROUPS = WARPS / BOX_TILES;
// MOST_CHOSEN limits the experts of one token, and MOST_SLOTS the ring's slots for each warp that fetches.
constexpr int BOX_ROWS = 16, MOST_CHOSEN = 16, MOST_EXPERTS = 1023, MOST_SHAPES = 14, MOST_SLOTS = 6;
constexpr int TILE_ROW_BYTES = 128, TILE_BYTES = BOX_ROWS * TILE_ROW_BYTES;
constexpr int SCALES_OFFSET = BOX_TILES * TILE_BYTES, SLOT_BYTES = SCALES_OFFSET * 9 / 8;
constexpr int STATIC_BYTES = 5 * 1024;  // The kernel's static shared memory stays within this.

enum class Coding : int { nvfp4, fp8, bfloat16 };
enum class Kind : int { plain, gated, residual };
enum class Work : int { product, attention, delta_net };

// Divides by multiplying with a reciprocal. It is exact if the dividend times the divisor is below 2^31.
struct Divisor {
  u32 inverse;  // This is 2^31 / divisor, rounded up.

  DEVICE u32 of(u32 number) const { return __umulhi(2 * number, inverse); }
};

// A scale, gain or bias for each row of each expert. A step of 0 repeats a value along that axis.
struct Term {
  const float* values;
  int expert_step, row_step;

  DEVICE float at(u32 expert, u32 row) const { return __ldg(values + (expert * expert_step + row * row_step)); }
};

// The product of one linear layer. Its pointers into the hand-offs are the first token's, except that the sums of
// squares of several tokens lie together, as [band][FEW_TOKENS], so that a warp reads few cache lines of them. Its
// result depends on its kind:
//
//   plain      float32
//   gated      bfloat16: up's result times the SiLU of gate's, which is either side 0 or the earlier result `gates`
//   residual   what it adds to the residual stream. With an `out`, it then sends that stream times the gain in
//              16 bits, and the sum of the squares of each band. Readers finish the RMS norm
//
// With experts, a plain or gated product has a result for each of a token's slots, and a gated one is multiplied by the
// slot's top-k weight. The sum over experts is then a single product, in which each row is that row of all the chosen
// experts, end to end.
//
// Whatever a phase does before it polls for x delays every SM. So dense layers and experts share the same formulas,
// with no branches, and the host has turned the divisions into Divisors.
struct ProductParams {
  const u32 *x, *x_squares;  // x is pairs of 16-bit values. x_squares is null unless x is a norm's result.
  // These say whether x and out are float16, as float16_bands.cuh describes, rather than bfloat16. Only a norm's result
  // can be float16.
  int x_is_float16, out_is_float16;

  // Thread block b starts at band (b - first_block) * block_step, and takes up to `most_bands` that are `band_step`
  // apart. nvfp4/llm/_gpu/resident_bands.py chooses these.
  int first_block, block_step, band_step, most_bands;
  // One matrix has this many bands, and this many boxes along each band.
  int bands, boxes;
  // These say whether there is a result for each chosen expert, and whether the chosen experts are summed.
  int has_slots, is_summed;
  // by_bands and by_boxes turn the number of a band or a box into that of its chosen expert. Where that does not apply
  // they are left zero, and so give 0.
  Divisor by_band_step, by_bands, by_boxes;
  int sides;  // This is 2 if there is both a gate and an up matrix, and otherwise 1.
  int rows, columns;
  Coding coding;
  int has_row_scales;  // See RowScales in worker.cuh.

  // `scales` are the global scales of each side. `gain` is the weight of the norm that follows a residual product, or
  // for gated experts the global scale of the experts that read their result.
  Term scales[2], gain, bias;
  u32 *out, *out_squares;
  // If `shared_gate` is not null, it is one value for each token, whose sigmoid multiplies the result.
  const u32 *gates, *shared_gate;
  Kind kind;
  float epsilon;
  int waits_long;  // This is set if attention or DeltaNet makes x, so that it is slow to arrive.
  // `maps` is the index of its pair of tensor maps, and `matrices` that of each side's first matrix in those.
  int maps, matrices[2];
  RouterParams router;  // If router.logits is not null, the phase starts by choosing the experts.
};

union Task {
  ProductParams product;
  AttentionParams attention;
  DeltaNetParams delta_net;
};

struct PhaseEntry {
  Task task;
  Work work;
  int number;
};
static_assert(sizeof(PhaseEntry) % 16 == 0);

struct ResidentParams {
  const PhaseEntry* table;
  const StepInputs* step;
  u16* const* page_table;
  // Each value of the residual stream is only ever touched by one thread, so it needs no hand-off.
  float* residual;
  u32* failure;  // A thread block sets this word, in the host's memory, if it gives up waiting.
  // If not null, this gets times as [phase][thread block][4]: when the phase started, had its x, and had its sums.
  u32* clocks;
  int phases, tokens;
  int residual_pitch, handoff_pitch;  // These are the strides between tokens, in words.
  // The SMs can run this many splits of attention at once, for all tokens together.
  int splits;
  // With several tokens, a token gets another split only while its splits have more keys than this.
  int unsplit_keys;
  int slots;  // The ring has this many slots.
  // An SM may have this many boxes in flight: [0] while it fetches for a later layer, and [1] for the layer that it is
  // multiplying.
  int in_flight[2];
  u32 patience;  // See Handoff.
};

// Calls run(entry) for each phase, after a synchronize(). The entries are double-buffered in shared memory: the warp
// numbered `copying_warp` copies in the next during each phase.
template <class Synchronize, class Run>
DEVICE void for_each_phase(const ResidentParams& p, PhaseEntry (&copies)[2], u32 copying_warp, Synchronize synchronize,
                           Run run) {
  const auto is_copying_warp = [&] { return fresh_thread_x() / 32 == copying_warp; };
  const auto copy = [&](int n) {
    if (!is_copying_warp() || n == p.phases) return;
#pragma unroll 1
    for (u32 at = fresh_thread_x() % 32 * 16; at < sizeof(PhaseEntry); at += 512) {
      cp_async<16>(shared_address(copies + n % 2) + at, reinterpret_cast<const u8*>(p.table + n) + at);
    }
  };
  copy(0);
  // The phase's number is read from its entry each time, which saves a register for a counter.
#pragma unroll 1
  for (const PhaseEntry* phase = copies;; phase = copies + (phase->number + 1) % 2) {
    if (is_copying_warp()) cp_async_wait_all();
    synchronize();
    copy(phase->number + 1);
    run(*phase);
    if (phase->number + 1 == p.phases) return;
  }
}
