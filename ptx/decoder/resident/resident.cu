// The resident kernel runs all of a model's blocks for up to eight tokens, in one cooperative launch with a thread
// block on each SM.
//
// Every thread block walks the same table of phases. Four warps fetch its weights, and run as far ahead as the ring
// allows. The other 16 wait for each phase's input, compute, and send their results to the other thread blocks. SEVERAL
// selects the kernel for 2 to 8 tokens, rather than the one for a single token.

#include "decoder/delta_step.cuh"
#include "decoder/resident/layers.cuh"
#include "decoder/token_attention.cuh"
#include "wrappers/warpgroup.cuh"

namespace {

__shared__ u32 has_given_up;

// Returns this thread block's place in the order in which attention and DeltaNet are given out. The last thread blocks
// have the least work in the products, so they come first.
DEVICE u32 rank() { return gridDim.x - 1 - blockIdx.x; }

// Prefetches into L2 one head of the first sequence's DeltaNet state, the one that this thread block will update.
DEVICE void prefetch_state(const DeltaNetParams& p) {
  if (rank() >= p.value_heads || !tokens.is_running(0)) return;
  const float* head = tokens.state_of(p, 0) + rank() * STATE_SIZE * STATE_SIZE + (threadIdx.x - THREADS) * STATE_SIZE;
#pragma unroll
  for (int i = 0; i < STATE_SIZE; i += 32) prefetch_l2(reinterpret_cast<const u8*>(head + i));
  const u8* pending = reinterpret_cast<const u8*>(&pending_of(p, tokens.state_of(p, 0), rank()));
  if (const u32 offset = 128 * (threadIdx.x - THREADS); offset < sizeof(PendingUpdates)) prefetch_l2(pending + offset);
}

template <bool SEVERAL>
DEVICE void fetch(const ResidentParams& p, const Maps& maps, u32 group) {
  __shared__ __align__(16) PhaseEntry copies[2];
  Fetcher<SEVERAL> fetcher = {p, maps, Cursor(Cursor::word_for(group))};
  const auto synchronize = [] { bar_sync(3, 32 * GROUPS); };
  for_each_phase(p, copies, WARPS, synchronize, [&](const PhaseEntry& phase) {
    if (phase.work == Work::product) fetcher.fetch_layer(phase.task.product, phase.number);
    if (phase.work == Work::delta_net) prefetch_state(phase.task.delta_net);
  });
}

// Returns the work for one item of attention. In `item` the head tile varies fastest, and then come the splits of all
// tokens, end to end.
template <int SIZE, bool SEVERAL>
DEVICE Split split_of(const AttentionParams& p, u32 item) {
  DecodeToken own = {nullptr, p.parts, 0, 0, 0, p.most_splits};
  if constexpr (SEVERAL) {
    const u32 head_tiles = p.kv_heads * Split::head_tiles_per_kv_head(p), number = item / head_tiles;
    if (number >= tokens.first_split[FEW_TOKENS]) return {};
#pragma unroll
    for (int token = 1; token < FEW_TOKENS; token++) own.index += number >= tokens.first_split[token];
    const int first = tokens.first_split[own.index];
    own.earlier = tokens.earlier[own.index], own.most_splits = tokens.first_split[own.index + 1] - first;
    own.parts += first * p.heads * Joined<SIZE>::PART_WORDS, item -= first * head_tiles;
  }
  const BatchToken token = tokens.of[own.index];
  const bool is_near = own.index == 0 && p.group == 0 && token.position < Tokens::NEAR_PAGES * PAGE_TOKENS;
  own.pages = is_near ? tokens.near_pages + Tokens::NEAR_PAGES : p.page_table + token.first_page,
  own.position = token.position;
  return Split::of(p, own, item);
}

// A thread block has several items only if no token has several splits. So it never waits to join a split that it has
// yet to run itself.
template <int SIZE, bool SEVERAL>
DEVICE void run_attention(Worker& worker, const AttentionParams& p) {
  __shared__ Split split;  // It is in shared memory to leave registers for the keys and values.
  __shared__ u32 item;
  if (threadIdx.x == 0) split = split_of<SIZE, SEVERAL>(p, item = rank());
#pragma unroll 1
  while (true) {
    bar_sync(0, THREADS);
    if (split.has_work()) {
      const TokenAttention<SIZE, WARPS, SEVERAL ? FEW_TOKENS : 1> attention = {p, split};
      attention.run(worker.handoff, worker.scratch());
      if (split.count > 1 && split.number == 0) attention.join_splits(worker.handoff);
    }
    if (!SEVERAL || item + gridDim.x >= tokens.first_split[FEW_TOKENS] * p.kv_heads * Split::head_tiles_per_kv_head(p))
      return;
    bar_sync(0, THREADS);
    if (threadIdx.x == 0) split = split_of<SIZE, SEVERAL>(p, item += gridDim.x);
  }
}

template <bool SEVERAL>
DEVICE void run_delta_net(Worker& worker, const DeltaNetParams& p) {
#pragma unroll 1
  for (u32 item = rank(); item < tokens.segment_count * p.value_heads; item += gridDim.x) {
    if (item != rank()) bar_sync(0, THREADS);  // Warps may still be reading the last item's scratch.
    const auto [first, count] = SEVERAL ? tokens.segments[item / p.value_heads] : BatchSegment{0, 1};
    const int head = SEVERAL ? item % p.value_heads : item;
    const DeltaStep<SEVERAL ? FEW_TOKENS : 1, false, SEVERAL> step = {
        p, head, first, count, tokens.of[first].position, tokens.state_of(p, first)};
    step.run(worker.handoff, worker.scratch(), [&](int token, int column, float y) {
      u32* out = reinterpret_cast<u32*>(p.out + 2 * (token * p.out_pitch + head * p.value_size));
      worker.send_pair(out, column, y, column < p.value_size);
    });
  }
}

template <int SIZE, bool SEVERAL>
DEVICE void compute(const ResidentParams& p) {
  __shared__ __align__(16) PhaseEntry copies[2];
  Worker worker = {p, {p.failure, p.patience, has_given_up}};
  const auto synchronize = [] { bar_sync(0, THREADS); };
  for_each_phase(p, copies, WARPS - 1, synchronize, [&](const PhaseEntry& phase) {
    worker.record_time(phase.number, 0);
    if (phase.work == Work::product) {
      run_product<SEVERAL>(worker, phase.task.product, phase.number);
    } else if (phase.work == Work::attention) {
      run_attention<SIZE, SEVERAL>(worker, phase.task.attention);
    } else {
      run_delta_net<SEVERAL>(worker, phase.task.delta_net);
    }
  });
  worker.record_time(p.phases, 0);
}

template <int SIZE, bool SEVERAL>
DEVICE void resident(const ResidentParams& p, const Maps& maps) {
  griddepcontrol_wait();
  if (threadIdx.x < GROUPS * MOST_SLOTS) {
    const u32 is_full = shared_address(ring_barriers) + 16 * threadIdx.x;
    mbarrier_init(is_full, 1), mbarrier_init(is_full + 8, SEVERAL ? WARPS : BOX_TILES);
    fence_mbarrier_init();
  }
  if (threadIdx.x == 0) multiplied_phase = -1, has_given_up = false;
  if (SEVERAL && threadIdx.x == 0) mbarrier_init(shared_address(&handed_in), WARPS);
  if (threadIdx.x < WARPS) cursors_of_warps[threadIdx.x] = Cursor::word_for(SEVERAL ? 0 : threadIdx.x / BOX_TILES);
  if (threadIdx.x / 32 == 1) tokens.read<SEVERAL>(p);
  __syncthreads();
  // A return here would make ptxas spill registers.
  const auto is_running = [] { return __shfl_sync(ALL_LANES, tokens.running, 0) != 0; };
  if (const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); warp < WARPS) {
    setmaxnreg_inc<112>();
    if (is_running()) compute<SIZE, SEVERAL>(p);
  } else {
    setmaxnreg_dec<32>();
    if (is_running()) fetch<SEVERAL>(p, maps, warp - WARPS);
  }
}

}  // namespace

// Each kernel is named by the most tokens that it takes, and by its head size.
#define KERNEL(most, size)                                                                         \
  extern "C" __global__ __launch_bounds__(THREADS + 32 * GROUPS, 1) void resident_##most##_##size( \
      const __grid_constant__ ResidentParams p, const __grid_constant__ Maps maps) {               \
    resident<size, (most > 1)>(p, maps);                                                           \
  }
ATTENTION_VARIANTS(KERNEL)
