// The table that drives the resident kernel. After a change, `make mirrors` writes Python's side of it.
//
// Whatever one phase gives another goes by Handoff: see decoder/links.cuh.
#pragma once

#include "decoder/params.cuh"
#include "wrappers/arithmetic.cuh"
#include "wrappers/async_copy.cuh"

constexpr int WARPS = 16, THREADS = 32 * WARPS;           // that compute
constexpr int BOX_TILES = 4, GROUPS = WARPS / BOX_TILES;  // of warps, and as many warps fill the ring
constexpr int BOX_ROWS = 16, MOST_CHOSEN = 16, MOST_EXPERTS = 1023, MOST_SHAPES = 14, MOST_SLOTS = 6;
constexpr int TILE_ROW_BYTES = 128, TILE_BYTES = BOX_ROWS * TILE_ROW_BYTES;
constexpr int SCALES_OFFSET = BOX_TILES * TILE_BYTES, SLOT_BYTES = SCALES_OFFSET * 9 / 8;
constexpr int STATIC_BYTES = 5 * 1024;  // of shared memory, which the kernel's own variables stay within

enum class Coding : int { nvfp4, fp8, bfloat16 };
enum class Kind : int { plain, gated, residual };
enum class Work : int { product, attention, delta_net };

// For a number that is below 2^31 even when multiplied by the divisor.
struct Divisor {
  u32 inverse;  // 2^31 over it, rounded up

  DEVICE u32 of(u32 number) const { return __umulhi(2 * number, inverse); }
};

// A number for each row of each expert.
struct Term {
  const float* values;
  int expert_step, row_step;

  DEVICE float at(u32 expert, u32 row) const { return __ldg(values + (expert * expert_step + row * row_step)); }
};

// A product. Its pointers into the hand-offs are the first token's, except that the sums of squares of several tokens
// lie together, as [band][FEW_TOKENS], so that a warp reads few lines of them. By its kind, it gives:
//
//   plain      float32
//   gated      bfloat16: up's result times the SiLU of gate's, which is its first side or the earlier `gates`
//   residual   what it adds to the residual stream. With an `out`, it then sends that stream times the gain in
//              16 bits, and the sum of the squares of each band. Readers finish the RMS norm
//
// With experts, the first two have a result for each slot, and a gated one is multiplied by its top-k weight. The sum
// over experts is then a single product, whose rows are those of the chosen experts end to end.
//
// Whatever a phase does before it polls delays every SM. So dense layers and experts share formulas with no branches,
// and the host has worked out the divisions.
struct ProductParams {
  const u32 *x, *x_squares;          // pairs of 16-bit values. The squares are null if x has no norm
  int x_is_float16, out_is_float16;  // as float16_bands.cuh describes, and not bfloat16. Only a norm's result can be

  // A thread block's first band is `block_step` after the last one's, and its own are `band_step` apart.
  int first_block, block_step, band_step, most_bands;
  int bands, boxes;  // down a matrix, and along it
  int has_slots, is_summed;
  Divisor by_band_step, by_bands, by_boxes;  // the last two give the chosen expert, so they give 0 if there is none
  int sides;
  int rows, columns;
  Coding coding;
  int has_row_scales;  // see RowScales

  Term scales[2], gain, bias;  // a gated result's gain is the global scale of the experts that take it
  u32 *out, *out_squares;
  const u32 *gates, *shared_gate;  // the result is also multiplied by the sigmoid of the second, which is one value
  Kind kind;
  float epsilon;
  int waits_long;         // for x
  int maps, matrices[2];  // which pair of maps has its weights, and where each side's start in those
  RouterParams router;    // if it has logits, the experts are chosen first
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
  float* residual;  // of which each value is only ever touched by one thread
  u32* failure;
  u32* clocks;  // if not null, [phase][thread block][4]: when it started, had its x, and had its sums
  int phases, tokens;
  int residual_pitch, handoff_pitch;  // from a token to the next, in words
  int splits;                         // of attention, that the SMs have room for
  int unsplit_keys;  // the most that a split may have while there is room for another, with several tokens
  int slots;         // of the ring
  int in_flight[2];  // boxes: of a later layer, and of the one being multiplied
  u32 patience;
};

// The warp numbered `carrier` copies each phase into shared memory during the one before.
template <class Synchronize, class Run>
DEVICE void for_each_phase(const ResidentParams& p, PhaseEntry (&copies)[2], u32 carrier, Synchronize synchronize,
                           Run run) {
  const auto carries = [&] { return fresh_thread_x() / 32 == carrier; };
  const auto copy = [&](int n) {
    if (!carries() || n == p.phases) return;
#pragma unroll 1
    for (u32 at = fresh_thread_x() % 32 * 16; at < sizeof(PhaseEntry); at += 512) {
      cp_async<16>(shared_address(copies + n % 2) + at, reinterpret_cast<const u8*>(p.table + n) + at);
    }
  };
  copy(0);
  // Its number is read afresh each time, which saves a register.
#pragma unroll 1
  for (const PhaseEntry* phase = copies;; phase = copies + (phase->number + 1) % 2) {
    if (carries()) cp_async_wait_all();
    synchronize();
    copy(phase->number + 1);
    run(*phase);
    if (phase->number + 1 == p.phases) return;
  }
}
