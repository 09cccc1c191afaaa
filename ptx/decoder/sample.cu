// Chooses the next token, and makes it the next step's input. One thread block passes over the logits twice if it is
// greedy, once more to draw, and twice more for each of top-k and top-p. Nothing is sorted.

#include "decoder/params.cuh"
#include "decoder/reduce.cuh"
#include "wrappers/memory.cuh"

namespace {

constexpr int THREADS = 1024, DIGIT_BITS = 12, BINS = 1 << DIGIT_BITS, BINS_EACH = BINS / THREADS;
constexpr float FILTERED_RANGE = 32;  // top-k and top-p drop any token under e^-32 times as likely as the best

__shared__ u32 bins[BINS], of_warps[32], found_digit, still_wanted;  // for Filter::narrow

template <class Visit>
DEVICE void for_each_logit(const Sample& p, Visit visit) {
  constexpr int QUADS = 4;  // whose loads are in flight together
  for (int first = 4 * threadIdx.x; first < p.vocabulary; first += 4 * THREADS * QUADS) {
    float logits[QUADS][4];
#pragma unroll
    for (int n = 0; n < QUADS; n++) {
      const int id = first + 4 * THREADS * n;
      load_aligned(logits[n], reinterpret_cast<const u8*>(p.logits + (id < p.vocabulary ? id : 0)));
    }
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++) {
      if (const int id = first + 4 * THREADS * (i / 4) + i % 4; id < p.vocabulary) visit(id, logits[i / 4][i % 4]);
    }
  }
}

// Which logits are still in the draw. A logit's depth is how far it is below the largest, as two digits.
struct Filter {
  float largest, depth_unit;
  u32 deepest = UINT32_MAX;

  DEVICE u32 depth(float logit) const { return __float2uint_rz((largest - logit) * depth_unit); }
  DEVICE bool keeps(float logit) const { return depth(logit) <= deepest; }

  // Keeps the fewest whose weights reach wanted(their present total). Weights are integers, so the order in which
  // they are added cannot matter.
  template <class Weight, class Wanted>
  DEVICE void narrow(const Sample& p, Weight weight, Wanted wanted) {
    u32 digits = 0, *own = bins + BINS_EACH * threadIdx.x;
#pragma unroll 1
    for (int shift = DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
      for (int i = 0; i < BINS_EACH; i++) own[i] = 0;
      __syncthreads();
      for_each_logit(p, [&](int, float logit) {
        const u32 leading = depth(logit) >> shift;
        if (keeps(logit) && leading / BINS == digits) atomicAdd(bins + leading % BINS, weight(logit));
      });
      __syncthreads();

      const u32 lane = threadIdx.x % 32, sum = own[0] + own[1] + own[2] + own[3];
      u32 before = 0;
      for (int other = 0; other < 31; other++) before += __shfl_sync(ALL_LANES, sum, other) * (other < lane);
      if (lane == 31) of_warps[threadIdx.x / 32] = before + sum;
      u32 goal = shift ? 0 : still_wanted;
      __syncthreads();
      before += __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? of_warps[lane] : 0);
      if (const u32 total = __reduce_add_sync(ALL_LANES, of_warps[lane]); shift)
        goal = max(1u, min(wanted(total), total));
      for (int i = 0; i < BINS_EACH; before += own[i++]) {
        if (before < goal && goal <= before + own[i])
          found_digit = BINS_EACH * threadIdx.x + i, still_wanted = goal - before;
      }
      __syncthreads();
      digits = digits * BINS + found_digit;
    }
    deepest = digits;
  }
};

// The last step of SplitMix64. nvfp4/llm/_sampling.py draws the same numbers.
DEVICE u64 scramble(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// Each token waits an exponential time, at a rate of its odds, and the first to arrive is drawn.
DEVICE int draw(const Sample& p, const State& state, const Filter& filter, float sharpness) {
  const u64 stream = scramble(scramble(state.seed) + state.position);
  u64 first = 0;
  for_each_logit(p, [&](int id, float logit) {
    if (!filter.keeps(logit)) return;
    const float uniform = fminf((scramble(stream + (id + 1) * 0x9E3779B97F4A7C15) | 1) * 0x1p-64f, 1 - 0x1p-24f);
    first = Largest{}(first, ranked((logit - filter.largest) * sharpness - __logf(-log1pf(-uniform)), id));
  });
  return index_of(across_block(first, Largest{}));
}

}  // namespace

extern "C" __global__ __launch_bounds__(THREADS) void sample(const __grid_constant__ Sample p) {
  State& state = *p.state;
  const bool is_greedy = state.temperature == 0;
  const float sharpness = is_greedy ? 1 : 1 / state.temperature;
  griddepcontrol_wait();

  float own_largest = -INFINITY, smallest = INFINITY;
  int own_best = 0;
  for_each_logit(p, [&](int id, float logit) {
    if (logit > own_largest) own_largest = logit, own_best = id;
    smallest = fminf(smallest, logit);
  });
  int id = index_of(across_block(ranked(own_largest, own_best), Largest{}));
  const float largest = p.logits[id];

  float total = 0, sharpened_total = 0;
  for_each_logit(p, [&](int, float logit) {
    total += __expf(logit - largest);
    if (!is_greedy) sharpened_total += __expf((logit - largest) * sharpness);
  });
  total = across_block(total, Sum{});

  if (!is_greedy && !isnan(total)) {
    const float range = 1.001f * across_block(largest - smallest, Largest{}) + 1e-20f;
    Filter filter = {largest, BINS * BINS / fminf(range, FILTERED_RANGE * state.temperature)};
    const float unit = 0x1p31f / across_block(sharpened_total, Sum{});
    if (state.top_k) filter.narrow(p, [](float) { return 1u; }, [&](u32) { return u32(state.top_k); });
    if (state.top_p < 1) {
      filter.narrow(
          p, [&](float logit) { return __float2uint_rn(unit * __expf((logit - largest) * sharpness)); },
          [&](u32 kept) { return __float2uint_ru(state.top_p * kept); });
    }
    id = draw(p, state, filter, sharpness);
  }

  if (threadIdx.x > 0) return;
  state.ids[0] = isnan(total) ? -1 : id;
  p.choices[state.position++] = {state.ids[0], p.logits[id] - largest - logf(total)};
}
