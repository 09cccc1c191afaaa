// The table that drives the resident kernel. After a change, `make mirrors` writes Python's side of it.
//
// Whatever one phase gives another goes by Handoff: see decoder/links.cuh.
#pragma once

#include "decoder/params.cuh"
#include "wrappers/arithmetic.cuh"
#include "wrappers/async_copy.cuh"

constexpr int WARPS = 16, THREADS = 32 * WARPS;           // that compute
constexpr int BOX_TILES = 4, GROUPS = WARPS / BOX_TILES;  // of warps, each with a ring and a warp that fills it
constexpr int BAND_ROWS = 16, MOST_CHOSEN = 32, MOST_SHAPES = 8, MOST_SLOTS = 6;
constexpr int TILE_BYTES = BAND_ROWS * 128, SCALES_OFFSET = BOX_TILES * TILE_BYTES, SLOT_BYTES = SCALES_OFFSET * 9 / 8;

enum class Kind : int { plain, gated, residual };
enum class Work : int { product, scores, route, attend };

// A product with one vector. By its kind, it gives:
//
//   plain      float32
//   gated      bfloat16, for each chosen expert if it has experts
//   residual   what it adds to the residual stream, summed over any experts. With a `gain`, it then sends that stream
//              times the gain as bfloat16, and the sum of the squares of each octet. Readers finish the RMS norm
//
// Its results are in bands. Each is made from `terms` bands of weights: one, or gate and up, or the experts to sum.
struct Layer {
  const uint4* x;        // octets of bfloat16, for each chosen expert if they are summed
  const u32* x_squares;  // null if x has no norm
  u32 *out, *out_squares;
  const float *bias, *gain;
  const u8* dense;  // a router's weights, if they are not NVFP4
  GlobalScale scale[2];
  Kind kind;
  Type dense_type;
  int maps, matrices[2];  // which pair of maps has its weights, and where they and up's start in those
  int rows, columns, has_experts;
  int bands, bands_each;    // in all, and for each thread block
  int terms, tiles, boxes;  // the last two are along a row
  float epsilon;

  DEVICE bool is_gated() const { return kind == Kind::gated; }
  DEVICE bool is_summed() const { return kind == Kind::residual && has_experts; }
  DEVICE int first_band() const { return blockIdx.x * bands_each; }
  DEVICE int own_bands() const { return min(bands_each, bands - first_band()); }

  // Which of the chosen experts has one of this thread block's bands, and the band's first row there.
  DEVICE int2 place(int band) const {
    const u32 row = (first_band() + band) * BAND_ROWS, slot = is_gated() && has_experts ? row / rows : 0;
    return {int(slot), int(row - slot * rows)};
  }
};

union Task {
  Layer layer;
  RouterParams route;
  AttentionParams attend;
};

struct Phase {
  Task task;
  Work work;
};

struct ResidentParams {
  const Phase* table;
  const StepInputs* step;
  u16* const* page_table;
  float* residual;  // of which each row is only ever touched by one thread
  u32* failure;
  u32* clocks;  // if not null, [phase][thread block][4]: when it started, had its x, and had its sums
  int phases;
  int slots;         // of each ring
  int in_flight[2];  // boxes for each ring: of a later layer, and of the one being multiplied
  u32 patience;
};

// The warp numbered `carrier` copies each phase into shared memory during the one before.
template <class Synchronize, class Run>
DEVICE void for_each_phase(const ResidentParams& p, Phase (&copies)[2], u32 carrier, Synchronize synchronize,
                           Run run) {
  const auto carries = [&] { return fresh_thread_x() / 32 == carrier; };
  const auto copy = [&](int n) {
    if (!carries() || n == p.phases) return;
#pragma unroll 1
    for (u32 at = fresh_thread_x() % 32 * 4; at < sizeof(Phase); at += 128) {
      cp_async<4>(shared_address(copies + n % 2) + at, reinterpret_cast<const u8*>(p.table + n) + at);
    }
  };
  copy(0);
#pragma unroll 1
  for (int n = 0; n < p.phases; n++) {
    if (carries()) cp_async_wait_all();
    synchronize();
    copy(n + 1);
    run(copies[n % 2], n);
  }
}
