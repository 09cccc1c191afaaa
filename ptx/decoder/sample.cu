// Chooses each sequence's next tokens, and makes the last of them the next step's input. A thread block has one row of
// logits. It passes over them once if it is greedy, twice more to draw, and twice more for each of top-k and top-p.
// Nothing is sorted.

#include "decoder/params.cuh"
#include "decoder/reduce.cuh"
#include "wrappers/arithmetic.cuh"
#include "wrappers/memory.cuh"

namespace {

constexpr int THREADS = 32 * SAMPLER_WARPS, DIGIT_BITS = 12, BINS = 1 << DIGIT_BITS, BINS_EACH = BINS / THREADS;
constexpr float LOG2_E = 1.44269504f;
constexpr float FILTERED_RANGE = 32;  // Top-k and top-p drop any token under e^-32 times as likely as the best.

__shared__ u32 bins[BINS], of_warps[32], found_digit, still_wanted;  // Filter::narrow uses these.

struct Row {
  const float* logits;
  int vocabulary;
};

// A thread has the loads for this many logits in flight together, four to a load.
constexpr int BATCH = 16;
DEVICE int id_in_batch(int first, int i) { return first + 4 * THREADS * (i / 4) + i % 4; }

// Calls visit(first id, logits) for each of a thread's batches. Those past the vocabulary may be anything.
template <class Visit>
DEVICE void for_each_batch(const Row& p, Visit visit) {
  for (int first = 4 * threadIdx.x; first < p.vocabulary; first += THREADS * BATCH) {
    float logits[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i += 4) {
      const int id = id_in_batch(first, i);
      const float4 quad = *reinterpret_cast<const float4*>(p.logits + (id < p.vocabulary ? id : 0));
      logits[i] = quad.x, logits[i + 1] = quad.y, logits[i + 2] = quad.z, logits[i + 3] = quad.w;
    }
    visit(first, logits);
  }
}

template <class Visit>
DEVICE void for_each_logit(const Row& p, Visit visit) {
  for_each_batch(p, [&](int first, const float (&logits)[BATCH]) {
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (const int id = id_in_batch(first, i); id < p.vocabulary) visit(id, logits[i]);
    }
  });
}

// Says which logits may still be drawn. A logit's depth is how far it is below the largest, as an integer of two digits
// of DIGIT_BITS.
struct Filter {
  float largest, depth_unit;
  u32 deepest = UINT32_MAX;

  DEVICE u32 depth(float logit) const { return __float2uint_rz((largest - logit) * depth_unit); }
  DEVICE bool keeps(float logit) const { return depth(logit) <= deepest; }

  // Keeps only the fewest top logits whose weights add up to wanted(their present total), by a radix select on the
  // depth. Weights are integers, so the order in which they are added cannot matter.
  template <class Weight, class Wanted>
  DEVICE void narrow(const Row& p, Weight weight, Wanted wanted) {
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

// The largest logit, and the sum of exp(logit - largest), which is NaN if any logit is NaN or infinitely large.
struct Softmax {
  int best;
  float largest, total;

  DEVICE explicit Softmax(const Row& row) {
    float own_largest = -3e38f, own_total = 0;
    int best_batch = 4 * threadIdx.x;
    // One SM is short of instructions for a whole row, so only the best batch is searched for its largest logit's id.
    for_each_batch(row, [&](int first, float (&logits)[BATCH]) {
      if (id_in_batch(first, BATCH - 1) >= row.vocabulary) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) logits[i] = id_in_batch(first, i) < row.vocabulary ? logits[i] : -INFINITY;
      }
      const float before = own_largest;
#pragma unroll
      for (const float logit : logits) own_largest = fmaxf(own_largest, logit);
      if (own_largest > before) best_batch = first;
      own_total *= __expf(before - own_largest);
#pragma unroll
      for (const float logit : logits) own_total += ex2_approx((logit - own_largest) * LOG2_E);
    });
    int own_best = 0;
#pragma unroll
    for (int i = BATCH - 1; i >= 0; i--) {
      const int id = id_in_batch(best_batch, i);
      if (id < row.vocabulary && row.logits[id] == own_largest) own_best = id;
    }
    best = index_of(across_block(ranked(own_largest, own_best), Largest{}));
    largest = row.logits[best];
    total = across_block(own_total * __expf(own_largest - largest), Sum{});
  }

  DEVICE float logprob(float logit) const { return logit - largest - logf(total); }
};

// Draws an id by the Gumbel-max trick: each id waits an exponentially distributed time, at a rate of its probability,
// and the first to arrive is drawn.
DEVICE int draw(const Row& row, const BatchOutput& options, int position, float largest) {
  const float sharpness = 1 / options.temperature;
  const auto weight = [&](float logit) { return __expf((logit - largest) * sharpness); };
  float total = 0, range = 0;
  for_each_logit(row, [&](int, float logit) { total += weight(logit), range = fmaxf(range, largest - logit); });
  range = 1.001f * across_block(range, Largest{}) + 1e-20f;
  Filter filter = {largest, BINS * BINS / fminf(range, FILTERED_RANGE * options.temperature)};
  const float unit = 0x1p31f / across_block(total, Sum{});
  if (options.top_k) filter.narrow(row, [](float) { return 1u; }, [&](u32) { return u32(options.top_k); });
  if (options.top_p < 1) {
    filter.narrow(
        row, [&](float logit) { return __float2uint_rn(unit * weight(logit)); },
        [&](u32 kept) { return __float2uint_ru(options.top_p * kept); });
  }

  const u64 stream = scramble(scramble(options.seed) + position);
  const float least = logf(options.min_p);
  u64 first = 0;
  for_each_logit(row, [&](int id, float logit) {
    const float sharpened = (logit - largest) * sharpness;
    if (!filter.keeps(logit) || sharpened < least) return;
    const float uniform = fminf((scramble(stream + (id + 1) * 0x9E3779B97F4A7C15) | 1) * 0x1p-64f, 1 - 0x1p-24f);
    first = Largest{}(first, ranked(sharpened - __logf(-log1pf(-uniform)), id));
  });
  return index_of(across_block(first, Largest{}));
}

// Returns an id's penalty after the id has occurred once more in the answer.
DEVICE Penalty after_occurrence(Penalty penalty, const BatchOutput& options) {
  return {penalty.offset - options.frequency_penalty - (penalty.seen < 2 ? options.presence_penalty : 0), 2};
}

// Writes the penalized logits to `out`, as if the `count` drafts before this row were accepted. `out` may be the row
// itself only if there are no drafts.
DEVICE void penalize(const Row& row, const BatchOutput& options, const BatchToken* drafts, int count, float* out) {
  const float factor = options.repetition_penalty;
  const auto apply = [&](int id, float logit, Penalty penalty) {
    out[id] = (!penalty.seen ? logit : logit < 0 ? logit * factor : logit / factor) + penalty.offset;
  };
  for_each_logit(row, [&](int id, float logit) { apply(id, logit, options.penalties[id]); });
  __syncthreads();
  if (threadIdx.x < count) {
    const int id = drafts[threadIdx.x].id;
    Penalty penalty = options.penalties[id];
    bool is_first = true;
#pragma unroll 1
    for (int other = 0; other < count; other++) {
      if (drafts[other].id == id) penalty = after_occurrence(penalty, options), is_first &= other >= threadIdx.x;
    }
    if (is_first) apply(id, row.logits[id], penalty);
  }
  __syncthreads();
}

// Each word of the mask is read once, and ahead of its use, since it comes over PCIe.
DEVICE void apply_mask(const Row& row, const u32* mask, float* __restrict__ out) {
  const auto word_at = [&](int first) {
    return 32 * (first + threadIdx.x) < row.vocabulary ? mask[first + threadIdx.x] : 0;
  };
  u32 next = word_at(0);
  for (int first = 0; 32 * first < row.vocabulary; first += THREADS) {
    const u32 own = next;
    next = word_at(first + THREADS);
#pragma unroll 8
    for (int lane = 0; lane < 32; lane++) {
      const int id = 32 * (first + threadIdx.x / 32 * 32 + lane) + threadIdx.x % 32;
      const bool is_allowed = __shfl_sync(ALL_LANES, own, lane) >> id % 32 & 1;
      if (id < row.vocabulary) out[id] = is_allowed ? row.logits[id] : -INFINITY;
    }
  }
  __syncthreads();
}

// Finds the `count` largest logits. In each round every thread offers its best that has not been taken, and only the
// thread whose offer is taken searches again.
DEVICE void find_top(const Row& row, const Softmax& softmax, int count, SampledToken& result) {
  u64 own = UINT64_MAX, taken = UINT64_MAX;
#pragma unroll 1
  for (int n = 0; n < count; n++) {
    if (own == taken) {
      own = 0;
      for_each_logit(row, [&](int id, float logit) {
        if (const u64 rank = ranked(logit, id); rank < taken) own = Largest{}(own, rank);
      });
    }
    taken = across_block(own, Largest{});
    if (threadIdx.x > 0) continue;
    result.top_ids[n] = index_of(taken), result.top_logprobs[n] = softmax.logprob(row.logits[index_of(taken)]);
  }
}

// Returns the id that follows one of a sequence's tokens. `drafts` of that sequence's tokens come before this one in
// the step.
DEVICE int choose(const SamplerParams& p, const BatchOutput& options, int position, int drafts, SampledToken& result) {
  const Row own = {p.logits + i64{p.pitch} * blockIdx.x, p.vocabulary};
  const Softmax softmax(own);
  int id = isnan(softmax.total) ? NOT_NUMBERS : options.given_id < 0 ? softmax.best : options.given_id;
  if (id >= 0) {
    find_top(own, softmax, options.top_logprobs, result);
    Row row = own;
    float largest = softmax.largest;
    if (options.penalties || options.mask) {
      float* penalized = p.penalized + i64{p.pitch} * blockIdx.x;
      const BatchToken* first_draft = p.step->tokens + options.token + 1 - drafts;
      if (options.mask) apply_mask(own, options.mask, penalized);
      if (options.mask) row.logits = penalized;
      if (options.penalties) penalize(row, options, first_draft, drafts, penalized);
      row.logits = penalized;
      const Softmax after(row);
      id = isnan(after.total) ? NOT_NUMBERS : after.best, largest = after.largest;
    }
    if (id >= 0 && options.temperature > 0) id = draw(row, options, position, largest);
  }
  if (threadIdx.x == 0 && !p.draft) result.id = id, result.logprob = softmax.logprob(own.logits[max(id, 0)]);
  return id;
}

// Puts a drafted id in the model's inputs, and makes it the MTP head's next input.
DEVICE void pass_on_draft(const SamplerParams& p, int id) {
  BatchToken& drafted = p.other->tokens[blockIdx.x * p.other->width + p.draft];
  drafted.id = max(id, 0);
  p.step->tokens[blockIdx.x] = drafted;
  if (id < 0) p.other->progress[blockIdx.x].has_bad_draft = true;
}

// Accepts drafts, and writes a sequence's inputs for the next step. One warp calls it. A draft is accepted if it is the
// id that was chosen after the token before it, and then the choice after the draft counts too.
DEVICE void advance_sequence(const SamplerParams& p, int sequence, int width, const BatchOutput& options,
                             BatchToken* tokens, SampledToken& result) {
  Progress& progress = p.step->progress[sequence];
  const int lane = threadIdx.x, first = tokens[0].position;
  const int id = lane < width ? __ldcg(progress.chosen + lane) : 0, position = first + lane + 1;
  bool stops = id < 0 || position >= progress.end;
#pragma unroll
  for (const int stop_id : options.stop_ids) stops |= id == stop_id;
  const int kept = __ffs(__ballot_sync(ALL_LANES, stops || lane + 1 >= width || tokens[lane + 1].id != id));
  const int next = __shfl_sync(ALL_LANES, stops ? -1 : position, kept - 1);
  const int last = max(__shfl_sync(ALL_LANES, id, kept - 1), 0);
  if (lane == 0) {
    result.kept = kept, progress.steps++, progress.kept_from = first, progress.kept = kept;
    if (progress.has_bad_draft) result.id = DRAFT_NOT_NUMBERS;
  }
  if (options.given_id >= 0) return;

  if (lane < kept && progress.history) progress.history[position % HISTORY_TOKENS] = id;
#pragma unroll 1
  for (int turn = 0; turn < kept && options.penalties; turn++) {  // Lanes take turns, as ids may repeat.
    if (lane == turn && id >= 0) options.penalties[id] = after_occurrence(options.penalties[id], options);
    __syncwarp();
  }
  if (lane >= width) return;
  const BatchToken token = {last, next >= 0 && next + lane < progress.end ? next + lane : -1, tokens[lane].first_page};
  tokens[lane] = token;
  if (lane == 0 && p.other) p.other->tokens[sequence] = token;
}

}  // namespace

// Each row of a sequence has a thread block, and whichever of those finishes last advances the sequence.
extern "C" __global__ __launch_bounds__(THREADS) void sample(const __grid_constant__ SamplerParams p) {
  const int width = p.step->width, sequence = blockIdx.x / width, drafts = blockIdx.x % width;
  const BatchOutput& options = p.step->outputs[blockIdx.x];
  BatchToken* tokens = p.step->tokens + max(options.token - drafts, 0);
  const bool runs = options.token >= 0 && tokens[0].position >= 0;
  const int position = tokens[drafts].position;
  Progress& progress = p.step->progress[sequence];
  SampledToken* results = p.results + progress.steps % MAX_QUEUED_STEPS * MAX_SEQUENCES + sequence * width;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  if (!runs) return;

  const int id = position < 0 ? NOT_NUMBERS : choose(p, options, position, drafts, results[drafts]);
  __syncthreads();  // Other threads may still be reading the inputs that are overwritten below.
  if (threadIdx.x >= 32) return;
  if (p.draft) return threadIdx.x ? void() : pass_on_draft(p, id);
  bool is_last = width == 1;
  if (threadIdx.x == 0) {
    progress.chosen[drafts] = id;
    if (width > 1) {
      __threadfence();
      is_last = atomicInc(&progress.arrivals, width - 1) == width - 1;
      __threadfence();
    }
  }
  __syncwarp();
  if (__any_sync(ALL_LANES, is_last)) advance_sequence(p, sequence, width, options, tokens, results[0]);
}
