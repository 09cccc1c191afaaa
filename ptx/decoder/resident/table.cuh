// The table that drives the resident kernel. nvfp4/llm/_params.py mirrors these structs, field for field.
//
// Whatever one phase gives another goes by Mail: see decoder/links.cuh.
#pragma once

#include "decoder/params.cuh"
#include "wrappers/arithmetic.cuh"
#include "wrappers/async_copy.cuh"

// nvfp4/llm/_phases.py has the same sizes.
constexpr int WARPS = 16, THREADS = 32 * WARPS;           // that compute
constexpr int BOX_TILES = 4, GROUPS = WARPS / BOX_TILES;  // of warps, each with a ring and a warp that fills it
constexpr int BAND_ROWS = 16, MOST_CHOSEN = 32, MOST_SHAPES = 8;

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
  Route route;
  Attend attend;
};

struct Phase {
  Task task;
  Work work;
};

// Of the codes and the scales of all matrices with one shape. Their axes are (bytes, rows, tiles, matrices).
struct Maps {
  CUtensorMap of_shape[MOST_SHAPES][2];
};

struct Resident {
  const Phase* table;
  const State* state;
  float* residual;  // of which each row is only ever touched by one thread
  u32* failure;
  u32* clocks;  // if not null, [phase][thread block][4]: when it started, had its x, and had its sums
  int phases;
  int slots;         // of each ring
  int in_flight[2];  // boxes for each ring: of a later layer, and of the one being multiplied
  u32 patience;
};

// A warp that `carries` copies each phase into shared memory during the one before.
template <class Synchronize, class Run>
DEVICE void for_each_phase(const Resident& p, Phase (&copies)[2], bool carries, Synchronize synchronize, Run run) {
  const auto copy = [&](int n) {
    if (!carries || n == p.phases) return;
#pragma unroll 1
    for (u32 at = fresh_thread_x() % 32 * 4; at < sizeof(Phase); at += 128) {
      cp_async<4>(shared_address(copies + n % 2) + at, reinterpret_cast<const u8*>(p.table + n) + at);
    }
  };
  copy(0);
#pragma unroll 1
  for (int n = 0; n < p.phases; n++) {
    if (carries) cp_async_wait_all();
    synchronize();
    copy(n + 1);
    run(copies[n % 2], n);
  }
}
