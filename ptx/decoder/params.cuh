// The parameters and sizes of the decoder's kernels. After a change, `make mirrors` writes Python's side of them.
//
// Each row of an activation, and of a dense weight, is padded with zeros to a `pitch` that is a multiple of 16 values.
// The residual stream and the results of products are float32. The inputs of products are bfloat16, or float16 after
// some norms.
#pragma once

#include "core/params.cuh"

constexpr int PAGE_TOKENS = 512;  // A page of the KV cache has this many tokens, which are called a span.
constexpr int MAX_SEQUENCES = 64, MAX_TOP_LOGPROBS = 20, MAX_STOP_IDS = 16;
// The longest step has this many whole spans of one sequence, and then a token of each other sequence.
constexpr int MAX_STEP_SPANS = 4, MAX_STEP_TOKENS = MAX_STEP_SPANS * PAGE_TOKENS + MAX_SEQUENCES;
constexpr int MAX_QUEUED_STEPS = 16;  // The host may be this many steps behind in reading tokens.
// A decode step has at most this many tokens of one sequence, and the resident kernel takes at most this many in all.
constexpr int FEW_TOKENS = 8;
// To draft from the text, the GPU searches this many past tokens, for a match of up to this length.
constexpr int HISTORY_TOKENS = 32768, LONGEST_MATCH = 8;
// The sampler reports these in place of an id if the model's logits, or a draft's, are not numbers.
constexpr int NOT_NUMBERS = -1, DRAFT_NOT_NUMBERS = -2;

constexpr int DECODE_WARPS = 8, FLASH_WARPS = 4, TALL_FLASH_WARPS = 8, ROPE_WARPS = 4, SAMPLER_WARPS = 32;
// A head tile has up to this many query heads of one token. They share a KV head, and one pass over its keys.
constexpr int TILE_HEADS = 8;
// In dense.cu, a warp takes this many rows and columns at a time.
constexpr int DENSE_ROWS = 16, DENSE_COLUMNS = 128;
// A router needs this much shared memory for each of its logits, and its own launch this much more.
constexpr int ROUTE_BYTES = 16, ROUTE_TERMS_BYTES = 12;
constexpr int MOST_NORMS = 4, CHAIN_WARPS = 24;  // These limit a chain of norms in one launch.
constexpr int MIXER_COLUMNS = 128;               // With few tokens, a mixer's warps take this many columns at a time.
// With many, a thread block has a tile of this many tokens by as many rows.
constexpr int MIXER_TILE = 128, MIXER_TILE_WARPS = 8, MIXER_SHARED_BYTES = 65536;
// A row of 16-bit values in shared memory is padded by this many, so that neighbouring rows are in other banks.
constexpr int ROW_PADDING = 32;
constexpr int INDEX_WARPS = 8, SELECT_WARPS = 32;
// DeltaNet's heads are padded to this size. Mamba-2 runs in the same kernels, and its values may take only half.
constexpr int STATE_SIZE = 128;
// STATE_WARPS hold one head's state in decode. In prefill, a thread block of SCAN_WARPS holds some of its columns.
constexpr int STATE_WARPS = 16, SCAN_WARPS = 4;
// DeltaNet needs this much shared memory for each token of a decode step.
constexpr int DELTA_TOKEN_BYTES = 16 * STATE_SIZE + 48;
// DeltaNet's scan takes a chunk of this many tokens at a time, and has this many chunks in shared memory.
constexpr int CHUNK_TOKENS = 16, CHUNK_PAIRS = CHUNK_TOKENS * CHUNK_TOKENS, SCAN_STAGES = 4;
constexpr int SOLVE_SHARED_BYTES = SCAN_WARPS * 2 * CHUNK_PAIRS * 4;
constexpr int SCAN_SHARED_BYTES =
    4 * SCAN_STAGES * (CHUNK_TOKENS * (2 * STATE_SIZE + 16 * SCAN_WARPS + 2) + 2 * CHUNK_PAIRS);

struct BatchToken {
  int id;
  int position;  // This is negative for padding, and once the token's sequence has stopped.
  // Its sequence's KV cache starts at this index of the page table. The pages of any recurrent state lie just before.
  int first_page;
};

// Consecutive tokens of one sequence.
struct BatchSegment {
  int first_token, tokens;
};

// The changes to one id's logit.
struct Penalty {
  float offset;  // This is the bias, less the penalties for presence and frequency.
  int seen;      // This is 0 if the id has not occurred, 1 if only in the prompt, and 2 if in the answer.
};

// A token whose logits are wanted, and how to choose the next from them.
struct BatchOutput {
  int token;     // This is the token's index in the batch, or negative for padding.
  int given_id;  // Unless this is negative, nothing is sampled, and this id's logprob is reported.
  int top_k;     // 0 means no limit.
  float temperature, top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  Penalty* penalties;  // This has an entry for each id, or is null.
  const u32* mask;     // This is null, or has a bit in the host's memory for each id that may be chosen.
  u64 seed;
  int top_logprobs;
  int stop_ids[MAX_STOP_IDS];  // Unused entries are -1.
};

// The progress of a sequence that is being sampled.
struct Progress {
  int* history;         // This is null, or has its ids at [position % HISTORY_TOKENS], for drafts from the text.
  int end;              // The sequence stops when it reaches this position.
  int steps;            // This counts the steps since the batch was uploaded.
  int kept_from, kept;  // The last step accepted `kept` tokens, starting at position `kept_from`.
  int has_bad_draft;
  u32 arrivals;            // This counts the sampler's thread blocks that have finished.
  int chosen[FEW_TOKENS];  // These are the ids that were chosen after each of the step's tokens.
};

// A step's inputs are in GPU memory, so that one graph serves every batch of a size. The sampler advances each sequence
// here, so decode steps follow each other without the host.
//
// Only the sampler and the drafter write it, and the kernel that next reads it does not overlap those. So any kernel
// may read it before griddepcontrol_wait.
struct StepInputs {
  int segment_count;
  // This is 1 without drafts. With them it counts each sequence's tokens, and its outputs: one for its last token, and
  // then one for each draft.
  int width;
  BatchSegment segments[MAX_SEQUENCES];
  BatchToken tokens[MAX_STEP_TOKENS];
  BatchOutput outputs[MAX_SEQUENCES];
  Progress progress[MAX_SEQUENCES];
};

struct EmbedParams {
  const StepInputs* step;
  Matrix table;        // If it has no scales, its `codes` are dense values of `type`.
  float global_scale;  // This multiplies a dense table too.
  float* out;
  Type type;
  int pitch;
};

struct Norm {
  const float *x, *weight;
  const float* factor;  // If this is not null, it points to one number, which multiplies what is written.
  u8* out;
  Type out_type;
  int adds;  // This is set if the result is added to what `out` holds, which is then float32.
  float epsilon;
};

// One launch applies up to MOST_NORMS norms of one shape, in turn. Unused ones are all zeros.
struct NormParams {
  const StepInputs* gathered;  // If this is not null, row i of `out` is the norm of output i's token.
  int pitch;
  int width;  // A row has one or more groups of this many values, and each is normed by itself.
  Norm norms[MOST_NORMS];
};

// A token has `count` residual streams of `width` values, which is a multiple of 16.
struct StreamsParams {
  float* streams;
  const float* result;  // This is added to each stream.
  // These multiply it, and are [token][16]. If this is null, each stream becomes the result.
  const float* shares;
  int count, width;
};

struct MixerParams {
  StreamsParams sum;  // If its `result` is not null, that is first added to the streams, by its shares.
  // If this is not null, row i of `out` is for output i's token. Only the kernels for few tokens take it.
  const StepInputs* gathered;
  const float* gains;
  const u8 *down, *up;  // These are bfloat16, and their rows are padded with zeros to a multiple of 64 values.
  // scratch: [token][stream][terms_pitch]. A row has the stream's terms of the product with `down`. With few tokens,
  // its last two values are 1 / the stream's RMS, and its share of the result.
  float* terms;
  u8 *normed, *hidden;  // bfloat16 scratch for many tokens: [token][stream][width], and [token][a row of `up`]
  float* new_shares;    // If this is null, `down` has no rows for them.
  u8* out;
  Type out_type;
  int tokens, rank, down_rows, down_row_bytes, up_row_bytes, terms_pitch;
  float epsilon;
};

// Its state is the last few rows of `normed`, as [position % ((taps - 1) * dilation + FEW_TOKENS)][stream][width].
struct NgramParams {
  const StepInputs* step;
  u16* const* page_table;
  i64 state_offset;
  float* streams;
  const float* keys_and_value;  // [token][each stream's key, and then the value][width]
  const float *match_gains, *norm;
  const float* convolution;  // [taps][stream][width]
  float* normed;             // scratch: [token][stream][width]
  int state_page, count, width, taps, dilation;
  float epsilon;
};

struct SoftCapParams {
  float4* x;
  int count;
  float cap;
};

// A shift's state is the last few rows of x, as [position % (FEW_TOKENS + 1)][pitch].
struct ShiftParams {
  const StepInputs* step;
  u16* const* page_table;
  i64 state_offset;
  const float* x;
  float* out;
  int state_page, pitch;
};

struct ActivateAndMulParams {
  const float *gate, *up;
  nv_bfloat16* out;
  Activation activation;
  int count;
};

struct SigmoidGateParams {
  nv_bfloat162* x;
  const float* gates;
  int width, pitch, gates_pitch;
  int is_shared;  // This is set if a token has one gate, rather than one for each value.
};

struct RouterParams {
  const StepInputs* step;
  const u32* logits;  // These are the bits of float32 values.
  int* ids;           // These are negative for a token that is padding.
  float* topk_weights;
  int experts, logits_pitch, slots, slots_pitch;
  int normalize;  // This is set if a token's top-k weights must add up to 1.
  // This is set if there is a shared expert. It is one more expert, always in one more slot, and its weight is the
  // sigmoid of one more logit.
  int has_shared;
};

// A router in a launch of its own can do more than the resident kernel's.
struct RouteParams {
  RouterParams router;
  // If this is not null, weights are the logits' sigmoids, and experts are chosen by those plus this.
  const float* choice_bias;
  const float* scales;  // If this is not null, it has a factor for each expert's top-k weight.
};

struct MomentsParams {
  const StepInputs* step;
  const nv_bfloat16* x;  // This is [token][slot][pitch], with either one slot or all of them.
  const int* ids;        // This is null for a layer without experts.
  float* sums;           // This is [matrix][block][16][16], with one more block for the count.
  int tokens, slots, slots_pitch, x_slots, pitch;
};

// The outer axis of x, out, experts and topk_weights is the token, and the inner the slot. That of w is the expert.
struct DenseParams {
  Strided w, x, out, experts, topk_weights;
  const float* bias;
  Activation activation;
  Type out_type;
  int rows, pitch, tokens;
  int summed_slots;  // This is 1 if there are no top-k weights.
  int adds;          // This is set if the result is added to what `out` holds, which is then float32.
};

// Queries and keys are float16, whose three more bits matter in an exponent. Values are bfloat16, for its range.
// A layer's part of a page is [keys, values][kv head][PAGE_TOKENS][head_size], or else as in int8_cache.cuh.
struct AttentionParams {
  const StepInputs* step;
  u16* const* page_table;  // This is the share of the layer's group. Pages that have left its window are null.
  i64 cache_offset;        // This layer's part of each page starts this many bytes in.
  const u32* qkv;          // float32 [token][all heads of queries, then of keys, then of values]
  // If this is not null, `out` is multiplied by the sigmoid of these values, which lie in the rows of `qkv`.
  const u32* gates;
  u32* out;                            // pairs of bfloat16
  const float *query_norm, *key_norm;  // These are the weights of the heads' RMS norms, or null.
  // If this is not null, it is [kv head][head_size], and is subtracted from each key after RoPE.
  const float* key_offset;
  const double* frequencies;  // RoPE turns each pair of columns by this many cycles for each position.
  u16* queries;               // scratch for flash_attention.cu: [token][head][head_size]
  u32* parts;                 // scratch for the splits' results
  // In attention.cu this counts the splits that have finished. In flash_attention.cu it has each token's splits.
  u32* counts;
  int group;  // This is the number of the layer's group.
  int heads, kv_heads, head_size;
  int qkv_pitch, out_pitch;  // These count words.
  int window;                // A token sees this many positions, including its own.
  int hides_first;           // If this is set, later tokens do not see position 0.
  int keys_are_values;       // If this is set, `qkv` has no values, and they are its keys as it has them.
  int norms_values;          // If this is set, values get an RMS norm with no weights.
  int most_splits;
  // There is at most one split for each `split_tiles` tiles of 16 keys. attention.cu also does not split up to
  // `unsplit_keys` keys.
  int unsplit_keys, split_tiles;
  // If `span_tokens` is not 0, flash attention takes that many tokens of the first segment, which are whole spans.
  // Otherwise it takes the segments from `first_token` on.
  int span_tokens, first_token;
  // In sparse attention, tokens before this position see all their keys. Flash attention then takes the whole spans
  // that end by it, and sparse_attention.cu the others. In any other launch it is 0.
  int dense_positions;
  float epsilon, rope_gain;
  float score_scale;  // The product of a query and a key, times this, is a score in base 2.
};

// Sparse attention chooses among groups of `group_positions` positions, which start at `first_position`.
struct Choice {
  int* chosen;  // [token][pitch]. A token that has no more than `budget` whole groups sees all, and has none here.
  int pitch, budget, group_positions, first_position;
};

struct SparseParams {
  AttentionParams attention;
  Choice choice;
};

// A group's key is float16. It is in the page of the group's last position, in row (that position's number within the
// page) / group_positions. The state has the last few tokens' raw keys, as
// [position % (group_positions - 1 + FEW_TOKENS)][head_size].
struct IndexParams {
  const StepInputs* step;
  u16* const* page_table;
  i64 cache_offset, state_offset;
  const float* qk;  // [token][each head's query, and then the key]
  const float *query_norm, *key_norm;
  const double* frequencies;
  half* queries;  // scratch: [token][head][head_size]
  float* scores;  // scratch: [token, from first_token on][scores_pitch]
  Choice choice;
  int state_page, heads, head_size, qk_pitch, scores_pitch;
  int first_token, tokens, first_segment;  // One launch scores these tokens, which start in that segment or later.
  float epsilon, rope_gain;
};

// One token's update of one head's state: S = decay * S + key ⊗ deltas.
struct DeltaUpdate {
  float key[STATE_SIZE], deltas[STATE_SIZE];
};

// The latest updates of one head, which its stored S does not have yet. S is written only when these are full. That
// halves a decode step's traffic, and wrong drafts need no undoing, since the next step starts at an earlier position.
struct PendingUpdates {
  DeltaUpdate updates[FEW_TOKENS];
  float decays[FEW_TOKENS];
  int position;  // The first update is this position's, and the stored S has all before it.
  int padding[23];
};

// What the scan needs for one chunk of one value head. delta_chunks.cuh explains it. A row of a matrix has its columns
// in the order 0, 1, 8, 9, 2, 3, 10, 11 and so on, so that a lane's four are adjacent.
struct ChunkTerms {
  float to_result[CHUNK_PAIRS], to_update[CHUNK_PAIRS], decays[CHUNK_TOKENS], padding[CHUNK_TOKENS];
};

// A layer's state is S as [value head][state_columns of values][STATE_SIZE of keys], and then each head's
// PendingUpdates. Then come the convolution's last inputs, as [position % (taps - 1 + FEW_TOKENS)][channel], so that a
// decode step writes none that it reads.
//
// For Mamba-2, q is C, k is B, v is x and a is dt. It has no b and no norm.
struct DeltaNetParams {
  const StepInputs* step;
  u16* const* page_table;
  i64 state_offset;          // The state starts this many bytes into its page.
  const float* inputs;       // [token][all heads of q, then of k, v and z, and then b and a]
  const float* convolution;  // [taps][convolution_pitch]
  const float *rates, *dt_bias, *norm;
  const float *convolution_bias, *skips;  // Only Mamba-2 has these, and it always has `skips`.
  float* mixed;        // scratch for prefill: [token][head of q, k or v][STATE_SIZE]. Each v is replaced by its result
  float2* gates;       // scratch for prefill: [token][value head], the decay and beta
  ChunkTerms* chunks;  // scratch for prefill: [chunk][value head]
  u8* out;             // This is bfloat16, or float32 for Mamba-2.
  int state_page;      // The state's page is this far from a token's first_page, so it is negative.
  int key_heads, value_heads, key_size, value_size, state_columns, taps;
  int inputs_pitch, convolution_pitch, out_pitch;
  int has_sigmoid_gate;  // If this is set, the result is multiplied by the sigmoid of z, and not by its SiLU.
  float epsilon;
};

struct SampledToken {
  int kept;  // In a sequence's first result, this says how many of its results were accepted.
  int id;
  float logprob;
  int top_ids[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
};

struct SamplerParams {
  StepInputs* step;
  // This is null unless an MTP head drafts. It is then the head's inputs while `step` is the model's, and the model's
  // while `step` is the head's.
  StepInputs* other;
  const float* logits;
  float* penalized;       // This is scratch with the shape of `logits`.
  SampledToken* results;  // in the host's memory: [MAX_QUEUED_STEPS][MAX_SEQUENCES]
  int vocabulary, pitch;
  int draft;  // This is the number of the draft to choose, from 1 on, or 0 in the model's own step.
};

struct FillParams {
  uint4* target;
  int count;
  u32 word;
};
