// Sparse attention's index, which chooses the groups of positions that each token sees. It takes three launches. The
// first makes the queries and caches the keys of new groups, the second scores every group, and the third chooses.

#include "core/decode.cuh"
#include "decoder/reduce.cuh"
#include "decoder/segments.cuh"
#include "products/prefix_sums.cuh"

namespace {

constexpr int LARGEST_HEAD = 256;

// Returns how many whole groups the token at this position can see.
DEVICE int groups_at(const Choice& choice, int position) {
  return max(position + 1 - choice.first_position, 0) / choice.group_positions;
}

DEVICE half* key_of(const IndexParams& p, int first_page, int group) {
  const u32 last = p.choice.first_position + (group + 1) * p.choice.group_positions - 1;
  u8* layer = reinterpret_cast<u8*>(p.page_table[first_page + last / PAGE_TOKENS]) + p.cache_offset;
  return reinterpret_cast<half*>(layer) + last % PAGE_TOKENS / p.choice.group_positions * p.head_size;
}

// One head across a warp. A lane has every 32nd of the pairs of columns that RoPE turns.
struct Head {
  static constexpr int EACH = LARGEST_HEAD / 64;
  const IndexParams& p;
  float2 values[EACH] = {};

  // Calls visit(value, first column, second column) for each of this lane's pairs.
  template <class Visit>
  DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int n = 0, i = threadIdx.x % 32; n < EACH; n++, i += 32) {
      if (2 * i < p.head_size) visit(values[n], i, p.head_size / 2 + i);
    }
  }

  DEVICE void add(const float* row, float factor) {
    for_each(
        [&](float2& value, int a, int b) { value = {fmaf(row[a], factor, value.x), fmaf(row[b], factor, value.y)}; });
  }

  DEVICE void norm_turn_and_write(const float* norm, int position, half* out) {
    float squares = 0;
    for_each([&](float2 value, int, int) { squares += value.x * value.x + value.y * value.y; });
    const float scale = p.rope_gain * inverse_rms(across_lanes(squares, Sum{}), p.head_size, p.epsilon);
    for_each([&](float2 value, int a, int b) {
      const double cycles = position * p.frequencies[a];
      const float angle = 6.2831853f * float(cycles - rint(cycles)), cosine = __cosf(angle), sine = __sinf(angle);
      const float x = value.x * scale * norm[a], y = value.y * scale * norm[b];
      out[a] = x * cosine - y * sine, out[b] = y * cosine + x * sine;
    });
  }
};

// grid x: any number, which share the groups     y: segments     z: any number, which share a segment's tokens
//
// A warp keeps the keys of 32 groups in registers, and multiplies them by one head of eight tokens at a time.
template <int SIZE>
DEVICE void index_scores(const IndexParams& p) {
  constexpr int RUNS = SIZE / 32;
  griddepcontrol_launch_dependents();
  const int number = p.first_segment + blockIdx.y, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const BatchSegment segment = number < p.step->segment_count ? p.step->segments[number] : BatchSegment{};
  const int first = max(segment.first_token, p.first_token);
  int end = min(segment.first_token + segment.tokens, p.first_token + p.tokens);
  while (end > first && p.step->tokens[end - 1].position < 0) end--;
  const BatchToken last = p.step->tokens[max(end - 1, 0)];
  const int groups = end > first ? groups_at(p.choice, last.position) : 0;
  griddepcontrol_wait();
  if (groups <= p.choice.budget) return;

  const auto octet = [&](const half* row, int run) {
    const int column = 32 * run + 8 * t;
    return bit_cast<Octet<half2>>(column < p.head_size ? *reinterpret_cast<const uint4*>(row + column) : uint4{});
  };
#pragma unroll 1
  for (int start = 32 * (blockIdx.x + threadIdx.x / 32 * gridDim.x); start < groups; start += gridDim.x * blockDim.x) {
    Octet<half2> keys[4][RUNS];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const half* key = key_of(p, last.first_page, min(start + 8 * i + g, groups - 1));
#pragma unroll
      for (int run = 0; run < RUNS; run++) keys[i][run] = octet(key, run);
    }
#pragma unroll 1
    for (int token = first + 8 * blockIdx.z; token < end; token += 8 * gridDim.z) {
      float scores[2][4] = {};
#pragma unroll 2
      for (int head = 0; head < p.heads; head++) {
        float sums[2][4] = {};
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
          const Octet<half2> query = octet(p.queries + (min(token + g, end - 1) * p.heads + head) * p.head_size, run);
          multiply_add(sums[0], keys[0][run], keys[1][run], query);
          multiply_add(sums[1], keys[2][run], keys[3][run], query);
        }
#pragma unroll
        for (int n = 0; n < 8; n++) scores[n / 4][n % 4] += fmaxf(sums[n / 4][n % 4], 0);
      }
#pragma unroll
      for (int n = 0; n < 8; n++) {
        const int own = token + 2 * t + n % 2, group = start + n / 2 * 8 + g;
        if (own < end && group < groups)
          p.scores[(own - p.first_token) * p.scores_pitch + group] = scores[n / 4][n % 4];
      }
    }
  }
}

}  // namespace

// grid x: tokens     y: heads of queries and then the key, a warp for each
//
// A group's key is made by the first of its tokens in this step, if the step also has its last. A segment's first token
// is the only one to touch the state.
extern "C" __global__ __launch_bounds__(32 * INDEX_WARPS) void index_keys(const __grid_constant__ IndexParams p) {
  griddepcontrol_launch_dependents();
  const int index = blockIdx.x, number = blockIdx.y * INDEX_WARPS + threadIdx.x / 32;
  const BatchToken token = p.step->tokens[index];
  const auto [first_token, count] = number == p.heads ? segment_of(*p.step, index) : BatchSegment{};
  griddepcontrol_wait();
  if (token.position < 0 || number > p.heads) return;
  const float* row = p.qk + index * p.qk_pitch + number * p.head_size;
  Head head = {p};
  if (number < p.heads) {
    head.add(row, 1);
    return head.norm_turn_and_write(p.query_norm, token.position, p.queries + (index * p.heads + number) * p.head_size);
  }

  const int size = p.choice.group_positions, rows = size - 1 + FEW_TOKENS;
  u8* page = reinterpret_cast<u8*>(p.page_table[token.first_page + p.state_page]);
  const auto kept = [&](int offset) {
    return reinterpret_cast<float*>(page + p.state_offset) + (token.position + offset) % rows * p.head_size;
  };
  const int grouped = token.position - p.choice.first_position, earlier = grouped % size;
  const int last = index - earlier + size - 1;
  const bool starts = grouped >= 0 && (earlier == 0 || index == first_token);
  if (starts && last < first_token + count && p.step->tokens[last].position >= 0) {
#pragma unroll 4
    for (int offset = -earlier; offset < size - earlier; offset++) {
      head.add(offset < 0 ? kept(offset) : row + offset * p.qk_pitch, __fdividef(1, size));
    }
    head.norm_turn_and_write(p.key_norm, token.position - earlier, key_of(p, token.first_page, grouped / size));
  }
  if (index != first_token) return;
#pragma unroll 1
  for (int i = max(count - rows, 0); i < count; i++) {
    const float* raw = row + i * p.qk_pitch;
    head.for_each([&](float2& value, int a, int b) { value = {raw[a], raw[b]}; });
    head.for_each([&](float2 value, int a, int b) { kept(i)[a] = value.x, kept(i)[b] = value.y; });
  }
}

// Each is named by the largest head that it takes.
#define KERNEL(size)                                                                  \
  extern "C" __global__ __launch_bounds__(32 * INDEX_WARPS) void index_scores_##size( \
      const __grid_constant__ IndexParams p) {                                        \
    index_scores<size>(p);                                                            \
  }
KERNEL(128)
KERNEL(256)

// grid x: tokens
//
// A radix select. A group's rank is its score's 31 bits, and then 24 that put the earlier of equal groups first. Each
// pass counts the groups by their next 11 bits, and so finds those bits of the lowest rank that is chosen.
extern "C" __global__ __launch_bounds__(32 * SELECT_WARPS) void index_select(const __grid_constant__ IndexParams p) {
  constexpr int BITS = 11, BINS = 1 << BITS, THREADS = 32 * SELECT_WARPS;
  static_assert(BINS == 2 * THREADS);
  __shared__ u32 counts[BINS], of_warps[SELECT_WARPS];
  __shared__ uint3 found;  // This has the bin, its count, and how many of its groups are wanted.
  griddepcontrol_launch_dependents();
  const int token = p.first_token + blockIdx.x, groups = groups_at(p.choice, p.step->tokens[token].position);
  griddepcontrol_wait();
  if (groups <= p.choice.budget) return;
  const auto for_each = [&](auto visit) {
#pragma unroll 2
    for (int first = 4 * threadIdx.x; first < groups; first += 4 * THREADS) {
      const uint4 quad = *reinterpret_cast<const uint4*>(p.scores + blockIdx.x * p.scores_pitch + first);
      const u32 scores[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (first + i < groups) visit(first + i, u64{scores[i]} << 24 | 0xFFFFFF - (first + i));
      }
    }
  };

  u64 lowest = 0;
  u32 wanted = p.choice.budget;
#pragma unroll 1
  for (int shift = 4 * BITS; shift >= 0; shift -= BITS) {
    const u32 upper = BINS - 1 - 2 * threadIdx.x;
    counts[upper] = counts[upper - 1] = 0;
    __syncthreads();
    for_each([&](int, u64 rank) {
      if (const u64 bin = (rank ^ lowest) >> shift; bin < BINS) atomicAdd(counts + bin, 1);
    });
    __syncthreads();
    u32 before = prefix_sums(counts[upper] + counts[upper - 1], of_warps, threadIdx.x).x;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 count = counts[upper - i];
      if (before < wanted && wanted <= before + count) found = {upper - i, count, wanted - before};
      before += count;
    }
    __syncthreads();
    lowest |= u64{found.x} << shift, wanted = found.z;
    if (found.y == wanted) break;
  }

  u32 own = 0;
  for_each([&](int, u64 rank) { own += rank >= lowest; });
  int* chosen = p.choice.chosen + token * p.choice.pitch + prefix_sums(own, of_warps, threadIdx.x).x;
  for_each([&](int group, u64 rank) {
    if (rank >= lowest) *chosen++ = group;
  });
}
