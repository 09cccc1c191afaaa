// What every thread block keeps about the step in shared memory: its tokens, and the experts that they chose.
#pragma once

#include "decoder/delta_net.cuh"
#include "decoder/resident/table.cuh"

struct Tokens {
  static constexpr int NEAR_PAGES = 16;

  // This has a bit for each token whose sequence has not stopped. Steps are queued ahead, so some run after one has.
  u32 running;
  int segment_count;
  BatchToken of[FEW_TOKENS];
  BatchSegment segments[FEW_TOKENS];  // Only running tokens are in a segment.
  int earlier[FEW_TOKENS];            // This counts the tokens before each one in its segment.
  int first_split[FEW_TOKENS + 1];    // This is where each token's splits of attention start among all.
  // This copies the page table on both sides of the first token's first page, which saves a phase a global load.
  u16* near_pages[2 * NEAR_PAGES];

  DEVICE float* state_of(const DeltaNetParams& p, u32 token) const {
    const bool is_near = token == 0 && p.state_page >= -NEAR_PAGES;
    return state_in(
        p, is_near ? near_pages[NEAR_PAGES + p.state_page] : p.page_table[of[token].first_page + p.state_page]);
  }

  DEVICE bool is_running(u32 token) const { return running >> token & 1; }

  // Fills this in from the step's inputs. One whole warp calls it.
  template <bool SEVERAL>
  DEVICE void read(const ResidentParams& p) {
    const u32 lane = threadIdx.x % 32;
    const BatchToken first = p.step->tokens[0];
    const int page = lane - NEAR_PAGES;
    if (page < 0 ? first.first_page + page >= 0 : page * PAGE_TOKENS <= first.position) {
      near_pages[lane] = p.page_table[first.first_page + page];
    }
    if constexpr (SEVERAL) return read_several(p, lane);
    if (lane == 0) of[0] = first, running = first.position >= 0, segment_count = 1, segments[0] = {0, 1};
  }

 private:
  DEVICE void read_several(const ResidentParams& p, u32 lane) {
    const BatchToken own = lane < p.tokens ? p.step->tokens[lane] : BatchToken{0, -1};
    const bool runs = own.position >= 0;
    const bool follows = __shfl_up_sync(ALL_LANES, own.first_page, 1) == own.first_page && lane > 0;
    const u32 lanes = __ballot_sync(ALL_LANES, runs), starts = __ballot_sync(ALL_LANES, runs && !follows);
    const u32 so_far = starts & (2u << lane) - 1;
    if (lane == 0) running = lanes, segment_count = __popc(starts);
    if (runs) of[lane] = own, earlier[lane] = lane - (31 - __clz(so_far));
    if (runs && !follows) segments[__popc(so_far) - 1] = {int(lane), __ffs((starts | ~lanes) >> lane + 1)};

    // Each running token has one split of attention. Each further one goes to the token whose splits are longest.
    int splits = runs;
#pragma unroll 1
    for (int assigned = __popc(lanes); assigned < p.splits; assigned++) {
      const bool claims = runs && own.position >= splits * p.unsplit_keys;
      const u32 claim = claims ? bit_cast<u32>(__fdividef(own.position + 1, splits)) & ~31 | lane : 0;
      const u32 strongest = __reduce_max_sync(ALL_LANES, claim);
      if (!strongest) break;
      splits += claim == strongest;
    }
    int before = 0;
#pragma unroll
    for (int other = 0; other < FEW_TOKENS; other++) before += __shfl_sync(ALL_LANES, splits, other) * (other < lane);
    if (lane <= FEW_TOKENS) first_split[lane] = before;
  }
};

// The experts that the latest router chose. One that several tokens chose is listed once, so its weights are read once.
// A shared expert comes first. `slots` gives the slot in which each token has each listed expert, or NO_SLOT.
struct Routing {
  static constexpr int MOST = FEW_TOKENS * MOST_CHOSEN;
  static constexpr u8 NO_SLOT = 0xFF;

  int count;
  u16 experts[MOST];
  alignas(4) u8 slots[MOST][FEW_TOKENS];
  float topk_weights[FEW_TOKENS][MOST_CHOSEN];
};

__shared__ Tokens tokens;
__shared__ Routing routing;

// The bands of a product that this thread block computes. The bands of experts go to the thread blocks round-robin, so
// few have more than one band of a shared expert, and those that have any have it first.
struct AssignedBands {
  int first, bands;
  int length;  // This counts the boxes along a band, through all the experts that are summed.

  DEVICE explicit AssignedBands(const ProductParams& layer)
      : first((int(blockIdx.x) - layer.first_block) * layer.block_step) {
    const int experts = routing.count, left = (layer.has_slots ? experts : 1) * layer.bands - first;
    bands = first < 0 ? 0 : min(layer.most_bands, layer.by_band_step.of(max(left, 0) + layer.band_step - 1));
    length = (layer.is_summed ? experts : 1) * layer.boxes;
  }

  // Returns the index in `routing` of the expert that has one of these bands, and the band's first row in that expert.
  DEVICE int2 place(const ProductParams& layer, int band) const {
    const u32 number = first + band * layer.band_step, chosen = layer.by_bands.of(number);
    return {int(chosen), int(number - chosen * layer.bands) * BOX_ROWS};
  }
};
