// Attention for a batch with one token of each sequence, and any drafts, in one launch.
//
//   grid x: head tiles, and then splits     y: tokens

#include "decoder/token_attention.cuh"

namespace {

// Whichever split of a head tile finishes last joins them all.
template <int SIZE, int FRESH>
DEVICE void decode_attention(const AttentionParams& p) {
  extern __shared__ __align__(16) u8 scratch[];
  griddepcontrol_launch_dependents();
  const BatchToken token = p.step->tokens[blockIdx.y];
  __shared__ Split split;  // It is in shared memory to leave registers for the keys and values.
  const u32 heads_before = blockIdx.y * p.heads;
  if (threadIdx.x == 0) {
    u32* parts = p.parts + heads_before * p.most_splits * Joined<SIZE>::PART_WORDS;
    const int index = blockIdx.y, earlier = FRESH == 1 ? 0 : index % p.step->width;
    const DecodeToken own = {p.page_table + token.first_page, parts,   index,
                             max(token.position, 0),          earlier, p.most_splits};
    split = Split::of(p, own, blockIdx.x);
  }
  __syncthreads();
  // At least one thread block must wait, since the next launch assumes that when this one has ended, so has the one
  // before it.
  if (token.position < 0 || !split.has_work()) return blockIdx.x + blockIdx.y ? void() : griddepcontrol_wait();

  const TokenAttention<SIZE, DECODE_WARPS, FRESH> attention = {p, split};
  Launches link;
  attention.run(link, scratch);
  if (split.count == 1) return;

  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(p.counts + heads_before + split.first_head, split.count - 1) == split.count - 1;
    __threadfence();
  }
  if (__syncthreads_or(is_last)) attention.join_splits(link);
}

}  // namespace

// Each kernel is named by the most tokens of one sequence that it takes, and by its head size.
#define KERNEL(fresh, size)                                                                                     \
  extern "C" __global__ __launch_bounds__(                                                                      \
      32 * DECODE_WARPS, 2) void decode_attention_##fresh##_##size(const __grid_constant__ AttentionParams p) { \
    decode_attention<size, fresh>(p);                                                                           \
  }
ATTENTION_VARIANTS(KERNEL)
